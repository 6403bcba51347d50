"""Tokenises a source on all cores, a chunk of rows at a time and in order, so that memory stays flat."""

import gc
import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa

from shardplan.data.chunks import Tally, encode_chunk
from shardplan.data.encoding import Encoder
from shardplan.data.rows import BadRows, Row
from shardplan.data.settings import EncodingSettings
from shardplan.data.sources import DataSource
from shardplan.data.token_files import as_batch
from shardplan.files.cores import usable_cores
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError

Rows = list[Row | ShardplanError]

_ROWS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 2**18
# A process takes longer to start than small data takes to tokenise.
_SECONDS_ALONE = 0.1
# Each has its own tokenizer in memory, and one reader cannot feed more.
_MOST_WORKERS = 32


class Encoded(NamedTuple):
    batch: pa.RecordBatch
    tally: Tally
    errors: list[ShardplanError]


class _ErrorsInOrder(BadRows):
    """Hands each error on at once, so that it keeps its place among the rows."""

    def __init__(self, report: Callable[[ShardplanError], None]) -> None:
        super().__init__()
        self._report = report

    def add(self, error: ShardplanError) -> None:
        self._report(error)


def _chunks(source: DataSource) -> Iterator[Rows]:
    waiting: Rows = []
    characters = 0
    try:
        for row in source.rows(_ErrorsInOrder(waiting.append)):
            waiting.append(row)
            characters += len(text) if isinstance(text := row.fields.get("text"), str) else 0
            if len(waiting) >= _ROWS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE:
                yield waiting.copy()
                waiting.clear()
                characters = 0
    except ShardplanError as error:  # the rest cannot be read
        waiting.append(error)
    yield waiting


def _encode(rows: Rows, encoder: Encoder) -> Encoded:
    chunk = encode_chunk(rows, encoder)
    return Encoded(as_batch(chunk.examples, chunk.boundaries), chunk.tally, chunk.errors)


_workers_encoder: Encoder


def _start_worker(settings: EncodingSettings) -> None:
    global _workers_encoder
    _workers_encoder = Encoder(settings)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the other workers have the other cores
    gc.set_threshold(100_000)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode_in_worker(rows: Rows) -> Encoded:
    return _encode(rows, _workers_encoder)


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """A worker that starts meanwhile never sees Ctrl-C, which is its parent's to handle."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _in_workers(chunks: Iterator[Rows], settings: EncodingSettings, workers: int) -> Iterator[Encoded]:
    # Not forked: a rank has threads, and perhaps a GPU.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (settings,))
    pending: deque[Future[Encoded]] = deque()
    try:
        for rows in chunks:
            with _interrupts_blocked():
                pending.append(pool.submit(_encode_in_worker, rows))
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        message, hint = "a tokenising process was killed", "the host may be out of memory; taskset limits the processes"
        raise ShardplanError(codes.RANK_FAILED.at("data", message, hint)) from None
    finally:
        pool.shutdown(cancel_futures=True)


def encode_source(source: DataSource, encoder: Encoder) -> Iterator[Encoded]:
    chunks = _chunks(source)
    workers = min(usable_cores(), _MOST_WORKERS)
    yield _encode(next(chunks), encoder)  # which loads the tokenizer
    started = time.monotonic()
    for rows in chunks:
        if workers > 1 and time.monotonic() - started > _SECONDS_ALONE:
            yield from _in_workers(itertools.chain([rows], chunks), encoder.settings, workers)
            return
        yield _encode(rows, encoder)
