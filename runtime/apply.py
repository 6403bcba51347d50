"""The whole runtime, in order. It decides nothing: each step reads the plan."""

from collections.abc import Callable
from pathlib import Path

from shardplan.runtime.adapters import attach_adapters
from shardplan.runtime.adapters.start import adapter_starts
from shardplan.runtime.conformance import require_placements, require_structure
from shardplan.runtime.initializers import initialize_on_meta
from shardplan.runtime.loading import fill_parameters, pretrained_base, random_base
from shardplan.runtime.model import build_model
from shardplan.runtime.model_parallel import apply_expert_dispatch, apply_tensor_styles
from shardplan.runtime.ranks import join_ranks
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.transformers_internals import mark_fsdp_managed
from shardplan.runtime.units import apply_checkpointing, apply_units, cast_unmanaged_on_use, prepare_parameters
from shardplan.schemas.plan import Plan


def apply_plan(
    plan: Plan, plan_folder: Path = Path(), *, before_loading: Callable[[], object] = lambda: None
) -> ShardedModel:
    """Builds the plan's model on this rank. Every rank calls it. The plan's relative paths start at `plan_folder`."""
    ranks, layout, seed = join_ranks(plan), plan.layout, plan.training.seed

    # Until the last stage, all weights are on the meta device.
    model = build_model(plan, plan_folder)
    is_random = plan.model.init == "random"
    initial = initialize_on_meta(model, seed, random_weights=is_random)
    read_base = random_base(initial, seed) if is_random else pretrained_base(model, plan, plan_folder)

    # Adapters come before the units, or nothing would reduce their gradients.
    attach_adapters(model, plan.adapters)
    require_structure(model, layout)
    prepare_parameters(model, layout)

    apply_tensor_styles(model, layout, ranks)
    apply_expert_dispatch(model, layout, ranks)
    apply_checkpointing(model, layout)
    units = apply_units(model, plan, ranks)
    mark_fsdp_managed(model)
    require_placements(model, layout, ranks)

    before_loading()
    fill_parameters(model, plan, ranks, read_base, adapter_starts(model, plan, plan_folder, read_base, ranks.device))
    cast_unmanaged_on_use(model, layout)
    return ShardedModel(model, plan, ranks, units)
