"""The denoising loss of a UNet."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from shardplan.data.examples import StepBatch
from shardplan.runtime.tensors import uploaded
from shardplan.training.objectives.interface import Losses


class Noised(NamedTuple):
    """One example as the UNet takes it, or a micro-batch of them stacked."""

    latents: torch.Tensor
    timestep: torch.Tensor
    caption: torch.Tensor
    extras: dict[str, torch.Tensor]
    """What SDXL also takes: the pooled caption, and the image's size."""
    target: torch.Tensor
    weight: torch.Tensor
    """0 for the filler that a rank with no examples runs, so that it still joins every collective."""


def _denoising_loss(unet: nn.Module, batch: Noised) -> torch.Tensor:
    """The sum over examples of each one's mean squared error."""
    (predicted,) = unet(batch.latents, batch.timestep, batch.caption, added_cond_kwargs=batch.extras, return_dict=False)
    loss: torch.Tensor = (predicted.float() - batch.target).square().flatten(1).mean(dim=1) @ batch.weight
    return loss


def _stacked(examples: Sequence[Noised], device: torch.device, dtype: torch.dtype) -> Noised:
    batch: Noised = torch.utils.data.default_collate(list(examples))
    extras = {key: uploaded(each, device) for key, each in batch.extras.items()}
    return Noised(
        latents=uploaded(batch.latents, device).to(dtype),
        timestep=uploaded(batch.timestep, device),
        caption=uploaded(batch.caption, device).to(dtype),
        # Sizes are whole numbers, which bf16 would round.
        extras={key: each.to(dtype) if each.is_floating_point() else each for key, each in extras.items()},
        target=uploaded(batch.target, device),
        weight=uploaded(batch.weight, device),
    )


def noised_batch(count: int, positions: int, noised: Callable[[int], Noised]) -> StepBatch[Noised]:
    """A step of `count` images, each with that many latent positions."""

    def fetch(indices: Sequence[int]) -> list[Noised]:
        if not indices:
            return [noised(0)._replace(weight=torch.zeros(()))]
        return [noised(index) for index in indices]

    return StepBatch([positions] * count, count, fetch)


class DiffusionObjective:
    def __init__(self, unet: nn.Module, dtype: torch.dtype) -> None:
        self._unet, self._dtype = unet, dtype

    def collate(self, examples: Sequence[Noised], device: torch.device) -> Noised:
        return _stacked(examples, device, self._dtype)

    @contextmanager
    def __call__(self, batch: Noised, with_router_logits: bool = False) -> Iterator[Losses]:
        yield Losses(_denoising_loss(self._unet, batch))
