"""Fills in what the spec left to the compiler: the mesh, the micro-batch, checkpointing, what stays gathered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from shardplan.compiler.job import Job, Resolve, Settings
from shardplan.compiler.network import called_blocks
from shardplan.compiler.parallel.pipeline import pipeline_of
from shardplan.compiler.parallel.placement import lay_out
from shardplan.compiler.passes.torch_compile import choose_compiling
from shardplan.compiler.search.folding import fold
from shardplan.compiler.search.pipeline_option import AnyOption, PipelineOption
from shardplan.compiler.search.ranking import LEAST_GAIN_SHARE, ranked, smallest_per_mesh
from shardplan.compiler.search.space import is_wider, leaves_gathering_open, with_parallel
from shardplan.compiler.wording import degrees_of, duration, gib
from shardplan.schemas.mesh import LAYER_AXES, Mesh, Parallel
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.estimates import Memory, Speed
from shardplan.schemas.plan.layout import Layout, ShardedUnit, Unit
from shardplan.schemas.plan.pipeline import Pipeline

# A step of short examples is split into this many for each pipeline rank. More would cost more than the bubble does.
_MICRO_BATCHES_PER_RANK = 4


@dataclass(frozen=True)
class Choice:
    job: Job
    """The job, resolved for the chosen mesh."""
    layout: Layout
    option: AnyOption
    memory: Memory
    speed: Speed
    decisions: tuple[Decision, ...]

    @property
    def settings(self) -> Settings:
        return self.option.settings

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.layout.units[-1], ShardedUnit)


def valid_options(options: Iterator[AnyOption], job: Job, resolve: Resolve) -> Iterator[tuple[AnyOption, Job]]:
    """The options that pass every check on the full model, each with its job. The search saw only a folded model."""

    def layer_degrees(parallel: Parallel) -> tuple[int, ...]:
        return tuple(parallel.size(axis) for axis in LAYER_AXES)

    # The passes read only the tensor and expert degrees, so meshes that agree on those share a result.
    jobs: dict[tuple[int, ...], Job | None] = {layer_degrees(job.spec.degrees): job}
    for option in options:
        key = layer_degrees(option.parallel)
        if key not in jobs:
            jobs[key] = resolve(with_parallel(job.spec, option.parallel))
        if placed := jobs[key]:
            yield option, replace(placed, spec=job.spec)


def _with_settings(unit: Unit, settings: Settings) -> Unit:
    if not isinstance(unit, ShardedUnit) or not settings.keep_gathered:
        return unit
    return ShardedUnit(
        **unit.fields_except("reshard_after_forward", "defer_reduction"),
        reshard_after_forward=False,
        defer_reduction=settings.defer_reduction,
    )


def _why_mesh(best: AnyOption, runner_up: AnyOption | None) -> str:
    spare = f" with {best.spare_share:.0%} to spare" if best.spare_share else ""
    reason = f"the fastest mesh that fits{spare}, at a predicted {duration(best.seconds)} a step"
    if is_wider(best.parallel):
        reason += (
            f" of full-length examples; a mesh without context and pipeline would win within {LEAST_GAIN_SHARE:.0%}"
        )
    if runner_up is None:
        return reason
    return f"{reason}; next is {degrees_of(runner_up.parallel)} at {duration(runner_up.seconds)}"


def _recomputed(option: AnyOption, blocks: int) -> str:
    whole, selective = option.settings.checkpointed_blocks, option.settings.selective_blocks
    if isinstance(option, PipelineOption) and (whole or selective):
        return f"{whole} of {blocks} blocks, and selective in {selective}; each rank starts with its first"
    if whole:
        return f"the first {whole} of {blocks} blocks" + (", and selective in the others" if selective else "")
    return f"selective in the first {selective} of {blocks} blocks" if selective else "off"


def _pipeline_decisions(job: Job, best: PipelineOption) -> Iterator[Decision]:
    sharding, schedule = job.spec.sharding, best.schedule
    if sharding.pipeline_stages:
        return
    if sharding.pipeline_schedule != "1f1b":
        choice = "1f1b" if schedule.stages_per_rank == 1 else f"interleaved, {schedule.stages_per_rank} stages a rank"
        bubble = f"{best.bubble_share:.0%} of a step is the bubble"
        reason = f"more stages idle less, but send more and have more in flight; {bubble}"
        yield Decision(subject="pipeline_schedule", choice=choice, reason=reason)
    reason = "they even out the ranks' time within their memory, counting the embedding, the loss and recomputing"
    yield Decision(subject="pipeline_stages", choice=str(list(best.stages)), reason=reason)


def _decisions(job: Job, best: AnyOption, runner_up: AnyOption | None, is_sharded: bool) -> Iterator[Decision]:
    spec, settings = job.spec, best.settings
    room = best.room
    limit = f"{gib(room)} of tensors a device"
    smallest = f"the smallest choice, since none stays under {limit}" if best.tensor_bytes > room else None
    if spec.parallel == "auto":
        yield Decision(
            subject="parallel", choice=degrees_of(best.parallel), reason=smallest or _why_mesh(best, runner_up)
        )
    if isinstance(best, PipelineOption):
        yield from _pipeline_decisions(job, best)
    if spec.train.activation_checkpointing == "auto":
        choice = _recomputed(best, len(called_blocks(job.placing.graph)))
        is_needed = settings.checkpointed_blocks or settings.selective_blocks or settings.offloads_activations
        reason = f"the fastest way to stay under {limit}" if is_needed else f"all activations fit under {limit}"
        yield Decision(subject="activation_checkpointing", choice=choice, reason=smallest or reason)
    if spec.train.activation_offload == "auto" and settings.offloads_activations:
        reason = f"the fastest way to stay under {limit}"
        yield Decision(subject="activation_offload", choice="on", reason=smallest or reason)
    if spec.train.micro_batch_tokens == "auto":
        reason = f"the fastest size that stays under {limit}"
        if isinstance(best, PipelineOption):
            reason += ", counting the bubble, which more micro-batches shrink"
        yield Decision(subject="micro_batch_tokens", choice=str(settings.micro_batch_tokens), reason=smallest or reason)
    for subject, asked, chosen, gain in (
        ("keep_gathered", spec.sharding.keep_gathered, settings.keep_gathered, "the backward pass gathers nothing"),
        ("defer_reduction", spec.sharding.defer_reduction, settings.defer_reduction, "a step gathers and reduces once"),
    ):
        is_auto = asked == "auto" or (asked is None and leaves_gathering_open(spec))
        if is_sharded and is_auto:
            reason = f"there is room, and {gain}" if chosen else "it would not fit, or would not make a step faster"
            yield Decision(subject=subject, choice="on" if chosen else "off", reason=reason)


def _pipeline(job: Job, option: PipelineOption) -> Pipeline:
    schedule = option.schedule
    micro_batches = min(schedule.micro_batches, _MICRO_BATCHES_PER_RANK * schedule.ranks)
    return pipeline_of(job.placing.graph, job.placing.network, option.stages, micro_batches)


class _RecomputedBlocks(NamedTuple):
    """The fields of a `Layout`."""

    checkpointed: tuple[str, ...]
    selectively_checkpointed: tuple[str, ...]
    offloaded: tuple[str, ...]


def _recomputed_blocks(option: AnyOption, stages: Sequence[Sequence[str]]) -> _RecomputedBlocks:
    whole, selective, offloaded = set[str](), set[str](), set[str]()
    for place, rank in enumerate(option.ranks):
        settings, own = rank.settings, list(chain.from_iterable(stages[place :: len(option.ranks)]))
        whole.update(own[: settings.checkpointed_blocks])
        selective.update(own[settings.checkpointed_blocks :][: settings.selective_blocks])
        offloaded.update(own if settings.offloads_activations else ())
    blocks = list(chain.from_iterable(stages))
    return _RecomputedBlocks(*(tuple(filter(each.__contains__, blocks)) for each in (whole, selective, offloaded)))


def choose_layout(job: Job, resolve: Resolve) -> Choice:
    folded = fold(job)
    options = ranked(folded)
    found = next(valid_options(options, job, resolve), None)
    if found is None:  # nothing fits, so the diagnostics describe the smallest option
        found = next(valid_options(iter(smallest_per_mesh(folded)), job, resolve))
    best, placed = found
    runner_up = next(options, None)
    settings = best.settings
    layout = lay_out(placed.placing, Mesh.of(best.parallel))
    is_sharded = isinstance(layout.units[-1], ShardedUnit)
    compiling = choose_compiling(placed, best)
    pipeline = _pipeline(placed, best) if isinstance(best, PipelineOption) else None
    recomputed = _recomputed_blocks(best, pipeline.stages if pipeline else [called_blocks(placed.placing.graph)])
    tuned = Layout(
        **layout.fields_except("units", "pipeline", *recomputed._fields, "compiled", "compile_from_tokens"),
        units=tuple(_with_settings(unit, settings) for unit in layout.units),
        pipeline=pipeline,
        **recomputed._asdict(),
        compiled=compiling.blocks,
        compile_from_tokens=compiling.from_tokens,
    )
    return Choice(
        job=placed,
        layout=tuned,
        option=best,
        memory=best.memory(),
        speed=best.speed(),
        decisions=(*_decisions(job, best, runner_up, is_sharded), *compiling.decisions),
    )
