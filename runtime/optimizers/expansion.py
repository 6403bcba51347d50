"""Every update is computed in fp32. What is stored in bf16 is expanded for it, and rounded back stochastically."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardplan.runtime.rounding import round_with_noise, rounding_noise
from shardplan.runtime.tensors import uploaded
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.optimizers import PIECE_ELEMENTS


class Expansion:
    """For one step. All ranks and all pieces use the same noise, so the copies of a weight stay equal.

    Each element still gets new noise in each step, which is all that keeps its rounding unbiased.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._noise: dict[torch.device, torch.Tensor] = {}

    def _noise_for(self, piece: torch.Tensor) -> torch.Tensor:
        if piece.device not in self._noise:
            # Drawn on the host, so that every kind of device gets the same numbers.
            noise = rounding_noise((PIECE_ELEMENTS["cpu"],), torch.Generator().manual_seed(self._seed))
            repeats = ceil_div(PIECE_ELEMENTS[piece.device.type], len(noise))
            self._noise[piece.device] = uploaded(noise, piece.device).repeat(repeats)
        return self._noise[piece.device][: len(piece)]

    @contextmanager
    def in_fp32(self, *pieces: torch.Tensor) -> Iterator[list[torch.Tensor]]:
        """Changes to the yielded tensors reach the pieces."""
        expanded = [piece.float() for piece in pieces]
        yield expanded
        for piece, values in zip(pieces, expanded, strict=True):
            if values is not piece:
                piece.copy_(round_with_noise(values, self._noise_for(piece)))
