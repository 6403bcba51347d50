"""Writes the torchrun line and the Slurm script that start a plan on a cluster."""

import shlex
from collections.abc import Sequence

from shardplan.files.quoting import plain_name
from shardplan.launch.local import GRACE_VARIABLE, SECONDS_TO_SAVE, for_torchrun
from shardplan.schemas.plan import PlannedCluster

_LOCKED_MEMORY = """\
# RDMA locks memory, and srun would pass on the low limit of the node that submitted this.
ulimit -Sl "$(ulimit -Hl)"
"""


def may_use_rdma(cluster: PlannedCluster) -> bool:
    return cluster.device_type == "cuda" and cluster.nodes > 1


def job_variables(hf_home: str | None) -> dict[str, str]:
    """The environment that every launcher gives torchrun."""
    return {GRACE_VARIABLE: str(SECONDS_TO_SAVE)} | ({"HF_HOME": hf_home} if hf_home else {})


def _assignments(hf_home: str | None) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in job_variables(hf_home).items())


def torchrun_words(cluster: PlannedCluster, rendezvous: list[str]) -> list[str]:
    nodes = ["--standalone"] if cluster.nodes == 1 else [f"--nnodes={cluster.nodes}", *rendezvous]
    return ["torchrun", *nodes, f"--nproc-per-node={cluster.devices_per_node}", "-m", "shardplan", "run"]


def _in_shell(cluster: PlannedCluster, arguments: Sequence[str], endpoint: str, run_id: str) -> str:
    """`arguments` are those of `shardplan run`. `endpoint` and `run_id` are shell words already."""
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-id={run_id}"]
    return " ".join([*torchrun_words(cluster, rendezvous), shlex.join(map(for_torchrun, arguments))])


def torchrun_line(
    cluster: PlannedCluster, arguments: Sequence[str], name: str, host: str | None, port: int, hf_home: str | None
) -> str:
    first_node = shlex.quote(host) if host else '"${MASTER_ADDR:?set it to one of the nodes}"'
    command = _in_shell(cluster, arguments, f"{first_node}:{port}", plain_name(name))
    return f"{_assignments(hf_home)} {command}\n"


def slurm_script(cluster: PlannedCluster, arguments: Sequence[str], name: str, port: int, hf_home: str | None) -> str:
    gpus = f"#SBATCH --gpus-per-node={cluster.devices_per_node}\n" if cluster.device_type == "cuda" else ""
    locked_memory = _LOCKED_MEMORY if may_use_rdma(cluster) else ""
    command = _in_shell(cluster, arguments, f'"$first_node":{port}', '"$SLURM_JOB_ID"')
    return f"""\
#!/bin/bash
#SBATCH --job-name={plain_name(name)}
#SBATCH --nodes={cluster.nodes}
#SBATCH --ntasks-per-node=1
{gpus}#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@{SECONDS_TO_SAVE}
# The signal makes the run save before its time limit. Submit this again to resume.
set -euo pipefail
export {_assignments(hf_home)}
{locked_memory}first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" {command}
"""
