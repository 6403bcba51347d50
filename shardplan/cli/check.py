"""`shardplan check` and `shardplan compile`."""

from pathlib import Path
from typing import Annotated

import typer

from shardplan.api import check_file, compile_file
from shardplan.cli.output import Format, FormatOption, refuse_to_overwrite, report
from shardplan.render import as_json, summary_of


def check(
    files: Annotated[list[Path], typer.Argument(help="Specs or plans.")], output_format: FormatOption = Format.TEXT
) -> None:
    """Dry-run specs or plans. Exits with 0 if all pass, and 1 if any has an error."""
    reports = [(file, check_file(file)) for file in files]
    if output_format == Format.JSON:
        print(as_json(found for _, each in reports for found in each.diagnostics))
    else:
        for file, each in reports:
            report(each.diagnostics)
            if each.compiled is not None:
                print(f"{file}: ok: {summary_of(each.compiled)}")
    raise typer.Exit(0 if all(each.ok for _, each in reports) else 1)


def compile(
    spec: Annotated[Path, typer.Argument(help="A YAML or JSON spec.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the plan.")],
) -> None:
    """Compile a spec to a plan."""
    refuse_to_overwrite(output, spec)
    result = compile_file(spec, output)
    report(result.diagnostics)
    if result.compiled is None:
        raise typer.Exit(1)
    print(f"{output}: {summary_of(result.compiled)}")
