"""A spec with all that the independent passes resolved, and the settings that are still free."""

from dataclasses import dataclass

from shardplan.compiler.parallel.placement import PlacementInputs
from shardplan.compiler.passes.kernels import ChosenKernels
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
    """What trades memory for speed on one mesh."""

    micro_batch_tokens: int
    recomputed: int = 0
    """How many of the first blocks are checkpointed. The last ones free their activations soonest."""
    keep_gathered: bool = False
    defer_reduction: bool = False


@dataclass(frozen=True)
class MicroBatches:
    """A rank's share of a step, if every example has the greatest length."""

    length: int
    tokens: int
    """In the largest micro-batch."""
    step_tokens: int
    count: int
    may_accumulate: bool
    """Whether some data could make the step more than one micro-batch."""


def examples_per_rank(job: Job, mesh: Mesh) -> int:
    return -(-job.training.batch_size // mesh.data_ranks)


def micro_batches_of(job: Job, mesh: Mesh, budget: int) -> MicroBatches:
    training, share, length = job.training, examples_per_rank(job, mesh), job.training.max_length
    tokens = length if job.forward.batching == "single" else min(max(budget, length), share * length)
    count = -(-share // (tokens // length))
    # Examples of different lengths are not padded into one batch.
    may_accumulate = count > 1 or (job.forward.batching == "padded" and share > 1)
    if router := training.router_loss:  # its batch must be in memory at once
        at_once, count = -(-router.batch_size // mesh.data_ranks), -(-training.batch_size // router.batch_size)
        tokens, share, may_accumulate = at_once * length, at_once * count, count > 1
    prompted = length + job.forward.virtual_tokens
    return MicroBatches(prompted, tokens * prompted // length, share * prompted, count, may_accumulate)
