"""`shardplan check` and `shardplan compile`."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from shardplan.api import check_file, compile_file
from shardplan.checking.report import Report
from shardplan.cli.output import DeviceOption, GpusOption, SetOption, refuse_to_overwrite, report, with_devices
from shardplan.reports.diagnostics import as_json, printable
from shardplan.reports.summary import summary_of
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostics


class CheckFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    GITHUB = "github"
    SARIF = "sarif"


FormatOption = Annotated[
    CheckFormat, typer.Option("--format", help="text for people, json for programs, github or sarif for CI.")
]


# CI seldom has the job's files or volumes, so their absence never fails a check.
_ELSEWHERE = (codes.DATA_NOT_FOUND, codes.TOKENIZER_NOT_FOUND, codes.WEIGHTS_NOT_FOUND, codes.OUTPUT_NOT_FOUND)


def _passes(result: Report, strict: bool) -> bool:
    warnings = {found.code for found in result.diagnostics if found.severity == "warning"}
    return result.ok and not (strict and warnings - {code.slug for code in _ELSEWHERE})


def _as_plain_line(verdict: str) -> str:
    """It starts with a file's name, which must not start another line, or read as a command to GitHub."""
    line = printable(verdict).replace("##[", "## [")
    return f"./{line}" if line.lstrip().startswith("::") else line


def _show(diagnostics: Diagnostics, verdict: str | None, output_format: CheckFormat) -> None:
    """Prints one file's result, in the formats that are read line by line."""
    if output_format == CheckFormat.GITHUB:
        from shardplan.reports.annotations import as_github

        for found in diagnostics:
            print(as_github(found))
    elif output_format == CheckFormat.TEXT:
        report(diagnostics)
    if verdict and output_format in (CheckFormat.TEXT, CheckFormat.GITHUB):
        print(_as_plain_line(verdict), flush=True)


def _finish(
    diagnostics: Diagnostics, ok: bool, output_format: CheckFormat, unchecked: Sequence[str] = ()
) -> typer.Exit:
    if output_format == CheckFormat.JSON:
        print(as_json(diagnostics, ok, unchecked))
    elif output_format == CheckFormat.SARIF:
        from shardplan.reports.annotations import as_sarif

        print(as_sarif(diagnostics))
    return typer.Exit(0 if ok else 1)


def check(
    files: Annotated[list[Path], typer.Argument(help="Specs, plans, or recipes of axolotl, LLaMA-Factory or TRL.")],
    overrides: SetOption,
    output_format: FormatOption = CheckFormat.TEXT,
    deep: Annotated[bool, typer.Option("--deep", help="Also run two full-size steps on fake tensors.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    gpus: GpusOption = None,
    device: DeviceOption = None,
) -> None:
    """Dry-run specs or plans. Exits with 0 if all pass, and 1 if any has an error."""
    overrides = with_devices(overrides, gpus, device)
    diagnostics: Diagnostics = ()
    unchecked: list[str] = []
    ok = True
    for file in files:
        result = check_file(file, deep=deep, overrides=overrides)
        passes = _passes(result, strict)
        status = "ok" if passes else "has warnings, which --strict refuses"
        verdict = f"{file}: {status}: {summary_of(result.compiled)}" if result.compiled else None
        if verdict and result.unchecked:
            verdict += f"; not checked: {', '.join(result.unchecked)}"
        _show(result.diagnostics, verdict, output_format)
        unchecked += (each for each in result.unchecked if each not in unchecked)
        diagnostics += result.diagnostics
        ok = ok and passes
    raise _finish(diagnostics, ok, output_format, unchecked)


def compile(
    spec: Annotated[Path, typer.Argument(help="A spec or a recipe.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the plan.")],
    overrides: SetOption,
    only_check: Annotated[bool, typer.Option("--check", help="Write nothing; fail if the plan is stale.")] = False,
    output_format: FormatOption = CheckFormat.TEXT,
    gpus: GpusOption = None,
    device: DeviceOption = None,
) -> None:
    """Compile a spec to a plan."""
    overrides = with_devices(overrides, gpus, device)
    refuse_to_overwrite(output, spec)
    result = compile_file(spec, output, only_check, overrides)
    status = "up to date: " if only_check else ""
    verdict = f"{output}: {status}{summary_of(result.compiled)}" if result.compiled else None
    _show(result.diagnostics, verdict, output_format)
    raise _finish(result.diagnostics, result.ok, output_format)
