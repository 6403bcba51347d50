"""The kind of each layer that a config describes."""

from collections import Counter
from dataclasses import dataclass

from shardplan.schemas.serving.shape import COMPRESSED, DENSE, EXPERTS, FULL, INDEXED, RECURRENT, WINDOW
from shardplan.serving.config_reader import ConfigReader, as_list, as_mapping, as_size

MAX_LAYERS = 10_000
# With no depth given there is no memory estimate, but the rules still need to know which kinds of layer occur.
_DEPTH_THAT_SHOWS_EVERY_KIND = 64
# Of a model with chunked attention, every fourth layer sees all tokens unless the config says otherwise.
_CHUNKED_PERIOD = 4

_KINDS = {
    **dict.fromkeys(("*", "attention", "full_attention"), FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), WINDOW),
    **dict.fromkeys(("M", "mamba", "linear_attention"), RECURRENT),
    **dict.fromkeys(("-", "mlp", "dense"), DENSE),
    **dict.fromkeys(("E", "moe", "hash_moe", "sparse"), EXPERTS),
}


@dataclass(frozen=True)
class Layers:
    kinds: tuple[str, ...]
    """The letters of each layer."""
    is_depth_known: bool
    attention: int
    window: int
    recurrent: int
    dense: int
    experts: int


def _listed_kinds(config: ConfigReader, *keys: str) -> list[str]:
    """The kinds in a list of layer names, or in a string with one letter for each layer."""
    listed = config.get(*keys)
    names = [str(name) for name in (listed if isinstance(listed, str) else as_list(listed))]
    for name in dict.fromkeys(names):
        if name not in _KINDS and not name.endswith("attention"):
            config.unknown.append(f"description of its {name} layers")
    return [_KINDS.get(name, FULL) for name in names]


def _flags(listed: object, depth: int) -> list[bool]:
    """A list with an entry for each layer. One that is too short counts as false from there on."""
    return ([bool(entry) for entry in as_list(listed)] + [False] * depth)[:depth]


def _every(period: int, depth: int) -> list[bool]:
    return [(index + 1) % period == 0 for index in range(depth)]


def _at(indices: list[object], depth: int) -> list[bool]:
    chosen = {index for index in indices if isinstance(index, int)}
    return [index in chosen for index in range(depth)]


def _is_full(config: ConfigReader, depth: int) -> list[bool]:
    """Which layers of a model without recurrent layers see all tokens."""
    if windowed := as_list(config.get("hybrid_layer_pattern")):
        return [not flag for flag in _flags(windowed, depth)]
    if isinstance(config.get("sliding_window_pattern"), int):
        return _every(config.size("sliding_window_pattern") or 1, depth)
    if config.get("attention_chunk_size"):
        if chunked := as_list(config.get("no_rope_layers")):
            return [not flag for flag in _flags(chunked, depth)]
        return _every(config.size("no_rope_layer_interval") or _CHUNKED_PERIOD, depth)
    # A config that switches its window on or off also has a rule for which layers get it, and those count as full.
    if not as_size(config.get("sliding_window")) or config.get("use_sliding_window", "o_groups") is not None:
        return [True] * depth
    return _every(2, depth) if config.get("cache_implementation") == "hybrid" else [False] * depth


def _mixers_by_pattern(config: ConfigReader, depth: int, has_attention: bool, has_recurrent: bool) -> list[str]:
    """The attention and recurrent layers of a config that does not list its layers one by one."""
    if not has_recurrent:
        return [FULL if is_full else WINDOW for is_full in _is_full(config, depth)]
    if period := config.size("full_attention_interval", "attn_layer_period"):
        has_attention_at = _every(period, depth)
    elif indices := as_list(config.get("attn_layer_indices")):
        has_attention_at = _at(indices, depth)
    else:
        return [FULL + RECURRENT if has_attention else RECURRENT] * depth
    return [FULL if flag else RECURRENT for flag in has_attention_at]


def _has_experts_at(config: ConfigReader, depth: int) -> list[bool]:
    if listed := _listed_kinds(config, "mlp_layer_types"):
        return _flags([kind == EXPERTS for kind in listed], depth)
    if indices := as_list(config.get("moe_layers")):
        return _at(indices, depth)
    if flags := as_list(config.get("moe_layer_freq")):
        return _flags(flags, depth)
    first = config.size("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers") or 0
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", "expert_layer_period")
    periodic = ([False] * min(first, depth) + _every(step or 1, depth))[:depth]
    is_dense = _at(as_list(config.get("mlp_only_layers")), depth)
    return [flag and not dense for flag, dense in zip(periodic, is_dense, strict=True)]


def compression_ratios(config: ConfigReader) -> list[int | None]:
    """For each layer, how many tokens share an entry of its cache. None for a layer with only a sliding window."""
    listed = as_list(config.get("compress_ratios"))
    if not listed:
        by_kind = as_mapping(config.get("compress_rates"))
        listed = [by_kind.get(str(kind)) for kind in as_list(config.get("layer_types"))]
    return [as_size(ratio) for ratio in listed]


def _is_indexed(config: ConfigReader, depth: int) -> list[bool]:
    if sparse := as_mapping(config.get("sparse_attention_config")):
        return _flags(sparse.get("sparse_attention_freq"), depth)
    if kinds := as_list(config.get("indexer_types")):  # the others reuse an earlier layer's choice
        return _flags([kind == "full" for kind in kinds], depth)
    return [config.get("index_head_dim") is not None] * depth


def read_layers(config: ConfigReader, has_attention: bool, has_recurrent: bool, has_experts: bool) -> Layers:
    kinds = _listed_kinds(config, "hybrid_override_pattern", "layers_block_type", "layer_types")
    given = len(kinds) or config.required_size("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if given is not None and given > MAX_LAYERS:
        config.unknown.append("num_hidden_layers")
        given, kinds = None, []
    depth = given or _DEPTH_THAT_SHOWS_EVERY_KIND
    kinds = kinds or _mixers_by_pattern(config, depth, has_attention, has_recurrent)
    # Some hybrids list each MLP as a layer of its own. A pure state-space model has none.
    lists_mlps = DENSE in kinds or EXPERTS in kinds
    is_pure_recurrent = has_recurrent and not has_attention
    if not lists_mlps and not is_pure_recurrent:
        sparse = _has_experts_at(config, depth) if has_experts else [False] * depth
        # With this switch, a layer keeps its dense MLP beside the experts.
        with_experts = DENSE + EXPERTS if config.get("enable_moe_block") is True else EXPERTS
        kinds = [kind + (with_experts if flag else DENSE) for kind, flag in zip(kinds, sparse, strict=True)]
    for letter, flags in (
        (INDEXED, _is_indexed(config, depth)),
        (COMPRESSED, _flags(compression_ratios(config), depth)),
    ):
        kinds = [kind + letter * flag for kind, flag in zip(kinds, flags, strict=True)]
    counts = Counter("".join(kinds))
    return Layers(
        kinds=tuple(kinds),
        is_depth_known=given is not None,
        attention=counts[FULL] + counts[WINDOW],
        window=counts[WINDOW],
        recurrent=counts[RECURRENT],
        dense=counts[DENSE],
        experts=counts[EXPERTS],
    )
