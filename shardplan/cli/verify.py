"""`shardplan verify`."""

import json
import os
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from shardplan.api import load_plan, read_spec
from shardplan.cli.output import Format, FormatOption, SetOption, set_arguments
from shardplan.launch.local import as_rank, is_launched, launch
from shardplan.reports.diagnostics import printable
from shardplan.schemas.mesh import Parallel
from shardplan.schemas.spec import Cluster
from shardplan.verification.scaling import scaled_down

if TYPE_CHECKING:
    from shardplan.verification.compare import Difference


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


def _show(found: Sequence["Difference"], parallel: Parallel, output_format: Format) -> None:
    failed = [each for each in found if not each.ok]
    if output_format == Format.JSON:
        results = [each.model_dump() | {"ok": each.ok} for each in found]
        print(json.dumps({"ok": not failed, "parallel": parallel.model_dump(), "results": results}, indent=2))
        return
    for each in found:
        if each.quantity == "update" and each.ok:
            continue
        since = f"  (from step {each.from_step})" if each.from_step else ""
        print(printable(f"{'ok  ' if each.ok else 'FAIL'} {each.error:8.1e}  {each.quantity:8}  {each.name}{since}"))
    layout = " x ".join(f"{axis} {degree}" for axis, degree in parallel if degree > 1) or "one process"
    verdict = f"differs from one plain process in {len(failed)} places" if failed else "matches one plain process"
    print(f"{layout} {verdict}; the worst relative error is {max(each.error for each in found):.1e}")


def _cluster_of(processes: int, device: Device) -> Cluster:
    """The nodes that the launcher started, with enough memory for any miniature."""
    per_node = min(int(os.environ.get("LOCAL_WORLD_SIZE", processes)), processes)
    if processes % per_node:
        per_node = processes
    return Cluster(nodes=processes // per_node, devices_per_node=per_node, device=device.value, memory_gib=1024)


def verify(
    file: Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML or JSON spec.")],
    overrides: SetOption,
    device: Annotated[Device, typer.Option(help="Where the ranks compute.")] = Device.CPU,
    ranks: Annotated[int, typer.Option(min=1, help="Scale larger layouts down to this. Under torchrun: its size.")] = 4,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Run the layout on a shrunken model, and compare every gradient with one process. Exits with 1 if any differs."""
    plan, spec = load_plan(file, overrides), read_spec(file, overrides)
    parallel = scaled_down(plan.layout.mesh, int(os.environ.get("WORLD_SIZE", ranks)))
    processes = parallel.devices
    if not is_launched() and processes > 1:
        options = ["--device", device, "--format", output_format, *set_arguments(overrides)]
        raise typer.Exit(launch(processes, ["verify", *options, "--", str(file)]))
    cluster = _cluster_of(processes, device)
    with as_rank(), TemporaryDirectory() as folder:
        from shardplan.verification.case import prepare_case
        from shardplan.verification.compare import compare_case

        found = compare_case(prepare_case(spec, plan, file.parent, parallel, cluster, Path(folder)), Path(folder))
    if found is not None:
        _show(found, parallel, output_format)
        raise typer.Exit(0 if all(each.ok for each in found) else 1)
