"""Builds the model on the meta device, and finds the files of its source."""

from pathlib import Path

import accelerate
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from shardplan.files.model_files import fetch_files, load_config
from shardplan.runtime.compat.transformers import build_on_meta
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.graph.sources import Source
from shardplan.schemas.plan import Plan


def build_remote(source: Source, base: Path, dtype: torch.dtype) -> PreTrainedModel:
    """Runs the repository's code. Buffers are built for real, since such code seldom says how to refill them."""
    config = AutoConfig.from_pretrained(fetch_files(source, base, ("config.json", "*.py")), trust_remote_code=True)
    with accelerate.init_empty_weights(include_buffers=False):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, trust_remote_code=True, dtype=dtype)
    model.tie_weights()
    return model


def build_model(plan: Plan, base: Path) -> PreTrainedModel:
    dtype = TORCH_DTYPES[plan.precision]
    if plan.model.remote_code:
        return build_remote(plan.model.source, base, dtype)
    return build_on_meta(getattr(transformers, plan.model.architecture), load_config(plan.model.config), dtype)
