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


LossKernel = Annotated[ChunkedLoss | ModelLoss, Field(discriminator="kind")]
AttentionKernel = Literal["varlen", "strips", "sdpa", "eager"]


class Forward(Frozen):
    """How a micro-batch is computed. Every choice here gives the same result."""

    batching: Batching
    attention: AttentionKernel
    loss: LossKernel | None
    """How the log-probabilities of tokens are computed. None: the objective needs none."""
    fused_lora: tuple[str, ...] = ()
    """LoRA layers whose last matmul also adds the update to the output. The others run peft's forward pass."""
    expert_rows: Count = 1
    """Each expert's rows are padded to a multiple of this, since a CPU builds a bf16 kernel for every new shape."""
    virtual_tokens: Natural = 0
    """Positions that the model puts before each example."""
