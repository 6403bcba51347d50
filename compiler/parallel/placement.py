"""Lays the network out on a mesh: each parameter's unit, dtype, splits and norm group."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from shardplan.compiler.network import Network, Weight
from shardplan.compiler.parallel.fsdp_rules import FREE, UnitRules
from shardplan.compiler.parallel.fsdp_units import ModuleGroup, assign_owners, group_modules
from shardplan.compiler.parallel.pipeline import Ends, ends_of
from shardplan.compiler.parallel.shard_dims import choose_shard_dim
from shardplan.compiler.parallel.tensor import TensorPlan
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.probe import Probe
from shardplan.schemas.mesh import DENSE_VIEW, EXPERT_VIEW, Axis, Mesh, gradient_axes, view_of
from shardplan.schemas.names import enclosing
from shardplan.schemas.plan.adapters import tunes_whole_model
from shardplan.schemas.plan.layout import (
    Layout,
    NormGroup,
    PlannedParameter,
    ReplicatedUnit,
    ShardedUnit,
    Split,
    Styled,
    Unit,
)
from shardplan.schemas.plan.packing import PACKED_DTYPE
from shardplan.schemas.precision import PrecisionPolicy, StoredType
from shardplan.schemas.spec import Spec

_ONE_REDUCTION_ELEMENTS = 2**26


@dataclass(frozen=True)
class PlacementInputs:
    """Everything that a layout needs besides the mesh."""

    graph: ModelGraph
    network: Network
    rules: UnitRules
    tensor: TensorPlan
    experts: frozenset[str]
    """The experts modules that expert parallelism splits."""
    shard_dims: Mapping[str, int]
    dtypes: PrecisionPolicy
    cpu_offload: bool
    fits_one_reduction: bool
    """If nothing is sharded, the root is the only unit, and one all-reduce covers every gradient."""

    @cached_property
    def ends(self) -> Ends:
        return ends_of(self.graph, self.network)

    @property
    def can_defer(self) -> bool:
        """In mixed precision, FSDP accumulates unreduced gradients only if each micro-batch produces all of them."""
        probe = self.graph.probe
        return self.dtypes.compute == self.dtypes.reduction or (isinstance(probe, Probe) and not probe.skips_weights)


def fits_one_reduction(spec: Spec, graph: ModelGraph, network: Network) -> bool:
    """For a small adapter, each unit's hooks and all-reduce cost more than overlapping them gains."""
    trained = sum(weight.elements for weight in network.weights if weight.trainable)
    is_small_adapter = not tunes_whole_model(network.adapters) and trained <= _ONE_REDUCTION_ELEMENTS
    # A user's own training loop may call submodules directly, and so skip the root's hooks.
    uses_builtin_loop = spec.data is not None and not graph.own_module
    needs_units = bool(spec.sharding.units) or spec.sharding.cpu_offload
    return is_small_adapter and uses_builtin_loop and not needs_units


def _uses_fully_shard(mesh: Mesh, placing: PlacementInputs) -> bool:
    """All units are of one kind: under a `replicate` root, each sharded block would stay gathered."""
    return mesh.shard_context > 1 or (bool(placing.experts) and mesh.expert_shard > 1)


def _shard_axis(name: str, mesh: Mesh, placing: PlacementInputs) -> Axis:
    return Axis.EXPERT_SHARD if placing.experts and enclosing(name, placing.experts) else mesh.fsdp_axis


def _unit(group: ModuleGroup, mesh: Mesh, placing: PlacementInputs) -> Unit:
    if not _uses_fully_shard(mesh, placing):
        return ReplicatedUnit(
            name=group.name,
            modules=group.modules,
            axes=(Axis.REPLICATE,),
            gradient_divisor=1,
            defer_reduction=placing.can_defer,
        )
    return ShardedUnit(
        name=group.name,
        modules=group.modules,
        axes=(*mesh.active([Axis.REPLICATE]), _shard_axis(group.modules[0], mesh, placing)),
        gradient_divisor=1,
        reshard_after_forward=group.reshard_after_forward,
    )


def _is_trained_in_place(mesh: Mesh, placing: PlacementInputs) -> bool:
    """On one device, bf16 weights need no cast and no reduction. A unit would copy them, and accumulate in fp32."""
    # A caller's own module relies on its units to cast each block's inputs.
    return placing.dtypes.storage == "bf16" and mesh.devices == 1 and not placing.graph.own_module


def _is_managed(weight: Weight, mesh: Mesh, placing: PlacementInputs) -> bool:
    """Whether the weight belongs to a unit."""
    # FSDP refuses scalars, and would cast a weight that must stay fp32.
    if not weight.shape or (weight.keep_fp32 and placing.dtypes.compute != "fp32"):
        return False
    origin = weight.origin.base_name or weight.name
    if placing.rules.ignored and any(enclosing(name, placing.rules.ignored) for name in (origin, *weight.aliases)):
        return False
    # A frozen weight that is not sharded needs no copy and no communication.
    if not weight.trainable or _is_trained_in_place(mesh, placing):
        return placing.cpu_offload or mesh.size(_shard_axis(weight.name, mesh, placing)) > 1
    return True


@cache
def _split(axis: Axis, dim: int) -> Split:
    """Thousands of parameters share a few of these."""
    return Split(axis=axis, dim=dim)


def _splits(weight: Weight, managed: bool, mesh: Mesh, placing: PlacementInputs) -> tuple[Split, ...]:
    shard_axis = _shard_axis(weight.name, mesh, placing)
    splits = []
    local_shape = list(weight.shape)
    if shard_axis == Axis.EXPERT_SHARD:
        splits.append(_split(Axis.EXPERT, 0))
    elif (tensor_dim := placing.tensor.split_dim(weight.name, len(weight.shape))) is not None:
        splits.append(_split(Axis.TENSOR, tensor_dim))
    for split in splits:
        local_shape[split.dim] //= mesh.size(split.axis)
    if managed and mesh.size(shard_axis) > 1:
        base_name = weight.origin.base_name
        asked = placing.shard_dims.get(base_name) if base_name and not weight.unpacked else None
        dim = choose_shard_dim(local_shape, mesh.size(shard_axis)) if asked is None else asked
        splits.append(_split(shard_axis, dim))
    return tuple(splits)


def _summed_over(weight: Weight, managed: bool, mesh: Mesh, placing: PlacementInputs) -> tuple[Axis, ...]:
    if not weight.trainable:
        return ()
    # A unit reduces the gradients that it manages.
    is_expert = _shard_axis(weight.name, mesh, placing) == Axis.EXPERT_SHARD
    axes = [] if managed else list(gradient_axes(EXPERT_VIEW if is_expert else DENSE_VIEW))
    if placing.tensor.summed and enclosing(weight.name, placing.tensor.summed):
        axes.append(Axis.TENSOR)
    if mesh.pipeline > 1 and placing.ends.share(weight.names):
        axes.append(Axis.PIPELINE)
    return mesh.active(axes)


def _norm_group_name(splits: Sequence[Split]) -> str:
    return "+".join(split.axis for split in reversed(splits)) or "replicated"


def _norm_group(splits: Sequence[Split], elements: int) -> NormGroup:
    axes = tuple(split.axis for split in reversed(splits))
    name = _norm_group_name(splits)
    if not axes:
        return NormGroup(name=name, kind="replicated", axes=(), elements=elements)
    is_expert = view_of(*axes) == EXPERT_VIEW
    return NormGroup(name=name, kind="expert" if is_expert else "dense", axes=axes, elements=elements)


def _compute_dtype(weight: Weight, dtypes: PrecisionPolicy) -> StoredType:
    if weight.unpacked:
        return PACKED_DTYPE
    return "fp32" if weight.keep_fp32 else dtypes.compute


def _packed_by_shard(weight: Weight, mesh: Mesh, placing: PlacementInputs) -> Weight:
    """Under tensor parallelism, a quantised matrix has an equal run of bytes for each rank."""
    if weight.packing is None or (dim := placing.tensor.split_dim(weight.name, dims=2)) is None:
        return weight
    return replace(weight, shape=(mesh.tensor * weight.packing.shard(dim, mesh.tensor).size,))


def _parameter(weight: Weight, owner: ModuleGroup, mesh: Mesh, placing: PlacementInputs) -> PlannedParameter:
    weight = _packed_by_shard(weight, mesh, placing)
    managed = _is_managed(weight, mesh, placing)
    splits = _splits(weight, managed, mesh, placing)
    compute_dtype = _compute_dtype(weight, placing.dtypes)
    return PlannedParameter(
        name=weight.name,
        shape=weight.shape,
        origin=weight.origin,
        dtype=placing.dtypes.storage if weight.trainable and not weight.keep_fp32 else compute_dtype,
        compute_dtype=compute_dtype,
        unpacked=weight.unpacked,
        trainable=weight.trainable,
        unit=owner.name if managed else None,
        splits=splits,
        summed_over=_summed_over(weight, managed, mesh, placing),
        norm_group=_norm_group_name(splits) if weight.trainable else None,
    )


def _norm_groups(parameters: Sequence[PlannedParameter]) -> tuple[NormGroup, ...]:
    elements: Counter[str | None] = Counter()
    splits = {}
    for parameter in (each for each in parameters if each.trainable):
        elements[parameter.norm_group] += parameter.elements
        splits[parameter.norm_group] = parameter.splits
    return tuple(_norm_group(splits[name], count) for name, count in elements.items())


def lay_out(placing: PlacementInputs, mesh: Mesh) -> Layout:
    weights = placing.network.weights
    standard_experts = placing.graph.standard_experts
    # Experts that are split have a mesh of their own, and so a unit of their own.
    strategies = dict.fromkeys(placing.experts, FREE)
    if _uses_fully_shard(mesh, placing) or not placing.fits_one_reduction:
        strategies |= placing.rules.strategies
    groups = group_modules(strategies, placing.graph, is_pipelined=mesh.pipeline > 1)
    owners = assign_owners(weights, groups)
    parameters = tuple(_parameter(weight, owners[weight.name], mesh, placing) for weight in weights)
    units_with_parameters = {parameter.unit for parameter in parameters}
    root = groups[-1]
    needed_groups = [group for group in groups if group.name in units_with_parameters or group is root]
    return Layout(
        mesh=mesh,
        cpu_offload=placing.cpu_offload,
        units=tuple(_unit(group, mesh, placing) for group in needed_groups),
        ties=tuple(weight.names for weight in weights if weight.aliases),
        tensor_styles=tuple(Styled(name=name, style=style) for name, style in placing.tensor.styles.items()),
        sequence=placing.tensor.sequence,
        grouped_experts=standard_experts,
        dispatched_experts=tuple(name for name in standard_experts if name in placing.experts),
        checkpointed=(),
        norm_groups=_norm_groups(parameters),
        parameters=parameters,
    )
