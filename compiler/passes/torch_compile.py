"""Which blocks run through `torch.compile`, and how long a run must be to win back the time to compile."""

from typing import NamedTuple

from shardplan.compiler.devices import hardware_of
from shardplan.compiler.job import Job
from shardplan.compiler.network import called_blocks
from shardplan.compiler.passes.compile_obstacles import compile_obstacle
from shardplan.compiler.search.pipeline_option import AnyOption
from shardplan.schemas.graph.modules import Experts
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.adapters import ResolvedAdapter, ResolvedLora, ResolvedMlpHead, spec_adapters

# Compiling took about a minute on a CPU, with no cache. A run must save twice that.
_SECONDS_TO_REPAY = 120


class Compiling(NamedTuple):
    blocks: tuple[str, ...] = ()
    from_tokens: int = 0
    decisions: tuple[Decision, ...] = ()


def _is_reward_head(adapter: ResolvedAdapter) -> bool:
    return isinstance(adapter, ResolvedMlpHead) and adapter.is_implied


def _obstacle_on_cpu(job: Job, option: AnyOption) -> str | None:
    """What has not been measured to gain on a CPU, where compiling takes the cores that would train."""
    adapters = [each for each in spec_adapters(job.placing.network.adapters) if not _is_reward_head(each)]
    if option.parallel.tensor > 1:
        return "tensor parallelism"
    if any(isinstance(module, Experts) for module in job.placing.graph.modules):
        return "the model has experts"
    if not all(isinstance(each, ResolvedLora) and not (each.quantized or each.dropout) for each in adapters):
        return "the adapter is not plain LoRA"
    settings = option.settings
    return "blocks are checkpointed" if settings.checkpointed_blocks or settings.selective_blocks else None


def _obstacle(job: Job, option: AnyOption) -> str | None:
    obstacle = compile_obstacle(job)
    return obstacle if obstacle or job.cluster.gpu else _obstacle_on_cpu(job, option)


def choose_compiling(job: Job, option: AnyOption) -> Compiling:
    asked = job.spec.train.compile
    blocks = called_blocks(job.placing.graph)
    if asked != "auto":
        return Compiling(blocks if asked else ())
    if obstacle := _obstacle(job, option):
        return Compiling(decisions=(Decision(subject="compile", choice="off", reason=obstacle),))
    if job.cluster.gpu and job.dtypes.matmul == "fp8":
        reason = "uncompiled, the casts to fp8 take longer than its matmuls save"
        return Compiling(blocks, decisions=(Decision(subject="compile", choice="on", reason=reason),))
    # A pipeline's ranks compile at the same time, and the slowest sets the pace.
    elementwise_seconds = max(rank.model.elementwise_seconds(rank.settings) for rank in option.ranks)
    seconds_saved_per_token = hardware_of(job.cluster).fused_away * elementwise_seconds
    break_even_tokens = option.parallel.data_ranks * _SECONDS_TO_REPAY / seconds_saved_per_token
    tokens = int(float(f"{break_even_tokens:.2g}"))  # two significant digits
    choice = f"in a run of {tokens:,} tokens or more"
    reason = "a shorter one would not win back the time to compile"
    return Compiling(blocks, tokens, (Decision(subject="compile", choice=choice, reason=reason),))
