"""`shardplan run`."""

from pathlib import Path
from typing import Annotated

import typer

from shardplan.api import load_plan
from shardplan.launch import as_rank, is_launched, launch, require_runnable
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError


def run(file: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan, or a spec to compile first.")]) -> None:
    """Execute a plan. Without torchrun, launch it on this node. Running it again resumes it."""
    plan = load_plan(file)
    require_runnable(plan, file.parent)
    cluster = plan.cluster
    if not is_launched() and cluster.nodes > 1:
        message = f"the plan is for {cluster.nodes} nodes, and `shardplan run` launches only on this one"
        torchrun = f"torchrun --nnodes {cluster.nodes} --nproc-per-node {cluster.devices_per_node} --rdzv-endpoint HOST"
        hint = f"on each node: {torchrun} --rdzv-backend c10d -m shardplan run PLAN"
        raise ShardplanError(codes.WORLD_SIZE.at("cluster.nodes", message, hint))
    if not is_launched() and cluster.devices_per_node > 1:
        raise typer.Exit(launch(cluster.devices_per_node, ["run", "--", str(file)]))
    with as_rank():
        from shardplan.training.loop import train

        train(plan, file.parent)
