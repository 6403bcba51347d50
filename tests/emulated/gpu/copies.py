"""Copies between the host and the device. Only a non-blocking copy from or to pinned memory does not wait."""

import torch

from tests.emulated.gpu import memory, timeline
from tests.emulated.gpu.operators import register


def _is_pinned(tensor, _device=None):
    return getattr(tensor.untyped_storage(), "is_page_locked", False)


def _pinned(tensor, _device=None):
    """Like real pinned memory, a buffer's cannot be resized."""
    storage = torch.frombuffer(
        bytearray(max(tensor.untyped_storage().nbytes(), 1)), dtype=torch.uint8
    ).untyped_storage()
    copy = torch.empty(0, dtype=tensor.dtype).set_(storage, 0, tensor.shape, tensor.stride()).copy_(tensor)
    copy.untyped_storage().is_page_locked = True
    return copy


def _copy(target, source, non_blocking=False):
    if target.is_cuda and source.is_cuda:
        memory.on_host(target).copy_(memory.on_host(source))
    elif target.numel():
        (_upload if target.is_cuda else _download)(target, source, non_blocking)
    return target


def _upload(target, source, non_blocking):
    if not (non_blocking and _is_pinned(source)):
        timeline.wait("a copy to the device")
    timeline.finish_downloads(into=source)
    memory.on_host(target).copy_(source.detach())


def _download(target, source, non_blocking):
    if non_blocking and _is_pinned(target):
        timeline.download_later(target, memory.on_host(source).to(target.dtype))
    else:
        timeline.wait("a copy to the host")
        target.data.copy_(memory.on_host(source))


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    """torch's own would ask the driver for pinned memory."""
    target = torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    if target.is_meta:
        return target
    if non_blocking and target.is_cpu:
        target.untyped_storage().is_page_locked = True
    return _copy(target, source, non_blocking)


def _copy_each(targets, sources, non_blocking=False):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


def install():
    register("aten::copy_", _copy)
    register("aten::_to_copy", _to_copy)
    register("aten::_foreach_copy_", _copy_each)
    register("aten::is_pinned", _is_pinned, "CPU")
    register("aten::_pin_memory", _pinned, "CPU")
