"""What every command's output has in common."""

import sys
from collections.abc import Iterable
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


def report(diagnostics: Iterable[Diagnostic]) -> None:
    for found in diagnostics:
        print(as_text(found), file=sys.stderr)


def refuse_to_overwrite(output: Path, *inputs: Path, option: str = "--output") -> None:
    if output.exists() and any(each.exists() and output.samefile(each) for each in inputs):
        raise typer.BadParameter(f"{output} is an input of this command", param_hint=option)
