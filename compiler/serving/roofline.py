"""Upper bounds on the prefill and decode rates, from a GPU's peak arithmetic, memory and link rates.

A pass takes as long as the slowest of the three, as if they overlapped fully and nothing had any latency.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

from shardplan.compiler.devices import Hardware
from shardplan.compiler.serving.footprints import GpuFootprint
from shardplan.compiler.serving.matrices import LocalMatrices, head_groups, known
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.shape_rules import Case
from shardplan.compiler.serving.weights import bits_of
from shardplan.schemas.gpus import GpuFeatures
from shardplan.schemas.serving.shape import CompressedAttention, GroupedAttention, LatentAttention, ServingShape

# The length of a request when the load gives none.
DEFAULT_CONTEXT = 4096
_ACTIVATION_BYTES = 2


def timed_context(shape: ServingShape, needs: Needs) -> int:
    return needs.context or min(DEFAULT_CONTEXT, shape.context or DEFAULT_CONTEXT)


@dataclass(frozen=True)
class _Batch:
    """One pass through one stage."""

    tokens: float
    """On the busiest attention rank."""
    all_tokens: float
    """On all attention ranks together."""
    requests: float
    """On the busiest rank. Each needs one row of logits, and reads or writes its KV cache once."""
    attended: float
    """The earlier tokens that a token has, on average."""


def _speedup(bits: float, hardware: Hardware) -> int:
    """Tensor cores double their rate with each halving of the bits, down to the narrowest type that they have."""
    capability = hardware.compute_capability or "8.0"
    has_fp4 = capability == "gfx950" or (not capability.startswith("gfx") and float(capability) >= 10)
    if bits < 8 and has_fp4:
        return 4
    return 2 if bits < 16 and GpuFeatures.of(capability).fp8 else 1


def _attended(case: Case, tokens: float) -> float:
    """How many of these earlier tokens a token reads in a layer without a window."""
    indexer = case.shape.attention.indexer if case.shape.attention else None
    return min(tokens, indexer.selected) if indexer and indexer.selected else tokens


def _attention_flops(case: Case, gpu: GpuFootprint, batch: _Batch) -> float:
    """Of the scores and the weighted values, for one token."""
    seen = _attended(case, batch.attended)
    match attention := case.shape.attention:
        case None:
            return 0
        case GroupedAttention():
            spans = zip(head_groups(attention, gpu.stage), (seen, min(seen, attention.window)), strict=True)
            work = sum(
                layers * known(sizes.heads) * (known(sizes.head_size) + known(sizes.value_size)) * span
                for (sizes, layers), span in spans
            )
        case LatentAttention():
            size = known(attention.nope_size) + known(attention.rope_size) + known(attention.value_size)
            work = gpu.stage.attention * known(attention.heads) * size * seen
        case CompressedAttention():
            entries = gpu.stage.attention * min(seen, attention.window)
            entries += sum(seen / ratio for ratio in gpu.stage.tokens_per_entry)
            work = known(attention.heads) * 2 * known(attention.head_size) * entries
        case _:
            assert_never(attention)
    return 2 * work / case.shards.attention


def _use(matrices: LocalMatrices, case: Case, batch: _Batch) -> tuple[float, float]:
    """The share of these matrices that a pass reads, and the tokens that each multiplies on average."""
    experts, shards, mapping = case.shape.experts, case.shards, case.mapping
    if matrices.role in ("embedding", "tower"):
        return 0, 0
    if matrices.role == "head":
        return 1, batch.requests
    if matrices.role == "experts" and experts:  # the router is taken to spread tokens evenly
        chance = min(1, experts.active / max(1, known(experts.count)))
        return 1 - (1 - chance) ** batch.all_tokens, chance * batch.all_tokens
    if matrices.role in ("dense", "shared"):
        # Each GPU does an equal share of the work, however the matrix is split.
        split = shards.dense if matrices.role == "dense" else shards.shared
        return 1, batch.all_tokens * split / mapping.stage_devices
    return 1, batch.tokens


def _link_seconds(case: Case, gpu: GpuFootprint, batch: _Batch, hardware: Hardware, needs: Needs) -> float:
    """Each block's result is summed over its GPUs, and with data-parallel attention tokens travel to their experts."""
    mapping, stage = case.mapping, gpu.stage
    token_bytes = known(case.shape.hidden_size) * _ACTIVATION_BYTES
    routed_layers = stage.experts if mapping.attention_dp_size > 1 else 0
    summed = (stage.attention + stage.recurrent + stage.dense + stage.experts - routed_layers) * batch.tokens
    routed = 2 * routed_layers * batch.all_tokens / mapping.stage_devices
    active = case.shape.experts.active if case.shape.experts else 1

    def sent(summing: int, routing: int, sharers: int) -> float:
        """By one GPU, where the sum has `summing` parties and the experts `routing`."""
        tokens = summed * (1 - 1 / summing) / sharers + routed * min(active, routing) * (1 - 1 / routing)
        return tokens * token_bytes

    linked = needs.linked_gpus
    over_links = sent(mapping.tensor_size, mapping.stage_devices, 1)
    over_network = sent(math.ceil(mapping.tensor_size / linked), math.ceil(mapping.stage_devices / linked), linked)
    return max(over_links / hardware.link_bandwidth, over_network / hardware.network_bandwidth)


def _pass_seconds(case: Case, gpu: GpuFootprint, batch: _Batch, hardware: Hardware, needs: Needs) -> float:
    read = batch.requests * gpu.cache.settled_bytes(round(_attended(case, batch.attended)))
    flops = batch.tokens * _attention_flops(case, gpu, batch)
    for matrices in gpu.matrices:
        bits = bits_of(matrices, gpu.settings.quantization)
        share, tokens = _use(matrices, case, batch)
        read += share * matrices.parameters * bits / 8
        flops += 2 * tokens * matrices.parameters / _speedup(bits, hardware)
    links = _link_seconds(case, gpu, batch, hardware, needs)
    return max(read / hardware.memory_bandwidth, flops / hardware.bf16_flops, links)


def rates_of(case: Case, gpus: Sequence[GpuFootprint], needs: Needs) -> tuple[int, int] | None:
    """Tokens a second in prefill and in decode. `gpus` has one for each stage."""
    if (hardware := needs.hardware) is None:
        return None
    context, ranks = timed_context(case.shape, needs), case.mapping.attention_dp_size

    # Prompts keep every rank and every stage busy, so the slowest stage sets the pace.
    prompt = max(context, DEFAULT_CONTEXT)  # short prompts share a batch
    prompts = _Batch(prompt, ranks * prompt, prompt / context, context / 2)
    prefill_seconds = max(_pass_seconds(case, gpu, prompts, hardware, needs) for gpu in gpus)

    # A request's next token waits for its last to leave the pipeline. Only several batches fill the stages.
    busiest = math.ceil(needs.concurrency / ranks)
    batches = min(len(gpus), busiest)
    step = _Batch(busiest / batches, needs.concurrency / batches, busiest / batches, context)
    stages = [_pass_seconds(case, gpu, step, hardware, needs) for gpu in gpus]
    decode_seconds = max(sum(stages), batches * max(stages))

    if not (prefill_seconds and decode_seconds):
        return None
    return int(ranks * prompt / prefill_seconds), int(needs.concurrency / decode_seconds)
