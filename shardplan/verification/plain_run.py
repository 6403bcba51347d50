"""The oracle: stock transformers in one process, an example at a time, with eager attention and experts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from shardplan.data.examples import Example
from shardplan.runtime.adapters import attach_trained
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.forward import DenoisingLoss
from shardplan.schemas.plan.training import PlannedRouterLoss
from shardplan.training.objectives.diffusion import Noised
from shardplan.verification.diffusion_case import load_unet
from shardplan.verification.trace import NORM_TYPES, Tensors, Trace


def _language_model(plan: Plan, folder: Path) -> PreTrainedModel:
    loader = getattr(transformers, "AutoModelForCausalLM" if plan.model.remote_code else plan.model.architecture)
    model: PreTrainedModel = loader.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        trust_remote_code=plan.model.remote_code,
    )
    return model


def _load(plan: Plan, folder: Path, adapter_weights: Tensors) -> Any:
    model = load_unet(folder) if isinstance(plan.forward.loss, DenoisingLoss) else _language_model(plan, folder)
    attach_trained(model, plan.adapters, adapter_weights)
    for planned in plan.layout.parameters:
        model.get_parameter(planned.name).requires_grad_(planned.trainable)
    model.train()
    return model


def _summed_loss(model: nn.Module, example: Example | Noised) -> torch.Tensor:
    if isinstance(example, Noised):
        extras = {key: each[None] for key, each in example.extras.items()}
        predicted = model(example.latents[None], example.timestep, example.caption[None], added_cond_kwargs=extras)
        return mse_loss(predicted.sample[0], example.target)
    logits = model(input_ids=torch.tensor([example.input_ids]), use_cache=False).logits[0]
    if example.score is not None:
        scores, score = logits[-1], torch.tensor(example.score)
        return mse_loss(scores[0], score) if len(scores) == 1 else cross_entropy(scores, score.long())
    return cross_entropy(logits[:-1], torch.tensor(example.labels[1:]), reduction="sum")


def _router_loss(model: PreTrainedModel, examples: Sequence[Example], settings: PlannedRouterLoss) -> torch.Tensor:
    terms = []
    for start in range(0, len(examples), settings.batch_size):
        rows = [torch.tensor(example.input_ids) for example in examples[start : start + settings.batch_size]]
        ids, mask = (pad_sequence(each, batch_first=True) for each in (rows, list(map(torch.ones_like, rows))))
        terms.append(model(input_ids=ids, attention_mask=mask, use_cache=False, output_router_logits=True).aux_loss)
    return settings.coefficient * torch.stack(terms).mean()


def run_plain(plan: Plan, folder: Path, steps: Sequence[Sequence[Any]], adapter_weights: Tensors) -> Trace:
    model, training = _load(plan, folder, adapter_weights), plan.training
    trained = {each.name: model.get_parameter(each.name) for each in plan.layout.parameters if each.trainable}
    optimizer = torch.optim.SGD(trained.values(), lr=training.optimizer.lr or 0)
    trace = Trace(start={name: each.detach().clone() for name, each in trained.items()})
    for examples in steps:
        labels = sum(1 if isinstance(example, Noised) else example.label_count for example in examples)
        loss = torch.stack([_summed_loss(model, example) for example in examples]).sum() / labels
        if training.router_loss:
            loss = loss + _router_loss(model, examples, training.router_loss)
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
