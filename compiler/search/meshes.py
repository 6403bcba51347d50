"""Lays a job out on the meshes that the search tries. Those with context or pipeline are many, and wait as leads."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from shardplan.compiler.job import Job
from shardplan.compiler.memory.estimate import Estimator, room_for_tensors
from shardplan.compiler.memory.footprint import Footprints
from shardplan.compiler.parallel.placement import lay_out
from shardplan.compiler.parallel.shard_dims import uneven_shards
from shardplan.compiler.search.best_first import BestFirst, Lead
from shardplan.compiler.search.bounds import SearchBounds
from shardplan.compiler.search.folding import Folded
from shardplan.compiler.search.option import Option, speed_model
from shardplan.compiler.search.pipeline_option import AnyOption
from shardplan.compiler.search.recomputing import Allowance, fitted, may_offload, smallest, with_least_recomputed
from shardplan.compiler.search.space import (
    LayerSplit,
    context_degrees,
    layer_splits,
    may_widen,
    pipeline_degrees,
    settings_to_try,
    usual_meshes,
    wider_meshes,
)
from shardplan.compiler.search.staging import StagedMesh
from shardplan.schemas.mesh import Mesh, Parallel

# Each pipeline degree has a mesh that needs least memory. If none of the smallest so many fits, no other is tried.
_SMALLEST_TRIED = 4


class _WiderMesh(NamedTuple):
    parallel: Parallel
    job: Job
    bounds: SearchBounds


class _UnstagedMesh:
    """The options on one mesh without a pipeline."""

    def __init__(self, parallel: Parallel, estimator: Estimator) -> None:
        model, tried = speed_model(estimator), settings_to_try(estimator.job, parallel)
        self._options = [with_least_recomputed(Option(parallel, settings, estimator, model)) for settings in tried]

    def leads(self, allowance: Allowance) -> Iterator[Lead]:
        """Recomputing and offloading only add time, so an option's time without them is a lower bound."""

        def fit(option: Option) -> list[Option]:
            return [found] if (found := fitted(option, allowance.offloads)) else []

        for each in self._options:
            option = replace(each, spare_share=allowance.spare_share)
            if option.estimator.lower_bound(option.settings) <= option.room:
                yield Lead(option.parallel, option.seconds, partial(fit, option))

    def smallest(self) -> Option:
        options = self._options
        return smallest(min(options, key=lambda each: (each.settings.micro_batch_tokens, each.settings.keep_gathered)))


class Meshes:
    def __init__(self, folded: Folded, replicas: bool) -> None:
        """Without `replicas`, DDP and HSDP are left out."""
        self._folded, self._replicas = folded, replicas
        self._splits = layer_splits(folded.job)
        self._room = room_for_tensors(folded.job.cluster)
        self._laid_out: dict[Parallel, _UnstagedMesh | StagedMesh | None] = {}
        self._any_estimator: dict[tuple[int, int], Estimator] = {}

    def _options_on(self, parallel: Parallel, job: Job) -> _UnstagedMesh | StagedMesh | None:
        layout = lay_out(job.placing, Mesh.of(parallel))
        # Plain FSDP is always kept, so that there is a mesh to report the error for.
        is_fallback = not self._replicas and parallel == Parallel(shard=job.spec.cluster.devices)
        may_skip = job.spec.parallel == "auto" and not is_fallback
        if may_skip and job.placing.shard_dims and any(uneven_shards(layout)):
            return None
        footprints = Footprints(job, layout, self._folded.representatives)
        if parallel.pipeline > 1:
            return StagedMesh(job, parallel, footprints)
        estimator = Estimator(job, footprints.whole)
        self._any_estimator.setdefault((parallel.tensor, parallel.expert), estimator)
        return _UnstagedMesh(parallel, estimator)

    def _mesh(self, parallel: Parallel, job: Job) -> _UnstagedMesh | StagedMesh | None:
        if parallel not in self._laid_out:
            self._laid_out[parallel] = self._options_on(parallel, job)
        return self._laid_out[parallel]

    def _leads(self, parallel: Parallel, job: Job, allowance: Allowance) -> Iterator[Lead]:
        if mesh := self._mesh(parallel, job):
            yield from mesh.leads(allowance)

    def _holds_state(self, parallel: Parallel) -> bool:
        return self._folded.state_bytes <= self._room * parallel.model_shards

    def usual_leads(self, allowance: Allowance) -> Iterator[Lead]:
        for split in self._splits:
            for parallel in filter(self._holds_state, usual_meshes(split, self._replicas)):
                yield from self._leads(parallel, split.job, allowance)

    def smallest(self) -> Iterator[AnyOption]:
        """For each usual mesh, the option that needs least memory."""
        for split in self._splits:
            for parallel in usual_meshes(split, self._replicas):
                if mesh := self._mesh(parallel, split.job):
                    yield mesh.smallest()

    def _bounds(self, split: LayerSplit, parallel: Parallel) -> SearchBounds:
        estimator = self._any_estimator.get((split.tensor, split.expert))
        if estimator is None:
            layout = lay_out(split.job.placing, Mesh.of(parallel))
            estimator = Estimator(split.job, Footprints(split.job, layout, self._folded.representatives).whole)
        return SearchBounds(estimator, self._folded.state_bytes)

    @cached_property
    def _wider(self) -> list[_WiderMesh]:
        """The meshes with context or pipeline that can hold the state."""
        job = self._folded.job
        if not may_widen(job):
            return []
        contexts, pipelines = context_degrees(job), pipeline_degrees(job)
        found = []
        for split in self._splits:
            if meshes := list(filter(self._holds_state, wider_meshes(split, contexts, pipelines, self._replicas))):
                bounds = self._bounds(split, meshes[0])
                found += [_WiderMesh(each, split.job, bounds) for each in meshes]
        return found

    def _wider_leads(self, meshes: Iterable[_WiderMesh], allowance: Allowance) -> Iterator[Lead]:
        room = int(self._room * (1 - allowance.spare_share))
        offloads = allowance.offloads and may_offload(self._folded.job)
        for parallel, job, bounds in meshes:
            if seconds := bounds.seconds(parallel, room, offloads):
                yield Lead(parallel, seconds, partial(self._leads, parallel, job, allowance))

    def wider_leads(self, allowance: Allowance) -> Iterator[Lead]:
        return self._wider_leads(self._wider, allowance)

    @cached_property
    def _smallest_wider(self) -> list[_WiderMesh]:
        unreplicated = (each for each in self._wider if each.parallel.replicate == 1)
        by_degree: dict[int, _WiderMesh] = {}
        for mesh in sorted(unreplicated, key=lambda each: each.bounds.tensor_bytes(each.parallel)):
            by_degree.setdefault(mesh.parallel.pipeline, mesh)
        return list(by_degree.values())[:_SMALLEST_TRIED]

    def wider_that_fit(self, allowance: Allowance) -> Iterator[AnyOption]:
        """A few that show whether any mesh with context or pipeline does."""
        for mesh in self._smallest_wider:
            yield from BestFirst(self._wider_leads([mesh], allowance), listed=set()).within()
