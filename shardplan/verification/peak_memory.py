"""Two steps of a plan as its first rank would run them, on fake tensors and a fake process group."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardplan.data.examples import Example, StepBatch
from shardplan.models.tracing.fake_tensors import dry_run
from shardplan.models.tracing.live_bytes import LiveBytes
from shardplan.runtime.apply import apply_plan
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.tensors import local
from shardplan.runtime.weights.loading import Starts
from shardplan.schemas.mesh import DATA_AXES
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.forward import ScoreLoss
from shardplan.training.forward import LossForward
from shardplan.training.step import accumulate_gradients

# The first, a middle and the last micro-batch differ in what they hold; more would only repeat the middle one.
_MOST_MICRO_BATCHES = 3


def largest_batch(plan: Plan, most_micro_batches: int = _MOST_MICRO_BATCHES) -> StepBatch[Example]:
    """Every example has the greatest length, and every token a label."""
    training, ranks = plan.training, plan.layout.mesh.size(*DATA_AXES)
    each_round = ranks * (
        1 if plan.forward.batching == "single" else max(plan.micro_batch_tokens // training.max_length, 1)
    )
    if training.router_loss:
        each_round = training.router_loss.batch_size
    count = min(training.batch_size, each_round * most_micro_batches)
    tokens = [(7 * place + 4) % plan.model.vocab_size for place in range(training.max_length)]
    example = Example(tokens, tokens, score=0.0 if isinstance(plan.forward.loss, ScoreLoss) else None)
    return StepBatch([len(tokens)] * count, example.label_count * count, lambda indices: [example] * len(indices))


def peak_of_two_steps(sharded: ShardedModel) -> int:
    """A collective. The most bytes of tensors that this rank holds at once, whether they are real or fake."""
    plan, batch = sharded.plan, largest_batch(sharded.plan)
    forward, counted = LossForward(sharded.module, plan.forward), LiveBytes()
    gc.collect()
    state = (local(tensor) for _, tensor in sharded.optimizer.named_state())
    for tensor in (*map(local, sharded.parameters.values()), *sharded.module.buffers(), *state):
        counted.add(tensor)
    with counted:
        for _ in range(2):
            accumulate_gradients(sharded, forward, batch)
            sharded.step()
    return counted.peak


@contextmanager
def _fake_ranks(count: int) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    try:
        yield
    finally:
        dist.destroy_process_group()


def traced_peak(plan: Plan, plan_folder: Path) -> int:
    """It reads no weights and no data. Only the device differs from the plan's, since this machine need have none."""
    here = {
        "cluster": plan.cluster.model_copy(update={"device_type": "cpu"}),
        "model": plan.model.model_copy(update={"init": "random"}),
        "layout": plan.layout.model_copy(update={"compiled": ()}),  # as the estimate, which compiling only lowers
    }
    with _fake_ranks(plan.layout.mesh.devices), ExitStack() as modes:

        def fake_weights() -> Starts:
            modes.enter_context(dry_run())
            return {each.name: partial(torch.empty, each.shape) for each in plan.layout.parameters}

        return peak_of_two_steps(apply_plan(plan.model_copy(update=here), plan_folder, stand_ins=fake_weights))
