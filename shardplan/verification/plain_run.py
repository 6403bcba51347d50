"""The reference run: stock transformers in one process, an example at a time, with eager attention and experts."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from shardplan.data.examples import Example
from shardplan.data.preferences import Preference
from shardplan.runtime.adapters import attach_trained
from shardplan.runtime.adapters.scheme import Tensors
from shardplan.runtime.fp8 import multiply_in_fp8
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.objectives import WithReference
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.training import PlannedRouterLoss
from shardplan.verification.diffusion_case import load_unet
from shardplan.verification.objectives import ObjectiveCase
from shardplan.verification.preference_case import plain_log_probs, with_references
from shardplan.verification.trace import NORM_TYPES, Trace


def _language_model(plan: Plan, folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    loader = getattr(transformers, "AutoModelForCausalLM" if plan.model.remote_code else plan.model.architecture)
    model: PreTrainedModel = loader.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        trust_remote_code=plan.model.remote_code,
    )
    return model


def _load(plan: Plan, folder: Path, adapter_weights: Tensors, is_rounded: bool) -> Any:
    dtype = TORCH_DTYPES[plan.dtypes.compute] if is_rounded else torch.float32
    is_unet = isinstance(plan.model.family, DiffusionUNet)
    model = load_unet(folder, dtype) if is_unet else _language_model(plan, folder, dtype)
    if is_rounded:
        multiply_in_fp8(map(model.get_submodule, plan.fp8_layers), emulate=True)
    attach_trained(model, plan.adapters, adapter_weights)
    for planned in plan.layout.parameters:
        model.get_parameter(planned.name).requires_grad_(planned.trainable)
    model.train()
    return model


def _router_loss(
    model: PreTrainedModel, examples: Sequence[Example | Preference], settings: PlannedRouterLoss
) -> torch.Tensor:
    terms = []
    size = settings.batch_size or len(examples)
    for start in range(0, len(examples), size):
        groups = (each.sequences if isinstance(each, Preference) else [each] for each in examples[start : start + size])
        rows = [torch.tensor(sequence.input_ids) for group in groups for sequence in group]
        ids = pad_sequence(rows, batch_first=True)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        terms.append(model(input_ids=ids, attention_mask=mask, use_cache=False, output_router_logits=True).aux_loss)
    return settings.coefficient * torch.stack(terms).mean()


def run_plain(
    plan: Plan, folder: Path, case: ObjectiveCase, adapter_weights: Tensors, is_rounded: bool = False
) -> Trace:
    """In fp32, or with `is_rounded` as the stock model computes in the plan's precision."""
    model = _load(plan, folder, adapter_weights, is_rounded)
    training = plan.training
    trained = {each.name: model.get_parameter(each.name) for each in plan.layout.parameters if each.trainable}
    optimizer = torch.optim.SGD(trained.values(), lr=training.optimizer.lr or 0)
    trace = Trace(start={name: each.detach().clone() for name, each in trained.items()})
    steps = case.steps
    if isinstance(plan.objective, WithReference):
        steps = with_references(steps, partial(plain_log_probs, model))
    for batch in steps:
        loss = torch.stack(case.plain_losses(model, batch)).sum() / batch.label_count
        if training.router_loss:
            loss = loss + _router_loss(model, batch.fetch(range(len(batch.lengths))), training.router_loss)
        loss.backward()
        gradients = {name: each.grad.clone() for name, each in trained.items() if each.grad is not None}
        flat = torch.cat([gradient.flatten() for gradient in gradients.values()]).double()
        trace.gradients.append(gradients)
        trace.numbers.append({"loss": loss.item(), **{f"{p}-norm": flat.norm(float(p)).item() for p in NORM_TYPES}})
        norm = flat.norm(float(training.clip.norm_type)).float()
        nn.utils.clip_grads_with_norm_(trained.values(), training.clip.max_norm, norm)
        optimizer.step()
        optimizer.zero_grad()
    trace.end = {name: each.detach() for name, each in trained.items()}
    return trace
