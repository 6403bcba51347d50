"""The objectives: what an example is, and which loss is minimised on it. The kernels are chosen apart from this."""

from typing import Annotated, Literal

from pydantic import Field

from shardplan.schemas.base import Count, Frozen


class Sft(Frozen):
    """Supervised fine-tuning: the cross-entropy of each labelled token, given the tokens before it."""

    name: Literal["sft"] = "sft"


class Scoring(Frozen):
    """A class or a number for the whole example, predicted by `mlp_head` at its last token."""

    name: Literal["scoring"] = "scoring"
    outputs: Count
    """With 1, the loss is the squared error. With more, it is the cross-entropy over that many classes."""


class Diffusion(Frozen):
    """The mean squared error of a UNet's prediction for a noised image."""

    name: Literal["diffusion"] = "diffusion"
    resolution: Count | None
    """The side of each image in pixels. None: the size that the UNet was made for."""


Objective = Annotated[Sft | Scoring | Diffusion, Field(discriminator="name")]
