"""Puts a finished export in its folder, and deletes only what an earlier export wrote there.

The export is written to `.NAME.partial`. An existing folder is renamed to `.NAME.replacing`, has its files exchanged
there, and is renamed back. So `NAME` never holds parts of two exports, and the user's files never leave their folder.
"""

import filecmp
import itertools
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from shardplan.files.companions import LOCAL_TOKENIZER_FILES
from shardplan.files.durable import cause_of, sync, writing
from shardplan.files.export_manifest import (
    MANIFEST,
    is_of_format_1,
    weights_and_descriptors,
    write_manifest,
    written_files,
)
from shardplan.files.model_files import files_in
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError

MODEL_CARD = "README.md"


def _partial(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def _replacing(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replacing")


def _in_use(message: str, hint: str) -> ShardplanError:
    return ShardplanError(codes.OUTPUT_IN_USE.at("output", message, hint))


def require_replaceable(folder: Path) -> None:
    """Raises unless the folder is new, empty or an earlier export. Changes nothing."""
    with writing(folder):
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return
        if not (folder / MANIFEST).is_file():
            raise _in_use(f"{folder} holds files that are not an earlier export", "name a new or empty folder")
        if (interrupted := _replacing(folder.resolve())).exists():
            message = f"an interrupted export left the earlier {folder.name} in {interrupted}, and {folder} is another"
            raise _in_use(message, "move one of the two away")


def _keep_under_another_name(entry: Path, replacing: Path, folder: Path) -> None:
    suffixes = itertools.chain(["kept"], (f"kept-{number}" for number in itertools.count(2)))
    names = (entry.with_name(f"{entry.name}.{suffix}") for suffix in suffixes)
    kept = next(name for name in names if not os.path.lexists(name))
    entry.rename(kept)
    shown = folder / entry.relative_to(replacing)
    print(f"{shown} is not as an export wrote it, so it is kept as {kept.name}", file=sys.stderr)


def _is_same_file(old: Path, new: Path) -> bool:
    return not old.is_symlink() and old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False)


def _remove_earlier_export(replacing: Path, folder: Path) -> None:
    written = written_files(replacing)
    # Left in place, these could be loaded instead of the new ones. Format 1 does not say whose its tokenizer is.
    in_the_way = weights_and_descriptors(replacing)
    if is_of_format_1(replacing):
        in_the_way += files_in(replacing, LOCAL_TOKENIZER_FILES)
    for entry in in_the_way:
        if entry not in written and not _is_same_file(entry, _partial(folder) / entry.relative_to(replacing)):
            _keep_under_another_name(entry, replacing, folder)
    for file in written:
        file.unlink()
        if file.parent != replacing:
            with suppress(OSError):  # it has other files
                file.parent.rmdir()


def _move_in(source: Path, target: Path, replacing: Path, folder: Path) -> None:
    """Moves the entries of `source` into `target`, and removes `source`."""
    for new in sorted(source.iterdir()):
        old = target / new.name
        if new.is_dir() and old.is_dir() and not old.is_symlink():
            _move_in(new, old, replacing, folder)
            continue
        if os.path.lexists(old) and not _is_same_file(old, new):
            _keep_under_another_name(old, replacing, folder)
        new.replace(old)
    sync(target)
    source.rmdir()


def _finish_replacing(folder: Path) -> None:
    """It can start again after a kill at any point. The new manifest moves once the old files are gone."""
    partial, replacing = _partial(folder), _replacing(folder)
    try:
        if (partial / MANIFEST).exists():
            _remove_earlier_export(replacing, folder)
            sync(replacing)
            (partial / MANIFEST).replace(replacing / MANIFEST)
        if partial.exists():
            _move_in(partial, replacing, replacing, folder)
        replacing.replace(folder)
    except OSError as error:
        message = f"cannot replace the files of {folder}: {cause_of(error)}"
        hint = f"they are in {replacing}; fix that folder, and the next export puts it back"
        raise ShardplanError(codes.FILE_UNWRITABLE.at("output", message, hint)) from None
    sync(folder.parent)


def discard_export(folder: Path) -> None:
    """Removes an export that was not published. That folder never holds a file of the user's."""
    if not _replacing(folder).exists():
        shutil.rmtree(_partial(folder), ignore_errors=True)


def begin_export(folder: Path) -> Path:
    """Returns an empty folder to write in, after finishing an interrupted replacement. `folder` is a resolved path."""
    require_replaceable(folder)
    with writing(folder):
        if _replacing(folder).exists():
            _finish_replacing(folder)
        discard_export(folder)
        _partial(folder).mkdir(parents=True)
    return _partial(folder)


def publish_export(folder: Path) -> None:
    """Moves what was written since `begin_export` to `folder`."""
    partial = _partial(folder)
    with writing(folder):
        if os.path.lexists(folder / MODEL_CARD) and not written_files(folder, among=[MODEL_CARD]):
            (partial / MODEL_CARD).unlink(missing_ok=True)
        write_manifest(partial)
        for path in (*partial.rglob("*"), partial):
            sync(path)
        if folder.exists():
            folder.rename(_replacing(folder))
            sync(folder.parent)
            _finish_replacing(folder)
        else:
            partial.rename(folder)
            sync(folder.parent)
