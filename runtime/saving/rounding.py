"""Rounds a merged weight to bf16 stochastically, in the same way on every layout."""

import torch

from shardplan.runtime.rounding import round_with_noise, rounding_noise
from shardplan.runtime.weights.random_init import seed_for

_PIECE_ELEMENTS = 2**20

_LARGEST = torch.finfo(torch.bfloat16).max


def _rounded(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    rounded = round_with_noise(values.clamp(-_LARGEST, _LARGEST), rounding_noise(values.shape, generator))
    return torch.where(values.isfinite(), rounded, values)


def stochastic_bf16(weight: torch.Tensor, name: str) -> torch.Tensor:
    """Rounds each fp32 value to one of its two neighbours, without bias. The weight's name fixes the random choices."""
    generator = torch.Generator().manual_seed(seed_for("rounding", name))
    rows = weight.flatten(0, -2) if weight.ndim > 1 else weight.reshape(-1, 1)
    rounded = torch.empty(rows.shape, dtype=torch.bfloat16, device="cpu")
    piece_rows = max(_PIECE_ELEMENTS // max(rows.shape[1], 1), 1)
    for start in range(0, len(rows), piece_rows):
        piece = slice(start, start + piece_rows)
        rounded[piece] = _rounded(rows[piece], generator)
    return rounded.view(weight.shape)
