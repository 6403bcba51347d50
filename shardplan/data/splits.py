"""The rows of one split: files that are read here, or a dataset that `datasets` loads."""

import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardplan.data.arrow_rows import ROWS_AT_ONCE, batch_rows, reading
from shardplan.data.folders import ALL, FileId, file_id, files_of_split
from shardplan.data.readers import format_of, read_entries
from shardplan.data.rows import Entry, ReadOptions, Row, bad_data, listed
from shardplan.data.slices import UNCOUNTED, have_common_rows
from shardplan.schemas.spec.data import HubDataset

_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?\n)---", re.DOTALL)


def hash_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        try:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        except OSError as error:
            raise bad_data(f"cannot read {file}: {error.strerror}", "check the path") from None
    return digest.hexdigest()


@dataclass(frozen=True)
class FileSplit:
    files: list[Path]
    options: ReadOptions

    def digest(self) -> str:
        return f"{hash_files(self.files)} {' '.join(map(format_of, self.files))}"

    def size(self) -> int:
        """In bytes."""
        return sum(file.stat().st_size for file in self.files if file.is_file())

    def count(self, at_most: int = UNCOUNTED) -> int:
        """Bad rows count too, so that fixing one moves no slice."""
        skipped = (entry for file in self.files for entry in read_entries(file, self.options, skip=UNCOUNTED))
        return sum(1 for _ in itertools.islice(skipped, at_most))

    def entries(self, rows: range) -> Iterator[Entry]:
        if not rows:
            return
        done = 0
        for file in self.files:
            for entry in read_entries(file, self.options, skip=max(rows.start - done, 0)):
                if entry is not None:
                    yield entry
                if not (isinstance(entry, Row) and entry.continues):
                    done += 1
                    if done == rows.stop:
                        return


@dataclass(frozen=True)
class LoadedSplit:
    dataset: Any
    name: str
    options: ReadOptions

    @property
    def files(self) -> list[Path]:
        return [Path(each["filename"]) for each in self.dataset.cache_files]

    def digest(self) -> str:
        return hash_files(self.files)

    def size(self) -> int:
        return int(self.dataset.data.nbytes)

    def count(self) -> int:
        return len(self.dataset)

    def entries(self, rows: range) -> Iterator[Entry]:
        stop = min(rows.stop, self.count())
        with reading(self.name):
            tables = self.dataset.with_format("arrow")
            starts = range(rows.start, stop, ROWS_AT_ONCE)
            batches = (tables[start : min(start + ROWS_AT_ONCE, stop)] for start in starts)
            yield from batch_rows(batches, self.name, self.options, skip=0, start=rows.start)


Split = FileSplit | LoadedSplit


class Span(NamedTuple):
    """Some consecutive rows of a split."""

    stored: Split
    rows: range
    is_whole: bool
    """No slice was asked for."""

    def _has_rows_of(self, other: "Span", unless: bool) -> bool:
        """`unless` excuses two spans of the very same files."""
        ours, theirs = list(map(file_id, self.stored.files)), list(map(file_id, other.stored.files))
        if ours != theirs:
            return not set(ours).isdisjoint(theirs)
        return bool(ours) and not unless and have_common_rows(self.rows, other.rows)

    def shares_rows(self, other: "Span", may_be_the_same: bool) -> bool:
        """Whether they have rows in common. `may_be_the_same` excuses two spans of the very same rows."""
        return self._has_rows_of(other, unless=may_be_the_same and self.rows == other.rows)

    def overlaps(self, other: "Span") -> bool:
        """To name the same whole data twice is to ask for the loss on the training rows, which is no mistake."""
        return self._has_rows_of(other, unless=self.is_whole and other.is_whole)


def _declares_subsets(folder: Path) -> bool:
    settings = ""
    with suppress(OSError):
        if front_matter := _FRONT_MATTER.match((folder / "README.md").read_text("utf-8-sig", "replace")):
            settings += front_matter[1]
    with suppress(OSError):
        settings += (folder / ".huggingface.yaml").read_text("utf-8-sig", "replace")
    return re.search(r"^configs:", settings, re.MULTILINE) is not None


def _has(folder: Path, *names: str) -> bool:
    return all(os.path.exists(folder / name) for name in names)  # noqa: PTH110 (Path.exists raises without access)


def _is_saved_split(folder: Path) -> bool:
    return _has(folder, "state.json", "dataset_info.json")


def needs_datasets(location: Path | str) -> bool:
    """Whether only `datasets` can say what it holds: a hub dataset, a saved one, or one with declared subsets."""
    if isinstance(location, str):
        return True
    return _is_saved_split(location) or _has(location, "dataset_dict.json") or _declares_subsets(location)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    import datasets

    with ExitStack() as undo:
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            undo.callback(datasets.enable_progress_bars)
        yield


def _named(splits: Any, split: str, name: str) -> list[Any]:
    if split in splits:
        return [splits[split]]
    if split != ALL:
        raise bad_data(f"{name} has no split {split}, only {listed(map(str, splits))}", "name one of those")
    return list(splits.values())


def _require_no_subset(location: Path, subset: str | None) -> None:
    if subset not in (None, "default"):
        raise bad_data(f"{location} has no subsets", "remove the subset, or name its file or folder in the path")


def _from_dataset_folder(
    folder: Path, subset: str | None, split: str, options: ReadOptions, left_out: Collection[FileId]
) -> Split:
    import datasets

    name = str(folder.resolve())
    if _is_saved_split(folder):
        if split not in ("train", ALL):
            raise bad_data(f"{folder} was saved without splits", "remove the split, or slice it as in train[:90%]")
        return LoadedSplit(datasets.load_from_disk(name), str(folder), options)
    if _has(folder, "dataset_dict.json"):
        splits = _named(datasets.load_from_disk(name), split, name)
        return LoadedSplit(datasets.concatenate_datasets(splits), str(folder), options)
    builder = datasets.load_dataset_builder(name, subset)
    if builder.name not in ("json", "csv", "parquet", "arrow"):
        return LoadedSplit(datasets.load_dataset(name, subset, split=split), str(folder), options)
    declared = (Path(file) for files in _named(builder.config.data_files, split, name) for file in files)
    return FileSplit([file for file in declared if file_id(file) not in left_out], options)


def open_split(
    location: Path | str,
    subset: str | None,
    split: str,
    options: ReadOptions,
    left_out: Collection[FileId],
    takes_only_split: bool,
) -> Split:
    """`left_out` and `takes_only_split` apply to folders: see `files_of_split`."""
    if isinstance(location, str):
        import datasets

        name, inside, revision = HubDataset.at(location)
        files = {"data_dir": inside.rstrip("/")} if inside.endswith("/") else {"data_files": inside} if inside else {}
        with reading(name), _without_progress_bars():
            dataset = datasets.load_dataset(name, subset, split=split, revision=revision or None, **files)
        return LoadedSplit(dataset, location, options)
    if needs_datasets(location):
        with reading(str(location)), _without_progress_bars():
            return _from_dataset_folder(location, subset, split, options, left_out)
    if location.is_dir():
        _require_no_subset(location, subset)
        return FileSplit(files_of_split(location, split, left_out, takes_only_split), options)
    if not location.is_file():
        raise bad_data(f"{location} is not a regular file", "save the data to a file")
    _require_no_subset(location, subset)
    if split not in ("train", ALL):
        hint = "name a file for each split, or their folder, or take a slice such as train[-10%:]"
        raise bad_data(f"{location} is one file, so it has no split {split}, only train", hint)
    return FileSplit([location], options)
