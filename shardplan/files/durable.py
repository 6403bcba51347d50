"""Writes that survive a crash, and fail with a diagnostic."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError, in_brief


def cause_of(error: BaseException) -> str:
    """The operating system's reason, which a library may have hidden behind an error of its own."""
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return in_brief(error)


def unwritable(path: Path, error: BaseException) -> ShardplanError:
    hint = "make room or fix the folder, then run again; what was saved before is whole"
    return ShardplanError(codes.FILE_UNWRITABLE.at("output", f"cannot write {path}: {cause_of(error)}", hint))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write into a diagnostic."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise unwritable(path, error) from None


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the file's place once it is whole."""
    partial = file.with_name(f".{file.name}.partial")
    with writing(file):
        yield partial
        sync(partial)
        partial.replace(file)


def replace_text(file: Path, text: str) -> None:
    with replacing(file) as partial:
        partial.write_text(text, encoding="utf-8")
