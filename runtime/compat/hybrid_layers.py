"""The functions through which transformers' hybrid layers reach their kernels.

Each modeling file has its own copy of them. A copy is PyTorch reference code, in a wrapper that prefers a package's
kernel if that package was installed at import.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from shardplan.schemas.graph.hybrid import HybridKernel

Function = Callable[..., Any]

_KERNELS: dict[str, HybridKernel | None] = {
    "causal_conv1d_fn": "convolution",
    "torch_chunk_gated_delta_rule": "gated_delta_rule",
    "chunk_kimi_delta_attention": "kimi_delta",
    "mamba2_chunk_scan": "mamba2_scan",
    "mamba_selective_scan": None,
}
# These compute a whole mixer from its layers' weights, without calling the layers.
_FUSED_MIXERS = {"mamba2_split_conv1d_scan_combined", "mamba_inner_fn"}


class KernelSlot(NamedTuple):
    """A global name of a modeling file, which its layers call."""

    file: str
    name: str

    @property
    def kernel(self) -> HybridKernel | None:
        """None: one that shardplan does not replace."""
        return _KERNELS[self.name]

    @property
    def function(self) -> Function:
        function: Function = getattr(sys.modules[self.file], self.name)
        return function

    @property
    def reference(self) -> Function:
        """The PyTorch code, whichever packages are installed."""
        wrapper = self.function
        if isinstance(wrapper, nn.Module):  # with the `kernels` package
            wrapper = inspect.getclosurevars(type(wrapper).forward).nonlocals["func"]
        reference: Function = inspect.unwrap(wrapper)
        return reference


def _is_stock(file: str) -> bool:
    """A repository's own code may use the same names for other things."""
    return file.startswith("transformers.models.")


def kernel_slots(model: nn.Module) -> list[KernelSlot]:
    # FSDP gives a module a new class, so the base classes count too.
    classes = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    files = sorted(filter(_is_stock, {each.__module__ for each in classes}))
    return [KernelSlot(file, name) for file in files for name in _KERNELS if name in vars(sys.modules[file])]


@contextmanager
def slots_filled(functions: Mapping[KernelSlot, Function]) -> Iterator[None]:
    previous = {slot: slot.function for slot in functions}
    try:
        for slot, function in functions.items():
            setattr(sys.modules[slot.file], slot.name, function)
        yield
    finally:
        for slot, function in previous.items():
            setattr(sys.modules[slot.file], slot.name, function)


def _has_fused_path(kind: type[nn.Module]) -> bool:
    forward = inspect.unwrap(kind.forward)
    return _is_stock(forward.__module__) and not _FUSED_MIXERS.isdisjoint(forward.__code__.co_names)


def _train_children(mixer: nn.Module, mode: bool = True) -> nn.Module:
    for child in mixer.children():
        child.train(mode)
    return mixer


def unfuse_mixers(model: nn.Module) -> None:
    """Makes Mamba mixers call their layers, so that adapters, hooks, quantisation and sharding on those apply.

    With mamba-ssm installed, a mixer in training mode hands its layers' bare weights to one kernel. It reads its mode
    for nothing else, so it is kept out of that mode, while its layers follow the model's.
    """
    fused = set(filter(_has_fused_path, set(map(type, model.modules()))))
    for mixer in (each for each in model.modules() if type(each) in fused):
        mixer.training = False
        vars(mixer)["train"] = partial(_train_children, mixer)
