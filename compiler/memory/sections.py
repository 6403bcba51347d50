"""The model as a sequence of sections: the stem (what runs before the blocks), each block, and the tail."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

from shardplan.compiler.memory.adapters import LayerNeed
from shardplan.compiler.memory.sizes import UnitBytes
from shardplan.schemas.graph.activations import ON_SHARES

STEM, TAIL = "<stem>", "<tail>"


@dataclass(frozen=True)
class Work:
    """A section's arithmetic and communication, for one token on one rank."""

    multiplies: float
    trained_multiplies: float
    fp8_multiplies: float
    matrix_elements: int
    """Elements of the rank's all-gathered weights, including experts that this token is not routed to."""
    attention_width: int
    key_width: int
    forward_all_reduces: int
    """All-reduces of the hidden state over the tensor axis: one for each rowwise layer."""
    backward_all_reduces: int
    """All-reduces of the hidden state's gradient: one for each colwise layer."""
    adapter_all_reduces: int
    """These are so small that only their latency counts."""
    sequence_gathers: int
    """All-gathers of the hidden state along the sequence, in the forward pass and again in the backward pass."""
    sequence_scatters: int
    """As those, reduce-scatters. They replace the all-reduces of their sublayers."""
    dispatched: int
    """Copies of the token that expert parallelism sends to experts."""


class Divisors(NamedTuple):
    """By how much tensor or expert parallelism shrinks a module's tensors on one rank."""

    activations: float = 1
    gradients: int = 1


class Exchanged(NamedTuple):
    """What context parallelism changes in a section's attention. Widths are for each token of a rank's share."""

    head_share: float = 1
    """Of the heads, those that a rank attends with."""
    heads: int = 0
    """All of them, before any axis splits them."""
    spare_width: int = 0
    """Of the spare heads, and of the repeated key/value heads."""
    output_width: int = 0
    """Of the outputs that come back to be saved by a projection."""


@dataclass(frozen=True)
class Section:
    """Modules are named relative to the section, so that identical blocks compare equal."""

    kind: int | str
    """The index of a block's trace, or STEM or TAIL."""
    units: tuple[UnitBytes, ...]
    """The FSDP units inside the section, outermost first, without `experts_unit`."""
    experts_unit: UnitBytes | None
    experts: str | None
    """The module that `experts_unit` wraps."""
    divisors: tuple[tuple[str, Divisors], ...]
    """For each module that tensor or expert parallelism splits."""
    paddings: tuple[tuple[str, float], ...]
    """For each experts module, how many tokens' worth of rows its padding adds."""
    is_trained: bool
    """Most of the section's base weights get gradients."""
    gradients: int
    lasting_gradients: int
    """The gradient bytes that outlive the section's backward pass, since an outer unit, or no unit, reduces them."""
    unmanaged_gradients: int
    """Those of them that no unit reduces."""
    largest_gradient: int
    casts: int
    """Bytes of the compute-dtype copies of trained weights that no unit manages."""
    adapters: tuple[LayerNeed, ...]
    work: Work
    exchanged: Exchanged
    has_backward: bool = True
    ends_backward: bool = False

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    def __hash__(self) -> int:
        """The search looks sections up many thousands of times."""
        return self._hash

    @property
    def is_block(self) -> bool:
        return isinstance(self.kind, int)

    @property
    def sequence_shards(self) -> float:
        """Among how many ranks the section's input is split."""
        return dict(self.divisors).get(ON_SHARES, Divisors()).activations

    @property
    def all_units(self) -> tuple[UnitBytes, ...]:
        return (*self.units, self.experts_unit) if self.experts_unit else self.units
