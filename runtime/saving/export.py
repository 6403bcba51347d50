"""Writes a folder that stock transformers or peft loads. No rank ever has the whole model in memory."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from shardplan.files.durable import writing
from shardplan.files.export_folders import MODEL_CARD, begin_export, discard_export, publish_export
from shardplan.runtime.adapters.mlp_head import SCORE_WEIGHT, matching_classifier
from shardplan.runtime.adapters.saved import save_adapters
from shardplan.runtime.adapters.scheme import Tensors
from shardplan.runtime.compat.torch import whole
from shardplan.runtime.parallel.control import on_first_rank
from shardplan.runtime.saving.descriptors import describe_adapter, write_config
from shardplan.runtime.saving.gathering import gather_on
from shardplan.runtime.saving.layers import write_layers
from shardplan.runtime.saving.model_card import model_card
from shardplan.runtime.saving.tokenizer import write_companions
from shardplan.runtime.saving.trained import Trained
from shardplan.runtime.saving.unbuilt import unbuilt_tensors
from shardplan.runtime.saving.weight_writer import WeightWriter
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.peft_layout import whole_matrices_for_peft
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import exports_whole_model, scoring_head_in, tunes_whole_model
from shardplan.schemas.plan.layout import PlannedParameter
from shardplan.schemas.runs import Results

_ADAPTER_BESIDE_MERGED = "adapter"


def _classifier(trained: Trained) -> str | None:
    """The class that a whole model with a scoring head is exported as, if transformers has one."""
    adapters = trained.plan.adapters
    return matching_classifier(trained.module) if scoring_head_in(adapters) and exports_whole_model(adapters) else None


def _write_adapter(trained: Trained, folder: Path, plan_folder: Path, target: Path, classifier: str | None) -> Tensors:
    """A collective. The first rank gets the adapter's weights. Errors name `target`."""
    plan = trained.plan
    by_name = {each.name: each for each in plan.layout.parameters}
    by_base_name = {each.origin.base_name: each for each in plan.layout.parameters}
    weights = trained.gathered({name: by_name[name] for adapter in plan.adapters for name in adapter.weights})
    weights = {name: weight.float() for name, weight in weights.items()}
    matrices = trained.gathered({name: by_base_name[name] for name in whole_matrices_for_peft(plan.adapters)})
    adapter_folder = folder / _ADAPTER_BESIDE_MERGED if exports_whole_model(plan.adapters) else folder

    def write() -> None:
        description = describe_adapter(plan, plan_folder, target)
        with writing(target):
            adapter_folder.mkdir(exist_ok=True)
            save_adapters(trained.module, description, weights, matrices, adapter_folder)

    if not (tunes_whole_model(plan.adapters) and classifier):
        on_first_rank(write)
    return weights


def _write_score(plan: Plan, adapter_weights: Tensors, writer: WeightWriter, target: Path) -> None:
    with writing(target):
        writer.add({SCORE_WEIGHT: adapter_weights[SCORE_WEIGHT].to(TORCH_DTYPES[plan.dtypes.compute])})


def _finish_model(trained: Trained, writer: WeightWriter, folder: Path, classifier: str | None) -> int:
    """Adds what the model does not hold itself. Returns how many tensors came straight from the source."""
    unbuilt = 0
    if isinstance(trained.module, PreTrainedModel):
        write_config(trained.plan, trained.module, folder, classifier)
        for name, tensor in unbuilt_tensors(trained.module, trained.plan):
            if name not in writer:
                writer.add({name: tensor})
                unbuilt += 1
    writer.finish()
    return unbuilt


def write_export(trained: Trained, folder: Path, plan_folder: Path, results: Results | None = None) -> None:
    """A collective."""
    plan, target = trained.plan, folder.resolve()
    partial = on_first_rank(lambda: begin_export(target))
    writer = WeightWriter(partial)
    is_whole_model, classifier = exports_whole_model(plan.adapters), _classifier(trained)

    def finish() -> None:
        with writing(target):
            unbuilt = _finish_model(trained, writer, partial, classifier) if is_whole_model else 0
            write_companions(plan, plan_folder, partial)
            if card := model_card(plan, results, partial, unbuilt):
                (partial / MODEL_CARD).write_text(card, encoding="utf-8")
        publish_export(target)

    try:
        adapter_weights = _write_adapter(trained, partial, plan_folder, target, classifier) if plan.adapters else {}
        if is_whole_model:
            write_layers(trained, adapter_weights, writer, target, with_head=classifier is None)
            if classifier:
                on_first_rank(lambda: _write_score(plan, adapter_weights, writer, target))
        on_first_rank(finish)
    except ShardplanError:
        if trained.is_first_rank:
            discard_export(target)  # frees the space, in case the disk is full
        raise


def export_model(
    sharded: ShardedModel[Any], folder: Path | str, plan_folder: Path | str = ".", results: Results | None = None
) -> None:
    """A collective. The model is saved in the precision that it computed in; an adapter, in fp32.

    `results` go into the model card.
    """
    ranks, layout = sharded.ranks, sharded.plan.layout
    stages = layout.stages_by_parameter()

    def gather(planned: PlannedParameter, rank: int) -> torch.Tensor | None:
        # A tied weight comes from the first stage that has it.
        parameter = sharded.parameters[planned.name] if min(stages[planned.name]) in sharded.stages else None
        if parameter is None or planned.origin.base_name or layout.pipeline:
            return gather_on(rank, parameter, planned, ranks)
        gathered = whole(parameter, ranks.device)
        return gathered.cpu() if ranks.rank == rank else None

    trained = Trained(sharded.module, sharded.plan, ranks.device, gather)
    write_export(trained, Path(folder), Path(plan_folder), results)
