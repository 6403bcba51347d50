"""Which blocks run through `torch.compile`, and how long a run must be to win back the time to compile."""

from typing import NamedTuple

from shardplan.compiler.job import Job
from shardplan.compiler.network import called_blocks
from shardplan.compiler.search.ranking import Option
from shardplan.schemas.graph.modules import Experts
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.adapters import ResolvedLora, spec_adapters

# Compiling took about a minute on a CPU, with no cache. A run must save twice that.
_SECONDS_TO_REPAY = 120
# The share of a block's passes over memory that fusing them saves.
_FUSED_AWAY = 0.5


class Compiling(NamedTuple):
    blocks: tuple[str, ...] = ()
    from_tokens: int = 0
    decisions: tuple[Decision, ...] = ()


def _obstacle(job: Job, option: Option) -> str | None:
    """Why compiling is not dependable here: graph breaks that vary with the data, or blocks that are recomputed."""
    adapters = spec_adapters(job.placing.network.adapters)
    if job.forward.batching != "packed" or job.placing.graph.own_module:
        return "the model does not run packed"
    if option.parallel.tensor > 1:
        return "tensor parallelism"
    if any(isinstance(module, Experts) for module in job.placing.graph.modules):
        return "the model has experts"
    if not all(isinstance(each, ResolvedLora) and not (each.quantized or each.dropout) for each in adapters):
        return "the adapter is not plain LoRA"
    if option.settings.checkpointed_blocks:
        return "blocks are checkpointed"
    return None if called_blocks(job.placing.graph) else "the model has no blocks"


def choose_compiling(job: Job, option: Option) -> Compiling:
    asked = job.spec.train.compile
    blocks = called_blocks(job.placing.graph)
    if asked != "auto":
        return Compiling(blocks if asked else ())
    if obstacle := _obstacle(job, option):
        return Compiling(decisions=(Decision(subject="compile", choice="off", reason=obstacle),))
    seconds_saved_per_token = _FUSED_AWAY * option.model.elementwise_seconds(option.settings)
    break_even_tokens = option.parallel.data_ranks * _SECONDS_TO_REPAY / seconds_saved_per_token
    tokens = int(float(f"{break_even_tokens:.2g}"))  # two significant digits
    choice = f"in a run of {tokens:,} tokens or more"
    reason = "a shorter one would not win back the time to compile"
    return Compiling(blocks, tokens, (Decision(subject="compile", choice=choice, reason=reason),))
