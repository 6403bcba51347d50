"""Which files of a plain folder make up a split. Where the names leave that open, it is an error that lists them."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from shardplan.data.readers import is_readable
from shardplan.data.rows import bad_data, listed
from shardplan.schemas.diagnostic import ShardplanError

ALL = "all"
FileId = tuple[int, int] | Path

# The words that `datasets` takes for each split.
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_DELIMITER = r"[-._ 0-9/]"
# How `push_to_hub` names files, for a split of any name.
_HUB_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
_NOT_DATA = re.compile(
    r"""
    (readme|licen[cs]e|copying|notice|changelog|citation) (\.(md|txt|rst))?
    | (readme|licen[cs]e) ([-_]\w+ | [-_.][\w-]+\.md)
    | (dataset_infos?|dataset_dict|state|config)\.json | metadata\.\w+ | cache-[0-9a-f]{16}.*\.arrow
    | _success | _metadata | _common_metadata | thumbs\.db | desktop\.ini
    | .*\.(py|sh|ipynb|ya?ml|toml|lock|log|crc|cff|bib|png|jpe?g|gif|svg)
    """,
    re.VERBOSE,
)
_TOOL_FOLDERS = ("__pycache__", "__MACOSX")


def file_id(path: Path) -> FileId:
    """The same for every name of a file or folder."""
    try:
        status = path.stat()
    except OSError:
        return path.absolute()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _is_a_runs_output(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (".tokens", ".started"))  # noqa: PTH110 (Path.exists raises)


def _walk(folder: Path, seen: set[FileId]) -> Iterator[Path]:
    """Follows links, except to the folders that it is inside, which are `seen`."""
    try:
        with os.scandir(folder) as found:
            entries = sorted(found, key=lambda entry: entry.name)
    except OSError as error:
        raise bad_data(f"cannot read {folder}: {error.strerror}", "check the folder") from None
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith(".") or entry.name in _TOOL_FOLDERS:
            continue
        if not entry.is_dir():
            if not _NOT_DATA.fullmatch(entry.name.lower()):
                yield path
        elif (identity := file_id(path)) not in seen and not _is_a_runs_output(path):
            yield from _walk(path, seen | {identity})


def _has_word(name: str, word: str) -> bool:
    return re.search(rf"(^|{_DELIMITER}){re.escape(word)}({_DELIMITER}|$)", name, re.IGNORECASE) is not None


def _splits_named(name: str, wanted: str) -> set[str]:
    """The splits that a file's path names. A folder's name counts before the names inside it."""
    if shard := _HUB_SHARD.fullmatch(name):
        return {shard[1]}
    if wanted not in _SPLIT_WORDS and _has_word(name, wanted):
        return {wanted}
    for part in name.split("/"):
        if splits := {split for split, words in _SPLIT_WORDS.items() if any(_has_word(part, word) for word in words)}:
            return splits
    return set()


def _unclear(folder: Path, problem: str, names: Collection[str]) -> ShardplanError:
    hint = f"list the files to use in data.sources, name the evaluation file in data.eval.path, or set split: {ALL}"
    return bad_data(f"{folder} {problem}. Its data files are {listed(names)}", hint)


def _names_in_split(folder: Path, splits: Mapping[str, set[str]], wanted: str) -> list[str]:
    named = [name for name, found in splits.items() if wanted in found]
    unnamed = [name for name, found in splits.items() if not found]
    others = [name for name, found in splits.items() if found - {wanted}]
    if both := [name for name in named if name in others]:
        raise _unclear(folder, f"has files whose names fit two splits: {listed(both)}", splits)
    if wanted == "train" and unnamed:
        if others:
            problem = f"has files that name no split, so it is unclear whether to train on {listed(others)}"
            raise _unclear(folder, problem, splits)
        return list(splits)
    if not named:
        present = sorted({split for found in splits.values() for split in found or {"train"}})
        message = f"{folder} has no split {wanted}, only {listed(present)}. Its data files are {listed(splits)}"
        raise bad_data(message, f"name one of those splits, or {ALL}")
    return named


def files_of_split(folder: Path, split: str, left_out: Collection[FileId], takes_only_split: bool) -> list[Path]:
    """In the order of their paths. With `takes_only_split`, a folder that has one split gives it, whatever its name."""
    paths = list(_walk(folder, {file_id(folder)}))
    files = {path.relative_to(folder).as_posix(): path for path in paths if file_id(path) not in left_out}
    if not files:
        problem = "has no data files besides the evaluation data" if paths else "has no data files"
        raise bad_data(f"{folder} {problem}", "put JSONL, JSON, CSV, TSV, Parquet, Arrow or .txt files in it")
    splits = {name: _splits_named(name, split) for name in sorted(files)}
    has_one_split = len(set(map(frozenset, splits.values()))) == 1
    takes_all = split == ALL or (takes_only_split and has_one_split)
    names = list(splits) if takes_all else _names_in_split(folder, splits, split)
    if unreadable := [name for name in names if not is_readable(files[name])]:
        message = f"{folder} has files in a format that cannot be read: {listed(unreadable)}"
        hint = "convert them to JSONL, CSV or Parquet, move them out, or list the files to use in data.sources"
        raise bad_data(f"{message}. Its data files are {listed(splits)}", hint)
    # A link to a file of the same split adds no rows.
    return list({file_id(files[name]): files[name] for name in names}.values())
