"""Under which name, and in which shape, a peft folder stores each weight of an adapter."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import assert_never

from shardplan.schemas.names import parent_of
from shardplan.schemas.plan.adapters import (
    ResolvedAdapter,
    ResolvedBottleneck,
    ResolvedIa3,
    ResolvedLora,
    ResolvedMlpHead,
    ResolvedPTuning,
    ResolvedSelective,
    ResolvedTokenRows,
    Scaled,
    token_rows_in,
)

Shape = tuple[int, ...]
TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
"""Follows the layer's name. Despite that name, peft stores the rows themselves."""


@dataclass(frozen=True)
class Unchanged:
    """peft stores the tensor as it is."""


@dataclass(frozen=True)
class BlockDiagonal:
    """The B matrices of a fused layer's parts, (rows, rank), become one of (rows, parts x rank)."""

    widths: tuple[int, ...]


@dataclass(frozen=True)
class ExpertsA:
    """(experts, rank, inputs) becomes (experts x rank, inputs)."""

    rank: int


@dataclass(frozen=True)
class ExpertsB:
    """(experts, outputs, rank) becomes (outputs, rank x experts)."""

    rank: int


@dataclass(frozen=True)
class Ia3Vector:
    """A row that scales inputs or a column that scales outputs, with ones for the queries of a fused layer."""

    layer: Scaled


Conversion = Unchanged | BlockDiagonal | ExpertsA | ExpertsB | Ia3Vector


@dataclass(frozen=True)
class PeftTensor:
    name: str
    """In the live model."""
    key: str
    """In peft's file, without its prefix."""
    conversion: Conversion = Unchanged()

    def stored_shape(self, shape: Shape) -> Shape:
        match self.conversion:
            case Unchanged():
                return shape
            case BlockDiagonal(widths):
                rows, rank = shape
                return rows, len(widths) * rank
            case ExpertsA():
                experts, rank, inputs = shape
                return experts * rank, inputs
            case ExpertsB():
                experts, outputs, rank = shape
                return outputs, rank * experts
            case Ia3Vector(layer):
                length = layer.repeats * (layer.skipped + layer.width)
                return (1, length) if layer.side == "inputs" else (length, 1)
            case _:
                assert_never(self.conversion)


def _lora_tensors(lora: ResolvedLora) -> Iterator[PeftTensor]:
    split = {layer.name: BlockDiagonal(layer.widths) for layer in lora.split}
    for module in lora.modules:
        yield PeftTensor(f"{module}.lora_A.default.weight", f"{module}.lora_A.weight")
        yield PeftTensor(f"{module}.lora_B.default.weight", f"{module}.lora_B.weight", split.get(module, Unchanged()))
        if lora.dora:
            yield PeftTensor(f"{module}.lora_magnitude_vector.default.weight", f"{module}.lora_magnitude_vector")
    for index, name in enumerate(lora.experts):
        # peft wraps the experts module once for each adapted matrix, the first innermost.
        outer_wrappers = sum(parent_of(later) == parent_of(name) for later in lora.experts[index + 1 :])
        wrapper = parent_of(name) + ".base_layer" * outer_wrappers
        yield PeftTensor(f"{name}_lora_A", f"{wrapper}.lora_A.weight", ExpertsA(lora.rank))
        yield PeftTensor(f"{name}_lora_B", f"{wrapper}.lora_B.weight", ExpertsB(lora.rank))


def peft_tensors(adapter: ResolvedAdapter) -> Iterator[PeftTensor]:
    """The adapter's weights that peft's format can store. A tied weight is listed under each of its names."""
    match adapter:
        case ResolvedLora():
            yield from _lora_tensors(adapter)
        case ResolvedIa3():
            for layer in adapter.layers:
                yield PeftTensor(f"{layer.name}.ia3.weight", f"{layer.name}.ia3_l", Ia3Vector(layer))
        case ResolvedMlpHead() | ResolvedSelective():  # peft's `modules_to_save` and biases
            yield from (PeftTensor(name, name) for name in adapter.weights)
        case ResolvedTokenRows():
            yield from (PeftTensor(each.rows, each.module + TOKEN_ROWS_SUFFIX) for each in adapter.untied_matrices)
        case ResolvedPTuning() | ResolvedBottleneck():
            return
        case _:
            assert_never(adapter)


def whole_matrices_for_peft(adapters: Sequence[ResolvedAdapter]) -> list[str]:
    """The base names of the matrices that the peft folder must hold whole.

    peft trains single rows only beside LoRA, and not in a layer that LoRA adapts. With any method, it loads a whole
    embedding and head from the adapter's file.
    """
    rows = token_rows_in(adapters)
    if rows is None:
        return []
    modules = {matrix.module for matrix in rows.matrices}
    for adapter in adapters:
        adapts_them = isinstance(adapter, ResolvedLora) and not modules.isdisjoint(adapter.modules)
        if adapts_them or isinstance(adapter, ResolvedIa3 | ResolvedPTuning):
            return [matrix.base_name for matrix in rows.untied_matrices]
    return []
