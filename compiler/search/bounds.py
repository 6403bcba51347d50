"""What a mesh takes at least in time and memory, judged without laying the job out on it."""

from dataclasses import replace
from typing import NamedTuple

from shardplan.compiler.job import Job, MicroBatches, Settings, micro_batches_of
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.search.option import Option, speed_model
from shardplan.compiler.search.pipeline_speed import only_passes
from shardplan.compiler.search.rough_costs import Ways, WholeModel, saved_bytes, times_of, working_bytes
from shardplan.compiler.search.space import stages_per_rank_to_try, token_budgets
from shardplan.schemas.mesh import Mesh, Parallel
from shardplan.schemas.plan.pipeline import PipelineSchedule


class _MicroBatch(NamedTuple):
    working: int
    saved: Ways
    seconds_per_token: Ways


class Bounds:
    """For the meshes with one tensor and one expert degree. They do the same work for a token, but for FSDP's."""

    def __init__(self, job: Job, footprint: Footprint, state_bytes: int) -> None:
        """`footprint` is that of any of them."""
        self._job, self._footprint, self._state_bytes = job, footprint, state_bytes
        self._passes = only_passes(footprint, None)
        self._micro_batches: dict[tuple[int, int], _MicroBatch] = {}

    def _micro_batch(self, mesh: Mesh, budget: int, batches: MicroBatches) -> _MicroBatch:
        key = (mesh.context, batches.tokens)
        if key not in self._micro_batches:
            estimator, settings = Estimator(self._job, replace(self._passes, mesh=mesh)), Settings(budget)
            blocks = (section for section, _ in self._passes.section_counts if section.is_block)
            working = max((working_bytes(estimator, section, settings) for section in blocks), default=0)
            seconds = times_of(Option(mesh, settings, estimator, speed_model(estimator)))
            per_token = seconds.times(1 / (batches.count * batches.tokens))
            self._micro_batches[key] = _MicroBatch(working, saved_bytes(estimator, settings), per_token)
        return self._micro_batches[key]

    def seconds(self, parallel: Parallel, room: int, offloads: bool) -> float | None:
        """With no time or buffers for FSDP and the optimizer. None: it will not fit."""
        mesh, blocks, ranks = Mesh.of(parallel), self._passes.blocks, parallel.pipeline
        state = self._state_bytes * ranks / parallel.model_shards
        found = []
        for budget in token_budgets(self._job, mesh):
            batches = micro_batches_of(self._job, mesh, budget)
            working, saved, per_token = self._micro_batch(mesh, budget, batches)
            whole = WholeModel(blocks, state, working, saved, per_token.times(batches.step_tokens))
            for stages in stages_per_rank_to_try(self._job, ranks, blocks):
                found.append(whole.step_seconds(PipelineSchedule(ranks, stages, batches.count), room, offloads))
        return min((seconds for seconds in found if seconds is not None), default=None)
