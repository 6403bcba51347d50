"""The result of checking a spec or a plan."""

from dataclasses import dataclass

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostics, ShardplanError, has_errors
from shardplan.schemas.plan import Plan, ServingPlan


@dataclass(frozen=True)
class Report:
    diagnostics: Diagnostics
    compiled: Plan | ServingPlan | None = None
    """None if any diagnostic is an error."""

    @property
    def plan(self) -> Plan | None:
        """The training plan. A spec that only serves has none."""
        return self.compiled if isinstance(self.compiled, Plan) else None

    @property
    def ok(self) -> bool:
        return not has_errors(self.diagnostics)

    def unwrap(self) -> Plan:
        """The plan, or a `ShardplanError` with the diagnostics."""
        if isinstance(self.compiled, ServingPlan):
            hint = "add a training section, or deploy its mappings with `shardplan deploy`"
            raise ShardplanError(codes.NOT_RUNNABLE.at("", "the plan only serves, and trains nothing", hint))
        if self.plan is None:
            raise ShardplanError(*self.diagnostics)
        return self.plan
