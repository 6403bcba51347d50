"""AdamW with its moments in 8 bits, on bitsandbytes' kernel. Each rank quantises its own shard."""

from collections.abc import Sequence

import torch

from shardplan.runtime.bitsandbytes import bitsandbytes_kernels, dynamic_levels
from shardplan.runtime.optimizers.expansion import Expansion
from shardplan.runtime.optimizers.shard import Rates, TrainedShard, pieces
from shardplan.schemas.optimizers import MOMENTS, PIECE_ELEMENTS, VALUES_PER_SCALE, AdamW8bit, scales_of


def levels_of(moment: str, device: torch.device) -> torch.Tensor:
    """The second moment is never negative, so it needs no sign."""
    return dynamic_levels(device, signed=moment == MOMENTS[0])


def quantized_pieces(shard: TrainedShard, moment: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The bytes and the scales of each piece of a moment."""
    codes, scales = shard.state[moment], shard.state[scales_of(moment)]
    size = PIECE_ELEMENTS[codes.device.type]
    return list(zip(codes.view(-1).split(size), scales.split(size // VALUES_PER_SCALE), strict=True))


def _update(shard: TrainedShard, rule: AdamW8bit, rates: Rates, expansion: Expansion) -> None:
    step = int(shard.state["step"].add_(1))
    if not shard.weight.numel():
        return
    first_levels, second_levels = (levels_of(moment, shard.weight.device) for moment in MOMENTS)
    moments = (quantized_pieces(shard, moment) for moment in MOMENTS)
    for (stored, gradient), first, second in zip(pieces(shard.weight, shard.gradient), *moments, strict=True):
        (first_codes, first_scales), (second_codes, second_scales) = first, second
        with expansion.in_fp32(stored) as (weight,):
            rates.decay(weight)  # the GPU's kernel would decay after the update, unlike AdamW
            bitsandbytes_kernels().optimizer_update_8bit_blockwise(
                "adam", gradient.float(), weight, first_codes, second_codes, *rule.betas, beta3=0.0, alpha=0.0,
                eps=rule.eps, step=step, lr=rates.lr,
                qmap1=first_levels, qmap2=second_levels, absmax1=first_scales, absmax2=second_scales,
            )  # fmt: skip


def adamw_8bit_update(shards: Sequence[TrainedShard], rule: AdamW8bit, rates: Rates, expansion: Expansion) -> None:
    for shard in shards:
        _update(shard, rule, rates, expansion)
