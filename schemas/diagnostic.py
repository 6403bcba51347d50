"""What shardplan has to say about an input, and where."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from shardplan.schemas.base import Frozen

Severity = Literal["error", "warning", "note"]


class Diagnostic(Frozen):
    code: str
    severity: Severity
    path: str
    """The dotted place in the spec, such as `parallel.tensor`; empty for the file as a whole."""
    message: str
    hint: str
    file: str | None = None
    line: int | None = None
    column: int | None = None

    def with_path(self, path: str) -> "Diagnostic":
        return Diagnostic(**self.fields_except("path"), path=path)

    def reworded(self, message: str, hint: str | None = None) -> "Diagnostic":
        return Diagnostic(**self.fields_except("message", "hint"), message=message, hint=hint or self.hint)

    def in_file(self, file: str, line: int | None = None, column: int | None = None) -> "Diagnostic":
        return Diagnostic(**self.fields_except("file", "line", "column"), file=file, line=line, column=column)


Diagnostics = tuple[Diagnostic, ...]


def has_errors(diagnostics: Iterable[Diagnostic]) -> bool:
    return any(found.severity == "error" for found in diagnostics)


def in_brief(error: BaseException) -> str:
    """A library's message, to quote in one of ours."""
    return " ".join(str(error).split())[:300]


@dataclass(frozen=True)
class Code:
    """A kind of diagnostic. The slug is stable: scripts may match on it."""

    slug: str
    severity: Severity
    description: str

    def at(self, path: str, message: str, hint: str) -> Diagnostic:
        return Diagnostic(code=self.slug, severity=self.severity, path=path, message=message, hint=hint)


class ShardplanError(Exception):
    """Raised where a `Result` cannot be returned, such as inside a running job."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n".join(f"{found.message} ({found.hint})" for found in self.diagnostics)
