"""The fast kernels of a GPU plan, each with its fallback and the memory that the fallback takes."""

from collections.abc import Iterator
from dataclasses import replace

from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.network import called_blocks
from shardplan.compiler.passes.attention import attention_fallback, text_attention
from shardplan.compiler.passes.kernels import probe_of
from shardplan.compiler.search.choices import Choice
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.probe import AttentionKernel
from shardplan.schemas.names import parent_of
from shardplan.schemas.plan.device_checks import AttentionShape, DeviceChecks, Fallback
from shardplan.schemas.plan.forward import ChunkedLoss, Forward


def _extra_bytes(choice: Choice, attention: AttentionKernel) -> int:
    job = choice.job
    forward = Forward(**job.forward.fields_except("attention"), attention=attention)
    changed = replace(job, kernels=replace(job.kernels, forward=forward))
    memory = Estimator(changed, choice.footprint).memory(choice.settings)
    return max(memory.needed_bytes - choice.memory.needed_bytes, 0)


def _fallbacks(choice: Choice) -> Iterator[Fallback]:
    """Only attention's takes more memory. The estimate is already that of the others' fallbacks."""
    forward, layout = choice.job.forward, choice.layout
    if forward.flash_version:
        yield Fallback(kernel=forward.flash_version, instead="FA2")
    if forward.attention == "varlen" or forward.attention == "flex":
        instead = attention_fallback(probe_of(choice.job.placing.graph))
        yield Fallback(kernel=forward.attention, instead=instead, extra_bytes=_extra_bytes(choice, instead))
    if isinstance(forward.loss, ChunkedLoss) and forward.loss.fused:
        yield Fallback(kernel="fused_loss", instead="unfused_loss")
    if layout.grouped_experts and forward.expert_matmul == "grouped":
        yield Fallback(kernel="grouped_experts", instead="looped_experts")
    if layout.compiled:
        yield Fallback(kernel="compiled_blocks", instead="plain_blocks")


def _attention_shapes(choice: Choice) -> Iterator[AttentionShape]:
    layout = choice.layout
    colwise = (each.name.removesuffix(".base_layer") for each in layout.tensor_styles if each.style == "colwise")
    split = set(map(parent_of, colwise))
    for layer in text_attention(choice.job.placing.graph):
        shards = layout.mesh.tensor if layer.name in split else 1
        if layer.head_dim:
            yield AttentionShape(
                heads=max(layer.heads // shards, 1),
                kv_heads=max(layer.kv_heads // shards, 1),
                head_dim=layer.head_dim,
                value_dim=layer.value_dim or layer.head_dim,
            )


def _blocks_of_each_kind(graph: ModelGraph) -> int:
    if graph.activations is None:
        return len(called_blocks(graph))
    kinds = graph.activations.kinds
    return max(map(kinds.index, set(kinds)), default=0) + 1


def plan_device_checks(choice: Choice) -> DeviceChecks:
    job = choice.job
    if job.cluster.gpu is None:
        return DeviceChecks()
    graph = job.placing.graph
    return DeviceChecks(
        fallbacks=tuple(_fallbacks(choice)),
        attention_shapes=tuple(dict.fromkeys(_attention_shapes(choice))),
        attention_terms=probe_of(graph).attention_terms,
        blocks=_blocks_of_each_kind(graph),
    )
