"""Whether a job fits in memory, and the fewest devices on which it does."""

from dataclasses import replace

from shardplan.compiler.job import Job, Resolve
from shardplan.compiler.memory.estimate import room_for_tensors
from shardplan.compiler.parallel.placement import lay_out
from shardplan.compiler.parallel.shard_dims import uneven_shards
from shardplan.compiler.search.choices import valid_options
from shardplan.compiler.search.folding import Folded, fold
from shardplan.compiler.search.pipeline_option import AnyOption
from shardplan.compiler.search.ranking import any_that_fit, ranked
from shardplan.compiler.search.space import with_cluster, with_parallel
from shardplan.schemas.mesh import Mesh
from shardplan.schemas.plan import PlannedCluster
from shardplan.schemas.spec import Cluster, Spec

MOST_DEVICES_TRIED = 2**14
GPUS_IN_A_FULL_NODE = 8
_COUNTS_TRIED = 64


def _shards_evenly(option: AnyOption, job: Job) -> bool:
    return not job.placing.shard_dims or not any(uneven_shards(lay_out(job.placing, Mesh.of(option.parallel))))


def fit_of(spec: Spec, resolve: Resolve) -> AnyOption | None:
    """The option that the spec compiles to. None: it has an error, or does not fit the devices or the host."""
    job = resolve(spec)
    found = next(valid_options(ranked(fold(job)), job, resolve), None) if job else None
    return found[0] if found and _shards_evenly(*found) else None


def _resized(job: Job, nodes: int, devices_per_node: int) -> Job:
    size = ("nodes", "devices_per_node")
    cluster = Cluster(**job.spec.cluster.fields_except(*size), nodes=nodes, devices_per_node=devices_per_node)
    planned = PlannedCluster(**job.cluster.fields_except(*size), nodes=nodes, devices_per_node=devices_per_node)
    return replace(job, spec=with_cluster(job.spec, cluster), cluster=planned)


def _has_room(folded: Folded, resolve: Resolve) -> bool:
    """Whether any mesh fits."""
    cluster = folded.job.cluster
    if folded.state_bytes > room_for_tensors(cluster) * cluster.devices:
        return False
    for option in any_that_fit(folded):
        job = resolve(with_parallel(folded.job.spec, option.parallel))
        if job and _shards_evenly(option, job):
            return True
    return False


def _node_size(cluster: PlannedCluster) -> int:
    """A spec with several nodes is taken to use all of each. One with a single node may use only some of its GPUs."""
    if cluster.nodes == 1 and cluster.device_type == "cuda":
        return max(cluster.devices_per_node, GPUS_IN_A_FULL_NODE)
    return cluster.devices_per_node


def fewest_devices(job: Job, resolve: Resolve) -> Cluster | None:
    """The smallest cluster that fits with some mesh: part of one node, or whole nodes. None: there is none."""
    automatic = resolve(with_parallel(job.spec, "auto"))
    if automatic is None:
        return None
    folded = fold(automatic)
    per_node = _node_size(job.cluster)

    def cluster_if_fits(nodes: int, devices: int = per_node) -> Cluster | None:
        resized = _resized(folded.job, nodes, devices)
        return resized.spec.cluster if _has_room(replace(folded, job=resized), resolve) else None

    in_one_node = (cluster_if_fits(1, devices) for devices in range(1, min(per_node, _COUNTS_TRIED) + 1))
    if cluster := next(filter(None, in_one_node), None):
        return cluster
    enough_nodes = 1
    while not cluster_if_fits(enough_nodes):
        enough_nodes *= 2
        if enough_nodes * per_node > MOST_DEVICES_TRIED:
            return None
    # Bisection would not work: a count that divides the experts may fit where a larger one does not.
    too_few_nodes = enough_nodes // 2
    step = max(too_few_nodes // _COUNTS_TRIED, 1)
    node_counts = [*range(too_few_nodes + step, enough_nodes, step), enough_nodes]
    return next(filter(None, map(cluster_if_fits, node_counts)))
