"""Which transformers class a config means, and whether it may be built at all."""

from collections.abc import Mapping

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from shardplan.models.inspection.shrink import depths_in
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError

MAX_LAYERS = 4096
# Building the config, or the probe, takes time and memory in proportion to these.
_MAX_COUNTS = {"vocab_size": 2**24, "num_labels": 2**20}


def unbuildable(message: str, hint: str = "check the config against the model's original") -> ShardplanError:
    return ShardplanError(codes.MODEL_UNBUILDABLE.at("model.source", message, hint))


def _require_small_counts(config: Mapping[str, object]) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            _require_small_counts(value)
        elif key in _MAX_COUNTS and isinstance(value, int) and value > _MAX_COUNTS[key]:
            raise unbuildable(f"{key}={value} is past the limit of {_MAX_COUNTS[key]}")


def needs_remote_code(config: Mapping[str, object]) -> bool:
    """Raises if neither transformers nor the repository defines the model."""
    if (layers := max(depths_in(config), default=0)) > MAX_LAYERS:
        raise unbuildable(f"{layers} layers is past the limit of {MAX_LAYERS}")
    _require_small_counts(config)
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        return False
    if "auto_map" in config:
        return True
    if model_type is None:
        raise unbuildable("the config has no model_type", "name a transformers model's config.json")
    raise unbuildable(f"transformers {transformers.__version__} does not know the model type {model_type}")


def language_model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that the weights were saved from, if it is one that predicts the next token."""
    mappings = (MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    names = [mapping[config.model_type] for mapping in mappings if config.model_type in mapping]
    classes: list[type[PreTrainedModel]] = [getattr(transformers, name) for name in names]
    if not classes:
        raise unbuildable(f"{config.model_type} is not a causal language model", "use a decoder-only model")
    saved_from = config.architectures or ()
    return max(classes, key=lambda each: (each.config_class is type(config), each.__name__ in saved_from))
