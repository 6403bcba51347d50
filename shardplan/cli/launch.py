"""`shardplan launch`."""

import posixpath
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import Annotated

import typer

from shardplan.api import load_plan
from shardplan.checking.runnable import missing_from_plan, no_weights
from shardplan.cli.output import SetOption, set_arguments
from shardplan.launch.scripts import kubernetes_job, slurm_script, torchrun_line
from shardplan.schemas.diagnostic import ShardplanError


class Launcher(StrEnum):
    TORCHRUN = "torchrun"
    SLURM = "slurm"
    KUBERNETES = "kubernetes"


def _volume(volume: str | None, plan: PurePosixPath, output: str) -> tuple[str, str]:
    claim, _, mount = (volume or "").partition(":")
    if not claim or not mount.startswith("/"):
        raise typer.BadParameter("Kubernetes needs the shared storage, as CLAIM:/mount/path", param_hint="--volume")
    if not plan.is_relative_to(mount):
        raise typer.BadParameter(f"{plan} is not under {mount}; say where the pods find it", param_hint="--plan-path")
    if output.startswith("~") or not PurePosixPath(posixpath.normpath(plan.parent / output)).is_relative_to(mount):
        message = f"the output {output} is not under {mount}, so it would be lost with the pod"
        raise typer.BadParameter(message, param_hint="--volume")
    return claim, mount


def launch(
    file: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan or a spec.")],
    overrides: SetOption,
    launcher: Annotated[Launcher, typer.Option("--format", help="What to print.")] = Launcher.TORCHRUN,
    plan_path: Annotated[str | None, typer.Option(help="Where the nodes find the plan. Default: as here.")] = None,
    name: Annotated[str | None, typer.Option(help="The job's name. Default: the output folder's.")] = None,
    host: Annotated[str | None, typer.Option(help="torchrun: one of the nodes. Default: $MASTER_ADDR.")] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The rendezvous port.")] = 29500,
    image: Annotated[str | None, typer.Option(help="Kubernetes: an image with shardplan installed.")] = None,
    volume: Annotated[str | None, typer.Option(help="Kubernetes: shared storage, as CLAIM:/mount/path.")] = None,
) -> None:
    """Print the torchrun line, a Slurm script or a Kubernetes job that runs a plan. Nothing is started."""
    plan = load_plan(file, overrides)
    if errors := missing_from_plan(plan) + ([no_weights()] if plan.model.lacks_weights else []):
        raise ShardplanError(*errors)
    plan_on_nodes = PurePosixPath(plan_path or file.absolute())
    if not plan_on_nodes.is_absolute():
        raise typer.BadParameter("it must start with /", param_hint="--plan-path")
    name = name or PurePosixPath(plan.output or "").name
    arguments = [str(plan_on_nodes), *set_arguments(overrides)]
    if launcher == Launcher.TORCHRUN:
        text = torchrun_line(plan.cluster, arguments, name, host, port)
    elif launcher == Launcher.SLURM:
        text = slurm_script(plan.cluster, arguments, name, port)
    elif image:
        text = kubernetes_job(
            plan.cluster, arguments, name, port, image, *_volume(volume, plan_on_nodes, plan.output or "")
        )
    else:
        raise typer.BadParameter("Kubernetes needs an image with shardplan installed", param_hint="--image")
    print(text, end="")
