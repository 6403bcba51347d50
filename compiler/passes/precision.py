"""Whether the cluster's device has the spec's precision, and which layers multiply in fp8."""

from collections.abc import Iterator

from shardplan.compiler.network import called_blocks, is_called, without_base_layer
from shardplan.compiler.parallel.placement import PlacementInputs
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Experts, Linear
from shardplan.schemas.names import enclosing, parent_of
from shardplan.schemas.plan import PlannedCluster
from shardplan.schemas.plan.layout import Layout
from shardplan.schemas.precision import POLICIES, Precision, PrecisionPolicy

# An fp8 matmul takes only widths of a multiple of this.
_FP8_MULTIPLE = 16
# A layer that is more times as wide on one side is a gate or a router: sensitive to rounding, and cheap.
_FP8_MOST_SKEW = 16


def precision_errors(precision: Precision, cluster: PlannedCluster) -> Iterator[Diagnostic]:
    gpu = cluster.gpu
    if gpu is None or gpu.has(POLICIES[precision].matmul):
        return
    hint = f"set precision: {'bf16' if gpu.bf16 else 'fp32'}"
    if cluster.compute_capability is None:
        message = f"it is not known whether {cluster.device} has {precision}"
        hint += ", or give cluster.compute_capability"
    else:
        message = f"{cluster.device}, of compute capability {cluster.compute_capability}, has no {precision}"
    yield codes.PRECISION_UNSUPPORTED.at("precision", message, hint)


def fp8_layers(graph: ModelGraph, dtypes: PrecisionPolicy) -> list[Linear]:
    """The blocks' large matrices. The layout has no say in this, since it changes the result."""
    if dtypes.matmul != "fp8":
        return []
    blocks = set(called_blocks(graph))
    in_fp32 = {parent_of(each.name) for each in graph.parameters if each.keep_fp32}

    def suits(layer: Linear) -> bool:
        narrow, wide = sorted((layer.inputs, layer.outputs))
        has_widths = narrow % _FP8_MULTIPLE == wide % _FP8_MULTIPLE == 0 and wide <= _FP8_MOST_SKEW * narrow
        is_plain = layer.role is not None and not layer.transposed and layer.name not in in_fp32
        return has_widths and is_plain and enclosing(layer.name, blocks) is not None and is_called(layer.name, graph)

    return [each for each in graph.modules if isinstance(each, Linear) and suits(each)]


def fp8_errors(placing: PlacementInputs, tensor_degree: int) -> Iterator[Diagnostic]:
    layers = fp8_layers(placing.graph, placing.dtypes)
    if placing.dtypes.matmul == "fp8" and not layers:
        message = f"{placing.graph.architecture} has no linear layer in its blocks that can multiply in fp8"
        yield codes.PRECISION_UNSUPPORTED.at("precision", message, "set precision: bf16")
    styles = {without_base_layer(name): style for name, style in placing.tensor.styles.items()} if layers else {}
    for layer in (each for each in layers if styles.get(each.name, "").startswith(("colwise", "rowwise"))):
        width = layer.outputs if styles[layer.name].startswith("colwise") else layer.inputs
        if width % (tensor_degree * _FP8_MULTIPLE):
            message = f"in fp8, each shard of {layer.name}'s width of {width} must be a multiple of {_FP8_MULTIPLE}"
            yield codes.TENSOR_SPLITS_WIDTH.at("parallel.tensor", message, "lower it, or set precision: bf16")
            return


def precision_advice(placing: PlacementInputs, cluster: PlannedCluster, layout: Layout) -> Iterator[Diagnostic]:
    if cluster.gpu is not None and cluster.compute_capability is None:
        message = f"{cluster.device} is not in the table, so it is taken to have bf16 and flash attention"
        hint = "set cluster.compute_capability, as in 8.6 or gfx942. `run` tests the kernels on the real card"
        yield codes.CAPABILITY_ASSUMED.at("cluster.device", message, hint)
    if placing.dtypes.matmul != "fp8":
        return
    if cluster.gpu is None:
        yield codes.FP8_LIMITED.at("precision", "a CPU only emulates fp8", "it rounds as a GPU does, and is slow")
    elif not layout.compiled:
        message = "the blocks are not compiled, so the casts to fp8 take longer than its matmuls save"
        yield codes.FP8_NOT_COMPILED.at("precision", message, "set precision: bf16, or train.compile: true")
    if any(isinstance(each, Experts) for each in placing.graph.modules):
        yield codes.FP8_LIMITED.at("precision", "the routed experts multiply in bf16", "expect a smaller gain")
