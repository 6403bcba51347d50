"""Stochastic rounding to bf16. Rounding to nearest would erase every update smaller than half a step of its weight."""

import torch

from shardplan.runtime.weights.random_init import seed_for

_PIECE_ELEMENTS = 2**20
_DROPPED = 2**16
"""bf16 is fp32 without its low 16 bits."""
_LARGEST = torch.finfo(torch.bfloat16).max


def _rounded(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    # Noise in the dropped bits carries into the kept ones as often as the value is far along to its next neighbour.
    bits = torch.randint(_DROPPED, values.shape, generator=generator, dtype=torch.int32, device="cpu")
    bits += values.clamp(-_LARGEST, _LARGEST).view(torch.int32)
    bits &= -_DROPPED
    return torch.where(values.isfinite(), bits.view(torch.float32), values)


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
