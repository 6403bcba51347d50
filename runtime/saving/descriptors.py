"""What tells a loader which model an export holds: a whole model's config, and an adapter's description."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from shardplan.files.paths import under
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.origins import Extended
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import scoring_head_in, tunes_whole_model
from shardplan.schemas.saved_adapter import SavedAdapter


def _set_vocab_size(config: dict[str, Any], model: PreTrainedModel) -> None:
    """Writes the model's vocabulary size into the section of `config` that describes its text model."""
    text_config = model.config.get_text_config()
    section = next((config[key] for key in config if getattr(model.config, key, None) is text_config), None) or config
    section["vocab_size"] = text_config.vocab_size


def _is_extended(plan: Plan) -> bool:
    """Whether the plan's vocabulary may be larger than its config's. A random model's origins do not tell."""
    if plan.model.init == "random":
        return plan.tokenizer_request is not None
    return any(isinstance(each.origin, Extended) for each in plan.layout.parameters)


def write_config(plan: Plan, model: PreTrainedModel, folder: Path, classifier: str | None) -> None:
    """`classifier` is the class to name in place of the language model's."""
    config = json.loads(plan.model.config)
    if _is_extended(plan):
        _set_vocab_size(config, model)
    dtype = str(TORCH_DTYPES[plan.dtypes.compute]).removeprefix("torch.")
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section.pop("quantization_config", None)
        for key in {"dtype", "torch_dtype"} & section.keys():
            section[key] = dtype
    config["dtype"] = dtype
    config["architectures"] = [classifier or plan.model.architecture]
    if classifier and (head := scoring_head_in(plan.adapters)):
        config.pop("num_labels", None)
        config["id2label"] = {index: f"LABEL_{index}" for index in range(head.out_features)}
        config["label2id"] = {label: index for index, label in config["id2label"].items()}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def describe_adapter(plan: Plan, plan_folder: Path, export: Path) -> SavedAdapter:
    source = plan.model.source
    if tunes_whole_model(plan.adapters):  # the scoring head belongs on the trained model
        source = FolderSource(path=str(export), has_weights=True)
    elif isinstance(source, FolderSource):
        source = FolderSource(**source.fields_except("path"), path=str(under(plan_folder, source.path).resolve()))
    return SavedAdapter(
        source=source,
        architecture=plan.model.architecture,
        remote_code=plan.model.remote_code,
        own_module=plan.model.own_module,
        precision=plan.dtypes.compute,
        adapters=plan.adapters,
        vocab_size=plan.model.vocab_size if _is_extended(plan) else None,
    )
