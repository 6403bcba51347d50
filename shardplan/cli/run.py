"""`shardplan run`."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from shardplan.api import load_plan, located, remarks_on
from shardplan.checking.preflight import preflight_to_run
from shardplan.checking.runnable import missing_from_plan
from shardplan.cli.output import DeviceOption, GpusOption, SetOption, report, set_arguments, with_devices
from shardplan.launch.local import as_rank, is_launched, launch
from shardplan.launch.settings import share_cores, use_expandable_segments
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.schemas.spec.train import DEFAULT_TIMEOUT_SECONDS


def _preflight(plan: Plan, file: Path, overrides: Sequence[str], shows_warnings: bool) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    found = (*missing_from_plan(plan), *preflight_to_run(plan, file.parent))
    if errors := tuple(dict.fromkeys(each for each in found if each.severity == "error")):
        raise ShardplanError(*located(file, errors, overrides))
    if shows_warnings:
        warnings = (each for each in (*plan.diagnostics, *found) if each.severity == "warning")
        report((*remarks_on(file, overrides), *located(file, tuple(warnings), overrides)))


def run(
    file: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan, or a spec or recipe to compile first.")],
    overrides: SetOption,
    gpus: GpusOption = None,
    device: DeviceOption = None,
) -> None:
    """Execute a plan. Without torchrun, launch it on this node. Running it again resumes it."""
    use_expandable_segments()  # compiling a spec may import torch
    overrides = with_devices(overrides, gpus, device)
    plan = load_plan(file, overrides)
    cluster = plan.cluster
    starts_ranks = not is_launched() and cluster.devices_per_node > 1
    preflight = partial(_preflight, plan, file, overrides, shows_warnings=not starts_ranks)
    # Other nodes would wait for one that has already stopped, so several nodes meet first.
    meets_first = is_launched() and cluster.nodes > 1
    if not meets_first:
        preflight()
    if not is_launched() and cluster.nodes > 1:
        message = f"the plan is for {cluster.nodes} nodes, and `shardplan run` launches only on this one"
        hint = "`shardplan launch PLAN` prints the torchrun line for each node, a Slurm script or a Kubernetes job"
        raise ShardplanError(codes.WORLD_SIZE.at("cluster.nodes", message, hint))
    if starts_ranks:
        raise typer.Exit(launch(cluster.devices_per_node, ["run", *set_arguments(overrides), "--", str(file)]))
    with as_rank():
        from shardplan.checking.tokenizers import ready_to_encode
        from shardplan.launch.watch import ending_together, expecting_progress
        from shardplan.runtime.parallel.control import from_every_rank, on_first_rank
        from shardplan.runtime.parallel.ranks import join_ranks, wait_at_most
        from shardplan.training.loop import train

        share_cores(cluster.devices_per_node)
        timeout = plan.training.timeout_seconds
        wait_at_most(join_ranks(plan), max(timeout, DEFAULT_TIMEOUT_SECONDS))
        with ending_together(timeout):
            if meets_first:
                from_every_rank(preflight)
            plan = on_first_rank(partial(ready_to_encode, plan, file.parent))
            stopped_by = train(plan, file.parent, partial(expecting_progress, seconds=timeout))
    raise typer.Exit(128 + stopped_by if stopped_by else 0)
