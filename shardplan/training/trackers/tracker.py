"""What the trackers have in common: they get metrics from a thread of their own, and never end a run."""

import os
import queue
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, Protocol

from shardplan.files.durable import cause_of
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.training.trackers.metrics import Metrics

Status = Literal["finished", "killed", "failed"]
SECONDS_TO_FINISH = 60


class LoggedStep(NamedTuple):
    step: int
    wall_time: float
    values: Metrics


class Tracker(Protocol):
    name: str

    def log(self, steps: Sequence[LoggedStep]) -> None: ...

    def finish(self, status: Status) -> None: ...


class Feed:
    """Passes steps on to a tracker, so that a slow or broken one does not hold up training."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._waiting: queue.SimpleQueue[LoggedStep | Status] = queue.SimpleQueue()
        self._has_warned = False
        self._thread = threading.Thread(target=self._pass_on, daemon=True)
        self._thread.start()

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"warning: {self._tracker.name} may lack some steps, which metrics.jsonl has: {problem}"
            print(message, file=sys.stderr)

    @contextmanager
    def _warning_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each library has its own, and passes on those of its HTTP client
            self._warn(cause_of(error))

    def _pass_on(self) -> None:
        while True:
            items = [self._waiting.get()]
            while not self._waiting.empty():
                items.append(self._waiting.get())
            if steps := [each for each in items if isinstance(each, LoggedStep)]:
                with self._warning_on_error():
                    self._tracker.log(steps)
            if not isinstance(status := items[-1], LoggedStep):
                with self._warning_on_error():
                    self._tracker.finish(status)
                return

    def log(self, metrics: Metrics) -> None:
        values = {name: value for name, value in metrics.items() if name != "step"}
        self._waiting.put(LoggedStep(int(metrics["step"]), time.time(), values))

    def finish(self, status: Status) -> None:
        self._waiting.put(status)
        self._thread.join(SECONDS_TO_FINISH)
        if self._thread.is_alive():
            self._warn(f"it did not answer within {SECONDS_TO_FINISH} seconds")


def cannot_start(key: str, name: str, problem: str, hint: str) -> ShardplanError:
    message = f"{name} cannot start: {problem}"
    return ShardplanError(codes.TRACKER_FAILED.at(key, message, f"{hint}; or set {key}: false"))


@contextmanager
def default_variables(defaults: Mapping[str, str]) -> Iterator[None]:
    """Sets the environment variables that the user has not, for a while."""
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
