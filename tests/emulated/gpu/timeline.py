"""When the host waits for the device.

Kernels run at once. But the host sees the device as slow as it may be: nothing has finished until the host waits.
All streams count as one.
"""

import sys
import threading
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from tests.emulated.gpu import memory

_CUDA_DEVICE_TYPE = 1


class Wait(NamedTuple):
    cause: str
    place: str


class _Timeline(threading.local):
    def __init__(self):
        self.waits_so_far = 0
        self.downloads = []
        self.recordings = []
        self.is_in_kernel = False


_timeline = _Timeline()
_NOT_A_PLACE = ("/site-packages/torch/", "/emulated/gpu/", "contextlib")


def _place():
    frame = sys._getframe()
    while frame.f_back and any(part in frame.f_code.co_filename for part in _NOT_A_PLACE):
        frame = frame.f_back
    file = "/".join(frame.f_code.co_filename.split("/")[-2:])
    return f"{file}:{frame.f_lineno} in {frame.f_code.co_name}"


def download_later(target, values):
    """The host tensor gets its values at the next wait. Until then it holds others."""
    _timeline.downloads.append((target.detach(), values.clone()))
    target.detach().copy_(values * float("nan") if values.is_floating_point() else ~values)


def finish_downloads(into=None):
    """All of them, or those into one tensor's storage, which later work on the device is sure to find done."""
    pending, _timeline.downloads = _timeline.downloads, []
    for target, values in pending:
        if into is None or target.untyped_storage() is into.untyped_storage():
            target.data.copy_(values)  # without a new version, which autograd would take for a change
        else:
            _timeline.downloads.append((target, values))


def wait(cause):
    if _timeline.is_in_kernel:
        return
    finish_downloads()
    _timeline.waits_so_far += 1
    for recording in _timeline.recordings:
        recording.append(Wait(cause, _place()))


@contextmanager
def recorded_waits():
    """Yields a list, which gets this thread's waits."""
    _timeline.recordings.append([])
    try:
        yield _timeline.recordings[-1]
    finally:
        _timeline.recordings.pop()


@contextmanager
def one_kernel():
    """The operators inside stand for one kernel, which never waits."""
    before, _timeline.is_in_kernel = _timeline.is_in_kernel, True
    try:
        yield
    finally:
        _timeline.is_in_kernel = before


class Event:
    def __init__(self, *_, **__):
        self._waits_before = -1

    def record(self, stream=None):
        self._waits_before = _timeline.waits_so_far

    def query(self):
        return _timeline.waits_so_far > self._waits_before

    def synchronize(self):
        if not self.query():
            wait("Event.synchronize")

    def wait(self, stream=None):
        """Only the stream waits."""


class Stream(torch.Stream):
    def __new__(cls, *_, **__):
        return super().__new__(cls, stream_id=0, device_index=memory.current_index(), device_type=_CUDA_DEVICE_TYPE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def synchronize(self):
        wait("Stream.synchronize")

    def wait_event(self, event):
        """Only the stream waits."""

    wait_stream = wait_event


def no_context(*_):
    return nullcontext()
