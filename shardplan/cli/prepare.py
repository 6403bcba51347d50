"""`shardplan prepare`."""

from pathlib import Path
from typing import Annotated

import typer

from shardplan.api import load_plan
from shardplan.cli.output import DeviceOption, GpusOption, SetOption, with_devices
from shardplan.files.paths import under
from shardplan.reports.diagnostics import printable


def prepare(
    file: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan, or a spec to compile first.")],
    overrides: SetOption,
    gpus: GpusOption = None,
    device: DeviceOption = None,
) -> None:
    """Check and tokenise all the data into the output folder, so that a run starts at once. It needs no GPU."""
    from shardplan.checking.runnable import require_data
    from shardplan.checking.tokenizers import ready_to_encode
    from shardplan.training.output import Output
    from shardplan.training.preparation import describe, prepare_run

    overrides = with_devices(overrides, gpus, device)
    plan = load_plan(file, overrides)
    require_data(plan, file.parent, also=("output",))
    assert plan.output is not None
    output = Output(under(file.parent, plan.output))
    with output.locked():
        prepared = prepare_run(ready_to_encode(plan, file.parent), file.parent, output)
    print(*describe(prepared), printable(f"ready in {output.folder}"), sep="\n")
