"""Answers what torch would ask of the CUDA driver and of NCCL."""

from types import SimpleNamespace

import torch
from torch.distributed import distributed_c10d

from benchmarks.no_driver import deny_contexts
from tests.emulated.gpu import cards, memory, timeline

_GPUS = 8


def _properties(_device=None):
    card = cards.current()
    major, minor = card.capability
    return SimpleNamespace(
        name=card.name, major=major, minor=minor, total_memory=card.total_bytes, multi_processor_count=128
    )


def _free_and_total(_device=None):
    card = cards.current()
    return card.total_bytes - card.taken_bytes, card.total_bytes


def _nothing():
    """A new function each time, since Dynamo keeps its rules by function."""
    return lambda *_, **__: None


def _use_gloo_for_nccl():
    make_group = distributed_c10d._new_process_group_helper

    def on_gloo(size, rank, members, backend, *rest, **options):
        backend = distributed_c10d.Backend("gloo") if "nccl" in backend else backend
        return make_group(size, rank, members, backend, *rest, **options)

    distributed_c10d._new_process_group_helper = on_gloo


def install():
    torch._C._ensureCUDADeviceGuardSet()  # without a driver, a guard that only remembers the current device
    deny_contexts()
    _use_gloo_for_nccl()
    torch.autograd.set_multithreading_enabled(False)
    torch.UntypedStorage.resize_ = memory.resize_storage
    torch.Tensor.record_stream = _nothing()
    torch.accelerator.current_stream = lambda *_: timeline.Stream()
    vars(torch.cuda).update(
        _lazy_init=_nothing(),
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: _GPUS,
        current_device=memory.current_index,
        set_device=memory.set_device,
        _exchange_device=lambda _index: memory.current_index(),
        _maybe_exchange_device=lambda _index: memory.current_index(),
        get_device_properties=_properties,
        mem_get_info=_free_and_total,
        # Memory is not counted.
        empty_cache=_nothing(),
        reset_peak_memory_stats=_nothing(),
        memory_allocated=lambda *_: 0,
        max_memory_allocated=lambda *_: 0,
        Event=timeline.Event,
        Stream=timeline.Stream,
        current_stream=lambda *_: timeline.Stream(),
        stream=timeline.no_context,
        synchronize=lambda *_: timeline.wait("synchronize"),
        # Kernels draw from the host's generator.
        manual_seed=_nothing(),
        manual_seed_all=_nothing(),
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
    )
