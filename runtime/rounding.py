"""Stochastic rounding to bf16. Rounding to nearest would erase every update smaller than half a step of its weight."""

import torch

_DROPPED = 2**16
"""bf16 is fp32 without its low 16 bits."""


def rounding_noise(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(_DROPPED, shape, generator=generator, dtype=torch.int32, device="cpu")


def round_with_noise(values: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Rounds each fp32 value, in place, to one of its two neighbours in bf16. On average that changes nothing."""
    # Noise in the dropped bits carries into the kept ones as often as the value is far along to its next neighbour.
    values.view(torch.int32).add_(noise).bitwise_and_(-_DROPPED)
    return values
