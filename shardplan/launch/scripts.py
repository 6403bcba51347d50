"""Writes the torchrun line, the Slurm script and the Kubernetes job that start a plan on a cluster."""

import shlex
from collections.abc import Sequence

from shardplan.files.quoting import plain_name, yaml_quoted
from shardplan.launch.local import GRACE_VARIABLE, SECONDS_TO_SAVE, for_torchrun
from shardplan.schemas.plan import PlannedCluster


def _torchrun(cluster: PlannedCluster, rendezvous: list[str]) -> list[str]:
    nodes = ["--standalone"] if cluster.nodes == 1 else [f"--nnodes={cluster.nodes}", *rendezvous]
    return ["torchrun", *nodes, f"--nproc-per-node={cluster.devices_per_node}", "-m", "shardplan", "run"]


def _in_shell(cluster: PlannedCluster, arguments: Sequence[str], endpoint: str, run_id: str) -> str:
    """`arguments` are those of `shardplan run`. `endpoint` and `run_id` are shell words already."""
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-id={run_id}"]
    return " ".join([*_torchrun(cluster, rendezvous), shlex.join(map(for_torchrun, arguments))])


def torchrun_line(cluster: PlannedCluster, arguments: Sequence[str], name: str, host: str | None, port: int) -> str:
    first_node = shlex.quote(host) if host else '"${MASTER_ADDR:?set it to one of the nodes}"'
    command = _in_shell(cluster, arguments, f"{first_node}:{port}", plain_name(name))
    return f"{GRACE_VARIABLE}={SECONDS_TO_SAVE} {command}\n"


def slurm_script(cluster: PlannedCluster, arguments: Sequence[str], name: str, port: int) -> str:
    gpus = f"#SBATCH --gpus-per-node={cluster.devices_per_node}\n" if cluster.device_type == "cuda" else ""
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
export {GRACE_VARIABLE}={SECONDS_TO_SAVE}
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" {command}
"""


def kubernetes_job(
    cluster: PlannedCluster, arguments: Sequence[str], name: str, port: int, image: str, claim: str, mount: str
) -> str:
    name = plain_name(name)
    rendezvous = ["--node-rank=$(JOB_COMPLETION_INDEX)", f"--master-addr={name}-0.{name}", f"--master-port={port}"]
    # Kubernetes, too, expands `$(NAME)` and reads `$$` as `$`.
    command = [*_torchrun(cluster, rendezvous), *(for_torchrun(each).replace("$", "$$") for each in arguments)]
    vendor = "amd" if cluster.device.startswith("mi") else "nvidia"
    limits = f"{vendor}.com/gpu: {cluster.devices_per_node}" if cluster.device_type == "cuda" else ""
    return f"""\
apiVersion: v1
kind: Service
metadata:
  name: "{name}"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: "{name}"
---
apiVersion: batch/v1
kind: Job
metadata:
  name: "{name}"
spec:
  completionMode: Indexed
  completions: {cluster.nodes}
  parallelism: {cluster.nodes}
  backoffLimit: 0
  template:
    spec:
      subdomain: "{name}"
      restartPolicy: Never
      terminationGracePeriodSeconds: {SECONDS_TO_SAVE}
      containers:
        - name: train
          image: {yaml_quoted(image)}
          command: [{", ".join(map(yaml_quoted, command))}]
          env:
            - {{name: {GRACE_VARIABLE}, value: "{SECONDS_TO_SAVE}"}}
          resources:
            limits: {{{limits}}}
          volumeMounts:
            - {{name: shared, mountPath: {yaml_quoted(mount)}}}
            - {{name: shm, mountPath: /dev/shm}}
      volumes:
        - {{name: shared, persistentVolumeClaim: {{claimName: {yaml_quoted(claim)}}}}}
        - {{name: shm, emptyDir: {{medium: Memory}}}}
"""
