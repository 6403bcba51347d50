"""Ends every rank of a job soon after one of them fails, and lets the cause be printed first.

torchrun stops only the ranks of its own node, and those on other nodes would wait for their collective's timeout.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch
import torch.distributed as dist

from shardplan.launch.local import SECONDS_FOR_FIRST_RANK
from shardplan.reports.diagnostics import as_text
from shardplan.runtime.parallel.control import side_group
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError

# The other ranks wait this long, so that torchrun sees the failed rank exit first.
_SECONDS_TO_LINGER = 1.0


def _exit(message: str) -> NoReturn:
    """Exits at once. Other threads are blocked in collectives, and would stall the interpreter's shutdown."""
    sys.stdout.flush()
    print(message, end="\n" if message else "", file=sys.stderr, flush=True)
    os._exit(1)


class _Ring(threading.Thread):
    """Each rank waits for one message from the rank before it: that the job is over, or which rank has failed."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._group = side_group()
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self._before, self._after = (rank - 1) % ranks, (rank + 1) % ranks
        self.is_first_on_node = os.environ.get("LOCAL_RANK", "0") == "0"
        self.broken = threading.Event()

    def run(self) -> None:
        message = torch.tensor([True, self._before])
        with suppress(RuntimeError):  # that rank died, which the message already says
            dist.recv(message, self._before, self._group)
        has_failed, failed_rank = message.tolist()
        if not has_failed:
            return
        self.broken.set()
        with suppress(RuntimeError):
            _pending = dist.isend(message, self._after, self._group)
        time.sleep(_SECONDS_TO_LINGER)
        found = codes.RANK_FAILED.at(
            "", f"rank {failed_rank} ended, so the job stops", "the cause is in its node's log"
        )
        _exit(as_text(found) if self.is_first_on_node else "")

    def finish(self) -> None:
        with suppress(RuntimeError):
            dist.send(torch.tensor([False, 0]), self._after, self._group)
        self.join()

    def wait_for_other_failure(self, seconds: float) -> None:
        """Returns only if no other rank fails within that time."""
        if self.broken.wait(seconds):
            self.join()


@contextmanager
def ending_together() -> Iterator[None]:
    """A collective. With several ranks, an error inside it is printed and ends the process."""
    if dist.get_world_size() == 1:
        yield
        return
    ring = _Ring()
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
