"""Wraps the plan's units with `fully_shard` or `replicate`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, assert_never, cast

from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard

from shardplan.runtime.compat.torch import replicate
from shardplan.runtime.cpu import gloo
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.parallel.stages import Stage
from shardplan.runtime.tensors import TORCH_DTYPES, parameters_by_name
from shardplan.schemas.names import enclosing, parent_of
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import Layout, PlannedParameter, ReplicatedUnit, ShardedUnit, Unit


@contextmanager
def _made_visible(module: nn.Module, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Registers tied weights on the module for now. FSDP would miss those that only its child units use."""
    module.add_module("_tied", nn.ParameterList(parameters))
    yield
    delattr(module, "_tied")


def _wrap(
    unit: Unit, modules: list[nn.Module], owned: Mapping[nn.Parameter, PlannedParameter], plan: Plan, ranks: Ranks
) -> None:
    target = modules if len(modules) > 1 else modules[0]
    mesh = ranks.submesh(*unit.axes, of_experts=unit.modules[0] in plan.layout.dispatched_experts)
    ignored = {parameter for module in modules for parameter in module.parameters() if parameter not in owned}
    precision = MixedPrecisionPolicy(
        param_dtype=TORCH_DTYPES[plan.dtypes.compute],
        reduce_dtype=TORCH_DTYPES[plan.dtypes.reduction],
        # A language model's inputs are not cast, because some keep part of their activations in fp32.
        cast_forward_inputs=plan.model.own_module,
    )
    offload = CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda") if plan.layout.cpu_offload else OffloadPolicy()

    def shard_dim(parameter: nn.Parameter) -> Shard:
        return Shard(next((split.dim for split in owned[parameter].splits if split.axis in unit.axes), 0))

    match unit:
        case ShardedUnit():
            fully_shard(
                target,
                mesh=mesh,
                reshard_after_forward=unit.reshard_after_forward,
                shard_placement_fn=shard_dim,
                mp_policy=precision,
                offload_policy=offload,
                ignored_params=ignored,
            )
        case ReplicatedUnit():
            replicate(target, mesh=mesh, mp_policy=precision, offload_policy=offload, ignored_params=ignored)
        case _:
            assert_never(unit)


def _configure(wrapped: FSDPModule, unit: Unit, plan: Plan) -> None:
    # A plain sum is the one reduction that gloo and NCCL both have, at any mesh size.
    wrapped.set_force_sum_reduction_for_comms(True)
    wrapped.set_gradient_divide_factor(unit.gradient_divisor)
    if plan.backend.collectives == "send_recv":
        wrapped.set_custom_all_gather(cast(Any, gloo.AllGather()))
        wrapped.set_custom_reduce_scatter(cast(Any, gloo.ReduceScatter()))
    # Ranks that use different weights of a unit must still reduce the same ones. torch 2.11 lacks this option.
    if hasattr(wrapped, "set_reduce_scatter_unused_params"):
        wrapped.set_reduce_scatter_unused_params(True, recurse=False)


def _modules_under_root(layout: Layout, units: Sequence[Unit], parameters: Sequence[PlannedParameter]) -> list[str]:
    """The outermost modules among a stage's units, and those that have the weights of its root unit."""
    aliases = {tie[0]: tie for tie in layout.ties}
    in_root = (each.name for each in parameters if each.unit == layout.units[-1].name)
    names = dict.fromkeys(module for unit in units[:-1] for module in unit.modules)
    names |= dict.fromkeys(parent_of(alias) for name in in_root for alias in aliases.get(name, [name]))
    return [name for name in names if enclosing(parent_of(name), names) is None]


def apply_units(
    model: nn.Module, plan: Plan, ranks: Ranks, index: int = 0, stage: Stage | None = None
) -> dict[Unit, FSDPModule]:
    """Wraps the whole model, or one stage of it. Returns the units that reduce gradients."""
    layout, live = plan.layout, parameters_by_name(model)
    tied, stages = {tie[0] for tie in layout.ties}, layout.stages_by_parameter()
    parameters = [planned for planned in layout.parameters if index in stages[planned.name]]
    owned: dict[str | None, dict[nn.Parameter, PlannedParameter]] = defaultdict(dict)
    for planned in parameters:
        owned[planned.unit][live[planned.name]] = planned
    units = list(layout.units)
    if stage and layout.pipeline:
        units[:-1] = (unit for unit in units[:-1] if index in layout.pipeline.stages_using(unit.modules))
        stage.parts.extend(map(model.get_submodule, _modules_under_root(layout, units, parameters)))
    reducing = {}
    for unit in units:
        modules = [model.get_submodule(name) if name else stage or model for name in unit.modules]
        tied_here = [parameter for parameter, planned in owned[unit.name].items() if planned.name in tied]
        with _made_visible(modules[-1], tied_here):
            _wrap(unit, modules, owned[unit.name], plan, ranks)
        wrapped = cast(FSDPModule, modules[0])
        _configure(wrapped, unit, plan)
        if any(planned.trainable for planned in owned[unit.name].values()):
            reducing[unit] = wrapped
    return reducing
