"""The steps that apply a plan to a model, in order. They make no choices of their own: each reads the plan."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, assert_never, overload

from torch import nn

from shardplan.runtime.activation_checkpointing import apply_checkpointing
from shardplan.runtime.adapters import attach_adapters
from shardplan.runtime.adapters.lora_fused import fuse_lora
from shardplan.runtime.adapters.quantized_linear import split_quantized_linears
from shardplan.runtime.adapters.start import adapter_starts
from shardplan.runtime.building.language_model import planned_language_model
from shardplan.runtime.building.own_module import take_module
from shardplan.runtime.building.unet import planned_unet
from shardplan.runtime.compat.hybrid_layers import unfuse_mixers
from shardplan.runtime.compat.transformers import mark_fsdp_managed
from shardplan.runtime.conformance import require_placements, require_structure
from shardplan.runtime.fp8 import multiply_in_fp8
from shardplan.runtime.grouped_experts import group_experts
from shardplan.runtime.parallel.experts import apply_expert_dispatch
from shardplan.runtime.parallel.fsdp import apply_units
from shardplan.runtime.parallel.own_loops import refuse_own_loops
from shardplan.runtime.parallel.prefetch import prefetch_around_experts
from shardplan.runtime.parallel.ranks import Ranks, join_ranks
from shardplan.runtime.parallel.stages import Stage, stand_ins_for
from shardplan.runtime.parallel.tensor import apply_tensor_styles
from shardplan.runtime.precision import prepare_parameters
from shardplan.runtime.sharded import AnyModule, LocalStage, ShardedModel
from shardplan.runtime.torch_compile import apply_compile
from shardplan.runtime.weights.base_digest import identify_base_weights
from shardplan.runtime.weights.loading import ReadBase, fill_parameters, starting_shards
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.families import DiffusionUNet, LanguageModel, OwnModule
from shardplan.schemas.plan import Plan


def planned_model(plan: Plan, plan_folder: Path) -> tuple[nn.Module, ReadBase]:
    """The base model on the meta device, and a reader of its weights."""
    match plan.model.family:
        case LanguageModel():
            return planned_language_model(plan, plan_folder)
        case DiffusionUNet():
            return planned_unet(plan, plan_folder)
        case OwnModule():
            message = f"the plan was compiled from a {plan.model.architecture} that only its own script can build"
            raise ShardplanError(codes.NOT_RUNNABLE.at("", message, "pass it, as in apply_plan(plan, module=...)"))
        case _:
            assert_never(plan.model.family)


def adapt(model: Any, plan: Plan) -> None:
    """Gives a model on the meta device the modules and the weights that the plan lists."""
    group_experts(model, plan.layout.grouped_experts, plan.forward.expert_matmul, plan.forward.expert_rows)
    unfuse_mixers(model)
    attach_adapters(model, plan.adapters)
    split_quantized_linears(model, plan.layout)
    require_structure(model, plan.layout)


def parallelize(model: Any, plan: Plan, ranks: Ranks, run_tokens: int) -> dict[int, LocalStage]:
    """Adapts and shards a model whose weights are on the meta device. Returns this rank's stages."""
    layout, pipeline = plan.layout, plan.layout.pipeline
    stand_ins = stand_ins_for(model, pipeline, ranks.device) if pipeline else {}
    multiply_in_fp8(map(model.get_submodule, plan.fp8_layers), emulate=ranks.device.type == "cpu")
    # Adapters are attached before FSDP wraps the model, or nothing would reduce their gradients.
    adapt(model, plan)

    prepare_parameters(model, layout)
    apply_tensor_styles(model, layout, ranks)
    apply_expert_dispatch(model, layout, ranks)
    fuse_lora(model, plan.forward.fused_lora)
    apply_compile(model, layout, run_tokens)
    apply_checkpointing(model, layout)
    stages = {}
    for index in layout.local_stages(ranks.coordinates):
        stage = Stage(model, pipeline, index, stand_ins) if pipeline else None
        stages[index] = LocalStage(stage, apply_units(model, plan, ranks, index, stage))
    if plan.backend.prefetches_experts:
        prefetch_around_experts(model, layout)
    mark_fsdp_managed(model)
    refuse_own_loops(model, layout.mesh)
    require_placements(model, layout, ranks)
    return stages


@overload
def apply_plan(plan: Plan, plan_folder: Path | str = ..., *, run_tokens: int = ...) -> ShardedModel: ...
@overload
def apply_plan(plan: Plan, plan_folder: Path | str = ..., *, module: AnyModule) -> ShardedModel[AnyModule]: ...
@overload
def apply_plan(
    plan: Plan, plan_folder: Path | str = ..., *, module: Callable[[], AnyModule]
) -> ShardedModel[AnyModule]: ...
def apply_plan(
    plan: Plan, plan_folder: Path | str = ".", *, module: Any = None, run_tokens: int = 0
) -> ShardedModel[Any]:
    """Builds the plan's model on this rank. Every rank must call it. The plan's relative paths start at `plan_folder`.

    `module` is what `compile_module` was given. A module is sharded in place.
    `run_tokens` is roughly how many tokens all ranks will train on. It decides whether `torch.compile` is worth it.
    """
    ranks, plan_folder = join_ranks(plan), Path(plan_folder)
    if module is None:
        model, read_base = planned_model(plan, plan_folder)
    else:
        model, read_base = take_module(module, plan, plan_folder, ranks)
    stages = parallelize(model, plan, ranks, run_tokens)
    starts = adapter_starts(model, plan, plan_folder, read_base, ranks.device)
    fill_parameters(model, plan.layout, ranks, starting_shards(plan, ranks, read_base, starts))
    return ShardedModel(model, plan, ranks, stages, identify_base_weights(plan.model, plan_folder))
