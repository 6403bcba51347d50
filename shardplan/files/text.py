"""Reading and writing whole text files."""

import os
from pathlib import Path

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Code, ShardplanError

MAX_FILE_BYTES = 64 * 2**20


def error_in(
    path: Path, code: Code, message: str, hint: str, line: int | None = None, column: int | None = None
) -> ShardplanError:
    return ShardplanError(code.at("", message, hint).in_file(str(path), line, column))


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise error_in(path, codes.FILE_UNREADABLE, f"cannot read {path}: {error.strerror}", "check the path") from None
    except UnicodeDecodeError:
        raise error_in(path, codes.FILE_UNREADABLE, f"{path} is not UTF-8 text", "save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        message = f"{path} is past the limit of {MAX_FILE_BYTES >> 20} MiB"
        raise error_in(path, codes.FILE_UNREADABLE, message, "check that this is the right file")
    return text


def write_text(path: Path, text: str) -> None:
    """Replaces the file atomically: a reader sees the old file or the new one, never a part."""
    try:
        if path.exists() and not path.is_file():
            path.write_text(text, encoding="utf-8")  # a pipe or device must not be replaced
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            partial.write_text(text, encoding="utf-8", newline="\n")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}"
        raise error_in(path, codes.FILE_UNWRITABLE, message, "choose another path") from None
