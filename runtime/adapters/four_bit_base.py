"""Loads a checkpoint in bitsandbytes' 4 bits as a plain model, with the values that training read from it."""

from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from shardplan.files.four_bit_headers import METHOD
from shardplan.files.model_files import INDEX_FILE, SINGLE_FILE
from shardplan.files.weight_headers import weight_file_names
from shardplan.runtime.compat.transformers import build_on_meta, find_recipes
from shardplan.runtime.tensors import parameters_by_name
from shardplan.runtime.weights.files import WeightFiles
from shardplan.runtime.weights.pretrained import transposed_keys
from shardplan.schemas.graph import Quantization

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those options of `from_pretrained` that say where the files are."""
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def _folder(place: Path | str, options: dict[str, Any]) -> Path:
    if Path(place).is_dir():
        return Path(place)
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(str(place), allow_patterns=["model*.safetensors", INDEX_FILE], **hub_options(options))
    )


def load_dequantized(
    model_class: type[PreTrainedModel], config: PreTrainedConfig, place: Path | str, options: dict[str, Any]
) -> PreTrainedModel:
    """transformers would keep bitsandbytes' layers, and cannot load experts that are stored in 4 bits."""
    folder = _folder(place, options)
    files = WeightFiles([folder / name for name in weight_file_names(folder, SINGLE_FILE)], Quantization(method=METHOD))
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    skeleton = build_on_meta(model_class, deepcopy(config), torch.float32)
    files.transposed = transposed_keys(skeleton, find_recipes(skeleton, files.keys(), parameters_by_name(skeleton)))
    dtype = options["dtype"] if isinstance(options["dtype"], torch.dtype) else torch.float32
    keys = files.keys()
    state = {key: files.read(key).to(dtype).contiguous() if key in files.scales else files.read(key) for key in keys}
    others = {name: value for name, value in options.items() if name not in _HUB_OPTIONS}
    model: PreTrainedModel = model_class.from_pretrained(None, config=config, state_dict=state, **others)
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(place, **hub_options(options))
    return model
