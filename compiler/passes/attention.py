"""The fastest attention kernel that keeps a model's results, on a given device."""

from typing import Literal, NamedTuple

from shardplan.compiler.network import in_tower
from shardplan.schemas.gpus import GpuFeatures
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Attention
from shardplan.schemas.graph.probe import AttentionKernel, Batching, Probe
from shardplan.schemas.precision import DType

FLASH_MAX_HEAD_DIM = 256


class ChosenAttention(NamedTuple):
    kernel: AttentionKernel
    reason: str


def text_attention(graph: ModelGraph) -> list[Attention]:
    return [each for each in graph.modules if isinstance(each, Attention) and not in_tower(each.name, graph)]


def _on_cpu(probe: Probe, graph: ModelGraph, batching: Batching, dtype: DType) -> ChosenAttention:
    if probe.eager_attention:
        return ChosenAttention("eager", "only the model's own formula keeps its soft cap, sinks or other terms")
    is_plain = probe.flash_attention and not probe.narrow_values and text_attention(graph)
    if batching == "packed" and dtype == "bf16" and is_plain:
        return ChosenAttention("strips", "a CPU runs bf16 matmuls faster than torch's attention kernel")
    return ChosenAttention("sdpa", "the faster kernel needs bf16, packing, no dropout and keys as wide as values")


def _on_gpu(probe: Probe, graph: ModelGraph, dtype: DType, gpu: GpuFeatures) -> ChosenAttention:
    is_replaceable = probe.batching == "packed" or probe.replaceable_attention
    is_fast = gpu.fast_kernels and probe.flash_attention
    if probe.eager_attention:
        if is_replaceable and is_fast and probe.attention_terms:
            terms = " and ".join(probe.attention_terms).replace("_", " ")
            return ChosenAttention("flex", f"flex attention keeps the model's {terms}, and stores no scores")
        return ChosenAttention("eager", "only the model's own formula keeps its terms on this device")
    if not is_replaceable:
        return ChosenAttention("sdpa", "the model's attention cannot be replaced")
    widths = {max(each.head_dim, each.value_dim or 0) for each in text_attention(graph)}
    if not (is_fast and dtype == "bf16" and widths):
        return ChosenAttention("efficient", "flash attention needs bf16 and no dropout. This too stores no scores")
    if max(widths) > FLASH_MAX_HEAD_DIM:
        return ChosenAttention("flex", f"flash attention takes heads of up to {FLASH_MAX_HEAD_DIM}")
    return ChosenAttention("varlen", "one flash kernel covers all examples")


def choose_attention(
    probe: Probe, graph: ModelGraph, batching: Batching, dtype: DType, gpu: GpuFeatures | None
) -> ChosenAttention:
    return _on_cpu(probe, graph, batching, dtype) if gpu is None else _on_gpu(probe, graph, dtype, gpu)


def attention_fallback(probe: Probe) -> Literal["eager", "efficient"]:
    """What replaces `varlen` or `flex`."""
    return "eager" if probe.eager_attention else "efficient"
