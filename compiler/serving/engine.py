"""What a verdict needs to know about an engine. Each file in `engines/` fills this in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.memory_settings import MemoryFlags
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.serving import ParallelMapping
from shardplan.schemas.serving.shape import ExpertDesign

# How an engine shards a dense MLP or a shared expert:
#   tensor        by the tensor-parallel size, like attention
#   all           over every GPU of the mapping
#   replicated    not at all
#   whole_blocks  by the largest divisor of the tensor-parallel size that leaves whole quantisation blocks
MlpSharding = Literal["tensor", "all", "replicated", "whole_blocks"]


@dataclass(frozen=True)
class EngineRules:
    """The sharding rules in which engines differ. The defaults are the strictest common case."""

    mlp_sharding: MlpSharding = "tensor"
    deepseek_dense_sharding: MlpSharding = "tensor"
    deepseek_shared_sharding: MlpSharding = "tensor"
    replicate_mlp_hint: str = ""
    """Tells the user how to make the engine replicate a DeepSeek-style dense MLP and shared expert."""
    uneven_experts: frozenset[ExpertDesign] = frozenset()
    """Designs for which some GPUs may have more experts than others."""
    redundant_experts: int = 0
    """Extra copies of experts that the engine adds to balance the load."""
    tensor_within_experts: frozenset[ExpertDesign] = frozenset()
    """Designs whose tensor-parallel size may not exceed the number of experts."""
    smallest_expert_block: int | None = None
    """If a shard would split an expert's quantisation block, the engine uses smaller blocks, down to this size."""
    vocabulary: Literal["padded_to_64", "padded_in_recent_releases", "padded_to_fit"] = "padded_to_64"


@dataclass(frozen=True)
class Engine:
    name: str
    title: str
    memory_flags: MemoryFlags
    rules: Callable[[Arguments, ParallelMapping], EngineRules]
    """The rules that apply once the mapping is deployed with these arguments."""
    argument_errors: Callable[[Arguments], Diagnostics] = lambda arguments: ()
    """Mistakes in the arguments that rule out every mapping."""
    as_flags: Callable[[Arguments], Arguments] = lambda arguments: arguments
    """Rewrites settings that were given in another form, such as JSON, as plain flags, so that they can be read."""
