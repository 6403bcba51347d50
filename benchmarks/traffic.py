"""The bytes that kernels other than matmuls and attention move for a token, on an H100. It needs no GPU.

python -m benchmarks.traffic MODEL_FOLDER, on a CUDA build of torch. docs/compiling.md has the method.
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from benchmarks.described_gpu import DEVICE, Lowered, Lowerings, describe_gpu, lowering_only
from shardplan import Spec, compile_spec
from shardplan.data.examples import Example
from shardplan.runtime.activation_checkpointing import apply_checkpointing
from shardplan.runtime.adapters.lora_fused import fuse_lora
from shardplan.runtime.apply import adapt
from shardplan.runtime.building.language_model import build_language_model
from shardplan.runtime.tensors import TORCH_DTYPES, set_tensor
from shardplan.runtime.torch_compile import apply_compile
from shardplan.schemas.plan import Plan
from shardplan.training.micro_batch import MicroBatch
from shardplan.training.objectives.sft import SftObjective

_LENGTHS = (2048,) * 4
_ADAPTERS = {"full": {}, "LoRA": {"adapter": {"scheme": "lora", "rank": 16}}}
_LEFT_OUT = {"mm", "addmm", "addmm_", "bmm", "_grouped_mm", "lora_linear", "_varlen_attn", "_varlen_attn_backward"}
_MOVE_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}
_ONLY_WRITE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero_", "fill_"}
_GATHERS = {"embedding", "index", "index_select", "gather"}
_SCATTERS = {"scatter_add_", "index_put_", "_index_put_impl_", "index_copy_", "index_fill_"}


def _bytes(values: Any) -> int:
    """A tensor that is passed twice, or is broadcast, is read once."""
    tensors = {id(each): each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and each.is_cuda}
    return sum(
        each.element_size() * math.prod(size for size, stride in zip(each.shape, each.stride(), strict=True) if stride)
        for each in tensors.values()
    )


def _operator_bytes(name: str, inputs: Sequence[Any], result: Any) -> int:
    if name == "addmm" and inputs[0].ndim == 2:
        return 2 * _bytes(result)  # the matrix that is added is first copied to the result
    if name in _LEFT_OUT or name in _MOVE_NOTHING:
        return 0
    if name in _ONLY_WRITE:
        return _bytes(result)
    if name in _GATHERS:
        return _bytes(inputs[1:]) + 2 * _bytes(result)
    if name in _SCATTERS:
        return 3 * _bytes(inputs[1:])
    return _bytes(inputs[1:] if name == "copy_" else inputs) + _bytes(result)


class _Operators(TorchDispatchMode):
    """Counts the operators that run outside compiled graphs."""

    supports_higher_order_operators = True

    def __init__(self, lowerings: Lowerings) -> None:
        super().__init__()
        self._lowerings = lowerings
        self.moved: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._lowerings.is_in_graph and not func.is_view:
            name = func.overloadpacket.__name__
            self.moved[name] += _operator_bytes(name, args, result) if _bytes(result) else 0
        return result


def _kernel_bytes(graph: Lowered) -> Iterator[tuple[str, int]]:
    """For one call, by Inductor's own count of what each kernel that it scheduled reads and writes."""
    with V.set_graph_handler(graph.lowering):
        for kernel in graph.lowering.scheduler.nodes:
            operator = getattr(kernel.node, "op_overload", None) if kernel.is_extern() else None
            name = getattr(getattr(operator, "overloadpacket", None), "__name__", "")
            if name == "addmm" and len(kernel.node.inputs[0].get_size()) == 2 and kernel.node.inputs[0].get_stride()[0]:
                yield "addmm's copy", 2 * kernel.get_write_buffer_sizes()
            elif name not in _LEFT_OUT:
                origins = {str(each.target) for part in kernel.get_nodes() for each in part.node.get_origins()}
                names = sorted({each.split(".")[1] for each in origins if each.startswith("aten.")})
                yield " ".join(names), kernel.get_read_write_buffers_sizes()


def plan_on_h100(model: Path, **sections: Any) -> Plan:
    job = {
        "model": {"source": str(model), "init": "random"},
        "cluster": {"devices_per_node": 8, "device": "h100"},
        "parallel": {"shard": 8},
        "data": {"path": "unused", "max_length": max(_LENGTHS)},
    }
    return compile_spec(Spec.model_validate(job | sections), Path()).unwrap()


def _fill_with_fakes(model: nn.Module, plan: Plan) -> None:
    """As FSDP hands them to a forward pass: whole, and in the compute dtype."""
    aliases = {tie[0]: tie for tie in plan.layout.ties}
    for planned in plan.layout.parameters:
        values = torch.empty(planned.shape, dtype=TORCH_DTYPES[planned.compute_dtype], device=DEVICE)
        set_tensor(model, aliases.get(planned.name, [planned.name]), nn.Parameter(values, planned.trainable))
    for name, buffer in list(model.named_buffers()):
        set_tensor(model, [name], torch.empty(buffer.shape, dtype=buffer.dtype, device=DEVICE))


def fake_training(plan: Plan) -> Callable[[Sequence[int]], None]:
    """Inside `lowering_only`. Returns a forward and backward pass over examples of given lengths, without FSDP."""
    with _disable_current_modes():
        model, _ = build_language_model(plan, Path())
        adapt(model, plan)
    fuse_lora(model, plan.forward.fused_lora)
    apply_compile(model, plan.layout, plan.layout.compile_from_tokens)
    apply_checkpointing(model, plan.layout)
    _fill_with_fakes(model, plan)
    objective = SftObjective(model.train(), plan.forward)

    def run(lengths: Sequence[int]) -> None:
        with _disable_current_modes():
            batch = objective.collate([Example([0] * each, [0] * each) for each in lengths], torch.device("cpu"))
        fields = {
            name: torch.empty_like(each, device=DEVICE) if isinstance(each, torch.Tensor) else each
            for name, each in vars(batch).items()
        }
        with objective(MicroBatch(**fields)) as losses:
            losses.summed.backward()

    return run


def bytes_by_kernel(plan: Plan) -> Counter[str]:
    torch.compiler.reset()
    with lowering_only() as lowerings:
        run = fake_training(plan)
        with _Operators(lowerings) as operators:
            run(_LENGTHS)
    moved = operators.moved
    for index, graph in enumerate(lowerings.graphs):
        for name, size in _kernel_bytes(graph):
            moved[f"graph {index}: {name}"] += size * graph.calls
    return moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--kernels", type=int, default=0, help="also list this many kernels that move the most")
    arguments = parser.parse_args()
    plans = {
        (name, compiles): plan_on_h100(
            arguments.model, train={"compile": compiles, "activation_checkpointing": False}, **adapter
        )
        for name, adapter in _ADAPTERS.items()
        for compiles in (False, True)
    }
    describe_gpu()
    for (name, compiles), plan in plans.items():
        moved = bytes_by_kernel(plan)
        print(f"{name}, {'compiled' if compiles else 'eager'}: {moved.total() / sum(_LENGTHS) / 1e6:.1f} MB a token")
        for kernel, size in moved.most_common(arguments.kernels):
            print(f"  {size / sum(_LENGTHS) / 1e6:6.2f}  {kernel}")


if __name__ == "__main__":
    main()
