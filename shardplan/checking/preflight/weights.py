"""The model's files: that its config is the plan's, and that every weight file is whole."""

import json
from contextlib import suppress
from pathlib import Path

from shardplan.checking.preflight.findings import Findings, Unchecked
from shardplan.checking.preflight.pipeline import require_pipeline
from shardplan.checking.preflight.shapes import require_shapes
from shardplan.checking.runnable import no_weights
from shardplan.files.paths import under
from shardplan.files.text import read_text
from shardplan.files.weight_headers import WeightHeaders, bad_weights, main_file, weight_file_names
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.graph.sources import UNET_CONFIG, FolderSource, Source
from shardplan.schemas.names import enclosing, parent_of
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import ResolvedLora, qlora_in

_WEIGHTS = "the weights"
_OTHER_FORMATS = ("pytorch_model*.bin", "consolidated*.pth", "*.gguf", "unet/*.bin", "adapter_model.*")


def _settings_in(config: str) -> dict[str, object]:
    settings = dict(json.loads(config))
    settings.pop("transformers_version", None)
    return settings


def _settings_of(file: Path) -> dict[str, object]:
    """Empty if the file is damaged."""
    with suppress(ShardplanError, ValueError, TypeError, RecursionError):
        return _settings_in(read_text(file))
    return {}


def config_findings(plan: Plan, plan_folder: Path) -> Findings:
    model = plan.model
    if not isinstance(model.source, FolderSource) or model.own_module:
        return
    folder = under(plan_folder, model.source.path)
    config = folder / (model.config_file or (UNET_CONFIG if isinstance(model.family, DiffusionUNet) else "config.json"))
    if not config.is_file():
        return
    planned, current = _settings_in(model.config), _settings_of(config)
    # Format 1 does not say which file `model.source` named.
    others = () if model.config_file else folder.glob("*.json")
    if planned == current or planned in map(_settings_of, others):
        return
    changed = sorted(key for key in planned.keys() | current.keys() if planned.get(key, ...) != current.get(key, ...))
    what = f"its {changed[0]} has changed" if current else "it is damaged"
    message = f"{config} is not the config that was compiled: {what}"
    yield codes.PLAN_MISMATCH.at("model.source", message, "restore it, or write the lock file and the plan again")


def _folder_on_this_machine(source: Source, plan_folder: Path) -> Path:
    """For a hub model, its place in the Hugging Face cache. Asking the hub's client would take longer than `check`."""
    if isinstance(source, FolderSource):
        return under(plan_folder, source.path)
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, "--".join(("models", *source.id.split("/"))), "snapshots", source.revision)


def _absent(plan: Plan, folder: Path) -> Unchecked:
    source = plan.model.source
    if not source.has_weights:  # the compiler has warned of it
        if plan.data and (other := next((file for each in _OTHER_FORMATS for file in folder.glob(each)), None)):
            hint = "name a whole model, and save it with transformers' save_pretrained, which writes safetensors"
            raise bad_weights(f"{folder} has {other.name}, and no safetensors weights of a model", hint)
        return Unchecked(_WEIGHTS, error=no_weights())
    if not isinstance(source, FolderSource):  # a run downloads them
        return Unchecked(_WEIGHTS)
    message = f"{folder} has no weights on this machine"
    warning = codes.WEIGHTS_NOT_FOUND.at("model.source", message, "check again where the job will run")
    return Unchecked(_WEIGHTS, warning, codes.BAD_WEIGHTS.at("model.source", message, "put the model's files there"))


def _require_four_bit(qlora: ResolvedLora, headers: WeightHeaders, prefix: str) -> None:
    """That QLoRA can keep the stored values. A weight that is renamed as it loads is checked only then."""
    keys = headers.keys()
    for layer in qlora.quantized:
        name = f"{layer}.weight"
        for key in {name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")} & keys:
            shape = headers.shape(key)
            headers.require_four_bit(key, qlora.linear_packing(shape[0], shape[-1]))
    experts = {parent_of(name) for name in qlora.quantized_experts}
    for key in sorted(headers.scales) if experts else ():
        if enclosing(key, experts) and len(shape := headers.shape(key)) == 2:
            headers.require_four_bit(key, qlora.expert_packing(*shape))


def weight_findings(plan: Plan, plan_folder: Path) -> Findings:
    model = plan.model
    if model.init != "pretrained":
        return
    folder = _folder_on_this_machine(model.source, plan_folder)
    files = [folder / name for name in weight_file_names(folder, main_file(model))]
    missing = [file for file in files if not file.exists() and not file.is_symlink()]
    if missing and isinstance(model.source, FolderSource):
        others = sorted(folder.glob(f"{Path(main_file(model)).with_suffix('')}-*-of-*.safetensors"))
        if len(missing) < len(files):
            message = f"{len(missing)} of the {len(files)} weight files are missing, first {missing[0]}"
            raise bad_weights(message, "fetch them again")
        if others:
            raise bad_weights(f"{folder} has {others[0].name}, and no index that lists it", "fetch the model again")
    headers = WeightHeaders((file for file in files if file not in missing), model.quantization)
    if missing:
        yield _absent(plan, folder)
        return
    if isinstance(model.family, DiffusionUNet) and isinstance(model.source, FolderSource) and plan.data:
        require_pipeline(folder)
    if model.stored_names is None:
        yield Unchecked("the weights' shapes")
    else:
        require_shapes(plan.layout, model.stored_names, headers)
    if (qlora := qlora_in(plan.adapters)) and qlora.prequantized:
        _require_four_bit(qlora, headers, model.stored_names.prefix if model.stored_names else "")
