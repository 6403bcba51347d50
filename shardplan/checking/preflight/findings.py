"""What one part of the preflight reports."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardplan.schemas.diagnostic import Diagnostic


@dataclass(frozen=True)
class Unchecked:
    """Something that this machine lacks, or that only a run can settle."""

    what: str
    warning: Diagnostic | None = None
    """For `check`, which may be on another machine than the job."""
    error: Diagnostic | None = None
    """For `run`, if it cannot start so."""


Findings = Iterator[Diagnostic | Unchecked]
