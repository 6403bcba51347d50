"""`shardplan export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from shardplan.api import load_plan
from shardplan.checking.merging import with_merge
from shardplan.cli.output import DeviceOption, GpusOption, SetOption, with_devices
from shardplan.launch.local import as_rank
from shardplan.reports.diagnostics import printable


def export(
    file: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan or the spec that was run.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write: new, empty or an export.")],
    overrides: SetOption,
    step: Annotated[int | None, typer.Option(min=0, help="The checkpoint's step. Default: the latest.")] = None,
    best: Annotated[bool, typer.Option("--best", help="The kept step with the lowest evaluation loss.")] = False,
    merge: Annotated[
        bool | None,
        typer.Option("--merge/--no-merge", help="Fold the adapter into the model. Default: as the spec says."),
    ] = None,
    gpus: GpusOption = None,
    device: DeviceOption = None,
) -> None:
    """Export a kept checkpoint as a run exports its last. It takes one CPU process, and needs no data."""
    if best and step is not None:
        raise typer.BadParameter("give --step or --best, not both", param_hint="--best")
    if output.is_symlink() and not output.exists():
        raise typer.BadParameter(f"{output} is a link that leads nowhere", param_hint="--output")
    overrides = with_devices(overrides, gpus, device)
    plan = load_plan(file, overrides)
    if merge is not None:
        plan = with_merge(plan, merge)
    with as_rank():
        from shardplan.checking.tokenizers import with_tokenizer
        from shardplan.training.export import export_checkpoint

        exported = export_checkpoint(with_tokenizer(plan, file.parent), file.parent, output, "best" if best else step)
    print(printable(f"saved step {exported} to {output}"), file=sys.stderr)
