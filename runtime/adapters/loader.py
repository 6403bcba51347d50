"""Loads what a run exported, for any scheme."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from shardplan.files.formats import parse_record
from shardplan.files.four_bit_headers import four_bit_settings
from shardplan.files.paths import under
from shardplan.runtime.adapters import attach_trained
from shardplan.runtime.adapters.four_bit_base import hub_options, load_dequantized
from shardplan.runtime.adapters.saved import read_adapter_weights
from shardplan.runtime.adapters.scheme import Tensors, bad_adapter
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.graph.sources import HubSource
from shardplan.schemas.plan.adapters import qlora_in
from shardplan.schemas.saved_adapter import OWN_CONFIG, SavedAdapter


def _description(file: Path) -> SavedAdapter:
    hint = "name the model folder of a run with an adapter"
    try:
        saved = parse_record(file, file.read_bytes(), SavedAdapter)
    except OSError as error:
        raise bad_adapter(f"cannot read {file}: {error.strerror}", hint) from None
    if saved is None:
        raise bad_adapter(f"cannot read {file}: it does not describe an adapter", hint)
    return saved


def _base_model(saved: SavedAdapter, place: Path | str | None, options: dict[str, Any]) -> Any:
    if saved.own_module or any(adapter.scheme == "sdlora" for adapter in saved.adapters):
        message = f"the adapter is for a {saved.architecture}, which shardplan does not load"
        raise bad_adapter(message, "pass it, as in load_adapted(folder, base=module)")
    defaults: dict[str, Any] = {"dtype": TORCH_DTYPES[saved.precision]}
    if place is None and isinstance(saved.source, HubSource):
        defaults["revision"] = saved.source.revision
    loader = getattr(transformers, "AutoModelForCausalLM" if saved.remote_code else saved.architecture)
    # A base in 4 bits that the caller picks for a plain adapter is meant to stay small.
    wants_trained_values = place is None or qlora_in(saved.adapters) is not None
    place, options = place or saved.base_model, defaults | options
    if (
        wants_trained_values
        and not saved.remote_code
        and not {"config", "quantization_config", "subfolder"} & options.keys()
    ):
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False, **hub_options(options))
        if four_bit_settings(config.to_json_string()):
            return load_dequantized(loader, config, place, options)
    return loader.from_pretrained(place, **options)


@torch.no_grad()
def _extend_vocabulary(model: Any, size: int) -> None:
    """The adapter replaces the new rows, but not the new entries of a bias, which are the mean of the others."""
    stored = model.get_input_embeddings().weight.shape[0]
    if stored >= size:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
        bias[stored:] = bias[:stored].cpu().double().mean().float()


def load_adapted(folder: Path | str, base: nn.Module | Path | str | None = None, **options: Any) -> Any:
    """The base model with the saved adapter on it, ready for inference.

    `base` is the base model, which is changed in place, or another place to load it from.
    `options` go to its `from_pretrained`.
    """
    folder = under(Path(), str(folder))
    saved = _description(folder / OWN_CONFIG)
    weights: Tensors = {}
    for adapter in saved.adapters:
        weights |= read_adapter_weights(folder, adapter)
    model = base if isinstance(base, nn.Module) else _base_model(saved, base, options)
    if saved.vocab_size is not None:
        _extend_vocabulary(model, saved.vocab_size)
    attach_trained(model, saved.adapters, weights)
    return model.eval()
