"""Builds a model to record its graph. This is the part of `check` and `compile` that needs torch."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from shardplan.compiler.passes.kernels import ways_to_run
from shardplan.data.examples import Example
from shardplan.files.model_files import load_config
from shardplan.models.four_bit import four_bit_quantization
from shardplan.models.inspection.architecture import language_model_class, needs_remote_code, unbuildable
from shardplan.models.inspection.diffusion import record_unet, require_text_to_image
from shardplan.models.inspection.probe import FastPaths, Rows, take_probe
from shardplan.models.inspection.structure import find_quantization, record_structure
from shardplan.models.sources import ModelFiles, parse_config
from shardplan.models.tracing.activations import record_activations
from shardplan.runtime.building.language_model import build_remote
from shardplan.runtime.building.unet import build_unet, diffusers
from shardplan.runtime.compat.transformers import build_on_meta, stays_fp32
from shardplan.runtime.parallel.context import ContextGroup
from shardplan.runtime.quiet import quietly
from shardplan.runtime.weights.random_init import seeded
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError, in_brief
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.plan.forward import Forward
from shardplan.training.objectives.sft import SftObjective
from shardplan.training.router_loss import balancing_loss, routing_totals


def _backward(model: PreTrainedModel, settings: Forward, rows: Rows, context: ContextGroup | None) -> None:
    objective = SftObjective(model, settings, context)
    batches = [[row] for row in rows] if settings.batching == "single" else [rows]
    for batch in batches:
        with objective(objective.collate([Example(row, row) for row in batch], model.device)) as losses:
            losses.summed.backward()


def _router_loss(router_logits: Sequence[torch.Tensor], top_k: int) -> torch.Tensor:
    is_real = torch.ones(router_logits[0].shape[:-1].numel())
    return balancing_loss(routing_totals(router_logits, is_real, top_k), top_k, sum_over_ranks=lambda _: None)


def build_for_inspection(files: ModelFiles, base: Path, trust_remote_code: bool) -> PreTrainedModel:
    is_remote = needs_remote_code(parse_config(files.config))
    if is_remote and not trust_remote_code:
        message = "the model is defined by Python files in its repository, and nothing allows them to run"
        hint = "read them, then set model.trust_remote_code: true (--trust-remote-code for `inspect`)"
        raise ShardplanError(codes.REMOTE_CODE.at("model.source", message, hint))
    if is_remote:
        return build_remote(files.source, base, torch.bfloat16)
    config = load_config(files.config)
    return build_on_meta(language_model_class(config), config, torch.bfloat16)


def _inspect_unet(files: ModelFiles) -> ModelGraph:
    config = parse_config(files.config)
    require_text_to_image(config)
    diffusers()
    with torch.device("meta"):
        return record_unet(build_unet(config), files.config)


def inspect_files(files: ModelFiles, base: Path, trust_remote_code: bool, traces: bool = True) -> ModelGraph:
    # Building layers uses random numbers, and the caller's must not depend on whether the graph was cached.
    with quietly(), seeded(0):
        try:
            if {"_class_name", "_diffusers_version"} <= parse_config(files.config).keys():
                return _inspect_unet(files)
            model = build_for_inspection(files, base, trust_remote_code)
            graph = record_structure(model, files.config, partial(stays_fp32, model))
            quantization = four_bit_quantization(model, files)
            quantization = quantization or find_quantization(files.config, files.quantization_config)
        except ShardplanError:
            raise
        except Exception as error:  # a model's own code may raise anything
            cause = in_brief(error)
            raise unbuildable(f"transformers cannot build the model: {type(error).__name__}: {cause}") from None
        probe = take_probe(model, graph, FastPaths(_backward, _router_loss))
        probed = ModelGraph(
            **graph.fields_except("probe", "quantization", "remote_code"),
            probe=probe,
            quantization=quantization,
            remote_code=model.is_custom_code(),
        )
        activations = record_activations(model, probed, ways_to_run(probed)) if traces else None
        return ModelGraph(**probed.fields_except("activations"), activations=activations)
