"""Checks what a run needs beyond a valid plan, before torch is imported."""

import os
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

from shardplan.data.check import absent_data
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError
from shardplan.schemas.plan import Plan


def _missing_keys(plan: Plan, keys: Collection[str]) -> list[Diagnostic]:
    examples = {"data": "data: {path: train.jsonl}", "output": "output: runs/demo"}
    return [
        codes.NOT_RUNNABLE.at(
            key, f"a run needs {key}, and the spec has none", f"add {examples[key]}, then compile again"
        )
        for key in keys
        if getattr(plan, key) is None
    ]


def require_data(plan: Plan, plan_folder: Path, also: Collection[str] = ()) -> None:
    """Raises unless the plan has data that is on this machine, and the keys `also`. Weights are not needed."""
    errors = _missing_keys(plan, ("data", *also))
    if plan.data:
        errors += absent_data(plan.data, plan_folder, codes.BAD_DATA)
    if errors:
        raise ShardplanError(*errors)


def missing_from_plan(plan: Plan) -> list[Diagnostic]:
    """The errors that would stop a run of this plan on any machine."""
    errors = _missing_keys(plan, ("data", "output"))
    if plan.model.init == "pretrained" and not plan.model.source.has_weights:
        hint = "name a source with weights, or set model.init: random"
        errors.append(codes.NOT_RUNNABLE.at("model.source", "the model's source has no safetensors weights", hint))
    if plan.model.own_module:
        message = f"the plan was compiled from a {plan.model.architecture} that only its own script can build"
        errors.append(codes.NOT_RUNNABLE.at("", message, "start that script with torchrun"))
    return errors


def require_runnable(plan: Plan, plan_folder: Path) -> None:
    """Raises if the plan is incomplete, or if this machine lacks a package or the data."""
    errors = missing_from_plan(plan)
    if plan.training.tensorboard and not find_spec("tensorboard"):
        hint = "pip install tensorboard"
        errors.append(codes.NOT_RUNNABLE.at("train.tensorboard", "TensorBoard is not installed", hint))
    if plan.data and os.environ.get("RANK", "0") == "0":  # no other rank reads it
        errors += absent_data(plan.data, plan_folder, codes.BAD_DATA)
    if errors:
        raise ShardplanError(*errors)
