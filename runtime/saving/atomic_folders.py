"""Folders that all ranks write together, and that appear atomically."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from shardplan.files.durable import sync, writing
from shardplan.runtime.parallel.control import on_first_rank
from shardplan.schemas.diagnostic import ShardplanError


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
        shutil.rmtree(partial, ignore_errors=True)  # frees the space, in case the disk is full
        raise
    dist.barrier()
    on_first_rank(publish)
