"""Counts how often the rules and an engine agree."""

from collections import Counter
from dataclasses import dataclass, field

from shardplan.schemas.diagnostic import Diagnostic


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    worst: dict[str, tuple[float, str]] = field(default_factory=dict)
    """For each size, the largest relative error and its case."""
    failures: int = 0

    def fail(self, kind: str, case: str, detail: str) -> None:
        self.counts[kind] += 1
        self.failures += 1
        print(f"  {kind}: {case}: {detail}", flush=True)

    def verdict(self, case: str, errors: list[Diagnostic], refusal: str | None, excuse: str | None = None) -> None:
        """`excuse` says why the rules reject the case on purpose, if they do."""
        if bool(errors) == bool(refusal):
            self.counts["both reject" if errors else "both accept"] += 1
        elif refusal:
            self.fail("FALSE ACCEPT", case, refusal)
        elif excuse:
            self.counts[f"deliberate reject ({excuse})"] += 1
        else:
            self.fail("FALSE REJECT", case, errors[0].message)

    def size(self, what: str, case: str, estimated: int, measured: int, tolerance: float) -> None:
        error = estimated / measured - 1 if measured else float(estimated)
        if abs(error) >= abs(self.worst.get(what, (0.0, ""))[0]):
            self.worst[what] = (error, case)
        if abs(error) > tolerance:
            self.fail(f"WRONG {what.upper()}", case, f"{estimated:,} bytes against {measured:,} ({error:+.1%})")

    def report(self, title: str) -> None:
        print(f"{title}: {', '.join(f'{count:,} {kind}' for kind, count in self.counts.most_common())}")
        for what, (error, case) in self.worst.items():
            print(f"  largest error in {what}: {error:+.2%} ({case})")
