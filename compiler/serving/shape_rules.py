"""The rules of shape: whether an engine can shard a model as a mapping asks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardplan.compiler.serving.engine_rules import EngineRules
from shardplan.compiler.serving.shard_counts import ShardCounts
from shardplan.compiler.serving.stages import depth_of
from shardplan.compiler.wording import either
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Code, Diagnostic
from shardplan.schemas.serving import MAX_GPUS, TP, ParallelMapping
from shardplan.schemas.serving.shape import (
    CompressedAttention,
    GroupedAttention,
    LatentAttention,
    Part,
    Projection,
    ServingShape,
    WindowHeads,
)

_VOCABULARY_PADDING = 64
_SMALLEST_REFINED_BLOCK = 32
_FEWER_GPUS = "use fewer GPUs"
_MLPS: dict[Part, tuple[Code, str]] = {
    "dense": (codes.DENSE_WIDTH, "dense MLP"),
    "experts": (codes.EXPERT_WIDTH, "expert"),
    "shared": (codes.SHARED_WIDTH, "shared expert"),
}


@dataclass(frozen=True)
class Case:
    """One mapping of one model on one engine."""

    shape: ServingShape
    mapping: ParallelMapping
    rules: EngineRules
    shards: ShardCounts
    replicate_kv_heads: bool


def _divisors_hint(size: int) -> str:
    divisors = [shards for shards in range(1, min(size, MAX_GPUS) + 1) if size % shards == 0]
    return f"{size} divides by {either(divisors[:12])}"


def _divides(code: Code, size: int | None, what: str, shards: int, hint: str = "") -> Iterator[Diagnostic]:
    """Checks that `size` divides evenly. `what` describes it, with `{}` for the size."""
    if size is not None and size % shards:
        message = f"{what.format(size)} cannot be split into {shards} equal parts"
        yield code.at("", message, hint or _divisors_hint(size))


def _whole_blocks(
    case: Case, projection: Projection, what: str, size: int, hint: str, splits_inputs: bool = True
) -> Iterator[Diagnostic]:
    """Checks that a shard is made of whole quantisation blocks.

    `size` is one GPU's share of a layer's outputs, and with `splits_inputs` also of the next layer's inputs.
    """
    stored = case.shape.quantization.storage(projection) if case.shape.quantization else None
    if stored is None or projection in case.rules.pads_blocks:
        return
    block = math.lcm(stored.output_multiple, stored.input_multiple if splits_inputs else 1)
    if size % block == 0:
        return
    message = f"{what} leaves {size} per GPU, not a multiple of the {stored.name} block of {block}"
    fallback = math.gcd(block, size, case.shape.hidden_size or 0)
    is_refined = ("fp8" if "fp8" in stored.name else "integer") in case.rules.refines_blocks
    if projection == "experts" and is_refined and fallback >= _SMALLEST_REFINED_BLOCK:
        message += f", so the engine must fall back to blocks of {fallback} and a slower kernel"
        yield codes.NEEDS_RECENT_ENGINE.at("", message, hint)
    else:
        yield codes.QUANTIZATION_BLOCK.at("", message, hint)


def _layout(case: Case) -> Iterator[Diagnostic]:
    if case.rules.refusal:
        yield codes.UNSUPPORTED_MAPPING.at("", *case.rules.refusal)
    if not case.rules.has_dp_attention and case.mapping.attention_dp_size > 1:
        message = (
            f"the class for {case.shape.architecture} shards its heads over all GPUs whatever the flags say, "
            "so the server is built and is likely to fail at its first requests"
        )
        yield codes.NO_DP_ATTENTION.at("", message, "use TP or TEP")
    stages = case.mapping.stages
    if stages > 1 and stages > (depth := depth_of(case.shape)):
        layers = f"the {depth} layers" if depth else "the layers that the config is known to have"
        yield codes.PIPELINE_STAGES.at("", f"{stages} pipeline stages are more than {layers}", "use fewer stages")


def _head_sizes(attention: GroupedAttention) -> list[GroupedAttention | WindowHeads]:
    return [attention, attention.window_heads] if attention.window_heads else [attention]


def _query_heads(case: Case) -> Iterator[Diagnostic]:
    attention = case.shape.attention
    if attention is not None:
        yield from _divides(codes.QUERY_HEADS, attention.heads, "{} query heads", case.shards.attention)
    if isinstance(attention, GroupedAttention) and attention.window_heads:
        yield from _divides(codes.QUERY_HEADS, attention.window_heads.heads, "{} query heads", case.shards.attention)
    if isinstance(attention, CompressedAttention):
        yield from _divides(codes.QUERY_HEADS, attention.output_groups, "{} output groups", case.shards.attention)


def _grouped_kv_heads(case: Case, heads: int | None) -> Iterator[Diagnostic]:
    shards = case.shards.attention
    replicates = case.replicate_kv_heads and case.rules.replicates_kv_heads
    if heads is None or heads % shards == 0:
        return
    if shards % heads:
        message = f"{heads} key/value heads can be neither divided nor replicated evenly over {shards} GPUs"
        multiples = f"; multiples of {heads} replicate them" if replicates else ""
        yield codes.KV_HEADS.at("", message, _divisors_hint(heads) + multiples)
    elif replicates:
        message = f"{heads} key/value heads on {shards} GPUs: the KV cache takes {shards // heads} times the memory"
        yield codes.KV_HEADS_REPLICATED.at("", message, f"a tensor-parallel size up to {heads} stores each head once")
    else:
        why = f"the class for {case.shape.architecture} cannot do" if case.replicate_kv_heads else "is turned off"
        message = f"{heads} key/value heads would be replicated over {shards} GPUs, which {why}"
        yield codes.KV_HEADS.at("", message, _divisors_hint(heads))


def _kv_heads(case: Case) -> Iterator[Diagnostic]:
    attention = case.shape.attention
    shards = case.shards.attention
    if isinstance(attention, GroupedAttention):
        for sizes in _head_sizes(attention):
            yield from _grouped_kv_heads(case, sizes.kv_heads)
    elif attention is not None and shards > 1:
        message = f"each of the {shards} GPUs holds the whole latent KV cache, so they cache no more than one does"
        yield codes.LATENT_REPLICATED.at("", message, "DEP gives each GPU its own requests")


def _projections(case: Case) -> Iterator[tuple[str, int, int]]:
    """For each sharded attention projection: its name, its heads and the size of one."""
    match case.shape.attention:
        case GroupedAttention() as attention:
            for sizes in _head_sizes(attention):
                if sizes.heads and sizes.kv_heads and sizes.head_size and sizes.value_size:
                    kv_heads = max(sizes.kv_heads, case.shards.attention)
                    yield "query", sizes.heads, sizes.head_size
                    yield "key/value", kv_heads, math.gcd(sizes.head_size, sizes.value_size)
                    yield "output", sizes.heads, sizes.value_size
        case LatentAttention(heads=int(heads), nope_size=int(nope), rope_size=int(rope), value_size=int(value)):
            yield "query", heads, nope + rope
            yield "key/value", heads, nope + value
            yield "output", heads, value
        case CompressedAttention(heads=int(heads), head_size=int(size), output_rank=int(rank)) as attention:
            yield "query", heads, size
            yield "output", attention.output_groups, rank


def _attention_blocks(case: Case) -> Iterator[Diagnostic]:
    shards = case.shards.attention
    for name, heads, size in _projections(case):
        if shards > 1 and heads % shards == 0:
            what = f"the {name} projection, in heads of {size},"
            projection: Projection = "attention_output" if name == "output" else "attention"
            yield from _whole_blocks(case, projection, what, heads // shards * size, _FEWER_GPUS, name == "output")


def _tower(case: Case) -> Iterator[Diagnostic]:
    if (tower := case.shape.tower) and (shards := case.shards.tower) > 1:
        hint = case.rules.replicate_tower_hint
        yield from _divides(codes.TOWER_HEADS, tower.heads, "the vision tower's {} heads", shards, hint)
        if tower.heads and tower.heads % shards == 0:
            yield from _divides(codes.TOWER_HEADS, tower.width, "the vision tower's width of {}", shards, hint)


def _mlp(case: Case, part: Part, width: int | None, shards: int, hint: str) -> Iterator[Diagnostic]:
    code, name = _MLPS[part]
    yield from _divides(code, width, f"the {name} width of {{}}", shards, hint)
    if width and shards > 1 and width % shards == 0:
        what = f"the {name} width of {width}, split {shards} ways,"
        yield from _whole_blocks(case, part, what, width // shards, hint or _FEWER_GPUS)


def _widths(case: Case) -> Iterator[Diagnostic]:
    hint = case.rules.replicate_mlp_hint
    if dense := case.shape.dense:
        yield from _mlp(case, "dense", dense.width, case.shards.dense, hint)
    if experts := case.shape.experts:
        yield from _mlp(case, "experts", experts.width, case.shards.expert_tensor, "TEP and DEP keep each expert whole")
        yield from _mlp(case, "shared", experts.shared_width, case.shards.shared, hint)


def _expert_count(case: Case) -> Iterator[Diagnostic]:
    experts = case.shape.experts
    devices = case.mapping.stage_devices
    if experts is None and not isinstance(case.mapping, TP):
        yield codes.NO_EXPERTS.at("", "the model has no experts to spread over GPUs", f"use TP={devices}")
    if experts is None or experts.count is None:
        return
    count = experts.count + case.shards.redundant_experts
    groups = case.shards.expert_parallel
    if devices > count and (groups > 1 or experts.design in case.rules.tensor_within_experts):
        yield codes.EXPERT_COUNT.at("", f"{devices} GPUs are more than the {count} experts", f"use at most {count}")
    elif not case.rules.uneven_experts:
        yield from _divides(codes.EXPERT_COUNT, count, "{} experts", groups)
    elif count % groups:
        each, remainder = divmod(count, groups)
        message = f"of {count} experts, {remainder} GPUs hold {each + 1} each and {groups - remainder} hold {each}"
        hint = f"some all-to-all backends need even shares; {_divisors_hint(count)}"
        yield codes.UNEVEN_EXPERTS.at("", message, hint)


def _vocabulary(case: Case) -> Iterator[Diagnostic]:
    size = case.shape.vocab_size
    if size is None or case.rules.vocabulary == "padded_to_fit":
        return
    padded = math.ceil(size / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    what = "the vocabulary of {}" if padded == size else f"the vocabulary of {size}, padded to {{}},"
    hint = f"a power of two up to {_VOCABULARY_PADDING} always divides it"
    yield from _divides(codes.VOCABULARY, padded, what, max(case.shards.head, case.shards.attention), hint)


def _recurrent_heads(case: Case) -> Iterator[Diagnostic]:
    layer = case.shape.recurrent
    shards = case.shards.attention
    if layer is None:
        return
    is_mamba = layer.kind == "mamba"
    heads, groups = ("Mamba heads", "Mamba groups") if is_mamba else ("delta-net value heads", "delta-net key heads")
    yield from _divides(codes.STATE_HEADS, layer.heads, f"{{}} {heads}", shards)
    if not (is_mamba and layer.groups == 1):  # a single group is replicated
        yield from _divides(codes.STATE_HEADS, layer.groups, f"{{}} {groups}", shards)
    if shards > 1 and layer.heads and layer.head_size and layer.heads % shards == 0:
        size = layer.heads // shards * layer.head_size
        yield from _whole_blocks(case, "recurrent_output", f"the output of the {heads}", size, _FEWER_GPUS)


_RULES: tuple[Callable[[Case], Iterator[Diagnostic]], ...] = (
    _query_heads,
    _kv_heads,
    _recurrent_heads,
    _expert_count,
    _widths,
    _attention_blocks,
    _vocabulary,
    _tower,
    _layout,
)


def check_shape(case: Case) -> Iterator[Diagnostic]:
    for rule in _RULES:
        yield from rule(case)
