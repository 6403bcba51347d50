"""Best-first search. Recomputing and offloading only add time, so an option's time without them is a lower bound."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from shardplan.compiler.memory.activations import activations_of, trace_of
from shardplan.compiler.memory.estimate import Estimator, room_for_tensors
from shardplan.compiler.memory.footprint import footprint_of
from shardplan.compiler.parallel.placement import lay_out
from shardplan.compiler.parallel.shard_dims import uneven_shards
from shardplan.compiler.search.folding import Folded
from shardplan.compiler.search.option import Option
from shardplan.compiler.search.recomputing import fitted, may_offload, smallest, with_least_recomputed
from shardplan.compiler.search.space import meshes, settings_to_try
from shardplan.compiler.search.speed import SpeedModel
from shardplan.schemas.mesh import Mesh, Parallel
from shardplan.schemas.precision import DTYPE_BYTES

# Where it can, the search leaves this share of a GPU's room free, since the estimate is not exact.
SPARE_SHARE = 0.05


def speed_model(estimator: Estimator) -> SpeedModel:
    activations = activations_of(estimator.job)
    trace = trace_of(estimator.job, activations, trained=True)
    hidden_size = trace.stream // activations.tokens // DTYPE_BYTES[trace.precision]
    return SpeedModel(estimator, hidden_size)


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
        model = speed_model(estimator)
        options = (Option(parallel, settings, estimator, model) for settings in settings_to_try(job, parallel))
        yield list(map(with_least_recomputed, options))


def _fastest_first(candidates: Iterable[Option], offloads: bool) -> Iterator[Option]:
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
        elif found := fitted(option, offloads):
            options[index] = found
            heapq.heappush(waiting, (found.seconds, index, True))


def ranked(folded: Folded) -> Iterator[Option]:
    """The best settings of each mesh that fits, fastest first. Meshes that fill a GPU come after the others."""
    cluster = folded.job.cluster
    fewest_shards = folded.state_bytes / max(room_for_tensors(cluster), 1)
    options = list(chain.from_iterable(_options_by_mesh(folded, replicas=True, fewest_shards=fewest_shards)))
    listed: set[Parallel] = set()

    def listing(offloads: bool) -> Iterator[Option]:
        for share in (0.0,) if cluster.gpu is None else (SPARE_SHARE, 0.0):
            unlisted = [replace(each, spare_share=share) for each in options if each.parallel not in listed]
            for best in _fastest_first(unlisted, offloads):
                listed.add(best.parallel)
                yield best

    # `auto` takes a host's memory for speed only if it knows how much there is. Otherwise that is the last resort.
    weighs_offload = folded.job.spec.train.activation_offload is True or cluster.host_memory_bytes is not None
    yield from listing(weighs_offload)
    if not listed and not weighs_offload and may_offload(folded.job):
        yield from listing(offloads=True)


def smallest_per_mesh(folded: Folded) -> list[Option]:
    """For each mesh without replicas, the option that needs least memory. The smallest comes first."""
    found = []
    for options in _options_by_mesh(folded, replicas=False):
        option = min(options, key=lambda each: (each.settings.micro_batch_tokens, each.settings.keep_gathered))
        found.append(smallest(option))
    return sorted(found, key=lambda option: option.tensor_bytes)
