"""`shardplan launch`."""

import posixpath
import re
import sys
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import Annotated

import typer

from shardplan.api import load_plan
from shardplan.checking.runnable import missing_from_plan, no_weights
from shardplan.cli.output import DeviceOption, GpusOption, SetOption, set_arguments, with_devices
from shardplan.launch.kubernetes import DEFAULT_RDMA, DEFAULT_TOKEN, Pod, Resource, SecretKey, kubernetes_job
from shardplan.launch.scripts import may_use_rdma, slurm_script, torchrun_line
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import PlannedCluster

_DNS_NAME = r"[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?"
_KEY = r"[A-Za-z0-9._-]+"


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


def _rdma(given: str | None, cluster: PlannedCluster) -> Resource | None:
    if given is None and may_use_rdma(cluster):
        note = f"the pods request {DEFAULT_RDMA.name}; if the nodes have another name for it, or none, pass --rdma"
        print(note, file=sys.stderr)
        return DEFAULT_RDMA
    if given is None or given == "none":
        return None
    found = re.fullmatch(rf"({_DNS_NAME}/{_KEY})(?:=([1-9][0-9]{{0,8}}))?", given)
    if found is None:
        raise typer.BadParameter("give a resource, as in rdma/ib or vpc.amazonaws.com/efa=32", param_hint="--rdma")
    return Resource(found[1], int(found[2] or 1))


def _token(given: str | None) -> SecretKey:
    if given is None:
        return DEFAULT_TOKEN
    found = re.fullmatch(rf"({_DNS_NAME})(?::({_KEY}))?", given)
    if found is None:  # it may be the token itself, so it is not repeated
        raise typer.BadParameter("give a Secret's name, as NAME or NAME:KEY, not the token", param_hint="--hf-secret")
    return SecretKey(found[1], found[2] or DEFAULT_TOKEN.key, is_optional=False)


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
    rdma: Annotated[
        str | None,
        typer.Option(help="Kubernetes: RESOURCE, RESOURCE=COUNT or none. Default on several GPU nodes: rdma/ib."),
    ] = None,
    hf_home: Annotated[
        str | None, typer.Option(help="The nodes' Hugging Face cache. Default on Kubernetes: MOUNT/huggingface.")
    ] = None,
    hf_secret: Annotated[
        str | None,
        typer.Option(help="Kubernetes: the hub token's Secret, as NAME or NAME:KEY. Default: hf-token, if it exists."),
    ] = None,
    gpus: GpusOption = None,
    device: DeviceOption = None,
) -> None:
    """Print the torchrun line, a Slurm script or a Kubernetes job that runs a plan. Nothing is started."""
    overrides = with_devices(overrides, gpus, device)
    plan = load_plan(file, overrides)
    if errors := missing_from_plan(plan) + ([no_weights()] if plan.model.lacks_weights else []):
        raise ShardplanError(*errors)
    plan_on_nodes = PurePosixPath(plan_path or file.absolute())
    if not plan_on_nodes.is_absolute():
        raise typer.BadParameter("it must start with /", param_hint="--plan-path")
    if hf_home is not None and not hf_home.startswith("/"):
        raise typer.BadParameter("it must start with /", param_hint="--hf-home")
    for option, given in (("--rdma", rdma), ("--hf-secret", hf_secret)):
        if given is not None and launcher != Launcher.KUBERNETES:
            raise typer.BadParameter("it is only for --format kubernetes", param_hint=option)
    name = name or PurePosixPath(plan.output or "").name
    arguments = [str(plan_on_nodes), *set_arguments(overrides)]
    if launcher == Launcher.TORCHRUN:
        text = torchrun_line(plan.cluster, arguments, name, host, port, hf_home)
    elif launcher == Launcher.SLURM:
        text = slurm_script(plan.cluster, arguments, name, port, hf_home)
    elif image:
        claim, mount = _volume(volume, plan_on_nodes, plan.output or "")
        hf_home = hf_home or posixpath.join(mount, "huggingface")
        pod = Pod(image, claim, mount, hf_home, _token(hf_secret), _rdma(rdma, plan.cluster))
        text = kubernetes_job(plan.cluster, arguments, name, port, pod)
    else:
        raise typer.BadParameter("Kubernetes needs an image with shardplan installed", param_hint="--image")
    print(text, end="")
