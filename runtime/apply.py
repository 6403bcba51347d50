"""The whole runtime, in order. It decides nothing: each step reads the plan."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, overload

from torch import nn

from shardplan.runtime.activation_checkpointing import apply_checkpointing
from shardplan.runtime.adapters import attach_adapters
from shardplan.runtime.adapters.lora_fused import add_lora_in_place
from shardplan.runtime.adapters.start import adapter_starts
from shardplan.runtime.building.language_model import build_model
from shardplan.runtime.building.own_module import take_module
from shardplan.runtime.building.unet import planned_unet
from shardplan.runtime.compat.transformers import keep_every_layer, mark_fsdp_managed
from shardplan.runtime.conformance import require_placements, require_structure
from shardplan.runtime.grouped_experts import group_experts
from shardplan.runtime.parallel.experts import apply_expert_dispatch
from shardplan.runtime.parallel.fsdp import apply_units
from shardplan.runtime.parallel.ranks import join_ranks
from shardplan.runtime.parallel.tensor import apply_tensor_styles
from shardplan.runtime.precision import cast_unmanaged_on_use, prepare_parameters
from shardplan.runtime.sharded import AnyModule, ShardedModel
from shardplan.runtime.torch_compile import apply_compile
from shardplan.runtime.weights.loading import ReadBase, Starts, fill_parameters, pretrained_base, random_base
from shardplan.runtime.weights.model_init import initialize_on_meta
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.forward import DenoisingLoss


def _planned_model(plan: Plan, plan_folder: Path) -> tuple[nn.Module, ReadBase]:
    if isinstance(plan.forward.loss, DenoisingLoss):
        return planned_unet(plan, plan_folder)
    if plan.model.own_module:
        message = f"the plan was compiled from a {plan.model.architecture} that only its own script can build"
        raise ShardplanError(codes.NOT_RUNNABLE.at("", message, "pass it, as in apply_plan(plan, module=...)"))
    model, seed, is_random = build_model(plan, plan_folder), plan.training.seed, plan.model.init == "random"
    keep_every_layer(model)
    initial = initialize_on_meta(model, seed, random_weights=is_random)
    return model, random_base(initial, seed) if is_random else pretrained_base(model, plan, plan_folder)


@overload
def apply_plan(
    plan: Plan, plan_folder: Path = ..., *, run_tokens: int = ..., stand_ins: Callable[[], Starts] = ...
) -> ShardedModel: ...
@overload
def apply_plan(plan: Plan, plan_folder: Path = ..., *, module: AnyModule) -> ShardedModel[AnyModule]: ...
@overload
def apply_plan(plan: Plan, plan_folder: Path = ..., *, module: Callable[[], AnyModule]) -> ShardedModel[AnyModule]: ...
def apply_plan(
    plan: Plan,
    plan_folder: Path = Path(),
    *,
    module: Any = None,
    run_tokens: int = 0,
    stand_ins: Callable[[], Starts] | None = None,
) -> ShardedModel[Any]:
    """Builds the plan's model on this rank. Every rank calls it. The plan's relative paths start at `plan_folder`.

    `module` is what `compile_module` was given. A module is sharded in place.
    `run_tokens` is about how many tokens all ranks will train on. The plan says from how many on it compiles.
    A dry run passes `stand_ins`. It is called once the model is sharded, and gives the values of the weights.
    """
    ranks, layout = join_ranks(plan), plan.layout

    # Until the last stage, all weights are on the meta device.
    model: Any
    model, read_base = (
        _planned_model(plan, plan_folder) if module is None else take_module(module, plan, plan_folder, ranks)
    )

    group_experts(model, layout.grouped_experts, plan.forward.expert_rows)

    # Adapters come before the units, or nothing would reduce their gradients.
    attach_adapters(model, plan.adapters)
    require_structure(model, layout)
    prepare_parameters(model, layout)

    apply_tensor_styles(model, layout, ranks)
    apply_expert_dispatch(model, layout, ranks)
    add_lora_in_place(model, plan.adapters)
    apply_compile(model, layout, run_tokens)
    apply_checkpointing(model, layout)
    units = apply_units(model, plan, ranks)
    mark_fsdp_managed(model)
    require_placements(model, layout, ranks)

    starts = stand_ins() if stand_ins else adapter_starts(model, plan, plan_folder, read_base, ranks.device)
    fill_parameters(model, plan, ranks, read_base, starts)
    cast_unmanaged_on_use(model, layout)
    return ShardedModel(model, plan, ranks, units)
