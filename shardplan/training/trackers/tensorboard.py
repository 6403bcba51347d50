"""Metrics as TensorBoard's event files.

`SummaryWriter` is not used because it writes in a thread of its own, which prints a traceback if the disk is full.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from shardplan.files.durable import writing
from shardplan.training.trackers.tracker import LoggedStep, Status


class TensorBoardTracker:
    def __init__(self, folder: Path, done: int) -> None:
        self.name = str(folder)
        now = time.time()
        # TensorBoard reads the files in the order of their names.
        self._file = folder / f"events.out.tfevents.{now:.6f}"
        version = Event(wall_time=now, file_version="brain.Event:2")
        # It hides what an earlier start wrote for this step and later ones.
        restart = Event(wall_time=now, step=done + 1, session_log=SessionLog(status=SessionLog.START))
        with writing(folder):
            folder.mkdir(exist_ok=True)
            self._append([version, restart])

    def _append(self, events: Sequence[Event]) -> None:
        with self._file.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())

    def log(self, steps: Sequence[LoggedStep]) -> None:
        events = []
        for step, wall_time, values in steps:
            scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
            events.append(Event(wall_time=wall_time, step=step, summary=Summary(value=scalars)))
        self._append(events)

    def finish(self, status: Status) -> None:
        """Event files have no status, and none is left open."""
