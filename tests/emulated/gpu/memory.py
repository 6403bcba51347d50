"""Device memory: a storage that torch takes for CUDA's, whose bytes are those of a storage on the host."""

import torch

_resize_on_host = torch.UntypedStorage.resize_
_state = {"index": 0}


def current_index():
    return _state["index"]


def set_device(device):
    _state["index"] = device if isinstance(device, int) else torch.device(device).index or 0
    torch._C._accelerator_setDeviceIndex(_state["index"])


def _pointing_at(host_storage):
    device = torch.device("cuda", current_index())
    return torch._C._construct_storage_from_data_pointer(host_storage.data_ptr(), device, host_storage.nbytes())


def over(storage, pattern):
    """A device tensor with the dtype and the layout of `pattern`."""
    layout = {"size": pattern.shape, "stride": pattern.stride(), "storage_offset": pattern.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout | {"dtype": pattern.dtype}, storage)


def on_device(host):
    """Shares the host tensor's memory."""
    storage = _pointing_at(host.untyped_storage())
    storage.host = host.untyped_storage()
    return over(storage, host)


def on_host(tensor):
    """Shares the device tensor's memory."""
    storage = tensor.untyped_storage().host
    if tensor.numel() and not storage.nbytes():
        raise RuntimeError("illegal memory access: the tensor's storage has been freed")
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _follow_host(storage):
    if (storage.data_ptr(), storage.nbytes()) != (storage.host.data_ptr(), storage.host.nbytes()):
        # torch swaps storages of two sizes only if one is empty.
        storage._swap_data_ptr_(_pointing_at(torch.UntypedStorage(0)))
        storage._swap_data_ptr_(_pointing_at(storage.host))


def follow(tensor, host):
    """After an operator has changed the host's view in place, which may have resized it."""
    if (tensor.shape, tensor.stride(), tensor.data_ptr()) != (host.shape, host.stride(), host.data_ptr()):
        _follow_host(tensor.untyped_storage())
        tensor.data = over(tensor.untyped_storage(), host)


def spoil(host_storage, start=0):
    """Memory that nothing has written holds NaN, or -1."""
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(host_storage)[start:].fill_(255)


def resize_storage(storage, size):
    """How FSDP frees and allocates its gathered weights."""
    if storage.device.type != "cuda":
        return _resize_on_host(storage, size)
    kept = storage.nbytes()
    _resize_on_host(storage.host, size)
    spoil(storage.host, kept)
    _follow_host(storage)
    return storage
