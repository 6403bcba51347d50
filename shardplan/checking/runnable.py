"""What a plan must hold to be run, on any machine."""

from collections.abc import Collection
from pathlib import Path

from shardplan.data.check import absent_data
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError
from shardplan.schemas.plan import Plan


def missing_keys(plan: Plan, keys: Collection[str]) -> list[Diagnostic]:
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
    errors = missing_keys(plan, ("data", *also))
    if plan.data:
        errors += absent_data(plan.data, plan_folder, codes.BAD_DATA)
    if errors:
        raise ShardplanError(*errors)


def no_weights() -> Diagnostic:
    hint = "name a source with weights, or set model.init: random"
    return codes.NOT_RUNNABLE.at("model.source", "the model's source has no safetensors weights", hint)


def missing_from_plan(plan: Plan) -> list[Diagnostic]:
    errors = missing_keys(plan, ("data", "output"))
    if plan.model.own_module:
        message = f"the plan was compiled from a {plan.model.architecture} that only its own script can build"
        errors.append(codes.NOT_RUNNABLE.at("", message, "start that script with torchrun"))
    return errors
