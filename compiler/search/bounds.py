"""What a mesh takes at least in time and memory, judged without laying the job out on it."""

from dataclasses import replace

from shardplan.compiler.job import MicroBatches, Settings, micro_batches_of
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.sizes import UnitBytes
from shardplan.compiler.search.option import Option, speed_model
from shardplan.compiler.search.pipeline_speed import only_passes
from shardplan.compiler.search.rough_costs import BlockShares, Ways, WholeModel, saved_bytes, times_of
from shardplan.compiler.search.space import stages_per_rank_to_try, token_budgets
from shardplan.schemas.mesh import Axis, Mesh, Parallel
from shardplan.schemas.plan.pipeline import PipelineSchedule


def _is_sharded(unit: UnitBytes, mesh: Mesh) -> bool:
    """`unit` is from another mesh."""
    return (mesh.expert_shard if unit.axis == Axis.EXPERT_SHARD else mesh.shard_context) > 1


class SearchBounds:
    """For the meshes with one tensor and one expert degree. They do the same work for a token, but for FSDP's."""

    def __init__(self, estimator: Estimator, state_bytes: int) -> None:
        """`estimator` is that of any of them. Its activations are scaled to the others' tokens."""
        job, footprint = estimator.job, estimator.footprint
        self._job, self._state_bytes = job, state_bytes
        self._passes, self._shares = only_passes(footprint, None), BlockShares.of(footprint)
        self._seconds_per_token: dict[tuple[int, int], Ways] = {}

        settings = Settings(job.training.example_tokens)
        batches = estimator.batches(settings)
        self._tokens = batches.tokens / footprint.mesh.context
        self._saved = saved_bytes(estimator, settings)
        blocks = (section for section, _ in footprint.section_counts if section.is_block and section.has_backward)
        self._block_peaks = [(section, estimator.sizes(section, batches).backward) for section in blocks]

    def _working_bytes(self, mesh: Mesh, scale: float) -> float:
        """Of the largest block's backward pass, with FSDP's buffers."""
        working = 0.0
        for section, peaks in self._block_peaks:
            buffers = sum(unit.weights + unit.reduced for unit in section.all_units if _is_sharded(unit, mesh))
            working = max(working, buffers + max(peak.activations * scale + peak.gradients for peak in peaks))
        return working

    def _seconds(self, mesh: Mesh, budget: int, batches: MicroBatches) -> Ways:
        key = (mesh.context, batches.tokens)
        if key not in self._seconds_per_token:
            estimator = Estimator(self._job, replace(self._passes, mesh=mesh))
            seconds = times_of(Option(mesh, Settings(budget), estimator, speed_model(estimator)))
            self._seconds_per_token[key] = seconds.times(1 / (batches.count * batches.tokens))
        return self._seconds_per_token[key].times(batches.step_tokens)

    def _whole_model(self, mesh: Mesh, batches: MicroBatches) -> WholeModel:
        scale = batches.tokens / mesh.context / self._tokens
        state = self._state_bytes * mesh.pipeline / mesh.model_shards
        return WholeModel(self._shares, state, self._working_bytes(mesh, scale), self._saved.times(scale))

    def tensor_bytes(self, parallel: Parallel) -> float:
        """With the smallest micro-batch, and as much recomputed as the spec allows."""
        mesh = Mesh.of(parallel)
        batches = micro_batches_of(self._job, mesh, token_budgets(self._job, mesh)[-1])
        whole = self._whole_model(mesh, batches)
        return whole.least_bytes(PipelineSchedule(mesh.pipeline, 1, batches.count), offloads=False)

    def seconds(self, parallel: Parallel, room: int, offloads: bool) -> float | None:
        """With no time for FSDP and the optimizer. None: it will not fit."""
        mesh, found = Mesh.of(parallel), []
        for budget in token_budgets(self._job, mesh):
            batches = micro_batches_of(self._job, mesh, budget)
            whole = self._whole_model(mesh, batches)
            for stages in stages_per_rank_to_try(self._job, mesh.pipeline, self._shares.blocks):
                schedule = PipelineSchedule(mesh.pipeline, stages, batches.count)
                if whole.may_fit(schedule, room, offloads):
                    found.append(whole.step_seconds(schedule, room, self._seconds(mesh, budget, batches)))
        return min(found, default=None)
