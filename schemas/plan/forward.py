"""The kernels that compute a micro-batch. They change speed and memory, and never the result."""

from typing import Annotated, Literal, assert_never

from pydantic import Field

from shardplan.schemas.base import Count, Frozen, Natural
from shardplan.schemas.gpus import FlashVersion
from shardplan.schemas.graph.hybrid import HybridImplementation
from shardplan.schemas.graph.probe import AttentionKernel, Batching, LogitTransform
from shardplan.schemas.plan.device_checks import Replacement


class ChunkedLoss(Frozen):
    """Logits only at labelled positions, a chunk at a time, inside the head's one call."""

    kind: Literal["chunked"] = "chunked"
    head: str
    transform: LogitTransform
    chunk_tokens: Count
    fused: bool = False
    """A chunk's softmax, loss and gradient run through `torch.compile`."""


class ModelLoss(Frozen):
    """Cross-entropy on the logits that the model returns."""

    kind: Literal["model_logits"] = "model_logits"


LossKernel = Annotated[ChunkedLoss | ModelLoss, Field(discriminator="kind")]
ExpertMatmul = Literal["grouped", "looped"]


class Forward(Frozen):
    """How a micro-batch is computed. Every choice here gives the same result."""

    batching: Batching
    attention: AttentionKernel
    flash_version: FlashVersion | None = None
    """`varlen` runs on this FlashAttention where it is installed, and else on torch's own."""
    hybrid: HybridImplementation | None = None
    """What runs the model's convolutions and scans. None: it has none, or transformers chooses."""
    loss: LossKernel | None
    """How the log-probabilities of tokens are computed. None: the objective needs none."""
    fused_lora: tuple[str, ...] = ()
    """LoRA layers whose last matmul also adds the update to the output. The others run peft's forward pass."""
    expert_matmul: ExpertMatmul = "grouped"
    """One call for all of a layer's experts, or one for each."""
    expert_rows: Count = 1
    """Each expert's rows are padded to a multiple of this, since a CPU builds a bf16 kernel for every new shape."""
    virtual_tokens: Natural = 0
    """Positions that the model puts before each example."""
    shares_prompts: bool = False
    """The tokens with which both sides of a pair start go through the layers once. Attention sees both whole."""

    @property
    def replaces_attention(self) -> bool:
        """Whether attention runs through our function. Otherwise the model runs its own SDPA or eager code."""
        return self.batching == "packed" or self.attention not in ("sdpa", "eager")

    def with_fallback(self, instead: Replacement) -> "Forward":
        match instead:
            case "FA2":
                return Forward(**self.fields_except("flash_version"))
            case "efficient" | "eager":
                return Forward(**self.fields_except("attention", "flash_version"), attention=instead)
            case "reference_code":
                return Forward(**self.fields_except("hybrid"), hybrid="reference")
            case "unfused_loss":
                loss = (
                    ChunkedLoss(**self.loss.fields_except("fused")) if isinstance(self.loss, ChunkedLoss) else self.loss
                )
                return Forward(**self.fields_except("loss"), loss=loss)
            case "looped_experts":
                return Forward(**self.fields_except("expert_matmul"), expert_matmul="looped")
            case "plain_blocks":  # the layout says which blocks are compiled
                return self
            case _:
                assert_never(instead)
