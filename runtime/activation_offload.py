"""Moves what blocks save for the backward pass to host memory, and back.

A block's tensors leave while the next block runs forward, and return while that one runs backward. The copies have
a stream of their own. Only streams wait for them, and never the host.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from weakref import ref

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from shardplan.runtime.compat.operators import is_wrapper, unwrapped
from shardplan.runtime.compat.torch import local, tree_leaves
from shardplan.schemas.plan.estimates import OFFLOAD_PAGE_BYTES


def new_page(device: torch.device) -> torch.Tensor:
    page = torch.empty(OFFLOAD_PAGE_BYTES, dtype=torch.uint8, device="cpu")
    return page if device.type == "cpu" else page.pin_memory()


@dataclass(eq=False)
class _Storage:
    """The bytes of one storage, which several saved tensors may view."""

    on_device: torch.Tensor | None
    on_host: list[torch.Tensor] = field(default_factory=list)
    """Consecutive pieces, each inside one page."""


class _Saved:
    """A plain tensor that autograd has saved."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor: torch.Tensor | _Storage = tensor
        self._dtype = tensor.dtype
        self._view = tensor.shape, tensor.stride(), tensor.storage_offset()

    def restored(self) -> torch.Tensor:
        if isinstance(self.tensor, torch.Tensor):
            return self.tensor
        assert self.tensor.on_device is not None
        return self.tensor.on_device.view(self._dtype).as_strided(*self._view)


@dataclass(eq=False)
class _Visit:
    """One block's forward pass. It refers to tensors weakly, so that the backward pass frees them one by one."""

    device: torch.device
    earlier: "_Visit | None" = None
    saved: list[ref[_Saved]] = field(default_factory=list)
    storages: list[ref[_Storage]] = field(default_factory=list)
    pages: list[torch.Tensor] = field(default_factory=list)
    has_returned: bool = False


def _all_bytes(tensor: torch.Tensor) -> torch.Tensor:
    elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((elements,), (1,), 0).view(torch.uint8)


def _movable(visit: _Visit, staying: Iterable[torch.Tensor]) -> list[_Storage]:
    """Points the visit's saved tensors at their storages, except for those that share one with `staying`."""
    stay = {local(each).untyped_storage() for each in staying}
    storages: dict[tuple[torch.UntypedStorage, torch.dtype], _Storage] = {}
    for saved in filter(None, (each() for each in visit.saved)):
        tensor = saved.tensor
        assert isinstance(tensor, torch.Tensor)
        memory = tensor.untyped_storage()
        # The weights of a unit inside the block are empty by now, if FSDP has resharded them.
        if tensor.device == visit.device and memory.nbytes() and memory not in stay and not tensor.is_conj():
            key = memory, tensor.dtype
            if key not in storages:
                storages[key] = _Storage(_all_bytes(tensor))
            saved.tensor = storages[key]
    return list(storages.values())


class _Mover:
    """Runs one block's copies at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._stream = self._streams.Stream()
        # torch's allocator would round a buffer up to a power of two, and reuse it only once the device has caught up.
        self._free_pages: list[torch.Tensor] = []
        self._in_use: list[torch.Tensor] = []

    def finish(self) -> None:
        """Makes later kernels wait for the copies, whose memory on the device may then be freed."""
        if self._in_use:
            self._streams.current_stream().wait_stream(self._stream)
            self._in_use = []

    def _copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], on_device: list[torch.Tensor]) -> None:
        self._stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self._in_use = on_device

    def _pieces(self, sizes: Iterable[int], pages: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        """Room for each size, end to end in pages that it adds to `pages`."""
        used = OFFLOAD_PAGE_BYTES
        for size in sizes:
            pieces, missing = [], size
            while missing:
                if used == OFFLOAD_PAGE_BYTES:
                    pages.append(self._free_pages.pop() if self._free_pages else new_page(self._device))
                    used = 0
                pieces.append(pages[-1][used : used + missing])
                used += len(pieces[-1])
                missing -= len(pieces[-1])
            yield pieces

    def send(self, visit: _Visit, storages: list[_Storage]) -> None:
        sources = [each.on_device for each in storages if each.on_device is not None]
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        for storage, source, pieces in zip(
            storages, sources, self._pieces(map(len, sources), visit.pages), strict=True
        ):
            storage.on_device, storage.on_host = None, pieces
            pairs += zip(pieces, source.split(list(map(len, pieces))), strict=True)
        visit.storages = list(map(ref, storages))
        self._copy(pairs, sources)

    def fetch(self, visit: _Visit) -> None:
        if not visit.pages:
            return
        self.finish()
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        targets = []
        for storage in filter(None, (each() for each in visit.storages)):
            sizes = list(map(len, storage.on_host))
            storage.on_device = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
            pairs += zip(storage.on_device.split(sizes), storage.on_host, strict=True)
            targets.append(storage.on_device)
        self._copy(pairs, targets)
        # A later copy into these pages is on the same stream.
        self._free_pages += visit.pages
        visit.pages = []


class _Offloader:
    """Shared by a model's blocks."""

    def __init__(self) -> None:
        self._mover: _Mover | None = None
        self._latest: ref[_Visit] | None = None

    def _pack(self, visit: _Visit, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        if not is_wrapper(tensor):
            saved = _Saved(tensor)
            visit.saved.append(ref(saved))
            return saved.restored
        parts, wrap = unwrapped(tensor)
        packed = {name: self._pack(visit, each.detach()) for name, each in parts.items() if torch.is_tensor(each)}
        others = {name: each for name, each in parts.items() if name not in packed}
        return lambda: wrap(others | {name: restore() for name, restore in packed.items()})

    def _hooks(self, visit: _Visit, mover: _Mover) -> saved_tensors_hooks:
        def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
            return self._pack(visit, tensor.detach())

        def unpack(restore: Callable[[], torch.Tensor]) -> torch.Tensor:
            if not visit.has_returned:
                visit.has_returned = True
                mover.fetch(visit)
                mover.finish()
                if visit.earlier:
                    mover.fetch(visit.earlier)
            return restore()

        return saved_tensors_hooks(torch.compiler.disable(pack), torch.compiler.disable(unpack))

    def wrap(self, block: nn.Module, is_first: bool, is_last: bool) -> Callable[..., Any]:
        forward = block.forward

        def offloading(*inputs: Any, **options: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*inputs, **options)
            # The inputs after the hidden state, such as positions, are every block's, so moving them frees nothing.
            hidden, *shared = filter(torch.is_tensor, tree_leaves((inputs, options)))
            mover = self._mover = self._mover or _Mover(hidden.device)
            visit = _Visit(hidden.device, earlier=self._latest() if self._latest and not is_first else None)
            self._latest = ref(visit)
            with self._hooks(visit, mover):
                output = forward(*inputs, **options)
            mover.finish()
            if not is_last:
                mover.send(visit, _movable(visit, chain(block.parameters(), block.buffers(), shared)))
            return output

        return offloading


def apply_offload(model: nn.Module, blocks: tuple[str, ...]) -> None:
    """The last block's tensors stay, since the backward pass needs them before any other block has run."""
    offloader = _Offloader()
    for name in blocks:
        block = model.get_submodule(name)
        block.forward = offloader.wrap(block, is_first=name == blocks[0], is_last=name == blocks[-1])
