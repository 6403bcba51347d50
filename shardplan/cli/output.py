"""What every command's output has in common."""

import sys
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from shardplan.reports.diagnostics import as_text
from shardplan.schemas.diagnostic import Diagnostic


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


FormatOption = Annotated[Format, typer.Option("--format", help="text for people, json for programs.")]


SetOption = Annotated[
    list[str],
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        default_factory=list,
        show_default=False,
        help="Override a dotted key of the spec. The value is YAML.",
    ),
]


def set_arguments(overrides: Sequence[str]) -> list[str]:
    """Passes `--set` on to another process."""
    return [f"--set={override}" for override in overrides]


def report(diagnostics: Iterable[Diagnostic]) -> None:
    for found in diagnostics:
        print(as_text(found), file=sys.stderr)


def refuse_to_overwrite(output: Path, *inputs: Path, option: str = "--output") -> None:
    if output.exists() and any(each.exists() and output.samefile(each) for each in inputs):
        raise typer.BadParameter(f"{output} is an input of this command", param_hint=option)
