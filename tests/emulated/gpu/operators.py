"""Takes the place of every CUDA kernel with the CPU's, under CUDA's rules on mixing devices and on waiting."""

import warnings
from functools import cache, partial

import torch

from tests.emulated.gpu import memory, timeline
from tests.emulated.gpu.cards import require

KERNELS = {}
"""By operator, what runs on host tensors in place of the CPU's kernel. A test plants a fault by patching it."""

# These only describe a tensor, so their CUDA kernels need no device.
_VIEWS = {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to", "set_"}
# These have one kernel for all devices, which would go on to ask for cuDNN or for a kernel that only CUDA has.
_ALSO_REPLACED = ("aten::convolution", "aten::convolution_backward")
_NAMESPACES = ("aten", "c10d", "bitsandbytes")
# The host needs a value, or the size of the result.
_WAITING = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim",
    "unique_consecutive",
}  # fmt: skip
_INDEXING = {"index", "_index_put_impl_"}
_UNWRITTEN = {"empty", "empty_strided"}


@cache
def _library(namespace):
    return torch.library.Library(namespace, "IMPL")


def register(name, kernel, key="CUDA"):
    """Dynamo must not look inside a kernel. The registration is below `Library.impl`, so that FA3 can override it."""

    def run(*arguments, **options):
        with torch._C.DisableTorchFunction():
            return kernel(*arguments, **options)

    namespace, _, operator = name.partition("::")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        _library(namespace).m.impl(operator, key, torch.compiler.disable(run), False)


@cache
def _operator(name):
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(function, each) for each in value)
    return function(value)


def _index_waits(target, indices, values=None, accumulate=False, *_):
    require(target.is_cuda, "indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    indices = [each for each in indices if each is not None]
    is_by_mask = any(each.dtype == torch.bool for each in indices)
    is_host_scalar = values is not None and not values.is_cuda and values.numel() == 1
    if is_by_mask and is_host_scalar and len(indices) == 1 and not accumulate:
        return False  # it becomes `masked_fill_`
    return is_by_mask or is_host_scalar or not all(each.is_cuda for each in indices)


def _waits(name, packet, arguments, options):
    if packet in _INDEXING:
        return _index_waits(*arguments)
    if name == "aten::repeat_interleave.Tensor":
        return options.get("output_size") is None
    if packet == "histc":
        return not any(arguments[2:4])  # it then looks for the range
    return packet in _WAITING


def _cpu_kernel(operator, arguments):
    """A number in a tensor's place reaches Python as a number, which only some operators take back."""
    has_number = any(
        isinstance(value, int | float) and isinstance(declared.type, torch.TensorType)
        for value, declared in zip(arguments, operator._schema.arguments, strict=False)
    )
    packet = operator.overloadpacket
    return packet if has_number and not torch._C._should_allow_numbers_as_tensors(packet.__name__) else operator


def run_on_host(name, /, *arguments, **options):
    """Gives the kernel the host's views of the device tensors, and returns its results as device tensors."""
    operator = _operator(name)
    packet = operator.overloadpacket.__name__
    pairs = {}

    def to_host(value):
        if isinstance(value, torch.device):
            require(value.index in (None, memory.current_index()), f"{name}: {value} is another rank's GPU")
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cuda:
            is_allowed = value.ndim == 0 or packet in _INDEXING
            require(is_allowed, f"Expected all tensors to be on the same device, but {name} got cuda and cpu")
            return value
        host = memory.on_host(value)
        pairs[id(host)] = value, host
        return host

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if packet in _UNWRITTEN:
            memory.spoil(value.untyped_storage())
        return pairs[id(value)][0] if id(value) in pairs else memory.on_device(value)

    if _waits(name, packet, arguments, options):
        timeline.wait(packet)
    host_options = {key: _mapped(to_host, value) for key, value in options.items()}
    kernel = KERNELS.get(name) or _cpu_kernel(operator, arguments)
    results = kernel(*_mapped(to_host, arguments), **host_options)
    if operator._schema.is_mutable:
        for tensor, host in pairs.values():
            memory.follow(tensor, host)
    return _mapped(to_device, results)


def _set_storage(tensor, storage, offset, size, stride=()):
    pattern = torch.empty(0, dtype=tensor.dtype).set_(storage.host, offset, size, stride)
    tensor.data = memory.over(storage, pattern)
    return tensor


def _count_any_dtype(values, *arguments):
    return torch.histc(values.double(), *arguments).to(values.dtype)


def install(kernels):
    KERNELS.update(kernels, **{"aten::histc": _count_any_dtype})
    names = {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_ALSO_REPLACED}
    names |= {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("bitsandbytes::")}
    for name in names:
        namespace, _, operator = name.partition("::")
        if namespace in _NAMESPACES and operator.partition(".")[0] not in _VIEWS:
            register(name, partial(run_on_host, name))
    register("aten::set_.source_Storage_storage_offset", _set_storage)
