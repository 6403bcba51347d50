"""Takes the token rows out of a plan, for a run that has no use for them."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from shardplan.compiler.identity import sealed
from shardplan.files.paths import under
from shardplan.files.saved_adapters import token_rows_saved_in
from shardplan.schemas.optimizers import ParameterGroup
from shardplan.schemas.plan import Plan, Summary
from shardplan.schemas.plan.adapters import spec_adapters, token_rows_in
from shardplan.schemas.plan.layout import Layout, NormGroup


def optional_token_ids(plan: Plan, plan_folder: Path) -> tuple[int, ...]:
    """The ids of the plan's token rows, if a run whose data labels none of them should go without the rows.

    Empty if the plan has no rows, if the spec asks for some, or if the adapter that it starts from has some.
    """
    rows = token_rows_in(plan.adapters)
    if rows is None or not rows.only_if_labelled:
        return ()
    if rows.init_from is not None and token_rows_saved_in(under(plan_folder, rows.init_from)):
        return ()
    return rows.ids


def _layout_without(layout: Layout, names: tuple[str, ...]) -> Layout:
    """The rows belong to the root unit, which every layout keeps."""
    parameters = tuple(each for each in layout.parameters if each.name not in names)
    elements: Counter[str | None] = Counter()
    for parameter in parameters:
        elements[parameter.norm_group] += parameter.elements
    norm_groups = tuple(
        NormGroup(**group.fields_except("elements"), elements=elements[group.name])
        for group in layout.norm_groups
        if group.name in elements
    )
    return Layout(**layout.fields_except("parameters", "norm_groups"), parameters=parameters, norm_groups=norm_groups)


def without_token_rows(plan: Plan) -> Plan:
    """The same job with the embedding and the head left frozen. The estimates still count the rows."""
    rows = token_rows_in(plan.adapters)
    if rows is None:
        return plan
    layout = _layout_without(plan.layout, rows.weights)
    groups = []
    for group in plan.parameter_groups:
        if names := tuple(name for name in group.parameters if name not in rows.weights):
            groups.append(ParameterGroup(**group.fields_except("parameters"), parameters=names))
    trained = sum(each.elements for each in layout.parameters if each.trainable)
    changed = Plan(
        **plan.fields_except("adapters", "layout", "parameter_groups", "summary", "decisions"),
        adapters=spec_adapters(plan.adapters),
        layout=layout,
        parameter_groups=tuple(groups),
        summary=Summary(base_parameters=plan.summary.base_parameters, trainable_parameters=trained),
        decisions=tuple(each for each in plan.decisions if each.subject != rows.scheme),
    )
    return sealed(changed)


def as_saved(plan: Plan, saved_weights: Collection[str]) -> Plan:
    """The plan, without its token rows if a checkpoint with these weights was trained without them."""
    rows = token_rows_in(plan.adapters)
    if rows is None or any(name in saved_weights for name in rows.weights):
        return plan
    return without_token_rows(plan)
