"""Exports a checkpoint of any layout in one CPU process. Weights are read as they are written, so few are in memory."""

from pathlib import Path

import torch

from shardplan.runtime.adapters.start import computed_starts
from shardplan.runtime.apply import adapt, planned_model
from shardplan.runtime.saving.export import write_export
from shardplan.runtime.saving.saved_weights import SavedWeights
from shardplan.runtime.saving.trained import Trained
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.runtime.weights.loading import whole_box, whole_initial_values
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import PlannedParameter
from shardplan.schemas.runs import Results


def _require_same_weights(saved: SavedWeights, plan: Plan) -> None:
    trained = {each.name for each in plan.layout.parameters if each.trainable}
    if saved.names == trained:
        return
    name = min(saved.names ^ trained)
    problem = f"lacks {name}" if name in trained else f"holds {name}, which this plan does not train"
    hint = "name the plan or the spec that it was trained with"
    raise ShardplanError(codes.BAD_CHECKPOINT.at("output", f"{saved.checkpoint} {problem}", hint))


def export_saved_weights(
    saved: SavedWeights, plan: Plan, plan_folder: Path, folder: Path, results: Results | None = None
) -> None:
    """Needs a process group of this process alone."""
    _require_same_weights(saved, plan)
    model, read_base = planned_model(plan, plan_folder)
    adapt(model, plan)
    saved.fill_buffers(model)
    device = torch.device("cpu")
    computed = computed_starts(model, plan, read_base, device)

    def read(planned: PlannedParameter, _rank: int) -> torch.Tensor:
        if planned.trainable:
            return saved.weight(planned)
        if planned.name in computed:
            return computed[planned.name](whole_box(planned.shape))
        return whole_initial_values(planned, read_base, plan.training.seed).to(TORCH_DTYPES[planned.dtype])

    write_export(Trained(model, plan, device, gather=read), folder, plan_folder, results)
