"""Takes an output folder for all the ranks of a job."""

import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shardplan.files.durable import replace_text
from shardplan.runtime.parallel.control import on_first_rank, rank_where
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.training.output import SECONDS_TO_SETTLE, Output


def _sees(file: Path, mark: str) -> bool:
    deadline = time.monotonic() + SECONDS_TO_SETTLE
    while time.monotonic() < deadline:
        with suppress(OSError):
            if file.read_text() == mark:
                return True
        time.sleep(0.1)
    return False


@contextmanager
def locked_for_all(output: Output) -> Iterator[None]:
    """A collective. Keeps other runs out, and makes sure that every rank sees the same folder."""
    file = output.folder / ".started"

    def take() -> str:
        stack.enter_context(output.locked())
        mark = uuid.uuid4().hex
        replace_text(file, mark)
        return mark

    with ExitStack() as stack:
        mark = on_first_rank(take)
        if (rank := rank_where(not _sees(file, mark))) is not None:
            message = f"rank {rank} does not see what rank 0 wrote to {output.folder}"
            hint = "put output on a file system that all nodes share"
            raise ShardplanError(codes.OUTPUT_NOT_SHARED.at("output", message, hint))
        yield
