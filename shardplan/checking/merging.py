"""Changes whether a plan's export is merged, without its spec or its model."""

from collections.abc import Iterator

from shardplan.compiler.adapters.merging import lora_merge_errors, scheme_merge_errors
from shardplan.compiler.identity import sealed
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import ResolvedAdapter, ResolvedLora, ResolvedTokenRows, spec_adapters


def _merge_errors(plan: Plan) -> Iterator[Diagnostic]:
    for adapter in spec_adapters(plan.adapters):
        yield from scheme_merge_errors("adapter", adapter.scheme)
        if isinstance(adapter, ResolvedLora):
            yield from lora_merge_errors("adapter", adapter.position_strategy, adapter.modules, plan.layout.ties)


def _with_flag(adapter: ResolvedAdapter, merge: bool) -> ResolvedAdapter:
    if isinstance(adapter, ResolvedTokenRows):  # they follow the others
        return adapter
    return type(adapter)(**adapter.fields_except("merge"), merge=merge)


def with_merge(plan: Plan, merge: bool) -> Plan:
    """The same job, with `merge` set on every adapter. A plan without one exports a whole model either way."""
    if merge and (errors := list(_merge_errors(plan))):
        raise ShardplanError(*(error.reworded(error.message, "export it without --merge") for error in errors))
    adapters = tuple(_with_flag(adapter, merge) for adapter in plan.adapters)
    return sealed(Plan(**plan.fields_except("adapters"), adapters=adapters))
