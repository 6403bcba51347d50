"""Where a model's files are."""

from typing import Annotated, Literal

from pydantic import Field

from shardplan.schemas.base import Frozen

# In a diffusers pipeline's folder.
PIPELINE_INDEX = "model_index.json"
UNET_CONFIG = "unet/config.json"
UNET_WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


class HubSource(Frozen):
    kind: Literal["hub"] = "hub"
    id: str
    revision: str
    """The commit that was inspected."""
    has_weights: bool


class FolderSource(Frozen):
    kind: Literal["folder"] = "folder"
    path: str
    """Absolute, or relative to the file that holds this record."""
    has_weights: bool


Source = Annotated[HubSource | FolderSource, Field(discriminator="kind")]
