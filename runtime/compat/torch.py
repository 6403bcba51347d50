"""Every use of a private part of torch. Supporting another torch release starts here."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._functorch import config as autograd_config
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.autograd.graph import Node
from torch.distributed import _functional_collectives
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardplan.runtime.quiet import muted_logger

__all__ = [
    "DataDependentOutputException", "DynamicOutputShapeException", "FakeTensor", "TorchDispatchMode", "replicate",
    "tree_leaves", "unset_fake_temporarily",
]  # fmt: skip


# Modules


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters. Writing here skips `nn.Module`'s checks and registration hooks."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """As `parameter_table`, for buffers."""
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


# Compiling

NOT_ONE_GRAPH = (TorchDynamoException, FailOnRecompileLimitHit)
"""What `compile_whole` raises for a graph break, or for code that does not compile."""


def _for_any_length() -> dict[str, bool]:
    """By default, whether a norm's two gradients share a kernel depends on the number of tokens in the first batch."""
    from torch._inductor import config

    if hasattr(config.triton, "mix_order_reduction_non_strict_mode"):
        return {"triton.mix_order_reduction_non_strict_mode": True}
    return {"triton.mix_order_reduction": False}


def _compiled(function: Callable[..., Any], whole: bool, **inductor: bool) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=True, fullgraph=whole, options={**_for_any_length(), **inductor})

    settings = {
        "suppress_errors": not whole,
        "specialize_float": True,
        "recompile_limit": 64,
        # Some models note in a global variable which layer is running. A recomputation needs no such note.
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    }

    def run(*inputs: Any, **options: Any) -> Any:
        with (
            torch._dynamo.config.patch(settings),
            # Sizes that are equal by chance must not be taken for one, or the next batch would be compiled again.
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            # Or on a GPU, dropout inside a checkpoint would draw from a generator that no seed reaches.
            autograd_config.patch(graphsafe_rng_functionalization=False),
        ):
            return compiled(*inputs, **options)

    return run


def compile_whole(function: Callable[..., Any], **inductor: bool) -> Callable[..., Any]:
    """`torch.compile` for any shapes, as one graph, with these settings of Inductor. It raises if that fails."""
    return _compiled(function, whole=True, **inductor)


def mark_static(tensor: torch.Tensor, dim: int) -> None:
    """Code that is compiled for this input takes the dim's size as a constant."""
    torch._dynamo.mark_static(tensor, dim)


def compile_with_fallback(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` for any shapes. What cannot be compiled, as with no C++ compiler, logs why and runs eagerly.

    So does a pass without gradients, which is too rare to repay compiling again.
    """
    compiled = _compiled(function, whole=False)
    return lambda *inputs, **options: (compiled if torch.is_grad_enabled() else function)(*inputs, **options)


@contextmanager
def eager_random_numbers() -> Iterator[None]:
    """What is compiled inside draws the dropout masks that uncompiled code would."""
    from torch._inductor import config

    with config.patch(fallback_random=True):
        yield


# Distributed tensors


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard, outside autograd."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def like(pattern: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """Wraps `shard` as this rank's part of a tensor with the same mesh and placements as `pattern`."""
    if not isinstance(pattern, DTensor):
        return shard
    # `DTensor.from_local` would move an offloaded shard to the mesh's device.
    return DTensor(shard, pattern._spec, requires_grad=False)


def whole(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A collective: the unsharded tensor."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    # torch warns that gathering a dim which two axes shard is slow. No training step does it.
    with muted_logger("torch.distributed.tensor._redistribute"):
        gathered: torch.Tensor = tensor.to(device).full_tensor()  # type: ignore[attr-defined]
    return gathered


def summed_over(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """An all-reduce that returns its result, for compiled code."""
    summed: torch.Tensor = _functional_collectives.all_reduce(tensor.contiguous(), "sum", mesh)
    return summed


def set_group_timeout(group: dist.ProcessGroup | None, timeout: timedelta) -> None:
    # torch 2.14 makes it public, and warns of the old name.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timeout, group)


@contextmanager
def fake_ranks(count: int, rank: int = 0) -> Iterator[None]:
    """Makes this process one rank of a group whose collectives do nothing."""
    from torch.distributed.tensor._redistribute import clear_redistribute_planner_cache
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore

    callers_hook = sys.excepthook
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=count)
    sys.excepthook = callers_hook  # torch's would put a rank before every later traceback
    try:
        yield
    finally:
        dist.destroy_process_group()
        # DTensor's caches would give the next group an equal mesh of this one, whose process groups are gone.
        _clear_sharding_prop_cache()
        clear_redistribute_planner_cache()


# Kernels


def reshape_without_view(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Shares the tensor's memory, but autograd treats the result as a new tensor. `linear` does the same."""
    reshaped: torch.Tensor = torch.ops.aten._unsafe_view(tensor, shape)
    return reshaped


def sdpa_with_scores(*inputs: Any, **options: Any) -> torch.Tensor:
    """SDPA's last resort, which stores every score."""
    output: torch.Tensor = torch.ops.aten._scaled_dot_product_attention_math(*inputs, **options)[0]
    return output


def softmax_backward(upstream: torch.Tensor, probabilities: torch.Tensor) -> torch.Tensor:
    """Over the last dim."""
    return torch._softmax_backward_data(upstream, probabilities, -1, probabilities.dtype)


def foreach_norm(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> Sequence[torch.Tensor]:
    return torch._foreach_norm(tensors, order, dtype=dtype)


def foreach_multiply(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """In place."""
    torch._foreach_mul_(tensors, factor)


# Tracing

GROUPED_MM = torch.ops.aten._grouped_mm.default
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
WAIT_FOR_COLLECTIVE = torch.ops._c10d_functional.wait_tensor.default


@contextmanager
def fake_tensor_mode() -> Iterator[None]:
    # It logs each failed operator with a traceback, and then raises the same error.
    with muted_logger(FakeTensor.__module__), FakeTensorMode(allow_non_fake_inputs=True):
        yield


def fake_mode_depth() -> int:
    """How many times the active fake mode has been entered."""
    mode = active_fake_mode()
    return len(mode.enter_stack) if mode else 0


def changes_an_input(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def storage_id(storage: torch.UntypedStorage) -> int:
    """Identifies a storage. Its address would not, since meta and fake storages have none."""
    return int(storage._cdata)


def running_autograd_node() -> Node | None:
    node: Node | None = torch._C._current_autograd_node()
    return node


def next_node_number() -> int:
    """The sequence number that autograd will give its next node."""
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Node) -> int:
    return node._sequence_nr()


def input_shape_of_mean(node: Any) -> tuple[int, ...]:
    return tuple(node._saved_self_sym_sizes)


# Checkpoints

CHECKPOINT_INDEX = ".metadata"
CHECKPOINT_INDEX_NAMES = {
    "torch.distributed.checkpoint.metadata": (
        "ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta", "TensorProperties",
        "TensorStorageMetadata", "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}  # fmt: skip
"""By module, all that the pickled index of a checkpoint of tensors refers to, besides a path."""


def checkpoint_files_of(rank: int) -> str:
    """A glob for the files that a rank writes."""
    return f"__{rank}_*"


def stored_pieces(index: Any) -> Iterator[tuple[str, int, int]]:
    """The file, the offset and the length of each tensor's part in a checkpoint. Each is a zip archive."""
    return ((each.relative_path, each.offset, each.length) for each in index.storage_data.values())


@contextmanager
def calls_replaced(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Calling one of these modules runs its replacement, and none of its hooks. Its attributes stay as they are."""
    for module, replacement in replacements.items():
        vars(module)["_compiled_call_impl"] = replacement
    try:
        yield
    finally:
        for module in replacements:
            del vars(module)["_compiled_call_impl"]
