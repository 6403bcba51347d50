"""The fast kernels of a GPU plan, each with its fallback and the memory that the fallback takes."""

from collections.abc import Iterator
from dataclasses import replace

from shardplan.compiler.network import called_blocks
from shardplan.compiler.parallel.context import head_splits
from shardplan.compiler.passes.attention import attention_fallback
from shardplan.compiler.passes.kernels import probe_of
from shardplan.compiler.search.choices import Choice
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.hybrid import ConvolutionShape, HybridKernel, HybridShape, ScanShape
from shardplan.schemas.plan.device_checks import AttentionShape, DeviceChecks, Fallback, FastKernel, Replacement
from shardplan.schemas.plan.forward import ChunkedLoss
from shardplan.schemas.plan.layout import Layout


def _with_memory(choice: Choice, kernel: FastKernel, instead: Replacement) -> Fallback:
    job = choice.job
    changed = replace(job, kernels=replace(job.kernels, forward=job.forward.with_fallback(instead)))
    memory = choice.option.memory(changed)
    return Fallback(
        kernel=kernel, instead=instead, extra_bytes=max(memory.needed_bytes - choice.memory.needed_bytes, 0)
    )


def _fallbacks(choice: Choice) -> Iterator[Fallback]:
    """Only those of attention and fla take more memory. The estimate is already that of the others' fallbacks."""
    forward, layout = choice.job.forward, choice.layout
    if forward.flash_version:
        yield Fallback(kernel=forward.flash_version, instead="FA2")
    if forward.attention == "varlen" or forward.attention == "flex":
        yield _with_memory(choice, forward.attention, attention_fallback(probe_of(choice.job.placing.graph)))
    if forward.hybrid == "fla":
        yield _with_memory(choice, "fla", "reference_code")
    if isinstance(forward.loss, ChunkedLoss) and forward.loss.fused:
        yield Fallback(kernel="fused_loss", instead="unfused_loss")
    if layout.grouped_experts and forward.expert_matmul == "grouped":
        yield Fallback(kernel="grouped_experts", instead="looped_experts")
    if layout.compiled:
        yield Fallback(kernel="compiled_blocks", instead="plain_blocks")


def _attention_shapes(choice: Choice) -> Iterator[AttentionShape]:
    for layer, split in head_splits(choice.job.placing.graph, choice.layout):
        if layer.head_dim:
            yield AttentionShape(
                heads=split.local_heads,
                kv_heads=split.local_key_heads,
                head_dim=layer.head_dim,
                value_dim=layer.value_dim or layer.head_dim,
            )


def _usual_shape(kernel: HybridKernel) -> HybridShape:
    if kernel == "convolution":
        return ConvolutionShape(channels=4096, width=4, bias=True, silu=True)
    return ScanShape(kernel=kernel, heads=16, key_heads=16, key_dim=128, value_dim=128)


def _hybrid_shapes(graph: ModelGraph) -> Iterator[HybridShape]:
    """The model's own are known only if it could be traced."""
    if graph.activations is None:
        return map(_usual_shape, probe_of(graph).hybrid_kernels)
    return (shape for trace in graph.activations.traces for shape in trace.hybrid_shapes)


def _blocks_to_test(graph: ModelGraph, layout: Layout) -> int:
    """The first block is compiled apart if its input needs no gradient, and so are checkpointed blocks."""
    if graph.activations is None:
        return len(called_blocks(graph))
    kinds = graph.activations.kinds
    of_each_kind = max(map(kinds.index, set(kinds)), default=0) + 1
    is_partly_checkpointed = any(
        0 < len(blocks) < len(kinds) for blocks in (layout.checkpointed, layout.selectively_checkpointed)
    )
    return min(max(of_each_kind, 2) + is_partly_checkpointed, len(kinds))


def plan_device_checks(choice: Choice) -> DeviceChecks:
    job = choice.job
    if job.cluster.gpu is None:
        return DeviceChecks()
    graph = job.placing.graph
    return DeviceChecks(
        fallbacks=tuple(_fallbacks(choice)),
        attention_shapes=tuple(dict.fromkeys(_attention_shapes(choice))),
        attention_terms=probe_of(graph).attention_terms,
        hybrid_shapes=tuple(dict.fromkeys(_hybrid_shapes(graph))),
        blocks=_blocks_to_test(graph, choice.layout),
    )
