"""`shardplan run`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from shardplan.api import load_plan
from shardplan.checking.runnable import require_runnable
from shardplan.launch.local import as_rank, is_launched, launch
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError


def run(file: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan, or a spec to compile first.")]) -> None:
    """Execute a plan. Without torchrun, launch it on this node. Running it again resumes it."""
    plan = load_plan(file)
    require_runnable(plan, file.parent)
    cluster = plan.cluster
    if not is_launched() and cluster.nodes > 1:
        message = f"the plan is for {cluster.nodes} nodes, and `shardplan run` launches only on this one"
        hint = "`shardplan launch PLAN` prints the torchrun line for each node, a Slurm script or a Kubernetes job"
        raise ShardplanError(codes.WORLD_SIZE.at("cluster.nodes", message, hint))
    if not is_launched() and cluster.devices_per_node > 1:
        raise typer.Exit(launch(cluster.devices_per_node, ["run", "--", str(file)]))
    with as_rank():
        from shardplan.checking.tokenizers import ready_to_encode
        from shardplan.launch.watch import ending_together
        from shardplan.runtime.parallel.control import on_first_rank
        from shardplan.runtime.parallel.ranks import join_ranks
        from shardplan.training.loop import train

        join_ranks(plan)
        with ending_together():
            plan = on_first_rank(partial(ready_to_encode, plan, file.parent))
            stopped_by = train(plan, file.parent)
    raise typer.Exit(128 + stopped_by if stopped_by else 0)
