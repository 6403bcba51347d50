"""What every command's output has in common."""

import json
import sys
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from shardplan.reports.diagnostics import as_text
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.diagnostic import Diagnostic

_GPUS_PER_NODE = 8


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


GpusOption = Annotated[
    int | None,
    typer.Option("--gpus", min=1, max=2**20, help="How many devices in all, 8 to a node. A recipe needs it."),
]
DeviceOption = Annotated[str | None, typer.Option("--device", help="cpu, h100-80gb, a100-40gb, ... A recipe needs it.")]


def with_devices(overrides: Sequence[str], gpus: int | None, device: str | None) -> list[str]:
    """`--gpus` and `--device` as overrides. They come first, so that `--set` can give nodes another size."""
    cluster = [] if device is None else [f"cluster.device={json.dumps(device)}"]
    if gpus is not None:
        nodes = 1 if device == "cpu" else ceil_div(gpus, _GPUS_PER_NODE)
        if nodes > 1 and gpus % _GPUS_PER_NODE:
            instead = "use --set cluster.nodes=N --set cluster.devices_per_node=M"
            raise typer.BadParameter(f"{gpus} do not fill nodes of {_GPUS_PER_NODE}; {instead}", param_hint="--gpus")
        cluster += [f"cluster.nodes={nodes}", f"cluster.devices_per_node={gpus // nodes}"]
    return [*cluster, *overrides]


def set_arguments(overrides: Sequence[str]) -> list[str]:
    """Passes `--set` on to another process."""
    return [f"--set={override}" for override in overrides]


def report(diagnostics: Iterable[Diagnostic]) -> None:
    for found in diagnostics:
        print(as_text(found), file=sys.stderr)


def refuse_to_overwrite(output: Path, *inputs: Path, option: str = "--output") -> None:
    if output.exists() and any(each.exists() and output.samefile(each) for each in inputs):
        raise typer.BadParameter(f"{output} is an input of this command", param_hint=option)
