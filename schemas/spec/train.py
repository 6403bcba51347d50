"""The spec's `train` section."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from shardplan.schemas.base import Count, Fraction, Frozen, Natural, NonNegative, Positive
from shardplan.schemas.optimizers import AdamW, Optimizer


class PerEpoch(Frozen):
    per_epoch: Count
    """This many times an epoch, evenly spaced, with one at its end. At most once a step."""


def _form_of_interval(value: object) -> str:
    return "mapping" if isinstance(value, Mapping | PerEpoch) else "scalar"


Interval = Annotated[
    Annotated[Count | Literal["epoch"], Tag("scalar")] | Annotated[PerEpoch, Tag("mapping")],
    Discriminator(_form_of_interval),  # so that an error speaks only of the form that was written
]
"""A number of steps, or the step that completes each epoch or each part of one."""


DEFAULT_TIMEOUT_SECONDS = 1800


def _spell_infinity(value: object) -> object:
    return "inf" if value == math.inf else value


_DEFAULT_DECAY_RATIO = 0.1


class Schedule(Frozen):
    name: Literal["constant", "linear", "cosine", "wsd"] = "constant"
    """wsd: a warm-up, then a stable rate, then a cosine decay over the last steps."""
    warmup_steps: Natural = 0
    warmup_ratio: Fraction = 0.0
    """The warm-up as a share of the run's steps."""
    max_warmup_steps: Count | None = None
    """A cap on the steps that `warmup_ratio` gives."""
    min_lr: NonNegative = 0.0
    """The rate that the decay ends at."""
    decay_steps: Count | None = None
    """For wsd, the length of the decay."""
    decay_ratio: Annotated[Positive, Field(le=1)] | None = None
    """For wsd, the decay as a share of the run's steps. Default: 0.1, unless `decay_steps` is given."""

    @model_validator(mode="after")
    def _has_one_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("should have warmup_steps or warmup_ratio, not both")
        if self.max_warmup_steps and not self.warmup_ratio:
            raise ValueError("should have warmup_ratio to take max_warmup_steps")
        return self

    @model_validator(mode="after")
    def _has_one_decay(self) -> Self:
        if self.decay_steps and self.decay_ratio:
            raise ValueError("should have decay_steps or decay_ratio, not both")
        if (self.decay_steps or self.decay_ratio) and self.name != "wsd":
            raise ValueError("should have name: wsd to take decay_steps or decay_ratio")
        return self

    def warmup_in(self, steps: int) -> int:
        """The warm-up's steps. A run of one step has none, since that step would have a rate of 0."""
        from_ratio = min(math.ceil(self.warmup_ratio * steps), self.max_warmup_steps or steps)
        return 0 if steps == 1 else self.warmup_steps or from_ratio

    def decay_in(self, steps: int) -> int:
        """The steps that wsd asks for its decay. The warm-up may leave it fewer."""
        return self.decay_steps or math.ceil((self.decay_ratio or _DEFAULT_DECAY_RATIO) * steps)

    def misfit_in(self, steps: int) -> str | None:
        """What a run of that many steps leaves out of the schedule."""
        warmup, decay = self.warmup_in(steps), self.decay_in(steps)
        if warmup > steps:
            return f"the warm-up of {warmup} steps outlasts the run of {steps}"
        if self.name == "wsd" and warmup + decay > steps:
            return (
                f"the warm-up leaves {steps - warmup} of the run's {steps} steps, so the decay of {decay} is cut short"
            )
        return None


class Clip(Frozen):
    max_norm: NonNegative = 1.0
    """0 measures the norm without clipping."""
    norm_type: Annotated[Positive | Literal["inf"], BeforeValidator(_spell_infinity)] = 2.0


class RouterLoss(Frozen):
    coefficient: Positive | None = None
    """Default: the model's own."""
    batch_size: Count | None = None
    """Examples, over all ranks, whose routing is balanced together. Default: the whole step."""


class Train(Frozen):
    batch_size: Annotated[Count, Field(le=2**24)] | None = None
    """Examples, conversations or pairs in a step, over all ranks. Default: 32, unless `batch_tokens` is given."""
    batch_tokens: Annotated[Count, Field(ge=2, le=2**32)] | None = None
    """The most tokens in an optimizer step, over all ranks. A step takes as many whole examples as fit."""
    steps: Annotated[Count, Field(le=2**32)] | None = None
    epochs: Annotated[Positive, Field(le=2**20)] | None = None
    """Default: one epoch, unless `steps` is given."""
    seed: Natural = 0
    optimizer: Optimizer = AdamW()
    schedule: Schedule = Schedule()
    clip: Clip = Clip()
    activation_checkpointing: bool | Literal["auto", "selective"] = "auto"
    """true: blocks are recomputed whole. selective: they keep the results of attention and matmuls."""
    activation_offload: bool | Literal["auto"] = "auto"
    """What blocks save for the backward pass waits in host memory."""
    micro_batch_tokens: Count | Literal["auto"] = "auto"
    """The most tokens that one rank runs at once. Gradient accumulation covers the rest, with the same result."""
    compile: bool | Literal["auto"] = "auto"
    """Run the blocks through `torch.compile`. auto: where that is dependable, and the run is long enough to gain."""
    router_loss: RouterLoss | None = None
    """Adds a mixture of experts' load-balancing loss."""
    checkpoint_every: Interval | None = None
    """A run also saves at its end, and when it is asked to stop."""
    keep_checkpoints: Count = 2
    keep_best: bool = False
    """Also keep a checkpoint of the step with the lowest evaluation loss."""
    background_checkpoints: bool = True
    """Copy a checkpoint to host memory, and write it while training goes on."""
    eval_every: Interval | None = None
    """With `data.eval`, a run also evaluates at its end."""
    patience: Count | None = None
    """The run ends once this many evaluations in a row have not improved on the lowest evaluation loss."""
    tensorboard: bool = False
    """Also write the metrics to OUTPUT/tensorboard."""
    wandb: bool = False
    """Also send the metrics to Weights & Biases. Its environment variables say where."""
    mlflow: bool = False
    """Also send the metrics to MLflow. Its environment variables say where."""
    timeout_seconds: Annotated[Count, Field(le=2**24)] = DEFAULT_TIMEOUT_SECONDS
    """A job in which no micro-batch starts for this long has hung, and is ended."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("should have steps or epochs, not both")
        return self

    @model_validator(mode="after")
    def _has_one_batch_measure(self) -> Self:
        if self.batch_size is not None and self.batch_tokens is not None:
            raise ValueError("should have batch_size or batch_tokens, not both")
        return self
