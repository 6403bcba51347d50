"""How many layers of each kind a config describes."""

from collections import Counter
from dataclasses import dataclass

from shardplan.serving.config_reader import ConfigReader, as_list

MAX_LAYERS = 10_000
# With no depth given there is no memory estimate, but the rules still need to know which kinds of layer occur.
_DEPTH_THAT_SHOWS_EVERY_KIND = 64

_KINDS = {
    **dict.fromkeys(("*", "attention", "full_attention", "chunked_attention"), "full"),
    **dict.fromkeys(("M", "mamba", "linear_attention"), "recurrent"),
    **dict.fromkeys(("-", "mlp", "dense"), "dense"),
    **dict.fromkeys(("E", "moe", "hash_moe", "sparse"), "experts"),
    "sliding_attention": "window",
}


@dataclass(frozen=True)
class Layers:
    attention: int
    window: int
    recurrent: int
    dense: int
    experts: int


def _listed_kinds(config: ConfigReader, *keys: str) -> Counter[str]:
    """Counts the kinds in a list of layer names, or in a string with one letter for each layer."""
    listed = config.get(*keys)
    kinds: Counter[str] = Counter()
    for name, count in Counter(map(str, listed if isinstance(listed, str) else as_list(listed))).items():
        if name not in _KINDS and not name.endswith("attention"):
            config.unknown.append(f"description of its {name} layers")
        kinds[_KINDS.get(name, "full")] += count
    return kinds


def _kinds_by_pattern(config: ConfigReader, depth: int, has_attention: bool, has_recurrent: bool) -> Counter[str]:
    """Counts attention and recurrent layers in a config that does not list its layers one by one."""
    if not has_recurrent:
        full = depth
        if isinstance(config.get("sliding_window_pattern"), int):
            full = depth // (config.size("sliding_window_pattern") or 1)
        return Counter(full=full, window=depth - full)
    if period := config.size("full_attention_interval", "attn_layer_period"):
        return Counter(full=depth // period, recurrent=depth - depth // period)
    if indices := as_list(config.get("attn_layer_indices")):
        return Counter(full=len(indices), recurrent=max(0, depth - len(indices)))
    return Counter(full=depth if has_attention else 0, recurrent=depth)


def _expert_layers(config: ConfigReader, depth: int) -> int:
    if listed := _listed_kinds(config, "mlp_layer_types"):
        return listed["experts"]
    if indices := as_list(config.get("moe_layers")):
        return len(indices)
    if flags := as_list(config.get("moe_layer_freq")):
        return len([flag for flag in flags if flag])
    first = config.size("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers") or 0
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", "expert_layer_period")
    return max(0, (depth - first) // (step or 1) - len(as_list(config.get("mlp_only_layers"))))


def count_layers(config: ConfigReader, has_attention: bool, has_recurrent: bool, has_experts: bool) -> Layers:
    kinds = _listed_kinds(config, "hybrid_override_pattern", "layers_block_type", "layer_types")
    depth = kinds.total() or config.required_size("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if depth is not None and depth > MAX_LAYERS:
        config.unknown.append("num_hidden_layers")
    if depth is None or depth > MAX_LAYERS:
        depth = _DEPTH_THAT_SHOWS_EVERY_KIND
    kinds = kinds or _kinds_by_pattern(config, depth, has_attention, has_recurrent)
    # Some hybrids list each MLP as a layer of its own. A pure state-space model has none.
    lists_mlps = kinds["dense"] > 0 or kinds["experts"] > 0
    is_pure_recurrent = has_recurrent and not has_attention
    if not lists_mlps and not is_pure_recurrent:
        kinds["experts"] = min(depth, _expert_layers(config, depth)) if has_experts else 0
        kinds["dense"] = depth - kinds["experts"]
    return Layers(
        attention=kinds["full"] + kinds["window"],
        window=kinds["window"],
        recurrent=kinds["recurrent"],
        dense=kinds["dense"],
        experts=kinds["experts"],
    )
