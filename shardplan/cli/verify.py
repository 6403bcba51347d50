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
from shardplan.schemas.plan import Plan
from shardplan.schemas.precision import Precision
from shardplan.schemas.spec import Cluster
from shardplan.verification.scaling import scaled_down

if TYPE_CHECKING:
    from shardplan.verification.compare import Difference


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


def _show(found: Sequence["Difference"], parallel: Parallel, kernels: str, output_format: Format) -> None:
    failed = [each for each in found if not each.ok]
    if output_format == Format.JSON:
        results = [each.model_dump() | {"ok": each.ok} for each in found]
        print(json.dumps({"ok": not failed, "parallel": parallel.model_dump(), "results": results}, indent=2))
        return
    for each in found:
        if each.quantity in ("update", "optimizer") and each.ok:
            continue
        remark = f"  (from step {each.from_step})" if each.from_step else ""
        if each.precision != "fp32":
            remark = f"  (in {each.precision}, of at most {each.limit:.1e})"
        elif each.quantity == "optimizer":
            remark = f"  (of at most {each.limit:.1e})"
        print(printable(f"{'ok  ' if each.ok else 'FAIL'} {each.error:8.1e}  {each.quantity:8}  {each.name}{remark}"))
    layout = " x ".join(f"{axis} {degree}" for axis, degree in parallel if degree > 1) or "one process"
    verdict = f"differs from one plain process in {len(failed)} places" if failed else "matches one plain process"
    worst = max(each.error for each in found if each.precision == "fp32" and each.quantity != "optimizer")
    if rounded := [each for each in found if each.precision != "fp32"]:
        tightest = max(rounded, key=lambda each: each.error / each.limit)
        errors = f"{tightest.error:.1e}, where the stock model's rounding allows {tightest.limit:.1e}"
        print(f"in {tightest.precision}, {kernels}, the gradient nearest to its limit is off by {errors}")
    if updates := [each for each in found if each.quantity == "optimizer"]:
        tightest = max(updates, key=lambda each: each.error / each.limit)
        errors = f"{tightest.error:.1e} from torch's own, where rounding allows {tightest.limit:.1e}"
        print(f"the optimizer's update that is nearest to its limit is {errors}")
    print(f"{layout} {verdict}; the worst relative error in fp32 is {worst:.1e}")


def _capability_here() -> str | None:
    """None without a GPU, which joining the ranks then reports."""
    import torch

    from shardplan.training.device_checks.card import capability_of

    return capability_of(torch.device("cuda", 0)) if torch.cuda.device_count() else None


def _cluster_of(processes: int, device: Device) -> Cluster:
    """The nodes that the launcher started, with enough memory for any miniature."""
    per_node = min(int(os.environ.get("LOCAL_WORLD_SIZE", processes)), processes)
    if processes % per_node:
        per_node = processes
    return Cluster(
        nodes=processes // per_node,
        devices_per_node=per_node,
        device=device.value,
        memory_gib=1024,
        compute_capability=_capability_here() if device == Device.CUDA else None,
    )


def _kernels(case: Plan, plan: Plan) -> str:
    forward = case.forward
    used = f"with {forward.flash_version or forward.attention} attention"
    if case.layout.compiled and not case.layout.compile_from_tokens:
        used += " and compiled blocks"
    is_elsewhere = case.cluster.device_type != plan.cluster.device_type
    return f"{used} (--device {plan.cluster.device_type} tests the plan's own kernels)" if is_elsewhere else used


def verify(
    file: Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML or JSON spec.")],
    overrides: SetOption,
    device: Annotated[Device, typer.Option(help="Where the ranks compute.")] = Device.CPU,
    ranks: Annotated[int, typer.Option(min=1, help="Scale larger layouts down to this. Under torchrun: its size.")] = 4,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Run the layout on a shrunken model, in fp32 and in the job's precision, against one process.

    Exits with 1 if any gradient differs.
    """
    plan, spec = load_plan(file, overrides), read_spec(file, overrides)
    parallel = scaled_down(plan.layout.mesh, int(os.environ.get("WORLD_SIZE", ranks)))
    processes = parallel.devices
    if not is_launched() and processes > 1:
        options = ["--device", device, "--format", output_format, *set_arguments(overrides)]
        raise typer.Exit(launch(processes, ["verify", *options, "--", str(file)]))
    precisions: tuple[Precision, ...] = ("fp32",) if plan.precision == "fp32" else ("fp32", plan.precision)
    found: list[Difference] = []
    with as_rank():
        from shardplan.verification.case import prepare_case
        from shardplan.verification.compare import compare_case
        from shardplan.verification.optimizer import compare_optimizer, depends_on_shards, with_optimizer_of

        cluster = _cluster_of(processes, device)
        for precision in precisions:
            with TemporaryDirectory() as folder:
                case = prepare_case(spec, plan, file.parent, parallel, cluster, Path(folder), precision)
                found += compare_case(case, Path(folder)) or ()
                if precision == plan.precision and depends_on_shards(plan):
                    found += compare_optimizer(with_optimizer_of(plan, case), Path(folder)) or ()
    if found:
        _show(found, parallel, _kernels(case, plan), output_format)
        raise typer.Exit(0 if all(each.ok for each in found) else 1)
