"""The fastest layouts of a job, each as the keys that a spec needs to get it."""

from itertools import islice

from shardplan.compiler.job import Job
from shardplan.compiler.search.choices import legal
from shardplan.compiler.search.folding import fold
from shardplan.compiler.search.ranking import Option, ranked
from shardplan.compiler.search.remedies import Resolve
from shardplan.compiler.wording import duration
from shardplan.schemas.plan.estimates import Candidate, Speed


def _reason(speed: Speed, option: Option) -> str:
    """Where the time goes, beyond the arithmetic that every layout does."""
    blocks, recomputed = len(option.estimator.footprint.stages) - 2, option.settings.recomputed
    job, data_ranks = option.estimator.job, option.parallel.data_ranks
    costs = [f"recomputes {recomputed} of {blocks} blocks"] if recomputed else []
    if data_ranks > job.training.batch_size:
        costs.append(f"{1 - job.training.batch_size / data_ranks:.0%} of the ranks get no example")
    if slowest := max(speed.traffic, key=lambda each: each.seconds, default=None):
        where = "between nodes" if slowest.crosses_nodes else "inside a node"
        costs.append(f"most traffic is {slowest.collective} over {slowest.axis}, {duration(slowest.seconds)} {where}")
    return "; ".join(costs) or "nothing is recomputed or sent"


def _candidate(option: Option) -> Candidate:
    settings, speed = option.settings, option.model.speed(option.settings)
    return Candidate(
        parallel=option.parallel,
        micro_batch_tokens=settings.micro_batch_tokens,
        checkpointed_blocks=settings.recomputed,
        keep_gathered=settings.keep_gathered,
        defer_reduction=settings.defer_reduction,
        memory=option.estimator.memory(settings),
        speed=speed,
        reason=_reason(speed, option),
    )


def fastest(job: Job, resolve: Resolve, count: int) -> list[Candidate]:
    """`job` has `parallel: auto`. Its other settings bind."""
    return [_candidate(option) for option, _ in islice(legal(ranked(fold(job)), job, resolve), count)]
