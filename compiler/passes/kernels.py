"""The fastest way to compute a micro-batch that leaves every example's result unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import assert_never, get_args

from shardplan.compiler.network import Network
from shardplan.compiler.parallel.context import context_obstacle
from shardplan.compiler.parallel.placement import PlacementInputs
from shardplan.compiler.passes.attention import choose_attention
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.gpus import GpuFeatures
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.hybrid import HybridImplementation
from shardplan.schemas.graph.modules import Experts
from shardplan.schemas.graph.probe import Batching, Probe
from shardplan.schemas.names import parent_of
from shardplan.schemas.objectives import Diffusion, Dpo, Kto, Objective, Orpo, Reward, Scoring, Sft, SimPo
from shardplan.schemas.plan import Backend, Decision, PlannedCluster
from shardplan.schemas.plan.adapters import (
    ResolvedAdapter,
    ResolvedBottleneck,
    ResolvedIa3,
    ResolvedLora,
    ResolvedPTuning,
)
from shardplan.schemas.plan.forward import ChunkedLoss, ExpertMatmul, Forward, LossKernel, ModelLoss
from shardplan.schemas.plan.training import Training
from shardplan.schemas.precision import DTYPE_BYTES, DType

# Logits in one chunk of the loss: enough rows for a fast matmul, and few enough to take little memory.
_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}

_CPU_EXPERT_ROWS = 32
# A grouped matmul takes only rows of a multiple of this size.
_GROUPED_ROW_BYTES = 16
_MOST_GROUPS = 1023
ANY_GPU = GpuFeatures.of("8.0")
_UNPROBED = Probe(batching="single", eager_attention=True, logits=None)


@dataclass(frozen=True)
class ChosenKernels:
    forward: Forward
    decisions: tuple[Decision, ...]
    notes: Diagnostics


def _batching(probe: Probe, graph: ModelGraph, training: Training) -> tuple[Batching, str]:
    if probe is _UNPROBED:
        return "single", "the model could not be probed"
    if graph.rescales_past is not None and training.max_length > graph.rescales_past:
        return "single", f"past {graph.rescales_past} tokens, positions are rescaled by the batch's longest example"
    reasons = {
        "packed": "packed examples give the results of separate ones",
        "padded": "packed examples would affect each other, or lose their positions or masks",
        "single": "both packing and padding would change an example's result",
    }
    return probe.batching, reasons[probe.batching]


def _hybrid(probe: Probe, dtype: DType, gpu: GpuFeatures | None) -> tuple[HybridImplementation | None, str]:
    if not probe.hybrid_kernels:
        return None, ""
    kernels = " and ".join(probe.hybrid_kernels).replace("_", " ")
    # In fp32, Triton's matmuls would round their inputs to TF32.
    if gpu and gpu.fast_kernels and dtype == "bf16":
        return "fla", f"one fused kernel covers all examples, for the model's {kernels}"
    return "reference", f"the fused kernels for the model's {kernels} need bf16 and a recent GPU"


def _loss(
    probe: Probe, graph: ModelGraph, network: Network, chunk_logits: int, fused: bool = False
) -> tuple[LossKernel, str]:
    if graph.head in network.wrapped:
        return ModelLoss(), "the head has an adapter"
    if probe.logits is None or graph.head is None:
        return ModelLoss(), "the logits are more than a scaled or capped linear layer"
    chunk_tokens = max(chunk_logits // graph.vocab_size, 1)
    loss = ChunkedLoss(head=graph.head, transform=probe.logits, chunk_tokens=chunk_tokens, fused=fused)
    return loss, "logits are needed only at labelled positions, and never all at once"


def expert_matmul(graph: ModelGraph, dtype: DType, gpu: GpuFeatures | None = None) -> ExpertMatmul:
    experts = set(graph.standard_experts)
    matrices = (each for each in graph.parameters if len(each.shape) == 3 and parent_of(each.name) in experts)
    row_bytes = {width * DTYPE_BYTES[dtype] for matrix in matrices for width in matrix.shape[1:]}
    is_aligned = all(size % _GROUPED_ROW_BYTES == 0 for size in row_bytes)
    most = max((each.count for each in graph.modules if isinstance(each, Experts)), default=0)
    has_kernel = gpu is None or (gpu.fast_kernels and most <= _MOST_GROUPS)
    return "looped" if experts and not (is_aligned and has_kernel) else "grouped"


def _with_changed_output(adapter: ResolvedAdapter) -> Iterator[str]:
    """The linear layers whose output this adapter makes more than `base(x) + scale * B(A(x))`."""
    if isinstance(adapter, ResolvedLora):
        if adapter.dora or adapter.drops_output:
            yield from adapter.modules
        if adapter.position_strategy == "biasadd":
            yield from adapter.positioned
        yield from (layer.name for layer in adapter.split)
        yield from adapter.quantized
    elif isinstance(adapter, ResolvedIa3):
        yield from (layer.name for layer in adapter.layers if layer.side == "outputs")
    elif isinstance(adapter, ResolvedBottleneck):
        yield from (site.after for site in adapter.sites)


def _fused_lora(placing: PlacementInputs) -> tuple[str, ...]:
    adapters = placing.network.adapters
    unfused = {name for adapter in adapters for name in _with_changed_output(adapter)}
    unfused |= {name.removesuffix(".base_layer") for name in placing.tensor.styles}
    modules = (name for adapter in adapters if isinstance(adapter, ResolvedLora) for name in adapter.modules)
    return tuple(name for name in modules if name not in unfused)


def probe_of(graph: ModelGraph) -> Probe:
    return graph.probe if isinstance(graph.probe, Probe) else _UNPROBED


def ways_to_run(graph: ModelGraph) -> list[tuple[DType, Forward]]:
    """The forward passes to trace: one for each compute dtype and choice of kernels that a spec can lead to."""
    probe = probe_of(graph)
    loss, _ = _loss(probe, graph, Network(()), _CHUNK_LOGITS["cuda"])
    ways: list[tuple[DType, Forward]] = []
    for dtype in get_args(DType):
        kernels = [choose_attention(probe, graph, probe.batching, dtype, gpu).kernel for gpu in (ANY_GPU, None)]
        if probe.flash_attention and not probe.narrow_values:
            # Then a CPU's SDPA stores no scores either, and the estimate derives this kernel from another.
            kernels = [kernel for kernel in kernels if kernel != "efficient"]
        on_gpu, on_cpu = (_hybrid(probe, dtype, gpu)[0] for gpu in (ANY_GPU, None))
        # A GPU's attention goes with both, since the CPU's way is also the fallback.
        for kernel, hybrid in ((kernels[0], on_gpu), *((each, on_cpu) for each in kernels)):
            ways.append((dtype, Forward(batching=probe.batching, attention=kernel, hybrid=hybrid, loss=loss)))
    return list(dict.fromkeys(ways))


def _sharing_obstacle(graph: ModelGraph, batching: Batching, virtual_tokens: int) -> str | None:
    """Sharing needs what context parallelism does: that only attention and the known scans mix positions."""
    if batching != "packed":
        return "the model does not run packed"
    return "each sequence gets its own virtual tokens" if virtual_tokens else context_obstacle(graph)


def _for_tokens(
    placing: PlacementInputs, training: Training, cluster: PlannedCluster, predicts_tokens: bool, may_compile: bool
) -> ChosenKernels:
    graph, network = placing.graph, placing.network
    probe, gpu, dtype = probe_of(graph), cluster.gpu, placing.dtypes.compute
    batching, batching_reason = _batching(probe, graph, training)
    attention, attention_reason = choose_attention(probe, graph, batching, dtype, gpu)
    decisions = [
        Decision(subject="batching", choice=batching, reason=batching_reason),
        Decision(subject="attention", choice=attention, reason=attention_reason),
    ]
    hybrid, hybrid_reason = _hybrid(probe, dtype, gpu)
    if hybrid:
        decisions.append(Decision(subject="hybrid layers", choice=hybrid, reason=hybrid_reason))
    loss = None
    if predicts_tokens:
        fused = may_compile and gpu is not None and gpu.fast_kernels
        loss, loss_reason = _loss(probe, graph, network, _CHUNK_LOGITS[cluster.device_type], fused)
        decisions.append(Decision(subject="loss", choice=loss.kind, reason=loss_reason))

    virtual_tokens = sum(each.virtual_tokens for each in network.adapters if isinstance(each, ResolvedPTuning))
    shares_prompts = False
    if training.sequences > 1:
        obstacle = _sharing_obstacle(graph, batching, virtual_tokens)
        shares_prompts, reason = obstacle is None, obstacle or "outside attention, the model treats each token alone"
        decisions.append(
            Decision(subject="a pair's prompt", choice="once" if shares_prompts else "twice", reason=reason)
        )

    pads_experts = dtype == "bf16" and gpu is None
    forward = Forward(
        batching=batching,
        attention=attention,
        flash_version=gpu.flash_version if gpu and attention == "varlen" else None,
        hybrid=hybrid,
        loss=loss,
        expert_matmul=expert_matmul(graph, dtype, gpu),
        fused_lora=_fused_lora(placing),
        expert_rows=_CPU_EXPERT_ROWS if pads_experts else 1,
        virtual_tokens=virtual_tokens,
        shares_prompts=shares_prompts,
    )
    way = "in padded batches" if batching == "padded" else "one at a time"
    note = codes.NOT_PACKED.at("model.source", f"examples run {way}: {batching_reason}", "this is exact, but slower")
    notes = () if batching == "packed" or probe is _UNPROBED else (note,)
    return ChosenKernels(forward, tuple(decisions), notes)


def choose_kernels(
    objective: Objective, placing: PlacementInputs, training: Training, cluster: PlannedCluster, may_compile: bool
) -> ChosenKernels:
    match objective:
        case Sft() | Dpo() | Orpo() | SimPo() | Kto():
            return _for_tokens(placing, training, cluster, predicts_tokens=True, may_compile=may_compile)
        case Scoring() | Reward():
            return _for_tokens(placing, training, cluster, predicts_tokens=False, may_compile=may_compile)
        case Diffusion():
            # Images have one size, so they are stacked as they are. diffusers calls SDPA itself.
            forward = Forward(batching="padded", attention="sdpa", loss=None, fused_lora=_fused_lora(placing))
            return ChosenKernels(forward, decisions=(), notes=())
        case _:
            assert_never(objective)


def choose_backend(cluster: PlannedCluster) -> Backend:
    if cluster.device_type == "cpu":
        return Backend(collectives="send_recv", keeps_freed_memory=True)
    return Backend(prefetches_experts=True)
