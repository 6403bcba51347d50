"""Builds a transformers language model on the meta device."""

import re
from collections.abc import Mapping
from pathlib import Path

import accelerate
import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from shardplan.files.model_files import fetch_files, load_config
from shardplan.runtime.compat.transformers import build_on_meta, keep_every_layer
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.runtime.weights.loading import ReadBase, random_base
from shardplan.runtime.weights.model_init import Initial, initialize_on_meta
from shardplan.runtime.weights.pretrained import pretrained_base
from shardplan.schemas.graph.sources import Source
from shardplan.schemas.objectives import OnPreferences
from shardplan.schemas.plan import Plan

DROPOUT = re.compile(r".*(dropout|pdrop|layerdrop|drop_path).*")
"""The keys of a config that set a rate of dropout."""


def _with_vocabulary(config: PreTrainedConfig, vocab_size: int) -> PreTrainedConfig:
    """Extends the config's vocabulary in place, if it is smaller."""
    text_config = config.get_text_config()
    if getattr(text_config, "vocab_size", vocab_size) < vocab_size:
        text_config.vocab_size = vocab_size
    return config


def _turn_off_dropout(config: PreTrainedConfig) -> None:
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            _turn_off_dropout(value)
        elif isinstance(value, float) and DROPOUT.fullmatch(key):
            vars(config)[key] = 0.0


def _as_planned(config: PreTrainedConfig, plan: Plan | None) -> PreTrainedConfig:
    if plan is None:
        return config
    if isinstance(plan.objective, OnPreferences):  # its noise would count as a difference between two answers
        _turn_off_dropout(config)
    return _with_vocabulary(config, plan.model.vocab_size)


def build_remote(source: Source, base: Path, dtype: torch.dtype, plan: Plan | None = None) -> PreTrainedModel:
    """Runs the repository's code. Buffers are built for real, since such code seldom says how to refill them."""
    config = AutoConfig.from_pretrained(fetch_files(source, base, ("config.json", "*.py")), trust_remote_code=True)
    config = _as_planned(config, plan)
    with accelerate.init_empty_weights(include_buffers=False):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, trust_remote_code=True, dtype=dtype)
    model.tie_weights()
    return model


def build_language_model(plan: Plan, plan_folder: Path) -> tuple[PreTrainedModel, Mapping[str, Initial | None]]:
    """The model with real buffers and its weights on the meta device. Under `init: random`, also their initialisers."""
    dtype = TORCH_DTYPES[plan.dtypes.compute]
    if plan.model.remote_code:
        model = build_remote(plan.model.source, plan_folder, dtype, plan)
    else:
        config = _as_planned(load_config(plan.model.config), plan)
        model = build_on_meta(getattr(transformers, plan.model.architecture), config, dtype)
    keep_every_layer(model)
    return model, initialize_on_meta(model, plan.training.seed, random_weights=plan.model.init == "random")


def planned_language_model(plan: Plan, plan_folder: Path) -> tuple[nn.Module, ReadBase]:
    model, initial = build_language_model(plan, plan_folder)
    if plan.model.init == "random":
        return model, random_base(initial, plan.training.seed)
    return model, pretrained_base(model, plan, plan_folder)
