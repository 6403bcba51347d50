"""Loads what a run exported, for any scheme."""

from pathlib import Path
from typing import Any

import transformers
from pydantic import ValidationError
from transformers import PreTrainedModel

from shardplan.runtime.adapters import attach_trained
from shardplan.runtime.adapters.saved import read_adapter_weights
from shardplan.runtime.adapters.scheme import bad_adapter
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.graph import HubSource
from shardplan.schemas.saved_adapter import OWN_CONFIG, SavedAdapter


def load_adapted(folder: Path | str, base: Path | str | None = None, **options: Any) -> PreTrainedModel:
    """The base model with the saved adapter on it, ready for inference.

    `base` names another place for the base model. `options` go to its `from_pretrained`.
    """
    file = Path(folder).expanduser() / OWN_CONFIG
    try:
        saved = SavedAdapter.model_validate_json(file.read_bytes())
    except (OSError, ValidationError) as error:
        problem = error.strerror if isinstance(error, OSError) else "it does not describe an adapter"
        raise bad_adapter(f"cannot read {file}: {problem}", "name the model folder of a run with an adapter") from None
    if any(adapter.scheme == "sdlora" for adapter in saved.adapters):
        raise bad_adapter(f"{file.parent} is for a diffusion pipeline", "use the pipeline's load_lora_weights")
    weights = {name: each for one in saved.adapters for name, each in read_adapter_weights(file.parent, one).items()}
    defaults: dict[str, Any] = {"dtype": TORCH_DTYPES[saved.precision]}
    if base is None and isinstance(saved.source, HubSource):
        defaults["revision"] = saved.source.revision
    loader = getattr(transformers, "AutoModelForCausalLM" if saved.remote_code else saved.architecture)
    model: PreTrainedModel = loader.from_pretrained(base or saved.base_model, **defaults | options)
    attach_trained(model, saved.adapters, weights)
    model.eval()
    return model
