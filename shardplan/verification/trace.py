"""A few steps of training, recorded so that two ways of running them can be compared."""

from dataclasses import dataclass, field

from shardplan.runtime.adapters.scheme import Tensors

NORM_TYPES = ("1", "2", "inf")


@dataclass
class Trace:
    start: Tensors = field(default_factory=dict)
    """The trained weights before the first step, unsharded."""
    gradients: list[Tensors] = field(default_factory=list)
    numbers: list[dict[str, float]] = field(default_factory=list)
    """Each step's loss and norms."""
    end: Tensors = field(default_factory=dict)
