"""When a run saves. A checkpoint takes an older one's place only after its weights have proved sound."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardplan.files.checkpoint_folders import best_of, complete_checkpoints
from shardplan.files.durable import sync
from shardplan.files.host_memory import free_host_bytes, total_host_bytes
from shardplan.runtime.compat.torch import local
from shardplan.runtime.parallel.control import on_first_rank, rank_where, say
from shardplan.runtime.saving.checkpoint_writer import CheckpointWriter, checkpoint_writer, live_state
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas.runs import Progress, Results
from shardplan.training.health import diverged
from shardplan.training.output import Output

# The copy may take this share of the host memory that the job leaves.
_SHARE_FOR_THE_COPY = 0.75
# Norms bound the loss, so it can look sane while the weights have blown up.
_LARGEST_SANE_WEIGHT = 1e6


def _has_room_for_a_copy(sharded: ShardedModel) -> bool:
    plan = sharded.plan
    copies = plan.cluster.devices_per_node * sum(local(each).nbytes for each in live_state(sharded).values())
    limit = min(total_host_bytes(), plan.cluster.host_memory_bytes or math.inf)
    return copies <= _SHARE_FOR_THE_COPY * min(free_host_bytes(), limit - plan.least_host_bytes)


def _has_sane_weights(sharded: ShardedModel) -> bool:
    shards = (local(each).detach() for each in sharded.trainable.values())
    extremes = [extreme.to(sharded.ranks.device) for shard in shards if shard.numel() for extreme in shard.aminmax()]
    return not extremes or bool(torch.stack(extremes).abs().max() <= _LARGEST_SANE_WEIGHT)


class Checkpointing:
    """Every method is a collective."""

    def __init__(self, sharded: ShardedModel, writer: CheckpointWriter, output: Output, best: Results | None) -> None:
        self._sharded, self._writer, self._output, self._best = sharded, writer, output, best
        self._is_due = False

    def _is_best(self, results: Results) -> bool:
        best = self._best
        if not self._sharded.plan.training.keep_best or results.eval_loss is None:
            return False
        if best is None or best.eval_loss is None or best.eval_data != results.eval_data:
            return True
        return results.eval_loss < best.eval_loss

    def _write(self, progress: Progress, results: Results, wait: bool = False) -> None:
        if rank_where(not _has_sane_weights(self._sharded)) is not None:
            raise diverged(f"a weight has grown past {_LARGEST_SANE_WEIGHT:g}", self.give_up())
        on_first_rank(lambda: sync(self._output.metrics))
        self._writer.write(progress, results, wait)
        self._best = results if self._is_best(results) else self._best
        self._is_due = False

    def judge(self, is_sound: bool) -> None:
        """A step has shown whether the weights that were last written are sound. If not, they are saved again later."""
        if is_sound:
            self._writer.publish()
        elif self._writer.has_unpublished:
            self._writer.discard()
            self._is_due = True

    def after_step(self, progress: Progress, results: Results, is_sound: bool, is_due: bool) -> None:
        """A save that is due waits for a sound step."""
        self._is_due |= is_due
        if is_sound and (self._is_due or self._is_best(results)):
            self._write(progress, results)
        self._writer.raise_if_failed()

    def save_now(self, progress: Progress, results: Results, is_sound: bool = True) -> None:
        """Unless the weights are known to be sound, the checkpoint takes the place of no other."""
        self.judge(is_sound)
        self._write(progress, results, wait=True)
        self._writer.publish(remove_old=is_sound)

    def give_up(self) -> int:
        """Returns the step of the latest checkpoint that is kept, or 0."""
        self._writer.discard()
        return on_first_rank(self._output.latest_progress).step


@contextmanager
def checkpointing(sharded: ShardedModel, output: Output, steps_left: int) -> Iterator[Checkpointing]:
    training = sharded.plan.training
    best = on_first_rank(lambda: best_of(complete_checkpoints(output.checkpoints)))
    saves_on_the_way = steps_left > 1 and (training.checkpoint_every or (training.keep_best and training.eval_every))
    with checkpoint_writer(sharded, output.checkpoints) as writer:
        if saves_on_the_way and training.background_checkpoints:
            if rank_where(not _has_room_for_a_copy(sharded)) is None:
                writer.work_in_background()
            else:
                say("host memory has no room for a copy of the checkpoint, so training waits for each save")
        yield Checkpointing(sharded, writer, output, best.record.results if best else None)
