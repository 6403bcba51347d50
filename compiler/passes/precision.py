"""Whether the cluster's device has the spec's precision."""

from collections.abc import Iterator

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.plan import PlannedCluster
from shardplan.schemas.precision import Precision


def precision_errors(precision: Precision, cluster: PlannedCluster) -> Iterator[Diagnostic]:
    gpu = cluster.gpu
    if gpu is not None and precision == "bf16" and not gpu.bf16:
        message = f"{cluster.device}, of compute capability {cluster.compute_capability}, has no {precision}"
        yield codes.PRECISION_UNSUPPORTED.at("precision", message, "set precision: fp32")


def capability_advice(cluster: PlannedCluster) -> Iterator[Diagnostic]:
    if cluster.gpu is not None and cluster.compute_capability is None:
        message = f"{cluster.device} is not in the table, so it is taken to have bf16 and flash attention, and no fp8"
        hint = "set cluster.compute_capability, as in 8.6 or gfx942. `run` tests the kernels on the real card"
        yield codes.CAPABILITY_ASSUMED.at("cluster.device", message, hint)
