"""Text that shardplan writes for other tools and for people: launch scripts, and a starting spec."""

import io
import re
import shlex
import sys

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from shardplan.compiler.devices import GPUS
from shardplan.launch import GRACE_VARIABLE, SECONDS_TO_SAVE, for_torchrun
from shardplan.schemas.plan import PlannedCluster
from shardplan.schemas.spec import Cluster


def _quoted(text: str) -> str:
    """On one line, and text to any YAML reader."""
    yaml, written = YAML(), io.StringIO()
    yaml.width = sys.maxsize
    yaml.dump([DoubleQuotedScalarString(text)], written)
    return written.getvalue().removeprefix("- ").rstrip("\n")


def plain_name(text: str) -> str:
    """Fit for Slurm, and for a DNS label with a pod's number after it."""
    name = re.sub(r"[^a-z0-9]+", "-", text.lower())[:40].strip("-")
    return name if name[:1].isalpha() else f"job-{name}".strip("-")


def _torchrun(cluster: PlannedCluster, rendezvous: list[str]) -> list[str]:
    nodes = ["--standalone"] if cluster.nodes == 1 else [f"--nnodes={cluster.nodes}", *rendezvous]
    return ["torchrun", *nodes, f"--nproc-per-node={cluster.devices_per_node}", "-m", "shardplan", "run"]


def _in_shell(cluster: PlannedCluster, plan: str, endpoint: str, run_id: str) -> str:
    """`endpoint` and `run_id` are shell words already."""
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-id={run_id}"]
    return " ".join([*_torchrun(cluster, rendezvous), shlex.quote(for_torchrun(plan))])


def torchrun_line(cluster: PlannedCluster, plan: str, name: str, host: str | None, port: int) -> str:
    first_node = shlex.quote(host) if host else '"${MASTER_ADDR:?set it to one of the nodes}"'
    return f"{GRACE_VARIABLE}={SECONDS_TO_SAVE} {_in_shell(cluster, plan, f'{first_node}:{port}', plain_name(name))}\n"


def slurm_script(cluster: PlannedCluster, plan: str, name: str, port: int) -> str:
    gpus = f"#SBATCH --gpus-per-node={cluster.devices_per_node}\n" if cluster.device_type == "cuda" else ""
    command = _in_shell(cluster, plan, f'"$first_node":{port}', '"$SLURM_JOB_ID"')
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


def kubernetes_job(cluster: PlannedCluster, plan: str, name: str, port: int, image: str, claim: str, mount: str) -> str:
    name = plain_name(name)
    rendezvous = ["--node-rank=$(JOB_COMPLETION_INDEX)", f"--master-addr={name}-0.{name}", f"--master-port={port}"]
    # Kubernetes, too, expands `$(NAME)` and reads `$$` as `$`.
    command = [*_torchrun(cluster, rendezvous), for_torchrun(plan).replace("$", "$$")]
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
          image: {_quoted(image)}
          command: [{", ".join(map(_quoted, command))}]
          env:
            - {{name: {GRACE_VARIABLE}, value: "{SECONDS_TO_SAVE}"}}
          resources:
            limits: {{{limits}}}
          volumeMounts:
            - {{name: shared, mountPath: {_quoted(mount)}}}
            - {{name: shm, mountPath: /dev/shm}}
      volumes:
        - {{name: shared, persistentVolumeClaim: {{claimName: {_quoted(claim)}}}}}
        - {{name: shm, emptyDir: {{medium: Memory}}}}
"""


def starting_spec(source: str, name: str, data: str, cluster: Cluster) -> str:
    precision = "fp32" if cluster.device == "cpu" else "bf16"
    return f"""\
# Prove this spec with `shardplan check`, then train with `shardplan run`.
# Relative paths start at this file's folder. A line that is commented out shows an option.

model:
  source: {_quoted(source)}
  # init: random

cluster:
  # cpu, {", ".join(GPUS)}
  device: {_quoted(cluster.device)}
  nodes: {cluster.nodes}
  devices_per_node: {cluster.devices_per_node}

# auto picks the fastest layout that fits. Or give degrees, as in {{replicate: 2, shard: 4}}.
parallel: auto
# bf16 is the faster on a GPU, and fp32 on most CPUs.
precision: {precision}

# Remove this section to train all of the weights.
adapter:
  scheme: lora
  rank: 16

data:
  # Rows of text, prompt and completion, messages, or input_ids: JSONL, JSON, CSV, TSV or Parquet.
  # For a hub dataset, write hf://datasets/OWNER/NAME.
  path: {_quoted(data)}
  # columns: {{prompt: question, completion: answer}}
  # eval: {{fraction: 0.05}}
  # max_length: 512

train:
  # Examples in one optimizer step, over all devices.
  batch_size: 32
  # Or steps.
  epochs: 1
  # optimizer: {{name: adamw, lr: 1.0e-4, weight_decay: 0.01}}
  schedule: {{name: cosine, warmup_ratio: 0.03}}
  checkpoint_every: 200
  # tensorboard: true

# Running again resumes from this folder.
output: runs/{plain_name(name)}
"""
