"""Best-first search. Checkpointing only adds time, so a choice's time without it bounds its real time from below."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from shardplan.compiler.job import Job, Settings
from shardplan.compiler.memory.activations import activations_of, trace_of
from shardplan.compiler.memory.estimate import Estimator, room_for_tensors
from shardplan.compiler.memory.footprint import Footprint, footprint_of
from shardplan.compiler.parallel.placement import lay_out
from shardplan.compiler.parallel.shard_dims import uneven_shards
from shardplan.compiler.search.folding import Folded
from shardplan.compiler.search.space import meshes, settings_to_try
from shardplan.compiler.search.speed import SpeedModel
from shardplan.schemas.mesh import Mesh, Parallel
from shardplan.schemas.precision import DTYPE_BYTES


@dataclass(frozen=True)
class Option:
    parallel: Parallel
    settings: Settings
    estimator: Estimator
    model: SpeedModel

    @property
    def seconds(self) -> float:
        return self.model.seconds(self.settings)

    @cached_property
    def tensor_bytes(self) -> int:
        return self.estimator.tensor_bytes(self.settings)

    def recomputing(self, blocks: int) -> "Option":
        return replace(self, settings=replace(self.settings, recomputed=blocks))


def speed_model(job: Job, footprint: Footprint) -> SpeedModel:
    activations = activations_of(job)
    trace = trace_of(job, activations, trained=True)
    return SpeedModel(job, footprint, trace.stream // activations.tokens // DTYPE_BYTES[trace.precision])


def _recomputable(option: Option) -> range:
    blocks, asked = len(option.estimator.footprint.stages) - 2, option.estimator.job.spec.train.activation_checkpointing
    return range(blocks + 1) if asked == "auto" else range(blocks * asked, blocks * asked + 1)


def _on_each_mesh(folded: Folded, replicas: bool, fewest_parts: float = 1) -> Iterator[list[Option]]:
    """With as little checkpointing as the spec allows. It leaves out meshes that cut the model into too few parts."""
    for parallel, job in meshes(folded.job, replicas):
        if parallel.devices // parallel.replicate < fewest_parts:
            continue
        layout = lay_out(job.placing, Mesh.of(parallel))
        # Without replicas one mesh must remain, even if only to be refused.
        is_plainest = parallel == Parallel(shard=job.spec.cluster.devices) and not replicas
        if job.spec.parallel == "auto" and job.placing.shard_dims and any(uneven_shards(layout)) and not is_plainest:
            continue
        footprint = footprint_of(job, layout, folded.representatives)
        estimator, model = Estimator(job, footprint), speed_model(job, footprint)
        options = (Option(parallel, settings, estimator, model) for settings in settings_to_try(job, parallel))
        yield [option.recomputing(_recomputable(option)[0]) for option in options]


def _fitted(option: Option, room: int) -> Option | None:
    """With the fewest checkpointed blocks that make it fit."""
    counts = _recomputable(option)
    low, high = counts[0], counts[-1]
    if (under := option.recomputing(high).tensor_bytes) > room:
        return option if high > low and option.tensor_bytes <= room else None
    if (over := option.tensor_bytes) <= room:
        return option
    # Each block saves about as much as the last, so interpolating finds the edge in a few tries.
    for attempt in range(high):
        if high - low == 1:
            break
        share = (over - room) / (over - under) if attempt < 3 else 0.5
        middle = min(max(low + round(share * (high - low)), low + 1), high - 1)
        if (size := option.recomputing(middle).tensor_bytes) <= room:
            high, under = middle, size
        else:
            low, over = middle, size
    return option.recomputing(high)


def ranked(folded: Folded) -> Iterator[Option]:
    """The best settings of each mesh that fits, fastest first."""
    room = room_for_tensors(folded.job.cluster)
    options = [
        option
        for options in _on_each_mesh(folded, replicas=True, fewest_parts=folded.state_bytes / max(room, 1))
        if options and options[0].estimator.export_peak <= room
        for option in options
    ]
    waiting = [(option.seconds, index, False) for index, option in enumerate(options)]
    heapq.heapify(waiting)
    settled: set[Parallel] = set()
    while waiting:
        _, index, fits = heapq.heappop(waiting)
        option = options[index]
        if option.parallel in settled:
            continue
        if fits:
            settled.add(option.parallel)
            yield option
        elif fitted := _fitted(option, room):
            options[index] = fitted
            heapq.heappush(waiting, (fitted.seconds, index, True))


def leanest(folded: Folded) -> list[Option]:
    """Each mesh without replicas at its smallest, the smallest first."""
    options = (
        min(options, key=lambda each: (each.settings.micro_batch_tokens, each.settings.keep_gathered))
        for options in _on_each_mesh(folded, replicas=False)
    )
    return sorted((each.recomputing(_recomputable(each)[-1]) for each in options), key=lambda each: each.tensor_bytes)
