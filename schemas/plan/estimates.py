"""What the compiler predicts of a run: its memory, its traffic and its speed."""

from typing import Literal

from shardplan.schemas.base import Frozen, Natural, NonNegative
from shardplan.schemas.mesh import Axis, Parallel

OFFLOAD_PAGE_BYTES = 2**23
"""Each block's offloaded activations take a whole number of these."""
LEAST_PADDED_FILL = 0.6
"""Examples below this fraction of a padded batch's longest wait for a later micro-batch."""


class PeakMoment(Frozen):
    """What is alive at the peak, besides the parameters and the optimizer's state."""

    when: str
    gradient_bytes: Natural
    buffer_bytes: Natural
    """Gathered weights, their gradients before reduction, and the buffers of collectives and of the model."""
    activation_bytes: Natural
    """With the loss's logits and the tokens sent to experts."""


class HostMemory(Frozen):
    """For each node, beyond what the interpreter and its libraries take."""

    offload_bytes: Natural
    """Allocated for the whole run."""
    load_bytes: Natural
    export_bytes: Natural
    activation_bytes: Natural = 0
    """Offloaded activations. Their buffers stay allocated between steps."""

    @property
    def peak_bytes(self) -> int:
        return self.offload_bytes + self.activation_bytes + max(self.load_bytes, self.export_bytes)


class Memory(Frozen):
    """Tensor bytes on the device with the highest peak, when every example has the greatest length."""

    parameter_bytes: Natural
    gradient_bytes: Natural
    optimizer_bytes: Natural
    peak_bytes: Natural
    at_peak: PeakMoment
    export_peak_bytes: Natural
    """While the trained model is gathered to be saved."""
    headroom_bytes: Natural
    """Set aside for the allocator, the driver and NCCL."""
    traced: bool
    """False: the model did not run on fake tensors, and activations are a guess from its layers' widths."""
    host: HostMemory
    pipeline_rank: Natural = 0
    """The place of that device along the pipeline axis."""

    @property
    def needed_bytes(self) -> int:
        return max(self.peak_bytes, self.export_peak_bytes) + self.headroom_bytes


class Traffic(Frozen):
    """One kind of collective, over one optimizer step."""

    axis: Axis
    collective: Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send"]
    calls: Natural
    sent_bytes: Natural
    """By each rank."""
    crosses_nodes: bool
    seconds: NonNegative


class Speed(Frozen):
    """Predicted from a model of the hardware, for examples of the greatest length. It ranks layouts, and is rough."""

    step_seconds: NonNegative
    compute_seconds: NonNegative
    micro_batches: Natural
    traffic: tuple[Traffic, ...]
    token_flops: NonNegative | None = None
    """The weights' arithmetic for one token, forward and backward, on any layout. None: it was not counted."""
    attention_flops: NonNegative = 0.0
    """The same for attention, for each pair of tokens in an example."""
    peak_flops: NonNegative | None = None
    """Of one device, each second, at the job's precision. None: the device is not in the table."""
    bubble_seconds: NonNegative = 0.0
    """The time in which a pipeline's slowest rank waits for the others. Compute and traffic are its ranks' mean."""


class Candidate(Frozen):
    """One layout that fits, with its best settings."""

    parallel: Parallel
    micro_batch_tokens: Natural
    checkpointed_blocks: Natural
    selective_blocks: Natural = 0
    offloads_activations: bool = False
    stages: tuple[Natural, ...] = ()
    """The number of blocks in each stage of a pipeline."""
    keep_gathered: bool
    defer_reduction: bool
    memory: Memory
    speed: Speed
    reason: str
