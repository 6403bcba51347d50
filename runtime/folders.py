"""Folders that all ranks write together, and that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist
from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from shardplan.runtime.peers import on_first_rank
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError, in_brief


def cause_of(error: BaseException) -> str:
    """torch's checkpoints wrap each rank's error, and its serializer hides the system's."""
    if isinstance(error, CheckpointException):
        error, _ = next(iter(error.failures.values()))
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    return (isinstance(error, OSError) and error.strerror) or in_brief(error)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write into a diagnostic."""
    try:
        yield
    except (OSError, SafetensorError, CheckpointException) as error:
        hint = "make room or fix the folder, then run again; what was saved before is whole"
        raise ShardplanError(
            codes.FILE_UNWRITABLE.at("output", f"cannot write {path}: {cause_of(error)}", hint)
        ) from None


def sync(path: Path) -> None:
    """Makes a file, or a folder's list of names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def written_whole(folder: Path) -> Iterator[Path]:
    """A collective. Yields the folder to write in, which takes the place of `folder` once every rank is done."""
    partial, previous = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "previous"))

    def begin() -> None:
        with writing(folder):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)

    def publish() -> None:
        with writing(folder):
            for path in (*partial.iterdir(), partial):
                sync(path)
            if folder.exists():
                shutil.rmtree(previous, ignore_errors=True)
                folder.rename(previous)
            partial.rename(folder)
            sync(folder.parent)
            shutil.rmtree(previous, ignore_errors=True)

    on_first_rank(begin)
    try:
        with writing(folder):
            yield partial
    except ShardplanError:
        shutil.rmtree(partial, ignore_errors=True)  # a full disk gets its room back
        raise
    dist.barrier()
    on_first_rank(publish)
