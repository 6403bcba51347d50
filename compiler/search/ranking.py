"""Ranks the meshes of a job, each with its best settings."""

from collections.abc import Iterator
from functools import cache

from shardplan.compiler.search.best_first import BestFirst
from shardplan.compiler.search.folding import Folded
from shardplan.compiler.search.meshes import Meshes
from shardplan.compiler.search.pipeline_option import AnyOption
from shardplan.compiler.search.recomputing import Allowance, may_offload
from shardplan.schemas.mesh import Parallel

# Where it can, the search leaves this share of a GPU's room free, since the estimate is not exact.
SPARE_SHARE = 0.05
# Context and pipeline must save this share of a step, and this much time, to come before a mesh without them.
LEAST_GAIN_SHARE = 0.05
_LEAST_GAIN_SECONDS = 0.1


def _allowances(folded: Folded) -> tuple[list[Allowance], list[Allowance]]:
    """Those that are tried in turn, and those that are tried only if nothing else fits."""
    job, cluster = folded.job, folded.job.cluster
    shares = (0.0,) if cluster.gpu is None else (SPARE_SHARE, 0.0)
    # `auto` takes a host's memory for speed only if it knows how much there is. Otherwise that is the last resort.
    weighs_offload = job.spec.train.activation_offload is True or cluster.host_memory_bytes is not None
    last_resorts = [Allowance(share, offloads=True) for share in shares if not weighs_offload and may_offload(job)]
    return [Allowance(share, weighs_offload) for share in shares], last_resorts


def _merged(meshes: Meshes, allowance: Allowance, listed: set[Parallel]) -> Iterator[AnyOption]:
    """The usual meshes, each after the wider ones that gain enough over it, and then the other wider ones."""

    @cache
    def wider() -> BestFirst:
        return BestFirst(meshes.wider_leads(allowance), listed)

    for option in BestFirst(meshes.usual_leads(allowance), listed).within():
        limit = min(option.seconds * (1 - LEAST_GAIN_SHARE), option.seconds - _LEAST_GAIN_SECONDS)
        if limit > 0:
            yield from wider().within(limit)
        yield option
    if any(meshes.wider_that_fit(allowance)):
        yield from wider().within()


def ranked(folded: Folded) -> Iterator[AnyOption]:
    """The best settings of each mesh that fits, fastest first. Meshes that fill a GPU come after the others."""
    meshes, (in_turn, last_resorts) = Meshes(folded, replicas=True), _allowances(folded)
    listed: set[Parallel] = set()
    for allowance in in_turn:
        yield from _merged(meshes, allowance, listed)
    if not listed:
        for allowance in last_resorts:
            yield from _merged(meshes, allowance, listed)


def any_that_fit(folded: Folded) -> Iterator[AnyOption]:
    """In no order. It is quicker than finding the fastest, since it leaves out the meshes with replicas."""
    meshes = Meshes(folded, replicas=False)
    yield from (option for option in meshes.smallest() if option.fits)
    yield from meshes.wider_that_fit(Allowance(spare_share=0.0, offloads=True))


def smallest_per_mesh(folded: Folded) -> list[AnyOption]:
    """For each usual mesh without replicas, the option that needs least memory. The smallest comes first."""
    return sorted(Meshes(folded, replicas=False).smallest(), key=lambda option: option.tensor_bytes)
