"""Lower bounds on a mesh's time and memory that need no layout for it."""

from dataclasses import replace

from shardplan.compiler.job import Job, Settings
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.search.option import speed_model
from shardplan.compiler.search.pipeline_speed import RankTime, evenly_split, only_passes
from shardplan.compiler.search.space import stages_per_rank_to_try, token_budgets
from shardplan.schemas.mesh import Mesh, Parallel
from shardplan.schemas.plan.pipeline import PipelineSchedule


class Bounds:
    """For the meshes that have the tensor and expert degrees of `footprint`, and so do the same work for a token."""

    def __init__(self, job: Job, footprint: Footprint, state_bytes: int) -> None:
        self._job, self._state_bytes = job, state_bytes
        self._footprint = footprint
        self._passes = only_passes(footprint, None)
        self._working: dict[int, int] = {}

    def seconds(self, parallel: Parallel) -> float:
        """With even stages, and with no time for FSDP, the optimizer or recomputing."""
        job, mesh = self._job, Mesh.of(parallel)
        estimator = Estimator(job, replace(self._passes, mesh=mesh))
        model, budgets = speed_model(estimator), token_budgets(job, mesh)
        if parallel.pipeline == 1:
            return model.seconds(Settings(budgets[0]))
        found = []
        for settings in map(Settings, budgets):
            seconds, count = model.seconds(settings), estimator.batches(settings).count
            for stages in stages_per_rank_to_try(job, parallel.pipeline):
                found.append(
                    evenly_split(PipelineSchedule(parallel.pipeline, stages, count), RankTime(seconds, seconds))
                )
        return min(found)

    def tensor_bytes(self, parallel: Parallel) -> int:
        """An even share of the state, and what the largest section needs for the smallest micro-batch."""
        if parallel.context not in self._working:
            mesh = Mesh.of(parallel)
            estimator = Estimator(self._job, replace(self._passes, mesh=mesh))
            batches = estimator.batches(Settings(self._job.training.max_length))
            batches = replace(batches, tokens=batches.length)
            sizes = [
                estimator.sizes(section, batches) for section, _ in self._passes.section_counts if section.has_backward
            ]
            self._working[parallel.context] = max(peak.activations for each in sizes for peak in each.backward)
        return self._state_bytes // parallel.model_shards + self._working[parallel.context]
