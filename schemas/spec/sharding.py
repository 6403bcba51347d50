"""The spec's `sharding` section."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from shardplan.schemas.base import Count, Frozen, Rule, Text


def _rules_from_mapping(value: object) -> object:
    if isinstance(value, Mapping):
        return tuple({"pattern": pattern, "value": str(setting)} for pattern, setting in value.items())
    if isinstance(value, tuple):
        return value
    raise ValueError("should map names to settings, as in {model.layers.*: keep_full_weight}")


Rules = Annotated[
    tuple[Rule, ...],
    BeforeValidator(_rules_from_mapping, json_schema_input_type=dict[str, str | int]),
    PlainSerializer(lambda rules: {rule.pattern: rule.value for rule in rules}),
]


class Sharding(Frozen):
    """Overrides of what the model declares. `*` stands for a layer number."""

    units: Rules = ()
    """Module name to free_full_weight or keep_full_weight."""
    tensor: Rules = ()
    """Module name to a tensor-parallel style, such as colwise or rowwise."""
    sequence_parallel: bool | Literal["auto"] = "auto"
    """Under tensor parallelism, split the blocks' norms and residuals along the sequence."""
    pipeline_schedule: Literal["auto", "1f1b", "interleaved"] = "auto"
    """`1f1b` gives each rank of a pipeline one stage, and `interleaved` several."""
    pipeline_stages: Annotated[tuple[Count, ...], Field(min_length=2)] | None = None
    """How many blocks each stage has. Default: the compiler balances them."""
    expert: Rules = ()
    """Experts module name to dispatch or replicate."""
    dims: Rules = ()
    """Parameter name to the dim that FSDP shards."""
    ignore: tuple[Text, ...] = ()
    """Parameters or modules that FSDP ignores: it does not shard them."""
    cpu_offload: bool = False
    """Keep shards, gradients and optimizer state in host memory."""
    keep_gathered: bool | Literal["auto"] | None = None
    """Do not reshard FSDP units after the forward pass. Default: auto under `parallel: auto`, else off."""
    defer_reduction: bool | Literal["auto"] | None = None
    """Keep weights and gradients unsharded during gradient accumulation. The default is that of `keep_gathered`."""
