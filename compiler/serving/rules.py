"""The rules of shape: whether an engine can cut a model as a mapping asks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardplan.compiler.serving.cuts import Cuts, is_deepseek_style
from shardplan.compiler.serving.engine import Rules
from shardplan.compiler.wording import either
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Code, Diagnostic
from shardplan.schemas.serving import MAX_GPUS, TP, ParallelMapping
from shardplan.schemas.serving.shape import CompressedAttention, GroupedAttention, LatentAttention, Part, ServingShape

_VOCABULARY_PADDING = 64
_WHOLE_EXPERTS = "TEP and DEP keep each expert whole"


@dataclass(frozen=True)
class Case:
    shape: ServingShape
    mapping: ParallelMapping
    rules: Rules
    cuts: Cuts
    replicate_kv_heads: bool


def _divisors_hint(size: int) -> str:
    divisors = [pieces for pieces in range(1, min(size, MAX_GPUS) + 1) if size % pieces == 0]
    return f"{size} divides by {either(divisors[:12])}"


def _divides(code: Code, size: int | None, what: str, pieces: int, hint: str = "") -> Iterator[Diagnostic]:
    if size is not None and size % pieces:
        yield code.at("", f"{what.format(size)} cannot be cut into {pieces} equal parts", hint or _divisors_hint(size))


def _whole_blocks(case: Case, part: Part, what: str, size: int, cut_inputs: bool, hint: str) -> Iterator[Diagnostic]:
    """`size` is one GPU's slice: of a layer's outputs, and with `cut_inputs` of the next layer's inputs too."""
    stored = case.shape.quantization
    if stored is None or part not in stored.parts:
        return
    if part == "experts" and stored.expert_bits != stored.bits:  # they are in MXFP4, which engines pad
        return
    block = math.lcm(stored.output_multiple, stored.input_multiple if cut_inputs else 1)
    if size % block == 0:
        return
    message = f"{what} leaves {size} per GPU, not a multiple of the {stored.name} block of {block}"
    finest, finer = case.rules.finest_expert_block, math.gcd(block, size, case.shape.hidden_size or 0)
    if part == "experts" and finest is not None and finer >= finest:
        message += f", so the engine must fall back to blocks of {finer} and a slower kernel"
        yield codes.NEEDS_RECENT_ENGINE.at("", message, hint)
    else:
        yield codes.QUANTIZATION_BLOCK.at("", message, hint)


def _query_heads(case: Case) -> Iterator[Diagnostic]:
    attention = case.shape.attention
    if attention is not None:
        yield from _divides(codes.QUERY_HEADS, attention.heads, "{} query heads", case.cuts.attention)
    if isinstance(attention, CompressedAttention):
        yield from _divides(codes.QUERY_HEADS, attention.output_groups, "{} output groups", case.cuts.attention)


def _kv_heads(case: Case) -> Iterator[Diagnostic]:
    attention, pieces = case.shape.attention, case.cuts.attention
    if attention is None or pieces == 1:
        return
    if not isinstance(attention, GroupedAttention):
        message = f"each of the {pieces} GPUs holds the whole latent cache, so they cache no more than one does"
        yield codes.LATENT_REPLICATED.at("", message, "DEP gives each GPU its own requests")
    elif (heads := attention.kv_heads) is None or heads % pieces == 0:
        return
    elif pieces % heads:
        message = f"{heads} key/value heads can be neither divided nor replicated evenly over {pieces} GPUs"
        multiples = f"; multiples of {heads} replicate them" if case.replicate_kv_heads else ""
        yield codes.KV_HEADS.at("", message, _divisors_hint(heads) + multiples)
    elif case.replicate_kv_heads:
        message = f"{heads} key/value heads on {pieces} GPUs: the cache takes {pieces // heads} times the memory"
        yield codes.KV_HEADS_REPLICATED.at("", message, f"a tensor size up to {heads} holds each head once")
    else:
        message = f"{heads} key/value heads would be replicated over {pieces} GPUs, which is turned off"
        yield codes.KV_HEADS.at("", message, _divisors_hint(heads))


def _projections(case: Case) -> Iterator[tuple[str, int, int, bool]]:
    """For each attention projection that is cut: its name, heads, head size, and whether its inputs are cut."""
    match case.shape.attention:
        case GroupedAttention(heads=int(heads), kv_heads=int(kv_heads), head_size=int(size), value_size=int(value)):
            yield "query", heads, size, False
            yield "key/value", max(kv_heads, case.cuts.attention), math.gcd(size, value), False
            yield "output", heads, value, True
        case LatentAttention(heads=int(heads), nope_size=int(nope), rope_size=int(rope), value_size=int(value)):
            yield "query", heads, nope + rope, False
            yield "key/value", heads, nope + value, False
            yield "output", heads, value, True
        case CompressedAttention(heads=int(heads), head_size=int(size), output_rank=int(rank)) as attention:
            yield "query", heads, size, False
            yield "output", attention.output_groups, rank, True


def _attention_blocks(case: Case) -> Iterator[Diagnostic]:
    pieces = case.cuts.attention
    for name, heads, size, cut_inputs in _projections(case):
        if pieces > 1 and heads % pieces == 0:
            what = f"the {name} projection, in heads of {size},"
            yield from _whole_blocks(case, "attention", what, heads // pieces * size, cut_inputs, "use fewer GPUs")


def _widths(case: Case) -> Iterator[Diagnostic]:
    dense, experts, cuts = case.shape.dense, case.shape.experts, case.cuts
    keep_whole = case.rules.mlp_hint if is_deepseek_style(case.shape) else ""
    mlps: tuple[tuple[Part, Code, str, int | None, int, str], ...] = (
        ("dense", codes.DENSE_WIDTH, "dense MLP", dense.width if dense else None, cuts.dense, keep_whole),
        (
            "experts",
            codes.EXPERT_WIDTH,
            "expert",
            experts.width if experts else None,
            cuts.expert_width,
            _WHOLE_EXPERTS,
        ),
        (
            "shared",
            codes.SHARED_WIDTH,
            "shared expert",
            experts.shared_width if experts else 0,
            cuts.shared,
            keep_whole,
        ),
    )
    for part, code, name, width, pieces, hint in mlps:
        yield from _divides(code, width, f"the {name} width of {{}}", pieces, hint)
        if width and pieces > 1 and width % pieces == 0:
            what = f"the {name} width of {width}, cut {pieces} ways,"
            yield from _whole_blocks(case, part, what, width // pieces, True, hint or "use fewer GPUs")


def _expert_count(case: Case) -> Iterator[Diagnostic]:
    experts, devices, rules = case.shape.experts, case.mapping.devices, case.rules
    if experts is None and not isinstance(case.mapping, TP):
        yield codes.NO_EXPERTS.at("", "the model has no experts to spread over GPUs", f"use TP={devices}")
    if experts is None or experts.count is None:
        return
    count, pieces = experts.count + rules.redundant_experts, case.cuts.expert_set
    if devices > count and (pieces > 1 or experts.design in rules.tensor_within_experts):
        yield codes.EXPERT_COUNT.at("", f"{devices} GPUs are more than the {count} experts", f"use at most {count}")
    elif experts.design not in rules.uneven_experts:
        yield from _divides(codes.EXPERT_COUNT, count, "{} experts", pieces)
    elif count % pieces:
        each, fuller = divmod(count, pieces)
        message = f"of {count} experts, {fuller} GPUs hold {each + 1} each and {pieces - fuller} hold {each}"
        yield codes.UNEVEN_EXPERTS.at(
            "", message, f"some all-to-all backends need even shares; {_divisors_hint(count)}"
        )


def _vocabulary(case: Case) -> Iterator[Diagnostic]:
    size, pieces = case.shape.vocab_size, case.cuts.attention
    if size is None or case.rules.vocabulary == "padded_to_fit":
        return
    padded = size + -size % _VOCABULARY_PADDING
    what = "the vocabulary of {}" if padded == size else f"the vocabulary of {size}, padded to {{}},"
    hint = f"a power of two up to {_VOCABULARY_PADDING} always divides it"
    if case.rules.vocabulary == "padded_to_64":
        yield from _divides(codes.VOCABULARY, padded, what, pieces, hint)
    else:
        yield from _divides(codes.NEEDS_RECENT_ENGINE, padded, f"in older releases {what}", pieces, hint)


def _recurrent_heads(case: Case) -> Iterator[Diagnostic]:
    layer, pieces = case.shape.recurrent, case.cuts.attention
    if layer is None:
        return
    is_mamba = layer.kind == "mamba"
    heads, groups = ("Mamba heads", "Mamba groups") if is_mamba else ("delta-net value heads", "delta-net key heads")
    yield from _divides(codes.STATE_HEADS, layer.heads, f"{{}} {heads}", pieces)
    if not (is_mamba and layer.groups == 1):  # a single group is replicated
        yield from _divides(codes.STATE_HEADS, layer.groups, f"{{}} {groups}", pieces)
    if pieces > 1 and layer.heads and layer.head_size and layer.heads % pieces == 0:
        size = layer.heads // pieces * layer.head_size
        yield from _whole_blocks(case, "recurrent", f"the output of the {heads}", size, True, "use fewer GPUs")


_RULES: tuple[Callable[[Case], Iterator[Diagnostic]], ...] = (
    _query_heads,
    _kv_heads,
    _recurrent_heads,
    _expert_count,
    _widths,
    _attention_blocks,
    _vocabulary,
)


def check_shape(case: Case) -> Iterator[Diagnostic]:
    for rule in _RULES:
        yield from rule(case)
