"""Tensor parallelism: the style of each layer, from the model's declared plan and the spec's overrides."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import get_args

from returns.result import Success

from shardplan.compiler.network import Network, in_tower
from shardplan.compiler.parallel.patterns import Names
from shardplan.compiler.parallel.tensor_checks import (
    SELF_CONTAINED,
    rowwise_sources,
    shapes_by_name,
    split_width,
    tensor_errors,
)
from shardplan.compiler.results import Checked, unless
from shardplan.compiler.wording import gib
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Experts
from shardplan.schemas.mesh import LAYER_AXES, Mesh
from shardplan.schemas.names import enclosing, generalize, leaf_of, parent_of
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.layout import Layout, SequenceSplit, TensorStyle
from shardplan.schemas.precision import DTYPE_BYTES
from shardplan.schemas.spec import Spec

_SUMMED = "replicated_with_grad_allreduce"
_STYLES: dict[str, TensorStyle] = {style: style for style in get_args(TensorStyle)}
# The unit_ styles differ from the plain ones only at degrees that would split a head, and those are refused.
_SYNONYMS = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    "unit_colwise": "colwise",
    "unit_rowwise": "rowwise",
}
SPLITTING_STYLES = (*_STYLES, *_SYNONYMS)
_KNOWN = (*SPLITTING_STYLES, _SUMMED, "replicate")


@dataclass(frozen=True)
class TensorPlan:
    styles: Mapping[str, TensorStyle] = field(default_factory=dict)
    summed: frozenset[str] = frozenset()
    """Replicated weights that each rank applies to its own heads or tokens, so their gradients must be all-reduced."""
    sequence: SequenceSplit | None = None
    decisions: tuple[Decision, ...] = ()

    def through_adapters(self, network: Network) -> "TensorPlan":
        """Extends the styles to adapters: each is split on the same side as the layer that it wraps."""
        styles: dict[str, TensorStyle] = {}
        for name, style in self.styles.items():
            parts = network.wrapped.get(name)
            if parts and style.startswith(("colwise", "rowwise")):
                factors = parts.outputs if style.startswith("colwise") else parts.inputs
                styles |= dict.fromkeys((parts.base, *factors), style)
                sliced = {"colwise": parts.output_slices, "rowwise": parts.input_slices}.get(style, ())
                styles |= dict.fromkeys(sliced, "colwise")
            else:
                styles[name] = style
        return TensorPlan(styles, self.summed)

    def split_dim(self, name: str, dims: int) -> int | None:
        match self.styles.get(name) or self.styles.get(parent_of(name)):
            case "colwise" | "colwise_gather_output":
                return max(dims - 2, 0)
            case "rowwise" | "rowwise_split_input":
                return None if leaf_of(name) == "bias" else dims - 1
            case "embedding_rowwise":
                return 0
            case "embedding_colwise":
                return 1
            case _:
                return None


def _without_unsplittable(styles: Mapping[str, TensorStyle], degree: int, graph: ModelGraph) -> dict[str, TensorStyle]:
    """Leaves a self-contained layer replicated if the degree does not divide it, or a tied layer splits otherwise."""
    modules = {module.name: module for module in graph.modules}
    shapes = shapes_by_name(graph)
    kept = {
        name: style
        for name, style in styles.items()
        if style not in SELF_CONTAINED or split_width(name, style, shapes) % degree == 0
    }
    for tied in (parameter for parameter in graph.parameters if parameter.aliases):
        names = [name for name in tied.names if parent_of(name) in modules]
        split_dims = {TensorPlan(kept).split_dim(name, len(tied.shape)) for name in names}
        if len(split_dims) > 1:
            users = {parent_of(name) for name in names}
            kept = {name: style for name, style in kept.items() if not (name in users and style in SELF_CONTAINED)}
    return kept


def _partial_gradients(
    styles: Mapping[str, TensorStyle], wanted: Mapping[str, str], graph: ModelGraph
) -> frozenset[str]:
    """The replicated weights whose gradients need an all-reduce. Declared plans miss some that the probe finds."""
    replicated = {parameter.name for parameter in graph.parameters if parameter.name not in styles}
    found = {source for _, source in rowwise_sources(styles, graph) if source in replicated}
    declared = {name for name, style in wanted.items() if style == _SUMMED}
    return frozenset(found | declared)


def _needless_sums(
    styles: Mapping[str, TensorStyle], names: Names, spec: Spec, graph: ModelGraph
) -> Iterator[Diagnostic]:
    """Errors for rules that all-reduce a gradient that is already complete, which would multiply it."""
    for rule in (rule for rule in spec.sharding.tensor if rule.value == _SUMMED):
        inside = {ancestor for _, source in rowwise_sources(styles, graph) for ancestor in (source, parent_of(source))}
        if inside and not inside.issuperset(names.matching(rule.pattern)):
            message = f"{rule.pattern} is not between a colwise and a rowwise layer, so its gradient is already whole"
            yield codes.STYLE_MISMATCH.at(f"sharding.tensor.{rule.pattern}", message, "remove the rule")


def resolve_tensor_plan(spec: Spec, graph: ModelGraph) -> Checked[TensorPlan]:
    degree = spec.degrees.tensor
    if degree == 1 and not spec.sharding.tensor:
        return Success(TensorPlan())
    modules = {module.name: module for module in graph.modules}
    # A linear layer's or an embedding's weights follow its style; other parameters may have one of their own.
    leaves = {name for name, module in modules.items() if module.kind in ("linear", "embedding")}
    names = Names((*modules, *(each.name for each in graph.parameters if parent_of(each.name) not in leaves)))
    rule_errors = list(names.check("sharding.tensor", spec.sharding.tensor, _KNOWN, "module or bare parameter"))
    if degree == 1 or rule_errors:
        return unless(rule_errors, TensorPlan())
    experts = {name for name, module in modules.items() if isinstance(module, Experts)}
    wanted = {
        name: _SYNONYMS.get(style, style)
        for name, style in names.assign(graph.declared.tensor, spec.sharding.tensor).items()
        if not in_tower(name, graph) and enclosing(name, experts) is None
    }
    splitting = {name: _STYLES[style] for name, style in wanted.items() if style in _STYLES}
    styles = _without_unsplittable(splitting, degree, graph)
    plan = TensorPlan(styles, _partial_gradients(styles, wanted, graph))
    return unless((*tensor_errors(styles, spec, graph), *_needless_sums(styles, names, spec, graph)), plan)


def _expert_degree(mesh: Mesh, graph: ModelGraph) -> int:
    """The largest legal expert degree, for a mesh that has none. 1: there is none to suggest."""
    counts = (module.count for module in graph.modules if isinstance(module, Experts))
    return math.gcd(mesh.expert_span, *counts) if mesh.expert == 1 else 1


def left_replicated(layout: Layout, graph: ModelGraph) -> Iterator[Diagnostic]:
    if layout.mesh.tensor == 1:
        return
    whole = [
        parameter for parameter in layout.parameters if not any(split.axis in LAYER_AXES for split in parameter.splits)
    ]
    share = sum(each.elements for each in whole) / sum(each.elements for each in layout.parameters)
    if share > 0.1:
        largest = max(whole, key=lambda parameter: parameter.elements)
        size = sum(each.elements * DTYPE_BYTES[each.dtype] for each in whole)
        example = generalize(largest.name)
        message = f"tensor parallelism leaves {share:.0%} of the weights ({gib(size)}) replicated, such as {example}"
        hint = "prefer a larger shard"
        if enclosing(largest.name, graph.standard_experts) and (degree := _expert_degree(layout.mesh, graph)) > 1:
            hint = f"set parallel.expert: {degree} to split the experts"
        yield codes.LEFT_REPLICATED.at("parallel.tensor", message, hint)
