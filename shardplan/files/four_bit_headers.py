"""How transformers saves a weight in bitsandbytes' 4 bits. Nothing here imports torch."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.plan.packing import SCALES_PER_BLOCK, Packing

METHOD = "bitsandbytes"
STATE = ".quant_state.bitsandbytes__"
"""Between a weight's key and its type of values, in the key of a tensor whose bytes are JSON."""
SCALES, LEVELS, BLOCK_SCALES, SCALE_LEVELS = ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"
_FP32 = 4


def four_bit_settings(config: str) -> dict[str, Any] | None:
    """The `quantization_config` in the text of a config.json, if it is one of bitsandbytes in 4 bits."""
    if METHOD not in config:
        return None
    try:
        content = json.loads(config)
        settings = content.get("quantization_config") or content["text_config"]["quantization_config"]
        return dict(settings) if settings["quant_method"] == METHOD and settings["load_in_4bit"] else None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def state_keys(keys: Iterable[str]) -> dict[str, str]:
    """For each weight in 4 bits, the key of its state."""
    return {key.partition(STATE)[0]: key for key in keys if STATE in key}


class FourBitState(NamedTuple):
    shape: tuple[int, ...]
    values: str
    values_per_scale: int
    scales_per_block: int | None
    """None: the scales are in fp32."""
    offset: float

    @classmethod
    def parse(cls, content: bytes) -> "FourBitState":
        """Raises `ValueError` if it is not a state."""
        try:
            state = json.loads(content)
            is_nested = "nested_blocksize" in state
            parsed = cls(
                shape=tuple(map(int, state["shape"])),
                values=str(state["quant_type"]),
                values_per_scale=int(state["blocksize"]),
                scales_per_block=int(state["nested_blocksize"]) if is_nested else None,
                offset=float(state["nested_offset"]) if is_nested else 0.0,
            )
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise ValueError("its quant_state is damaged") from None
        sizes = (
            *parsed.shape,
            parsed.values_per_scale,
            1 if parsed.scales_per_block is None else parsed.scales_per_block,
        )
        if not parsed.shape or min(sizes) < 1 or parsed.values_per_scale % 2:
            raise ValueError("its quant_state is damaged")
        return parsed

    @property
    def part_bytes(self) -> Mapping[str, int]:
        """The size of each tensor that it needs, by what follows the weight's key in that tensor's."""
        elements = math.prod(self.shape)
        scales = ceil_div(elements, self.values_per_scale)
        parts = {"": ceil_div(elements, 2), LEVELS: 16 * _FP32}
        if self.scales_per_block is None:
            return parts | {SCALES: scales * _FP32}
        block_scales = ceil_div(scales, self.scales_per_block)
        return parts | {SCALES: scales, BLOCK_SCALES: block_scales * _FP32, SCALE_LEVELS: 256 * _FP32}

    def misfit(self, packing: Packing) -> str | None:
        """Why the packing cannot hold these values as they are. None: it can."""
        if self.values != packing.values:
            return f"is in {self.values}, where the config says {packing.values}"
        if self.values_per_scale != packing.values_per_scale:
            return f"has blocks of {self.values_per_scale} values, where qlora takes {packing.values_per_scale}"
        if packing.scales != "fp32" and self.scales_per_block != SCALES_PER_BLOCK:
            return f"lacks the 8-bit scales in blocks of {SCALES_PER_BLOCK} that the config's double quantisation means"
        return None
