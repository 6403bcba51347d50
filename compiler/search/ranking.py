"""Best-first search. Activation checkpointing only adds time, so an option's time without it is a lower bound."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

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

_INTERPOLATIONS = 3
# Where it can, the search leaves this share of a GPU's room free, since the estimate is not exact.
SPARE_SHARE = 0.05


@dataclass(frozen=True)
class Option:
    """A mesh and settings that the search considers."""

    parallel: Parallel
    settings: Settings
    estimator: Estimator
    model: SpeedModel
    spare_share: float = 0.0

    @property
    def room(self) -> int:
        return int(self.estimator.room * (1 - self.spare_share))

    @property
    def is_tight(self) -> bool:
        """It fits a GPU only with no memory to spare."""
        return self.estimator.job.cluster.gpu is not None and not self.spare_share

    @property
    def seconds(self) -> float:
        return self.model.seconds(self.settings)

    @cached_property
    def tensor_bytes(self) -> int:
        return self.estimator.tensor_bytes(self.settings)

    def with_checkpointing(self, blocks: int) -> "Option":
        return replace(self, settings=replace(self.settings, checkpointed_blocks=blocks))


def speed_model(job: Job, footprint: Footprint) -> SpeedModel:
    activations = activations_of(job)
    trace = trace_of(job, activations, trained=True)
    hidden_size = trace.stream // activations.tokens // DTYPE_BYTES[trace.precision]
    return SpeedModel(job, footprint, hidden_size)


def _checkpointing_range(option: Option) -> range:
    """The numbers of checkpointed blocks that the spec allows."""
    blocks = option.estimator.footprint.blocks
    asked = option.estimator.job.spec.train.activation_checkpointing
    if asked == "auto":
        return range(blocks + 1)
    count = blocks if asked else 0
    return range(count, count + 1)


def _options_by_mesh(folded: Folded, replicas: bool, fewest_shards: float = 1) -> Iterator[list[Option]]:
    """The options of each mesh with at least `fewest_shards`, with as little checkpointing as the spec allows."""
    for parallel, job in meshes(folded.job, replicas):
        if parallel.model_shards < fewest_shards:
            continue
        layout = lay_out(job.placing, Mesh.of(parallel))
        # Plain FSDP is always kept, so that there is a mesh to report the error for.
        is_fallback = not replicas and parallel == Parallel(shard=job.spec.cluster.devices)
        may_skip = job.spec.parallel == "auto" and not is_fallback
        if may_skip and job.placing.shard_dims and any(uneven_shards(layout)):
            continue
        footprint = footprint_of(job, layout, folded.representatives)
        estimator = Estimator(job, footprint)
        model = speed_model(job, footprint)
        options = (Option(parallel, settings, estimator, model) for settings in settings_to_try(job, parallel))
        yield [option.with_checkpointing(_checkpointing_range(option)[0]) for option in options]


def _fitted(option: Option) -> Option | None:
    """The option with the fewest checkpointed blocks that make it fit. None: no number does."""
    room, counts = option.room, _checkpointing_range(option)
    low, high = counts[0], counts[-1]
    bytes_at_high = option.with_checkpointing(high).tensor_bytes
    if bytes_at_high > room:
        # Recomputing a block has a peak of its own, so the option may still fit without checkpointing.
        return option if high > low and option.tensor_bytes <= room else None
    bytes_at_low = option.tensor_bytes
    if bytes_at_low <= room:
        return option
    # Each block saves about as much as the last, so interpolation usually finds the count. If not, bisection does.
    for attempt in range(high):
        if high - low == 1:
            break
        share = (bytes_at_low - room) / (bytes_at_low - bytes_at_high) if attempt < _INTERPOLATIONS else 0.5
        guess = low + round(share * (high - low))
        middle = min(max(guess, low + 1), high - 1)
        size = option.with_checkpointing(middle).tensor_bytes
        if size <= room:
            high, bytes_at_high = middle, size
        else:
            low, bytes_at_low = middle, size
    return option.with_checkpointing(high)


def _fastest_first(candidates: Iterable[Option]) -> Iterator[Option]:
    options = [each for each in candidates if each.estimator.lower_bound(each.settings) <= each.room]
    # Each entry has a step time, an index into `options`, and whether that option is known to fit.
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
        elif fitted := _fitted(option):
            options[index] = fitted
            heapq.heappush(waiting, (fitted.seconds, index, True))


def ranked(folded: Folded) -> Iterator[Option]:
    """The best settings of each mesh that fits, fastest first. Meshes that fill a GPU come after the others."""
    cluster = folded.job.cluster
    fewest_shards = folded.state_bytes / max(room_for_tensors(cluster), 1)
    options = list(chain.from_iterable(_options_by_mesh(folded, replicas=True, fewest_shards=fewest_shards)))
    spare_shares = (0.0,) if cluster.gpu is None else (SPARE_SHARE, 0.0)
    listed: set[Parallel] = set()
    for share in spare_shares:
        for best in _fastest_first(
            [replace(each, spare_share=share) for each in options if each.parallel not in listed]
        ):
            listed.add(best.parallel)
            yield best


def smallest_per_mesh(folded: Folded) -> list[Option]:
    """For each mesh without replicas, the option that needs least memory. The smallest comes first."""
    smallest = []
    for options in _options_by_mesh(folded, replicas=False):
        option = min(options, key=lambda each: (each.settings.micro_batch_tokens, each.settings.keep_gathered))
        smallest.append(option.with_checkpointing(_checkpointing_range(option)[-1]))
    return sorted(smallest, key=lambda option: option.tensor_bytes)
