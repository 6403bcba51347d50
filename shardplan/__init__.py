"""A typed config compiler for distributed PyTorch.

Names are imported on first use, so that compiling and checking never load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardplan.api import check_file, compile_file, inspect_model, load_plan, read_spec
    from shardplan.checking.own_module import compile_module
    from shardplan.checking.report import Report
    from shardplan.checking.specs import compile_spec
    from shardplan.compiler.compile import compile_plan
    from shardplan.compiler.verifier import verify_plan
    from shardplan.runtime.adapters.loader import load_adapted
    from shardplan.runtime.apply import apply_plan
    from shardplan.runtime.parallel.grad_norm import clip_grad_norm
    from shardplan.runtime.saving.checkpoints import load_checkpoint, save_checkpoint
    from shardplan.runtime.saving.export import export_model
    from shardplan.runtime.sharded import ShardedModel
    from shardplan.schemas.diagnostic import Diagnostic, ShardplanError
    from shardplan.schemas.graph import ModelGraph, ModelLock
    from shardplan.schemas.plan import Plan
    from shardplan.schemas.runs import Progress, Results
    from shardplan.schemas.spec import Spec

_HOMES = {
    "checking.report": ("Report",),
    "checking.specs": ("compile_spec",),
    "api": ("check_file", "compile_file", "inspect_model", "load_plan", "read_spec"),
    "compiler.compile": ("compile_plan",),
    "compiler.verifier": ("verify_plan",),
    "checking.own_module": ("compile_module",),
    "runtime.adapters.loader": ("load_adapted",),
    "runtime.apply": ("apply_plan",),
    "schemas.runs": ("Progress", "Results"),
    "runtime.saving.checkpoints": ("load_checkpoint", "save_checkpoint"),
    "runtime.saving.export": ("export_model",),
    "runtime.parallel.grad_norm": ("clip_grad_norm",),
    "runtime.sharded": ("ShardedModel",),
    "schemas.diagnostic": ("Diagnostic", "ShardplanError"),
    "schemas.graph": ("ModelGraph", "ModelLock"),
    "schemas.plan": ("Plan",),
    "schemas.spec": ("Spec",),
}

__all__ = [
    "Diagnostic", "ModelGraph", "ModelLock", "Plan", "Progress", "Report", "Results", "ShardedModel", "ShardplanError",
    "Spec", "apply_plan", "check_file", "clip_grad_norm", "compile_file", "compile_module", "compile_plan",
    "compile_spec", "export_model", "inspect_model", "load_adapted", "load_checkpoint", "load_plan", "read_spec",
    "save_checkpoint", "verify_plan",
]  # fmt: skip


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
