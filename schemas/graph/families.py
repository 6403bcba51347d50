"""The families of model. A family decides how the model is built, and what it takes as input."""

from typing import Annotated, Literal

from pydantic import Field

from shardplan.schemas.base import Count, Frozen


class LanguageModel(Frozen):
    """A causal language model that transformers builds from its config."""

    kind: Literal["language_model"] = "language_model"
    vocab_size: Count


class DiffusionUNet(Frozen):
    """The UNet of a diffusers pipeline."""

    kind: Literal["unet"] = "unet"
    latent_side: int
    """The side of the latent images that it was made for."""


class OwnModule(Frozen):
    """Any `nn.Module`. The caller builds it and runs its forward pass."""

    kind: Literal["own_module"] = "own_module"
    vocab_size: Count
    """The rows of its largest embedding, or 1. The memory estimate takes its output to be that wide."""


Family = Annotated[LanguageModel | DiffusionUNet | OwnModule, Field(discriminator="kind")]


class ModelOfFamily(Frozen):
    """What a model's graph and its entry in a plan have in common."""

    family: Family

    @property
    def own_module(self) -> bool:
        return isinstance(self.family, OwnModule)

    @property
    def vocab_size(self) -> int:
        """0 for a model that takes no tokens."""
        return 0 if isinstance(self.family, DiffusionUNet) else self.family.vocab_size
