"""`shardplan import`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from shardplan.cli.output import DeviceOption, GpusOption, SetOption, report, with_devices
from shardplan.files.text import read_text, write_text
from shardplan.reports.diagnostics import printable


def import_recipe(
    file: Annotated[Path, typer.Argument(help="A recipe of axolotl or LLaMA-Factory, or a TRL script's YAML.")],
    overrides: SetOption,
    gpus: GpusOption = None,
    device: DeviceOption = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The spec to write. Default: print.")] = None,
) -> None:
    """Translate another trainer's recipe into a commented spec. Exits with 1 if its maths cannot be kept."""
    from shardplan.checking.recipes import read_recipe
    from shardplan.files.importers.recipes.writing import is_unedited_import, spec_text

    if output is not None and os.path.isfile(output) and (old := read_text(output)) and not is_unedited_import(old):  # noqa: PTH113 (Path.is_file may raise)
        raise typer.BadParameter(f"{output} exists, and is not an unedited import", param_hint="--output")
    recipe = read_recipe(file, with_devices(overrides, gpus, device), output.parent if output else Path())
    report(recipe.remarks)
    if output is None:
        print(spec_text(recipe), end="")
    else:
        write_text(output, spec_text(recipe))
        print(printable(f"{output}: imported from {recipe.peer}; run `shardplan check` on it"))
