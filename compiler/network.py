"""The model as it will be trained: the graph's weights, with adapters attached."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.probe import Probe
from shardplan.schemas.names import enclosing, generalize
from shardplan.schemas.origins import BaseOrigin, InitializedByModel, Normal, Origin, Stored
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.adapters import ResolvedAdapter
from shardplan.schemas.plan.packing import Packing
from shardplan.schemas.spec import Model

_FALLBACK_INITIALIZER = Normal(std=0.02)


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    origin: Origin
    trainable: bool
    aliases: tuple[str, ...] = ()
    keep_fp32: bool = False
    unpacked: tuple[int, ...] | None = None
    """For a quantised weight, its shape in the base model. `shape` then counts its bytes."""
    packing: Packing | None = None
    """Of the quantised matrix, or of each expert's."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Wrapping:
    """The parts of an adapted linear layer, by whether tensor parallelism splits them with its inputs or outputs."""

    base: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    input_slices: tuple[str, ...] = ()
    """Parts that act on the activations elementwise, and so are split only where the activations are."""
    output_slices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Network:
    weights: tuple[Weight, ...]
    adapters: tuple[ResolvedAdapter, ...] = ()
    wrapped: Mapping[str, Wrapping] = field(default_factory=dict)
    decisions: tuple[Decision, ...] = ()
    notes: Diagnostics = ()


def base_network(graph: ModelGraph, model: Model, trainable: bool) -> Network:
    def origin(name: str) -> BaseOrigin:
        if model.init == "pretrained":
            return Stored(base_name=name)
        return InitializedByModel(base_name=name, fallback=_FALLBACK_INITIALIZER)

    return Network(
        tuple(
            Weight(
                name=parameter.name,
                shape=parameter.shape,
                origin=origin(parameter.name),
                trainable=trainable and not parameter.fixed and not in_tower(parameter.name, graph),
                aliases=parameter.aliases,
                keep_fp32=parameter.keep_fp32,
            )
            for parameter in graph.parameters
        )
    )


def without_base_layer(name: str) -> str:
    """The name that a layer had before LoRA wrapped it."""
    return name.partition(".base_layer")[0]


def in_tower(name: str, graph: ModelGraph) -> bool:
    """Whether the name is in a part of the model that text does not reach, such as a vision encoder."""
    return bool(graph.towers) and enclosing(name, graph.towers) is not None


def is_called(name: str, graph: ModelGraph) -> bool:
    """Whether a text forward pass calls the module, as far as the probe could tell."""
    uncalled = graph.probe.uncalled if isinstance(graph.probe, Probe) else ()
    return not in_tower(name, graph) and not (uncalled and generalize(name) in uncalled)


def called_blocks(graph: ModelGraph) -> tuple[str, ...]:
    return tuple(block for block in graph.blocks if is_called(block, graph))
