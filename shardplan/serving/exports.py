"""Finds what to serve in a run's folder, an export or an adapter's folder: a model, and perhaps an adapter on it."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardplan.compiler.serving.adapters import features_of_modules, served_adapter
from shardplan.files.paths import under
from shardplan.files.text import error_in, read_text
from shardplan.schemas import codes
from shardplan.schemas.codes import serving as serving_codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.sources import HubSource, Source
from shardplan.schemas.saved_adapter import OWN_CONFIG, PEFT_CONFIG, PEFT_WEIGHTS, SavedAdapter
from shardplan.schemas.serving.adapter import AdapterFeature, ServedAdapter
from shardplan.schemas.serving.shape import ServingShape
from shardplan.serving.config_reader import ConfigReader, as_list, as_mapping, as_size
from shardplan.serving.shapes import load_model
from shardplan.serving.writer import NamedAdapter

_EXPORT = "model"
_HEADS = ("score", "classifier")
# peft's settings that make the result differ from the base model plus B A, and its initialisers that do not.
_VARIANTS = (
    "alora_invocation_tokens",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
_PLAIN_INITIALIZERS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "lora_ga")


@dataclass(frozen=True)
class ServedModel:
    source: Source
    shape: ServingShape
    adapter: NamedAdapter | None = None


def _has(folder: Path, *names: str) -> bool:
    with suppress(OSError, ValueError):  # a name that cannot be a path may still be a hub id
        return any((folder / name).is_file() for name in names)
    return False


def _bad_adapter(file: Path, problem: str) -> ShardplanError:
    return error_in(file, codes.INVALID_VALUE, f"{file} {problem}", "name the folder of a saved adapter")


def _peft_config(file: Path) -> ConfigReader:
    try:
        config = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise _bad_adapter(file, f"is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise _bad_adapter(file, "is not a JSON object")
    return ConfigReader(config)


def _has_mixed_scales(config: ConfigReader, rank: int) -> bool:
    ranks, alphas = as_mapping(config.get("rank_pattern")), as_mapping(config.get("alpha_pattern"))
    power = 0.5 if config.get("use_rslora") else 1

    def scale(pattern: str | None) -> float | None:
        alpha = alphas.get(pattern or "", config.get("lora_alpha"))
        size = as_size(ranks.get(pattern or "")) or rank
        return float(f"{alpha / size**power:.6g}") if isinstance(alpha, int | float) and abs(alpha) < 2**63 else None

    return len({scale(pattern) for pattern in (None, *ranks, *alphas)}) > 1


def _stored_features(names: Collection[str]) -> Iterator[AdapterFeature]:
    """From the names of the tensors, which show what the config's patterns matched."""
    yield from features_of_modules({name.partition(".lora_")[0] for name in names if ".lora_" in name})
    for name in names:
        if name.endswith("trainable_tokens_delta"):
            yield "token_rows"
        elif name.rpartition(".")[0].rpartition(".")[2] in _HEADS:
            yield "scoring_head"
        elif ".lora_" not in name and not re.search(r"(embed_tokens|lm_head)\.base_layer\.weight$", name):
            yield "base_weights"


def _peft_adapter(folder: Path, config: ConfigReader) -> ServedAdapter:
    method = str(config.get("peft_type") or "lora").lower()
    if method != "lora":
        return ServedAdapter(method=method, can_merge=method == "ia3")
    if (rank := as_size(config.get("r"))) is None:
        raise _bad_adapter(folder / PEFT_CONFIG, "has no positive rank r")
    ranks = {rank, *filter(None, map(as_size, as_mapping(config.get("rank_pattern")).values()))}
    saved = [str(name) for name in as_list(config.get("modules_to_save"))]
    initializer = str(config.get("init_lora_weights") or False).lower()
    flags: dict[AdapterFeature, object] = {
        "dora": config.get("use_dora"),
        "bias": config.get("lora_bias"),
        "base_weights": config.get("bias") not in (None, "none") or any(name not in _HEADS for name in saved),
        "token_rows": config.get("trainable_token_indices"),
        "rslora": config.get("use_rslora"),
        "mixed_ranks": len(ranks) > 1,
        "mixed_scales": _has_mixed_scales(config, rank),
        "variant": any(config.get(key) for key in _VARIANTS) or initializer not in _PLAIN_INITIALIZERS,
    }
    features = [feature for feature, is_used in flags.items() if is_used]
    labels = 1
    if _has(folder, PEFT_WEIGHTS):
        from shardplan.files.weight_headers import read_header  # which imports safetensors

        tensors = read_header(folder / PEFT_WEIGHTS)
        features += _stored_features(tensors)
        heads = (each.shape for name, each in tensors.items() if name.endswith(tuple(f"{h}.weight" for h in _HEADS)))
        labels = max((shape[0] for shape in heads if shape), default=1) or 1
    else:
        targets = (*as_list(config.get("target_modules")), *as_list(config.get("target_parameters")))
        features += features_of_modules([f".{target}" for target in targets])
        features += ["scoring_head"] if any(name in _HEADS for name in saved) else []
    return ServedAdapter(rank=max(ranks), features=tuple(dict.fromkeys(features)), labels=labels)


def _read_adapter(folder: Path) -> tuple[ServedAdapter, str, str | None]:
    """The adapter, and the model and revision that it was trained on."""
    if _has(folder, OWN_CONFIG):
        from shardplan.files.formats import parse_record  # which imports the plan's records

        saved = parse_record(folder / OWN_CONFIG, read_text(folder / OWN_CONFIG), SavedAdapter)
        if saved is None or not saved.adapters:
            raise _bad_adapter(folder / OWN_CONFIG, "is damaged")
        revision = saved.source.revision if isinstance(saved.source, HubSource) else None
        return served_adapter(saved.adapters), saved.base_model, revision
    config = _peft_config(folder / PEFT_CONFIG)
    revision = str(config.get("revision") or "") or None
    return _peft_adapter(folder, config), str(config.get("base_model_name_or_path") or ""), revision


def _require_same_sizes(folder: Path, shape: ServingShape, base: str) -> None:
    if not _has(folder, PEFT_WEIGHTS):
        return
    from shardplan.files.weight_headers import read_header

    for name, tensor in read_header(folder / PEFT_WEIGHTS).items():
        if len(tensor.shape) != 2 or "tower" in features_of_modules([name]):
            continue
        if re.search(r"\.(self_attn\.(q|k|v|qkv)|mlp\.(gate|up|gate_up))_proj\.lora_A\.", name):
            what, found, wanted = "hidden size", tensor.shape[1], shape.hidden_size
        elif re.search(r"\.(self_attn\.o|mlp\.down)_proj\.lora_B\.", name):
            what, found, wanted = "hidden size", tensor.shape[0], shape.hidden_size
        elif name.endswith("embed_tokens.lora_embedding_A"):
            what, found, wanted = "vocabulary", tensor.shape[1], shape.vocab_size
        elif re.search(r"lm_head\.lora_B\.|(embed_tokens|lm_head)\.base_layer\.weight$", name):
            what, found, wanted = "vocabulary", tensor.shape[0], shape.vocab_size
        else:
            continue
        if wanted and found != wanted:
            message = f"the adapter in {folder} was trained on a {what} of {found}, and {base} has {wanted}"
            hint = "name the model that it was trained on with --base-model, or serve a merged model"
            raise ShardplanError(serving_codes.ADAPTER_NOT_SERVED.at("", message, hint))


def _name_for(folder: Path) -> str:
    """The folder's name, or for an export its run's."""
    place = folder.resolve()
    name = place.parent.name if place.name == _EXPORT else place.name
    return re.sub(r"[^\w.-]+", "-", name).strip("-") or "adapter"


def load_served(source: str, revision: str | None = None, base_model: str | None = None) -> ServedModel:
    """`base_model` replaces the model that an adapter names. A merged export is a whole model, and has no adapter."""
    folder = under(Path(), source)
    described = ("config.json", OWN_CONFIG, PEFT_CONFIG)
    if folder.name in (OWN_CONFIG, PEFT_CONFIG):
        folder = folder.parent
    elif not _has(folder, *described) and _has(folder / _EXPORT, *described):
        folder, source = folder / _EXPORT, str(folder / _EXPORT)
    elif not _has(folder, *described) and _has(folder, "metrics.jsonl"):
        hint = "let it finish, or export a checkpoint with `shardplan export`"
        raise ShardplanError(codes.MODEL_NOT_FOUND.at("", f"the run in {source} has no export yet", hint))
    if not _has(folder, OWN_CONFIG, PEFT_CONFIG):
        if base_model is not None:
            message = f"{source} is not an adapter's folder, so it has no base model"
            raise ShardplanError(codes.MODEL_NOT_FOUND.at("", message, "leave --base-model out"))
        return ServedModel(*load_model(source, Path(), revision))
    adapter, trained_on, trained_revision = _read_adapter(folder)
    hint = "name the model that it was trained on with --base-model"
    if not (base_model or trained_on):
        raise ShardplanError(codes.MODEL_NOT_FOUND.at("", f"the adapter in {folder} names no base model", hint))
    revision = revision or (None if base_model else trained_revision)
    try:
        found, shape = load_model(base_model or trained_on, Path(), revision)
    except ShardplanError as error:
        reworded = (each.reworded(f"the adapter's base model: {each.message}", hint) for each in error.diagnostics)
        raise ShardplanError(*reworded) from None
    _require_same_sizes(folder, shape, base_model or trained_on)
    return ServedModel(found, shape, NamedAdapter(_name_for(folder), str(folder), adapter))
