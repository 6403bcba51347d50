"""The result of checking a spec or a plan."""

from dataclasses import dataclass
from typing import assert_never

from returns.result import Failure, Success

from shardplan.compiler.results import Checked, outcome
from shardplan.compiler.verifier import broken_invariants
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostics, ShardplanError, has_errors
from shardplan.schemas.plan import Plan, ServingPlan


@dataclass(frozen=True)
class Report:
    diagnostics: Diagnostics
    compiled: Plan | ServingPlan | None = None
    """None if any diagnostic is an error."""
    unchecked: tuple[str, ...] = ()
    """What could not be checked from this machine."""

    @classmethod
    def of(cls, result: Checked[Plan | ServingPlan]) -> "Report":
        """Wraps the compiler's result, and adds any invariant that the verifier finds broken."""
        match outcome(result):
            case Success(compiled):
                broken = broken_invariants(compiled) if isinstance(compiled, Plan) else ()
                return cls(compiled.diagnostics, compiled).adding(broken)
            case Failure(errors):
                return cls(errors)
            case other:
                assert_never(other)

    def adding(self, diagnostics: Diagnostics) -> "Report":
        found = self.diagnostics + diagnostics
        return Report(found, None if has_errors(found) else self.compiled, self.unchecked)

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
