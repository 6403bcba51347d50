"""Hands each step's metrics to the trackers that the plan names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from shardplan.runtime.parallel.control import on_first_rank
from shardplan.runtime.sharded import ShardedModel
from shardplan.training.output import Output
from shardplan.training.trackers.metrics import Metrics, log_metrics
from shardplan.training.trackers.progress import show_progress
from shardplan.training.trackers.starting import VARIABLES, start_trackers
from shardplan.training.trackers.throughput import Throughput
from shardplan.training.trackers.tracker import Feed, Status, default_variables

Report = Callable[[Metrics, Sequence[int]], None]
"""A collective. It takes a step's metrics, and the lengths of the examples of all ranks."""


@contextmanager
def reporting(
    sharded: ShardedModel, output: Output, done: int, total: int, ended_early: Callable[[], bool] = lambda: False
) -> Iterator[Report]:
    """A collective. To the trackers, a run has failed if it raises, and was killed if it leaves with steps to do."""
    throughput = Throughput(sharded.plan, sharded.ranks.device, total)
    reporters: list[Callable[[Metrics], None]] = []
    reported = done
    status: Status = "failed"

    def start(stack: ExitStack) -> None:
        reporters.append(log_metrics(output.metrics, done))
        stack.enter_context(default_variables(VARIABLES))
        for feed in map(Feed, start_trackers(sharded.plan, output, done)):
            stack.callback(finish, feed)
            reporters.append(feed.log)
        reporters.append(stack.enter_context(show_progress(done, total)))

    def finish(feed: Feed) -> None:
        feed.finish(status)

    def report(metrics: Metrics, lengths: Sequence[int]) -> None:
        nonlocal reported
        metrics = {**metrics, **throughput.of(metrics, lengths)}
        for reporter in reporters:
            reporter(metrics)
        reported = int(metrics["step"])

    with ExitStack() as stack:
        on_first_rank(lambda: start(stack))
        try:
            yield report
        except KeyboardInterrupt:
            status = "killed"
            raise
        status = "finished" if reported >= total or ended_early() else "killed"
