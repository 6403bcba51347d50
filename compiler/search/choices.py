"""Fills in what the spec left to the compiler: the mesh, the micro-batch, checkpointing, what stays gathered."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardplan.compiler.job import Job, Resolve, Settings
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.network import called_blocks
from shardplan.compiler.parallel.pipeline import pipeline_of
from shardplan.compiler.parallel.placement import lay_out
from shardplan.compiler.passes.torch_compile import choose_compiling
from shardplan.compiler.search.folding import fold
from shardplan.compiler.search.option import Option
from shardplan.compiler.search.ranking import ranked, smallest_per_mesh
from shardplan.compiler.search.space import leaves_gathering_open, with_parallel
from shardplan.compiler.wording import degrees_of, duration, gib
from shardplan.schemas.mesh import LAYER_AXES, Mesh, Parallel
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.estimates import Memory, Speed
from shardplan.schemas.plan.layout import Layout, ShardedUnit, Unit


@dataclass(frozen=True)
class Choice:
    job: Job
    """The job, resolved for the chosen mesh."""
    layout: Layout
    footprint: Footprint
    settings: Settings
    memory: Memory
    speed: Speed
    decisions: tuple[Decision, ...]

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.layout.units[-1], ShardedUnit)


def valid_options(options: Iterator[Option], job: Job, resolve: Resolve) -> Iterator[tuple[Option, Job]]:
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


def _why_mesh(best: Option, runner_up: Option | None) -> str:
    spare = f" with {best.spare_share:.0%} to spare" if best.spare_share else ""
    predicted = f"the fastest mesh that fits{spare}, at a predicted {duration(best.seconds)} a step"
    if runner_up is None:
        return predicted
    return f"{predicted}; next is {degrees_of(runner_up.parallel)} at {duration(runner_up.seconds)}"


def _recomputed(settings: Settings, blocks: int) -> str:
    whole, selective = settings.checkpointed_blocks, settings.selective_blocks
    if whole:
        return f"the first {whole} of {blocks} blocks" + (", and selective in the others" if selective else "")
    return f"selective in the first {selective} of {blocks} blocks" if selective else "off"


def _decisions(job: Job, best: Option, runner_up: Option | None, is_sharded: bool) -> Iterator[Decision]:
    spec, settings = job.spec, best.settings
    room = best.room
    limit = f"{gib(room)} of tensors a device"
    smallest = f"the smallest choice, since none stays under {limit}" if best.tensor_bytes > room else None
    if spec.parallel == "auto":
        yield Decision(
            subject="parallel", choice=degrees_of(best.parallel), reason=smallest or _why_mesh(best, runner_up)
        )
    if spec.train.activation_checkpointing == "auto":
        choice = _recomputed(settings, len(called_blocks(job.placing.graph)))
        is_needed = settings.checkpointed_blocks or settings.selective_blocks or settings.offloads_activations
        reason = f"the fastest way to stay under {limit}" if is_needed else f"all activations fit under {limit}"
        yield Decision(subject="activation_checkpointing", choice=choice, reason=smallest or reason)
    if spec.train.activation_offload == "auto" and settings.offloads_activations:
        reason = f"the fastest way to stay under {limit}"
        yield Decision(subject="activation_offload", choice="on", reason=smallest or reason)
    if spec.train.micro_batch_tokens == "auto":
        reason = f"the fastest size that stays under {limit}"
        yield Decision(subject="micro_batch_tokens", choice=str(settings.micro_batch_tokens), reason=smallest or reason)
    for subject, asked, chosen, gain in (
        ("keep_gathered", spec.sharding.keep_gathered, settings.keep_gathered, "the backward pass gathers nothing"),
        ("defer_reduction", spec.sharding.defer_reduction, settings.defer_reduction, "a step gathers and reduces once"),
    ):
        is_auto = asked == "auto" or (asked is None and leaves_gathering_open(spec))
        if is_sharded and is_auto:
            reason = f"there is room, and {gain}" if chosen else "it would not fit, or would not make a step faster"
            yield Decision(subject=subject, choice="on" if chosen else "off", reason=reason)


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
    blocks = called_blocks(placed.placing.graph)
    recomputed = ("checkpointed", "selectively_checkpointed", "offloaded")
    pipeline = None
    if (degree := layout.mesh.pipeline) > 1:
        count = degree * (2 if job.spec.sharding.pipeline_schedule == "interleaved" else 1)
        counts = job.spec.sharding.pipeline_stages or [len(blocks[stage::count]) for stage in range(count)]
        pipeline = pipeline_of(placed.placing.graph, placed.placing.network, counts, degree)
    tuned = Layout(
        **layout.fields_except("units", *recomputed, "compiled", "compile_from_tokens"),
        units=tuple(_with_settings(unit, settings) for unit in layout.units),
        pipeline=pipeline,
        checkpointed=blocks[: settings.checkpointed_blocks],
        selectively_checkpointed=blocks[settings.checkpointed_blocks :][: settings.selective_blocks],
        offloaded=blocks if settings.offloads_activations else (),
        compiled=compiling.blocks,
        compile_from_tokens=compiling.from_tokens,
    )
    return Choice(
        job=placed,
        layout=tuned,
        footprint=best.estimator.footprint,
        settings=settings,
        memory=best.estimator.memory(settings),
        speed=best.model.speed(settings),
        decisions=(*_decisions(job, best, runner_up, is_sharded), *compiling.decisions),
    )
