"""Builds the test case for a job: the same job on a miniature of its model."""

import math
import re
from pathlib import Path
from typing import Any, Literal

from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel

from shardplan.checking.report import Report
from shardplan.compiler.compile import compile_plan
from shardplan.compiler.parallel.patterns import Names
from shardplan.files.importers.adapters import with_adapter_read
from shardplan.files.model_files import SINGLE_FILE
from shardplan.models.inspect import build_for_inspection
from shardplan.models.inspection.miniature import build_miniature
from shardplan.models.inspection.shrink import TOKENS, Size
from shardplan.models.inspection.structure import find_blocks
from shardplan.models.locks import load_lock
from shardplan.models.sources import ModelFiles
from shardplan.runtime.compat.transformers import to_disk_layout
from shardplan.runtime.quiet import quietly
from shardplan.runtime.tensors import persistent_buffers
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.graph.tokenizer import TokenizerRecord
from shardplan.schemas.mesh import Parallel
from shardplan.schemas.optimizers import Sgd
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import token_rows_in
from shardplan.schemas.plan.forward import Forward
from shardplan.schemas.plan.layout import Layout, ShardedUnit
from shardplan.schemas.precision import Precision
from shardplan.schemas.spec import Cluster, Model, Spec
from shardplan.schemas.spec.data import Data
from shardplan.schemas.spec.sharding import Sharding
from shardplan.schemas.spec.train import Clip, RouterLoss, Train
from shardplan.training.kernels.flash_versions import is_installed
from shardplan.verification.adapters import for_miniature
from shardplan.verification.diffusion_case import save_miniature_unet

MAX_LENGTH = 24
_MICRO_BATCH_TOKENS = 32
_TOKENS_PER_ROW = 8
_LOGIT_CAP = re.compile(r".*soft_?cap(ping)?")


def _stages_per_rank(plan: Plan) -> int:
    """Two show all that more would."""
    pipeline = plan.layout.pipeline
    return min(len(pipeline.stages) // plan.layout.mesh.pipeline, 2) if pipeline else 1


def _save_miniature(
    plan: Plan, plan_folder: Path, parallel: Parallel, folder: Path, is_rounded: bool
) -> PreTrainedModel:
    files = ModelFiles(source=plan.model.source, config=plan.model.config, quantization_config=None)
    original = build_for_inspection(files, plan_folder, plan.model.remote_code)
    # Caps of the usual size would never be reached.
    caps = {key: 1.0 for key, value in original.config.to_dict().items() if _LOGIT_CAP.fullmatch(key) and value}
    size = Size(
        layers=None,
        fewest_layers=parallel.pipeline * _stages_per_rank(plan) + 1,  # so that the stages are uneven
        kv_heads=math.lcm(2, parallel.tensor),
        experts=math.lcm(8, parallel.expert),
        routes_to_all=is_rounded,
    )
    try:
        miniature = build_miniature(original, size, **caps)
    except ValueError as error:
        message = f"a shrunken {plan.model.architecture} does not run: {error}"
        raise ShardplanError(codes.CANNOT_VERIFY.at("model.source", message, "try a short run instead")) from None
    # Not `save_pretrained`, which writes on the first rank alone. Ranks need not share a disk.
    miniature.config.architectures = [plan.model.architecture]
    miniature.config.save_pretrained(folder)
    tensors = to_disk_layout(miniature, dict(miniature.named_parameters()) | persistent_buffers(miniature))
    save_file({name: each.detach().contiguous().clone() for name, each in tensors.items()}, folder / SINGLE_FILE)
    return miniature


def _rules_that_remain(sharding: Sharding, miniature: nn.Module) -> Sharding:
    """Drops the sharding rules for layers that the miniature does not have."""
    parts = (*miniature.named_modules(), *miniature.named_parameters(remove_duplicate=False))
    names = Names(name for name, _ in parts)
    sections: dict[str, Any] = {
        section: tuple(rule for rule in getattr(sharding, section) if names.matching(rule.pattern))
        for section in ("units", "tensor", "expert", "dims")
    }
    ignore = tuple(filter(names.matching, sharding.ignore))
    return Sharding(**sharding.fields_except("ignore", *sections), **sections, ignore=ignore)


def _as_chosen(sharding: Sharding, plan: Plan) -> Sharding:
    """Pins the plan's resharding choices. A miniature always fits in memory, so it would get other ones."""
    units = [unit for unit in plan.layout.units if isinstance(unit, ShardedUnit)]
    keeps = not any(unit.reshard_after_forward for unit in units)
    defers = any(unit.defer_reduction for unit in units)
    pinned = ("keep_gathered", "defer_reduction", "sequence_parallel", "pipeline_schedule", "pipeline_stages")
    return Sharding(
        **sharding.fields_except(*pinned),
        keep_gathered=keeps,
        defer_reduction=defers,
        sequence_parallel=plan.layout.sequence is not None,
        pipeline_schedule="interleaved" if _stages_per_rank(plan) > 1 else "1f1b",
    )


def _with_token_rows_of(plan: Plan, lock: ModelLock) -> ModelLock:
    """A miniature has no tokenizer. If the plan trains token rows, it gets some for tokens all over its examples."""
    if token_rows_in(plan.adapters) is None:
        return lock
    record = TokenizerRecord(digest="", size=lock.graph.vocab_size, trained_ids=tuple(TOKENS[::_TOKENS_PER_ROW]))
    return ModelLock(**lock.fields_except("tokenizer"), tokenizer=record)


def _with_kernels_of(plan: Plan, case: Plan) -> Plan:
    """A miniature's narrow heads and experts would get other kernels than the model's."""
    if plan.cluster.gpu is None or case.cluster.gpu is None or plan.precision != case.precision:
        return case
    version = case.forward.flash_version if plan.forward.attention == "varlen" else None
    forward = Forward(
        **case.forward.fields_except("attention", "flash_version", "expert_matmul"),
        attention=plan.forward.attention if case.forward.attention == "varlen" else case.forward.attention,
        flash_version=version if version and is_installed(version) else None,
        expert_matmul="looped" if plan.forward.expert_matmul == "looped" else case.forward.expert_matmul,
    )
    return Plan(**case.fields_except("forward"), forward=forward)


def _checkpointing(plan: Plan) -> bool | Literal["selective"]:
    return "selective" if plan.layout.selectively_checkpointed else bool(plan.layout.checkpointed)


def _with_both_checkpointings(plan: Plan, case: Plan) -> Plan:
    """No spec asks for blocks of both kinds, which `auto` may choose."""
    if not (plan.layout.checkpointed and plan.layout.selectively_checkpointed):
        return case
    blocks = case.layout.selectively_checkpointed
    others = case.layout.fields_except("checkpointed", "selectively_checkpointed")
    layout = Layout(**others, checkpointed=blocks[:1], selectively_checkpointed=blocks[1:])
    return Plan(**case.fields_except("layout"), layout=layout)


def _compiling(spec: Spec, plan: Plan, cluster: Cluster, precision: Precision) -> bool | Literal["auto"]:
    """On a GPU, the job's own precision is compiled if a long run of it would be."""
    if cluster.device == "cpu" or precision != plan.precision:
        return spec.train.compile is True
    return True if plan.layout.compiled else spec.train.compile


def prepare_case(
    spec: Spec,
    plan: Plan,
    plan_folder: Path,
    parallel: Parallel,
    cluster: Cluster,
    folder: Path,
    precision: Precision = "fp32",
) -> Plan:
    """Writes the miniature into `folder`, where the returned plan's paths start. `plan` was compiled from `spec`."""
    is_unet = isinstance(plan.model.family, DiffusionUNet)
    with quietly():
        if is_unet:
            miniature = save_miniature_unet(plan, folder)
        else:
            miniature = _save_miniature(plan, plan_folder, parallel, folder, is_rounded=precision != "fp32")
    spec, _ = with_adapter_read(spec, plan_folder)
    blocks = 1 if is_unet else len(find_blocks(dict(miniature.named_modules())))
    case = Spec(
        model=Model(source=".", trust_remote_code=plan.model.remote_code),
        cluster=cluster,
        parallel=parallel,
        sharding=_rules_that_remain(_as_chosen(spec.sharding, plan), miniature),
        precision=precision,
        objective=spec.objective,
        adapter=tuple(for_miniature(adapter, plan, blocks) for _, adapter in spec.adapters),
        data=Data(path="unused", max_length=None if is_unet else MAX_LENGTH),
        train=Train(
            # Adam would hide a wrong scale, and turn the rounding in a zero gradient into a full step.
            optimizer=Sgd(name="sgd", lr=1.0, master_weights=plan.training.optimizer.master_weights),
            clip=Clip(max_norm=0.05, norm_type=plan.training.clip.norm_type),
            activation_checkpointing=_checkpointing(plan),
            activation_offload=bool(plan.layout.offloaded),
            compile=_compiling(spec, plan, cluster, precision),
            micro_batch_tokens=_MICRO_BATCH_TOKENS * plan.training.sequences,
            router_loss=RouterLoss(coefficient=0.5, batch_size=5) if plan.training.router_loss else None,
        ),
    )
    lock = _with_token_rows_of(plan, load_lock(case.model, folder, traces=False))  # a miniature always fits
    compiled = Report.of(compile_plan(case, lock)).unwrap()
    return _with_kernels_of(plan, _with_both_checkpointings(plan, compiled))
