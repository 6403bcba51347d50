"""Fills in what the spec left to the compiler: the mesh, the micro-batch, checkpointing, what stays gathered."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from shardplan.compiler.job import Job, Settings
from shardplan.compiler.memory.estimate import room_for_tensors
from shardplan.compiler.network import called_blocks
from shardplan.compiler.parallel.placement import lay_out
from shardplan.compiler.passes.torch_compile import choose_compiling
from shardplan.compiler.search.folding import fold
from shardplan.compiler.search.ranking import Option, leanest, ranked
from shardplan.compiler.search.remedies import Resolve
from shardplan.compiler.search.space import with_parallel
from shardplan.compiler.wording import degrees_of, duration, gib
from shardplan.schemas.mesh import LAYER_AXES, Mesh
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.estimates import Memory, Speed
from shardplan.schemas.plan.layout import Layout, ShardedUnit, Unit


@dataclass(frozen=True)
class Choice:
    job: Job
    """As the chosen mesh resolves it."""
    layout: Layout
    micro_batch_tokens: int
    memory: Memory
    speed: Speed
    decisions: tuple[Decision, ...]


def legal(options: Iterator[Option], job: Job, resolve: Resolve) -> Iterator[tuple[Option, Job]]:
    """The search sees only part of the model, so each mesh that it offers goes through every pass."""
    # Of a mesh, the passes read only the degrees that split layers.
    jobs: dict[tuple[int, ...], Job | None] = {tuple(map(job.spec.degrees.size, LAYER_AXES)): job}
    for option in options:
        key = tuple(map(option.parallel.size, LAYER_AXES))
        if key not in jobs:
            jobs[key] = resolve(with_parallel(job.spec, option.parallel))
        if placed := jobs[key]:
            yield option, replace(placed, spec=job.spec)


def _tuned(unit: Unit, settings: Settings) -> Unit:
    if not isinstance(unit, ShardedUnit) or not settings.keep_gathered:
        return unit
    return ShardedUnit(
        **unit.fields_except("reshard_after_forward", "defer_reduction"),
        reshard_after_forward=False,
        defer_reduction=settings.defer_reduction,
    )


def _why_mesh(best: Option, runner_up: Option | None) -> str:
    predicted = f"the fastest mesh that fits, at a predicted {duration(best.seconds)} a step"
    if runner_up is None:
        return predicted
    return f"{predicted}; next is {degrees_of(runner_up.parallel)} at {duration(runner_up.seconds)}"


def _decisions(job: Job, best: Option, runner_up: Option | None, is_sharded: bool) -> Iterator[Decision]:
    spec, settings, room = job.spec, best.settings, room_for_tensors(job.cluster)
    limit = f"{gib(room)} of tensors a device"
    smallest = f"the smallest choice, since none stays under {limit}" if best.tensor_bytes > room else None
    if spec.parallel == "auto":
        yield Decision(
            subject="parallel", choice=degrees_of(best.parallel), reason=smallest or _why_mesh(best, runner_up)
        )
    if spec.train.activation_checkpointing == "auto":
        count, blocks = settings.recomputed, len(called_blocks(job.placing.graph))
        choice = f"the first {count} of {blocks} blocks" if count else "off"
        reason = f"the fewest that stay under {limit}" if count else f"all activations fit under {limit}"
        yield Decision(subject="activation_checkpointing", choice=choice, reason=smallest or reason)
    if spec.train.micro_batch_tokens == "auto":
        reason = f"the fastest size that stays under {limit}"
        yield Decision(subject="micro_batch_tokens", choice=str(settings.micro_batch_tokens), reason=smallest or reason)
    for subject, asked, chosen, gain in (
        ("keep_gathered", spec.sharding.keep_gathered, settings.keep_gathered, "the backward pass gathers nothing"),
        ("defer_reduction", spec.sharding.defer_reduction, settings.defer_reduction, "a step gathers and reduces once"),
    ):
        if is_sharded and (asked == "auto" or (asked is None and spec.parallel == "auto" and not spec.sharding.units)):
            reason = f"there is room, and {gain}" if chosen else "it would not fit, or would not make a step faster"
            yield Decision(subject=subject, choice="on" if chosen else "off", reason=reason)


def choose_layout(job: Job, resolve: Resolve) -> Choice:
    folded = fold(job)
    options = ranked(folded)
    found = next(legal(options, job, resolve), None) or next(legal(iter(leanest(folded)), job, resolve))
    (best, placed), runner_up = found, next(islice(options, 1), None)
    settings, layout = best.settings, lay_out(placed.placing, Mesh.of(best.parallel))
    compiling = choose_compiling(placed, best)
    tuned = Layout(
        **layout.fields_except("units", "checkpointed", "compiled", "compile_from_tokens"),
        units=tuple(_tuned(unit, settings) for unit in layout.units),
        checkpointed=called_blocks(placed.placing.graph)[: settings.recomputed],
        compiled=compiling.blocks,
        compile_from_tokens=compiling.from_tokens,
    )
    return Choice(
        job=placed,
        layout=tuned,
        micro_batch_tokens=settings.micro_batch_tokens,
        memory=best.estimator.memory(settings),
        speed=best.model.speed(settings),
        decisions=(*_decisions(job, best, runner_up, isinstance(layout.units[-1], ShardedUnit)), *compiling.decisions),
    )
