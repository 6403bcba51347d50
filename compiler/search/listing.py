"""The fastest layouts of a job, each as the keys that a spec needs to get it."""

from collections.abc import Sequence
from itertools import islice

from shardplan.compiler.job import Job, Resolve
from shardplan.compiler.network import called_blocks
from shardplan.compiler.search.choices import valid_options
from shardplan.compiler.search.folding import fold
from shardplan.compiler.search.pipeline_option import AnyOption, PipelineOption
from shardplan.compiler.search.ranking import SPARE_SHARE, ranked
from shardplan.compiler.search.space import is_wider
from shardplan.compiler.wording import duration
from shardplan.schemas.plan.estimates import Candidate, Speed


def _reason(speed: Speed, option: AnyOption, earlier: Sequence[AnyOption]) -> str:
    """Where the time goes, beyond the arithmetic that every layout does."""
    job = option.job
    data_ranks = option.parallel.data_ranks
    costs = [f"leaves less than {SPARE_SHARE:.0%} of the memory to spare"] if option.is_tight else []
    if is_wider(option.parallel) and any(
        each.seconds > option.seconds for each in earlier if not is_wider(each.parallel)
    ):
        costs.append("gains too little over a mesh without context and pipeline")
    settings, blocks = option.settings, len(called_blocks(job.placing.graph))
    if settings.checkpointed_blocks:
        costs.append(f"recomputes {settings.checkpointed_blocks} of {blocks} blocks")
    if settings.selective_blocks:
        costs.append(f"recomputes the cheap operators of {settings.selective_blocks} of {blocks} blocks")
    if settings.offloads_activations:
        costs.append("offloads activations")
    if isinstance(option, PipelineOption):
        costs.append(f"{option.bubble_share:.0%} of a step is the bubble, if examples are of full length")
    examples = job.training.step_tokens // job.training.example_tokens
    if data_ranks > examples:
        when = " if all are of full length" if job.training.batch_tokens else ""
        costs.append(f"{1 - examples / data_ranks:.0%} of the ranks get no example{when}")
    if slowest := max(speed.traffic, key=lambda each: each.seconds, default=None):
        where = "between nodes" if slowest.crosses_nodes else "inside a node"
        costs.append(f"most traffic is {slowest.collective} over {slowest.axis}, {duration(slowest.seconds)} {where}")
    return "; ".join(costs) or "nothing is recomputed or sent"


def _candidate(option: AnyOption, earlier: Sequence[AnyOption]) -> Candidate:
    settings = option.settings
    speed = option.speed()
    return Candidate(
        parallel=option.parallel,
        micro_batch_tokens=settings.micro_batch_tokens,
        checkpointed_blocks=settings.checkpointed_blocks,
        selective_blocks=settings.selective_blocks,
        offloads_activations=settings.offloads_activations,
        stages=option.stages if isinstance(option, PipelineOption) else (),
        keep_gathered=settings.keep_gathered,
        defer_reduction=settings.defer_reduction,
        memory=option.memory(),
        speed=speed,
        reason=_reason(speed, option, earlier),
    )


def fastest(job: Job, resolve: Resolve, count: int) -> list[Candidate]:
    """`job` must have `parallel: auto`. Every candidate keeps the other settings that its spec fixes."""
    options = [option for option, _ in islice(valid_options(ranked(fold(job)), job, resolve), count)]
    return [_candidate(option, options[:place]) for place, option in enumerate(options)]
