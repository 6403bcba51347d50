"""A spec with the results of the passes before the search, and the settings that the search chooses."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from shardplan.compiler.parallel.placement import PlacementInputs
from shardplan.compiler.passes.kernels import ChosenKernels
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.mesh import Mesh
from shardplan.schemas.objectives import Objective
from shardplan.schemas.plan import PlannedCluster
from shardplan.schemas.plan.estimates import LEAST_PADDED_FILL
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
    splits_conversations: bool
    """The chat template may make several examples of a row, and so a step may have more than `batch_size`."""

    @property
    def forward(self) -> Forward:
        return self.kernels.forward

    @property
    def dtypes(self) -> PrecisionPolicy:
        return self.placing.dtypes


Resolve = Callable[[Spec], Job | None]
"""Runs the passes that come before the search. It returns None if the spec has an error."""


@dataclass(frozen=True)
class Settings:
    """The choices that trade memory for speed on one mesh."""

    micro_batch_tokens: int
    checkpointed_blocks: int = 0
    """Activation checkpointing applies to this many blocks from the first, whose activations live longest."""
    keep_gathered: bool = False
    defer_reduction: bool = False
    selective_blocks: int = 0
    """This many blocks after the checkpointed ones keep the results of costly operators, and recompute the rest."""
    offloads_activations: bool = False
    """What each block but the last saves waits in host memory."""


@dataclass(frozen=True)
class MicroBatches:
    """A rank's share of a step, if every example has the greatest length."""

    length: int
    """Of one sequence. Like the token counts, it includes virtual tokens."""
    tokens: int
    """In the largest micro-batch."""
    step_tokens: int
    count: int
    may_accumulate: bool
    """Whether some data could make the step need gradient accumulation."""


def examples_per_rank(job: Job, mesh: Mesh) -> int:
    """How many examples of the greatest length make up a rank's share of a step."""
    return ceil_div(job.training.step_tokens, job.training.example_tokens * mesh.data_ranks)


def _sized_in_examples(job: Job, mesh: Mesh, budget: int, batch_size: int) -> MicroBatches:
    length = job.training.example_tokens
    if router := job.training.router_loss:
        # The router loss balances its whole batch at once, so each such batch is one micro-batch.
        balanced = router.batch_size or batch_size
        examples_at_once = ceil_div(balanced, mesh.data_ranks)
        tokens = examples_at_once * length
        count = ceil_div(batch_size, balanced)
        examples = examples_at_once * count
        may_accumulate = count > 1
    else:
        examples = examples_per_rank(job, mesh)
        tokens = length if job.forward.batching == "single" else min(max(budget, length), examples * length)
        count = ceil_div(examples, tokens // length)
        # Examples of different lengths are not padded into one batch.
        may_accumulate = count > 1 or (job.forward.batching == "padded" and examples > 1)
        if job.splits_conversations and job.forward.batching != "single":
            tokens = max(budget, length)
    return MicroBatches(length, tokens, examples * length, count, may_accumulate or job.splits_conversations)


def _sized_in_tokens(job: Job, mesh: Mesh, budget: int) -> MicroBatches:
    """Short examples can fill what long ones leave free, so `tokens` is the most that any lengths give."""
    training, batching = job.training, job.forward.batching
    length, router = training.example_tokens, training.router_loss
    most = training.largest_share(mesh.data_ranks)
    full_examples = ceil_div(training.step_tokens // length, mesh.data_ranks)
    usual = max(ceil_div(training.step_tokens, mesh.data_ranks), full_examples * length)
    if router and router.batch_size is None:
        return MicroBatches(length, most, usual, count=1, may_accumulate=False)

    if router and router.batch_size:
        tokens = ceil_div(router.batch_size, mesh.data_ranks) * length
        count = ceil_div(training.step_tokens, router.batch_size * length)
    else:
        tokens = length if batching == "single" else max(budget, length)
        count = max(ceil_div(usual, tokens), ceil_div(full_examples, tokens // length))
    # Padding and virtual tokens come on top of the step's tokens, so then only the budget limits a micro-batch.
    if batching != "packed" or job.forward.virtual_tokens:
        return MicroBatches(length, tokens, usual, count, may_accumulate=True)
    return MicroBatches(length, min(tokens, most), usual, count, may_accumulate=router is not None or budget < most)


def micro_batches_of(job: Job, mesh: Mesh, budget: int) -> MicroBatches:
    batch_size = job.training.batch_size
    plain = _sized_in_examples(job, mesh, budget, batch_size) if batch_size else _sized_in_tokens(job, mesh, budget)
    length = job.training.max_length
    prompted_length = length + job.forward.virtual_tokens
    return MicroBatches(
        length=prompted_length,
        tokens=plain.tokens * prompted_length // length,
        step_tokens=plain.step_tokens * prompted_length // length,
        count=plain.count,
        may_accumulate=plain.may_accumulate,
    )


def later_micro_batches(job: Job, batches: MicroBatches) -> MicroBatches:
    """The largest after the step's first. If only padding splits a step, they have fewer and shorter examples."""
    training = job.training
    examples = batches.tokens // (batches.length * training.sequences)
    has_fixed_count = training.batch_size and not training.router_loss and not job.splits_conversations
    if job.forward.batching != "padded" or not has_fixed_count or batches.count > 1 or examples == 1:
        return batches
    length = max(int(LEAST_PADDED_FILL * batches.length), 1)
    return replace(batches, length=length, tokens=(examples - 1) * training.sequences * length)
