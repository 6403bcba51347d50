"""The optional packages that a job needs, and a node's memory."""

import os
from collections.abc import Iterator
from importlib.util import find_spec

from shardplan.checking.preflight.findings import Findings, Unchecked
from shardplan.compiler.wording import gib
from shardplan.files.host_memory import total_host_bytes
from shardplan.schemas import codes
from shardplan.schemas.base import GIB
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.objectives import Diffusion
from shardplan.schemas.optimizers import AdamW8bit
from shardplan.schemas.plan import Plan


def _optional_modules(plan: Plan) -> Iterator[tuple[str, str, str]]:
    """Each with the key that asks for it, and the extra that installs it."""
    for tracker in ("tensorboard", "wandb", "mlflow"):
        if getattr(plan.training, tracker):
            yield tracker, f"train.{tracker}", tracker
    if any(each.unpacked for each in plan.layout.parameters):
        yield "bitsandbytes", "adapter", "qlora"
    elif isinstance(plan.training.optimizer, AdamW8bit):
        yield "bitsandbytes", "train.optimizer.name", "8bit"
    if plan.fp8_layers:
        yield "torchao", "precision", "fp8"
    if isinstance(plan.objective, Diffusion):
        yield from ((module, "model.source", "diffusion") for module in ("diffusers", "PIL"))


def _fla_findings(plan: Plan) -> Findings:
    """No error for a run, which decides on the real device whether the fallback fits."""
    for fallback in plan.device_checks.fallbacks:
        if fallback.kernel == "fla" and find_spec("fla") is None:
            needed, has = plan.memory.needed_bytes + fallback.extra_bytes, plan.cluster.memory_bytes
            if has is not None and needed > has:
                cost = f"would need {gib(needed)} a device, which has {gib(has)}, so a run would stop"
            elif fallback.extra_bytes:
                cost = f"is slower, and needs {gib(fallback.extra_bytes)} more a device"
            else:
                cost = "is slower"
            message = f"the model's hybrid layers run on fla, which is not installed. Their reference code {cost}"
            hint = "pip install 'shardplan[hybrid]' where the job runs"
            yield Unchecked("the package fla", codes.EXTRA_NOT_FOUND.at("model.source", message, hint))


def package_findings(plan: Plan) -> Findings:
    yield from _fla_findings(plan)
    for module, key, extra in _optional_modules(plan):
        if find_spec(module) is None:
            message, hint = f"{key} needs {module}, which is not installed", f"pip install 'shardplan[{extra}]'"
            warning, error = (code.at(key, message, hint) for code in (codes.EXTRA_NOT_FOUND, codes.MISSING_EXTRA))
            yield Unchecked(f"the package {module}", warning, error)
        elif module == "wandb" or (module == "mlflow" and "MLFLOW_TRACKING_URI" in os.environ):
            yield Unchecked(f"that {module} can reach its server")


def host_memory_findings(plan: Plan) -> Iterator[Diagnostic]:
    has = total_host_bytes()
    hint = f"set cluster.host_memory_gib: {has / GIB:.0f}, and `shardplan check` will look for a change that fits"
    if plan.least_host_bytes > has:
        message = f"a node needs at least {gib(plan.least_host_bytes)} of host memory, and this one has {gib(has)}"
        yield codes.HOST_DOES_NOT_FIT.at("cluster", message, hint)
    elif plan.host_bytes > has:
        need = f"examples of {plan.training.max_length} tokens would need {gib(plan.host_bytes)} of host memory"
        yield codes.HOST_MAY_NOT_FIT.at("cluster", f"{need}, and this node has {gib(has)}", hint)
