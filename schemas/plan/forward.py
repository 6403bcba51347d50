"""The kernels that compute a micro-batch. They change speed and memory, and never the result."""

from typing import Annotated, Literal

from pydantic import Field

from shardplan.schemas.base import Count, Frozen, Natural
from shardplan.schemas.graph.probe import Batching, LogitTransform


class ChunkedLoss(Frozen):
    """Logits only at labelled positions, a chunk at a time, inside the head's one call."""

    kind: Literal["chunked"] = "chunked"
    head: str
    transform: LogitTransform
    chunk_tokens: Count


class ModelLoss(Frozen):
    """Cross-entropy on the logits that the model returns."""

    kind: Literal["model_logits"] = "model_logits"


class ScoreLoss(Frozen):
    """On the scores at each example's last token: cross-entropy over classes, or the squared error of one number."""

    kind: Literal["scores"] = "scores"
    outputs: Count


class DenoisingLoss(Frozen):
    """The mean squared error of a UNet's prediction for a noised image."""

    kind: Literal["denoising"] = "denoising"
    latent_side: Count
    """What the UNet was made for."""
    resolution: Count | None
    """The side of each image in pixels. None: that which gives `latent_side`."""


Loss = ChunkedLoss | ModelLoss | ScoreLoss | DenoisingLoss
AttentionKernel = Literal["varlen", "strips", "sdpa", "eager"]


class Forward(Frozen):
    """How a micro-batch is computed. Every choice here gives the same result."""

    batching: Batching
    attention: AttentionKernel
    loss: Annotated[Loss, Field(discriminator="kind")]
    expert_rows: Count = 1
    """Each expert's rows are padded to a multiple of this, since a CPU builds a bf16 kernel for every new shape."""
    virtual_tokens: Natural = 0
    """Positions that the model puts before each example."""
