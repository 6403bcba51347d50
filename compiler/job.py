"""A spec with the results of the passes before the search, and the settings that the search chooses."""

from dataclasses import dataclass

from shardplan.compiler.parallel.placement import PlacementInputs
from shardplan.compiler.passes.kernels import ChosenKernels
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.mesh import Mesh
from shardplan.schemas.objectives import Objective
from shardplan.schemas.plan import PlannedCluster
from shardplan.schemas.plan.forward import Forward
from shardplan.schemas.plan.training import Training
from shardplan.schemas.precision import PrecisionPolicy
from shardplan.schemas.spec import Spec


@dataclass(frozen=True)
class Job:
    spec: Spec
    cluster: PlannedCluster
    objective: Objective
    training: Training
    placing: PlacementInputs
    kernels: ChosenKernels

    @property
    def forward(self) -> Forward:
        return self.kernels.forward

    @property
    def dtypes(self) -> PrecisionPolicy:
        return self.placing.dtypes


@dataclass(frozen=True)
class Settings:
    """The choices that trade memory for speed on one mesh."""

    micro_batch_tokens: int
    checkpointed_blocks: int = 0
    """Activation checkpointing applies to this many blocks from the first, whose activations live longest."""
    keep_gathered: bool = False
    defer_reduction: bool = False


@dataclass(frozen=True)
class MicroBatches:
    """A rank's share of a step, if every example has the greatest length."""

    length: int
    """Of one example. Like the token counts, it includes virtual tokens."""
    tokens: int
    """In the largest micro-batch."""
    step_tokens: int
    count: int
    may_accumulate: bool
    """Whether some data could make the step need gradient accumulation."""


def examples_per_rank(job: Job, mesh: Mesh) -> int:
    return ceil_div(job.training.batch_size, mesh.data_ranks)


def micro_batches_of(job: Job, mesh: Mesh, budget: int) -> MicroBatches:
    training = job.training
    length = training.max_length
    if router := training.router_loss:
        # The router loss balances its whole batch at once, so each such batch is one micro-batch.
        examples_at_once = ceil_div(router.batch_size, mesh.data_ranks)
        tokens = examples_at_once * length
        count = ceil_div(training.batch_size, router.batch_size)
        examples = examples_at_once * count
        may_accumulate = count > 1
    else:
        examples = examples_per_rank(job, mesh)
        tokens = length if job.forward.batching == "single" else min(max(budget, length), examples * length)
        count = ceil_div(examples, tokens // length)
        # Examples of different lengths are not padded into one batch.
        may_accumulate = count > 1 or (job.forward.batching == "padded" and examples > 1)
    prompted_length = length + job.forward.virtual_tokens
    return MicroBatches(
        length=prompted_length,
        tokens=tokens * prompted_length // length,
        step_tokens=examples * prompted_length,
        count=count,
        may_accumulate=may_accumulate,
    )
