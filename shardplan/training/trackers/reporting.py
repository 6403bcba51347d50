"""Hands each step's metrics to the trackers that the plan names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from shardplan.runtime.sharded import ShardedModel
from shardplan.training.output import Output
from shardplan.training.trackers.metrics import Metrics, log_metrics
from shardplan.training.trackers.progress import show_progress

Report = Callable[[Metrics, Sequence[int]], None]
"""A collective. It takes a step's metrics, and the lengths of the examples of all ranks."""


@contextmanager
def reporting(sharded: ShardedModel, output: Output, done: int, total: int) -> Iterator[Report]:
    with ExitStack() as stack:
        reporters: list[Callable[[Metrics], None]] = []
        if sharded.ranks.rank == 0:
            tensorboard = output.tensorboard if sharded.plan.training.tensorboard else None
            reporters.append(stack.enter_context(log_metrics(output.metrics, done, tensorboard)))
            reporters.append(stack.enter_context(show_progress(done, total)))

        def report(metrics: Metrics, lengths: Sequence[int]) -> None:
            for reporter in reporters:
                reporter(metrics)

        yield report
