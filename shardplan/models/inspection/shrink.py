"""Shrinks a config's depth and width by what its keys mean, keeping every kind of layer.

Windows and position limits become short enough for a few dozen tokens to cross them, and dropout is turned off.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shardplan.models.inspection.roles import PER_TOKEN_KEYS
from shardplan.runtime.building.language_model import DROPOUT

VOCAB_SIZE, POSITIONS, WINDOW = 256, 32, 8
# Ordinary tokens. The ids below and above are left for special ones.
TOKENS = range(4, 200)

_DEPTH = re.compile(r"(num_hidden_layers|n_layers?|num_layers|num_blocks|depth|(num_)?(en|de)coder_layers)")
_HIDDEN = ("hidden_size", "d_model", "n_embd", "emb_dim", "embed_dim")
_HEADS = re.compile(
    r"(swa_)?(num_attention_heads|n_heads?|num_heads|(num_)?((en|de)coder_)?attention_heads)(_per_layer)?"
)
_KV_HEADS = re.compile(r".*(key_value_heads|kv_heads|query_groups)")
_STATE_HEADS = re.compile(r"mamba_n_heads|mamba_num_heads")
_OTHER_HEADS = re.compile(r"(linear|index|indexer)_.*heads")
_HEAD_SIZE = re.compile(r".*(head_?dim|d_head|dim_head|head_size|kv_channels|rotary_dim)")
_EXPERTS = re.compile(r"(num_local_|num_|n_routed_|moe_num_|zero_)experts?(_num)?")
_PER_TOKEN = re.compile("|".join(PER_TOKEN_KEYS))
_GROUPS = re.compile(
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|o_groups|index_topk_blocks|index_block_size"
)
_POSITIONS = re.compile(r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions|context_length")
_WINDOWS = re.compile(
    r".*(window|window_size|window_len|chunk_size|index_topk|indexer_budget|local_tokens|floor|floor_scale)"
)
_WIDTH = re.compile(r".*(size|dim|rank|width|inner|dff|d_ssm|d_state|dim_ff|size_mlp|per_layer_input)")
_NOT_A_WIDTH = re.compile(r".*(image|patch|codebook|pretraining|tp_size|ep_size).*")
_LAYER_NUMBERS = re.compile(r".*(layers|layer_ids|idxs|layer_indices)")
NOISE = re.compile(f"{DROPOUT.pattern}|.*jitter.*")


@dataclass(frozen=True)
class Size:
    layers: int | None
    """None keeps the depth."""
    fewest_layers: int = 2
    """For a miniature, which chooses `layers` itself."""
    head_divisor: int = 1
    kv_heads: int = 2
    experts: int = 8
    routes_to_all: bool = False
    """Every token goes to every expert, so that rounding cannot change a choice."""


def depths_in(config: Mapping[str, object]) -> Iterator[int]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from depths_in(value)
        elif isinstance(value, int) and _DEPTH.fullmatch(key):
            yield value


def _first(config: Mapping[str, Any], pattern: re.Pattern[str]) -> int | None:
    keys = sorted(config, key=lambda key: key.startswith(("swa_", "encoder_")))
    return next((config[key] for key in keys if type(config[key]) is int and pattern.fullmatch(key)), None)


class _Shrinker:
    """Shrinks one level of a config. A nested config gets a shrinker of its own."""

    def __init__(self, config: Mapping[str, Any], size: Size) -> None:
        self._config, self._size = config, size
        # Some configs have no depth but the length of this list.
        self._depth = _first(config, _DEPTH) or len(config.get("layers_block_type") or ())
        self._heads = _first(config, _HEADS)
        self._hidden: int | None = next((config[key] for key in _HIDDEN if type(config.get(key)) is int), None)
        self._new_heads = 2 * size.kv_heads
        self._new_hidden = self._new_heads * self._new_width_per_head()
        self._special_ids: dict[int, int] = {}

    def _new_width_per_head(self) -> int:
        """The shrunken head size if the hidden size is heads x head size, or else 16."""
        if not self._heads or "qk_rope_head_dim" in self._config:
            return 16
        per_head, rest = divmod(self._hidden or 0, self._heads)
        is_head_size = not rest and self._config.get("head_dim") in (None, per_head) and per_head <= 256
        return self._head_size(per_head) if is_head_size else 16

    def _head_size(self, value: int) -> int:
        divisor = self._size.head_divisor
        return value // divisor if value % (4 * divisor) == 0 and value >= 8 * divisor else value

    def _scaled_with_hidden(self, value: int) -> int:
        return max(value * self._new_hidden // (self._hidden or 1), 1)

    def _number(self, key: str, value: int) -> int:
        size = self._size
        if key.endswith(("token_id", "token_index", "pad_index")):
            if value < TOKENS.start:
                return value
            return self._special_ids.setdefault(value, VOCAB_SIZE - 9 - len(self._special_ids))
        if "vocab" in key:
            is_unpadded = "unpadded" in key and value < self._config.get("vocab_size", 0)
            return min(value, VOCAB_SIZE - 8 if is_unpadded else VOCAB_SIZE)
        if size.routes_to_all and value > 0 and (key == "topk_group" or _PER_TOKEN.fullmatch(key)):
            return min(self._config.get("n_group") or 1, 2) if key == "topk_group" else size.experts
        if value <= 1:
            return value
        if _DEPTH.fullmatch(key):
            return min(value, size.layers or value)
        if key == "mamba_headdim" or (key in _HIDDEN and value == self._hidden):
            return self._scaled_with_hidden(value)
        if _STATE_HEADS.fullmatch(key) or (key == "num_heads" and "state_size" in self._config):
            return self._state_heads()
        if _HEADS.fullmatch(key):
            return self._new_heads
        if _KV_HEADS.fullmatch(key):
            return self._new_heads if value == self._heads else size.kv_heads
        if _OTHER_HEADS.fullmatch(key):
            if key.startswith("linear"):
                return min(value, self._new_heads)
            # With few heads, an indexer's scores tie at zero, and top-k then picks by chance.
            is_per_group = value <= (_first(self._config, _KV_HEADS) or 0) < (self._heads or 0)
            return min(value, size.kv_heads if is_per_group else 32)
        if _HEAD_SIZE.fullmatch(key):
            return 16 if self._is_state_head_size(key) else self._head_size(value)
        if _EXPERTS.fullmatch(key):
            return size.experts
        if key == "topk_group":
            return 1
        if _PER_TOKEN.fullmatch(key) or _GROUPS.fullmatch(key):
            return 2
        if _WINDOWS.fullmatch(key):
            return min(value, WINDOW)
        if _POSITIONS.fullmatch(key):
            return POSITIONS
        if key == "original_max_position_embeddings":
            # longrope switches frequencies for the whole batch there; the graph records that separately.
            return POSITIONS if "longrope" in str(self._config) else WINDOW
        if _WIDTH.fullmatch(key) and not _NOT_A_WIDTH.fullmatch(key):
            is_multiple = self._hidden and value % self._hidden == 0 and value <= 2 * self._hidden
            return self._scaled_with_hidden(value) if is_multiple else min(value, 24 * self._new_heads)
        return value

    def _is_state_head_size(self, key: str) -> bool:
        return key in ("mamba_d_head", "mamba_head_dim") or (key == "head_dim" and "state_size" in self._config)

    def _state_heads(self) -> int:
        """Heads of 16 that fill a state-space layer's inner width."""
        if inner := self._config.get("mamba_d_ssm"):
            return self._number("mamba_d_ssm", inner) // 16
        return int(self._config.get("mamba_expand") or self._config.get("expand") or 2) * self._new_hidden // 16

    def _list(self, key: str, values: list[Any]) -> list[Any]:
        layers = self._size.layers
        if layers and self._depth and len(values) >= self._depth > layers and not key.endswith("factor"):
            values = values[:layers] if len(values) <= self._depth + 4 else values
        elif layers and _LAYER_NUMBERS.fullmatch(key) and all(type(each) is int for each in values):
            return [each for each in values if each < layers]
        return [self._number(key, each) if type(each) is int else each for each in values]

    def _per_layer_overrides(self, by_layer: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        shrunk = {}
        for layer, overrides in by_layer.items():
            if not self._size.layers or int(layer) < self._size.layers:
                merged = shrink_config({**self._config, **overrides, "per_layer_config": None}, self._size)
                shrunk[layer] = {name: merged[name] for name in overrides}
        return shrunk

    def value(self, key: str, value: Any) -> Any:
        if key == "per_layer_config" and value:
            return self._per_layer_overrides(value)
        if isinstance(value, dict):
            has_settings = all(isinstance(inner, str) for inner in value) and key != "label2id"
            return _Shrinker(value, self._size).shrunk() if has_settings else value
        if isinstance(value, list | tuple):
            return self._list(key, list(value))
        if isinstance(value, float) and NOISE.fullmatch(key):
            return 0.0
        if isinstance(value, str) and key.endswith("pattern") and len(value) == self._depth:
            return value[: self._size.layers]
        return self._number(key, value) if type(value) is int else value

    def shrunk(self) -> dict[str, Any]:
        return {key: self.value(str(key), value) for key, value in self._config.items() if key != "quantization_config"}


def shrink_config(config: Mapping[str, Any], size: Size) -> dict[str, Any]:
    return _Shrinker(config, size).shrunk()
