"""The fastest way to compute a micro-batch that leaves every example's result unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import assert_never

from shardplan.compiler.devices import GPUS
from shardplan.compiler.network import Network
from shardplan.compiler.parallel.placement import PlacementInputs
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Attention
from shardplan.schemas.graph.probe import Batching, Probe
from shardplan.schemas.objectives import Diffusion, Objective, Scoring, Sft
from shardplan.schemas.plan import Backend, Decision, PlannedCluster
from shardplan.schemas.plan.adapters import (
    ResolvedAdapter,
    ResolvedBottleneck,
    ResolvedIa3,
    ResolvedLora,
    ResolvedPTuning,
)
from shardplan.schemas.plan.forward import AttentionKernel, ChunkedLoss, Forward, LossKernel, ModelLoss
from shardplan.schemas.plan.training import Training
from shardplan.schemas.precision import POLICIES, DType

# Logits in one chunk of the loss: enough rows for a fast matmul, and few enough to take little memory.
_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}
_FLASH_MAX_HEAD_DIM = 256
_CPU_EXPERT_ROWS = 32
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


def _attention(
    probe: Probe, graph: ModelGraph, batching: Batching, dtype: DType, device: str
) -> tuple[AttentionKernel, str]:
    if probe.eager_attention:
        return "eager", "only the model's own formula keeps its soft cap, sinks or other terms"
    head_dims = {module.head_dim for module in graph.modules if isinstance(module, Attention)}
    if not (batching == "packed" and dtype == "bf16" and probe.flash_attention and head_dims):
        return "sdpa", "the faster kernels need bf16, packing, no dropout and keys as wide as values"
    if device == "cpu":
        return "strips", "a CPU runs bf16 matmuls faster than torch's attention kernel"
    if device in GPUS and all(dim % 8 == 0 and dim <= _FLASH_MAX_HEAD_DIM for dim in head_dims):
        return "varlen", "one flash kernel covers all packed examples"
    return "sdpa", "the variable-length kernel needs a GPU from the table, and heads of a multiple of 8 up to 256"


def _loss(probe: Probe, graph: ModelGraph, network: Network, chunk_logits: int) -> tuple[LossKernel, str]:
    if graph.head in network.wrapped:
        return ModelLoss(), "the head has an adapter"
    if probe.logits is None or graph.head is None:
        return ModelLoss(), "the logits are more than a scaled or capped linear layer"
    chunk_tokens = max(chunk_logits // graph.vocab_size, 1)
    loss = ChunkedLoss(head=graph.head, transform=probe.logits, chunk_tokens=chunk_tokens)
    return loss, "logits are needed only at labelled positions, and never all at once"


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


def ways_to_run(graph: ModelGraph) -> list[tuple[DType, Forward]]:
    """The forward passes to trace: one for each compute dtype and attention kernel that a spec can lead to."""
    probe = graph.probe if isinstance(graph.probe, Probe) else _UNPROBED
    loss, _ = _loss(probe, graph, Network(()), _CHUNK_LOGITS["cuda"])
    any_gpu = next(iter(GPUS))
    ways: list[tuple[DType, Forward]] = []
    for policy in POLICIES.values():
        for device in (any_gpu, "cpu"):
            attention, _ = _attention(probe, graph, probe.batching, policy.compute, device)
            ways.append((policy.compute, Forward(batching=probe.batching, attention=attention, loss=loss)))
    return list(dict.fromkeys(ways))


def _for_tokens(
    placing: PlacementInputs, training: Training, cluster: PlannedCluster, predicts_tokens: bool
) -> ChosenKernels:
    graph, network = placing.graph, placing.network
    probe = graph.probe if isinstance(graph.probe, Probe) else _UNPROBED
    batching, batching_reason = _batching(probe, graph, training)
    attention, attention_reason = _attention(probe, graph, batching, placing.dtypes.compute, cluster.device)
    decisions = [
        Decision(subject="batching", choice=batching, reason=batching_reason),
        Decision(subject="attention", choice=attention, reason=attention_reason),
    ]
    loss = None
    if predicts_tokens:
        loss, loss_reason = _loss(probe, graph, network, _CHUNK_LOGITS[cluster.device_type])
        decisions.append(Decision(subject="loss", choice=loss.kind, reason=loss_reason))

    pads_experts = placing.dtypes.matmul == "bf16" and cluster.device_type == "cpu"
    forward = Forward(
        batching=batching,
        attention=attention,
        loss=loss,
        fused_lora=_fused_lora(placing),
        expert_rows=_CPU_EXPERT_ROWS if pads_experts else 1,
        virtual_tokens=sum(each.virtual_tokens for each in network.adapters if isinstance(each, ResolvedPTuning)),
    )
    way = "in padded batches" if batching == "padded" else "one at a time"
    note = codes.NOT_PACKED.at("model.source", f"examples run {way}: {batching_reason}", "this is exact, but slower")
    notes = () if batching == "packed" or probe is _UNPROBED else (note,)
    return ChosenKernels(forward, tuple(decisions), notes)


def choose_kernels(
    objective: Objective, placing: PlacementInputs, training: Training, cluster: PlannedCluster
) -> ChosenKernels:
    match objective:
        case Sft():
            return _for_tokens(placing, training, cluster, predicts_tokens=True)
        case Scoring():
            return _for_tokens(placing, training, cluster, predicts_tokens=False)
        case Diffusion():
            # Images have one size, so they are stacked as they are. diffusers calls SDPA itself.
            forward = Forward(batching="padded", attention="sdpa", loss=None, fused_lora=_fused_lora(placing))
            return ChosenKernels(forward, decisions=(), notes=())
        case _:
            assert_never(objective)


def choose_backend(cluster: PlannedCluster) -> Backend:
    if cluster.device_type == "cpu":
        return Backend(collectives="send_recv", keeps_freed_memory=True)
    return Backend()
