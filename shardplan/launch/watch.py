"""Ends every rank of a job soon after one of them fails or hangs, and lets the cause be printed first.

torchrun stops only the ranks of its own node, and those on other nodes would wait for their collective's timeout.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn

import psutil
import torch
import torch.distributed as dist
from torch import nn

from shardplan.launch.local import SECONDS_FOR_FIRST_RANK
from shardplan.reports.diagnostics import as_text
from shardplan.runtime.parallel.control import side_group
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError

# The other ranks wait this long, so that torchrun sees the failed rank exit first.
_SECONDS_TO_LINGER = 1.0
# A library may keep all of a process's threads waiting for a while, as when it writes to a slow disk.
MOST_SILENT_SECONDS = 300
_SECONDS_BETWEEN_HEARTBEATS = 0.5
_FRAMES_SHOWN = 5
_HEARTBEAT, _FINISHED, _ENDED, _SILENT = range(4)


def _exit(message: str) -> NoReturn:
    """Exits at once. Other threads are blocked in collectives, and would stall the interpreter's shutdown."""
    sys.stdout.flush()
    print(message, end="\n" if message else "", file=sys.stderr, flush=True)
    os._exit(1)


class _Watchdog:
    """Calls `expire` unless it is fed often enough. It counts its own ticks, so a suspended job does not expire."""

    def __init__(self, seconds: int, expire: Callable[[], None]) -> None:
        self._ticks = 0
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, args=(seconds, expire), daemon=True).start()

    def _watch(self, seconds: int, expire: Callable[[], None]) -> None:
        while not self._stopped.wait(1):
            self._ticks += 1
            if self._ticks > seconds:
                expire()

    def feed(self, *_: object) -> None:
        self._ticks = 0

    def stop(self) -> None:
        self._stopped.set()


def _kill_if_on_this_node(rank: int) -> None:
    """It would not answer torchrun's SIGTERM either, and would hold its device for the whole grace period."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        for sibling in psutil.Process(os.getppid()).children():
            with suppress(psutil.Error):
                if sibling.environ().get("RANK") == str(rank):
                    sibling.kill()


class _Ring(threading.Thread):
    """Each rank listens to the rank before it: for heartbeats, and then for the job's end or for which rank failed."""

    def __init__(self, silent_seconds: int) -> None:
        super().__init__(daemon=True)
        self._group = side_group()
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self._before, self._after = (rank - 1) % ranks, (rank + 1) % ranks
        self.is_first_on_node = os.environ.get("LOCAL_RANK", "0") == "0"
        self.broken, self._finished = threading.Event(), threading.Event()
        self._silent_seconds = silent_seconds
        self._watchdog = _Watchdog(silent_seconds, partial(self._fail, _SILENT, self._before))
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def _beat(self) -> None:
        with suppress(RuntimeError):  # the next rank died, which the one after it reports
            while not self._finished.wait(_SECONDS_BETWEEN_HEARTBEATS):
                dist.send(torch.tensor([_HEARTBEAT, 0]), self._after, self._group)
            dist.send(torch.tensor([_FINISHED, 0]), self._after, self._group)

    def _fail(self, how: int, rank: int) -> None:
        if self.broken.is_set():
            return
        self.broken.set()
        with suppress(RuntimeError):
            _pending = dist.isend(torch.tensor([how, rank]), self._after, self._group)
        time.sleep(_SECONDS_TO_LINGER)
        if how == _ENDED:
            found = codes.RANK_FAILED.at("", f"rank {rank} ended, so the job stops", "the cause is in its node's log")
            _exit(as_text(found) if self.is_first_on_node else "")
        if self.is_first_on_node or rank == self._before:
            message = f"rank {rank} has not answered for {self._silent_seconds} s, so the job stops"
            found = codes.HUNG.at("", message, "check its node and the network, then run the plan again to resume")
            print(as_text(found), file=sys.stderr, flush=True)
        _kill_if_on_this_node(rank)
        _exit("")

    def run(self) -> None:
        kind = _HEARTBEAT
        while kind == _HEARTBEAT:
            message = torch.tensor([_ENDED, self._before])
            with suppress(RuntimeError):  # that rank died, which the message already says
                dist.recv(message, self._before, self._group)
            kind, rank = message.tolist()
            self._watchdog.feed()
        self._watchdog.stop()
        if kind != _FINISHED:
            self._fail(kind, rank)

    def finish(self) -> None:
        self._finished.set()
        self._heart.join()
        self.join()

    def wait_for_other_failure(self, seconds: float) -> None:
        """Returns only if no other rank fails within that time."""
        if self.broken.wait(seconds):
            threading.Event().wait()  # the thread that found the failure ends the process


@contextmanager
def ending_together(timeout_seconds: int) -> Iterator[None]:
    """A collective. With several ranks, an error inside it is printed and ends the process."""
    if dist.get_world_size() == 1:
        yield
        return
    ring = _Ring(min(timeout_seconds, MOST_SILENT_SECONDS))
    ring.start()
    try:
        yield
    except ShardplanError as error:
        if not ring.is_first_on_node:  # most of these errors happen on all ranks
            ring.wait_for_other_failure(SECONDS_FOR_FIRST_RANK)
        _exit("\n".join(map(as_text, error.diagnostics)))
    except KeyboardInterrupt:
        _exit("")
    except BaseException:  # torch's checkpoint errors are not Exceptions
        ring.wait_for_other_failure(_SECONDS_TO_LINGER)  # a collective raises when another rank has gone
        _exit(f"rank {dist.get_rank()} failed:\n{traceback.format_exc()}")
    ring.finish()


def _where_main_thread_is() -> str:
    frame = sys._current_frames()[threading.main_thread().ident or 0]  # noqa: SLF001 (a documented function)
    return " > ".join(each.name for each in traceback.extract_stack(frame, limit=_FRAMES_SHOWN))


@contextmanager
def expecting_progress(module: nn.Module, seconds: int) -> Iterator[None]:
    """Ends the process if the module is not called for that long. Each rank says where it was."""

    def expire() -> None:
        message = (
            f"rank {dist.get_rank()} has started no micro-batch for {seconds} s, and is in {_where_main_thread_is()}"
        )
        hint = (
            "run the plan again to resume; if a micro-batch or a save really takes so long, raise train.timeout_seconds"
        )
        print(as_text(codes.HUNG.at("train.timeout_seconds", message, hint)), file=sys.stderr, flush=True)
        time.sleep(SECONDS_FOR_FIRST_RANK)  # so that the other ranks say where they are, too
        _exit("")

    watchdog = _Watchdog(seconds, expire)
    try:
        with module.register_forward_pre_hook(watchdog.feed):
            yield
    finally:
        watchdog.stop()
