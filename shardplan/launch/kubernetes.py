"""Writes the Kubernetes Job that starts a plan on a cluster, and its Service."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.files.quoting import plain_name, yaml_quoted
from shardplan.launch.local import SECONDS_TO_SAVE, for_torchrun
from shardplan.launch.scripts import job_variables, torchrun_words
from shardplan.schemas.plan import PlannedCluster


class Resource(NamedTuple):
    name: str
    amount: int


class SecretKey(NamedTuple):
    secret: str
    key: str
    is_optional: bool


# Clusters name their adapters as they like. With a wrong name the pods wait in plain sight, while without one NCCL
# would fall back to TCP in silence.
DEFAULT_RDMA = Resource("rdma/ib", 1)
DEFAULT_TOKEN = SecretKey("hf-token", "token", is_optional=True)


@dataclass(frozen=True)
class Pod:
    """What the plan does not say about a node's pod."""

    image: str
    claim: str
    mount: str
    hf_home: str
    token: SecretKey
    rdma: Resource | None


def _unexpanded(text: str) -> str:
    """In a command and in a variable's value, Kubernetes expands `$(NAME)` and reads `$$` as `$`."""
    return text.replace("$", "$$")


def _environment(pod: Pod) -> list[str]:
    variables = job_variables(pod.hf_home)
    entries = [f"{{name: {name}, value: {yaml_quoted(_unexpanded(value))}}}" for name, value in variables.items()]
    secret, key, is_optional = pod.token
    reference = f"{{name: {yaml_quoted(secret)}, key: {yaml_quoted(key)}, optional: {str(is_optional).lower()}}}"
    return [*entries, f"{{name: HF_TOKEN, valueFrom: {{secretKeyRef: {reference}}}}}"]


def _limits(cluster: PlannedCluster, rdma: Resource | None) -> list[str]:
    gpus = [f"{cluster.maker}.com/gpu: {cluster.devices_per_node}"] if cluster.maker else []
    return [*gpus, f"{yaml_quoted(rdma.name)}: {rdma.amount}"] if rdma else gpus


def kubernetes_job(cluster: PlannedCluster, arguments: Sequence[str], name: str, port: int, pod: Pod) -> str:
    name = plain_name(name)
    rendezvous = ["--node-rank=$(JOB_COMPLETION_INDEX)", f"--master-addr={name}-0.{name}", f"--master-port={port}"]
    command = [*torchrun_words(cluster, rendezvous), *(_unexpanded(for_torchrun(each)) for each in arguments)]
    environment = "\n".join(f"            - {entry}" for entry in _environment(pod))
    # RDMA locks the memory that it sends from.
    security = "          securityContext: {capabilities: {add: [IPC_LOCK]}}\n" if pod.rdma else ""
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
          image: {yaml_quoted(pod.image)}
          command: [{", ".join(map(yaml_quoted, command))}]
          env:
{environment}
{security}          resources:
            limits: {{{", ".join(_limits(cluster, pod.rdma))}}}
          volumeMounts:
            - {{name: shared, mountPath: {yaml_quoted(pod.mount)}}}
            - {{name: shm, mountPath: /dev/shm}}
      volumes:
        - {{name: shared, persistentVolumeClaim: {{claimName: {yaml_quoted(pod.claim)}}}}}
        - {{name: shm, emptyDir: {{medium: Memory}}}}
"""
