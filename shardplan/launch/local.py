"""Starts a job's processes on this node, and ends each of them cleanly."""

import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardplan.files.cores import cores_for_each
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.training.stop import STOP_SIGNALS

SECONDS_FOR_FIRST_RANK = 3
GRACE_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
SECONDS_TO_SAVE = 300
"""How long ranks get after SIGTERM. torchrun's own 30 seconds are too few for a large checkpoint."""


def is_launched() -> bool:
    """Whether torchrun, or a launcher like it, started this process."""
    return "WORLD_SIZE" in os.environ


def for_torchrun(argument: str) -> str:
    """Escapes `$`, because torchrun reads each argument as a template."""
    return argument.replace("$", "$$")


def launch(processes: int, arguments: Sequence[str]) -> int:
    """Runs `shardplan ARGUMENTS` under torchrun's agent, and returns the exit code."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    os.environ.setdefault("OMP_NUM_THREADS", str(cores_for_each(processes)))
    os.environ.setdefault(GRACE_VARIABLE, str(SECONDS_TO_SAVE))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        max_restarts=0,
        run_id="shardplan",
    )
    try:
        elastic_launch(config, sys.executable)("-m", "shardplan", *map(for_torchrun, arguments))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:  # the rank has printed its own error
            return failure.exitcode if failure.exitcode - 128 in STOP_SIGNALS else 1
        message = f"rank {rank} was ended by {failure.signal_name()}"
        hint = "unless an error above says why, SIGKILL usually means that the host ran out of memory"
        raise ShardplanError(codes.RANK_FAILED.at("", message, hint)) from None
    return 0


# More often than other commands collect: in a rank, a garbage cycle may keep tensors alive.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


def _end_with_launcher() -> None:
    """Exits when the launcher dies. torchrun gives each rank its own session, so a rank would outlive it."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def as_rank() -> Iterator[None]:
    """Wraps the work of one rank: quiets the libraries, and closes the process group at the end."""
    _end_with_launcher()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    import torch.distributed as dist
    import transformers
    from huggingface_hub.utils.tqdm import disable_progress_bars

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty() or os.environ.get("LOCAL_RANK", "0") != "0":
        disable_progress_bars()
    try:
        yield
    except ShardplanError:
        # Most errors strike all ranks. The first one's exit ends the others before they repeat its message.
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(SECONDS_FOR_FIRST_RANK)
        raise
    if dist.is_initialized():
        dist.destroy_process_group()
