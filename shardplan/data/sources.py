"""Where rows come from: a file, a dataset's folder, or the hub. Only the last two, and Parquet, import `datasets`."""

import glob
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from shardplan.data.forms import renamed
from shardplan.data.readers import read_text_rows
from shardplan.data.rows import BadRows, Row, bad_data, listed, make_row
from shardplan.files.paths import under
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan.training import PlannedData
from shardplan.schemas.spec.data import HUB_PREFIX, Columns


def hash_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        try:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        except OSError as error:
            raise bad_data(f"cannot read {file}: {error.strerror}", "check the path") from None
    return digest.hexdigest()


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() in (".parquet", ".pq")


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except ShardplanError:
        raise
    except Exception as error:  # Arrow, datasets and the hub's HTTP client each have an exception tree
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        hint = "check the name, data.subset and data.split; a private or gated dataset needs `hf auth login`"
        raise bad_data(f"cannot read {name}: {cause}", "check the file" if isinstance(name, Path) else hint) from None


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    import datasets

    with ExitStack() as undo:
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            undo.callback(datasets.enable_progress_bars)
        yield


def numbered(values: Iterable[object], name: object) -> Iterator[Row]:
    for number, value in enumerate(values, start=1):
        yield make_row(value, f"{name}, row {number}")


@dataclass(frozen=True)
class DataSource:
    key: str
    """The key in the spec that names this source."""
    location: Path | str
    """A file or folder, or a hub dataset's name with an optional `@revision`."""
    subset: str | None
    split: str | None
    columns: Columns

    def require_plain_file(self, file: Path) -> None:
        if not file.is_file():
            raise bad_data(f"{file} is not a regular file", "save the data to a file")
        if self.subset or self.split:
            raise bad_data(f"{file} is one file, with no subsets or splits", "name a file for each, or their folder")

    @cached_property
    def _content(self) -> Any:
        """A list of files that are read one by one, or else a `Dataset`."""
        location = self.location
        split = self.split or "train"
        if isinstance(location, Path) and not location.is_dir():
            self.require_plain_file(location)
            return [location]
        import datasets

        if isinstance(location, str):
            name, _, revision = location.partition("@")
        else:
            name, revision = str(location.resolve()), ""
        with reading(name), _without_progress_bars():
            if isinstance(location, str):
                return datasets.load_dataset(name, self.subset, split=split, revision=revision or None)
            if (location / "state.json").exists():
                if self.split:
                    raise bad_data(f"{location} was saved without splits", "remove the split")
                return datasets.load_from_disk(name)
            if (location / "dataset_dict.json").exists():
                return _one_of(datasets.load_from_disk(name), split, name)
            builder = datasets.load_dataset_builder(name, self.subset)
            if builder.name in ("json", "csv"):
                return [Path(file) for file in _one_of(builder.config.data_files, split, name)]
            return datasets.load_dataset(name, self.subset, split=split)

    def digest(self) -> str:
        """Changes whenever the rows might."""
        if isinstance(self._content, list):
            return hash_files(self._content)
        return f"{hash_files(Path(each['filename']) for each in self._content.cache_files)} {self.split}"

    def _written_rows(self, bad: BadRows) -> Iterator[Row]:
        if not isinstance(self._content, list):
            with reading(str(self.location)):
                yield from numbered(self._content.with_format(None), self.location)
            return
        for file in self._content:
            if is_parquet(file):
                from datasets import IterableDataset

                with reading(file):
                    yield from numbered(IterableDataset.from_parquet(glob.escape(str(file.resolve()))), file)
            else:
                yield from read_text_rows(file, self.columns, bad)

    def rows(self, bad: BadRows) -> Iterator[Row]:
        """The rows with their columns renamed. The error for one that is unreadable or lacks a column goes to `bad`."""
        for row in self._written_rows(bad):
            try:
                yield renamed(row, self.columns)
            except ShardplanError as error:
                bad.add(error)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Points errors about the data at this source's place in the spec."""
        try:
            yield
        except ShardplanError as error:
            moved = (found.with_path(self.key) if found.path == "data.path" else found for found in error.diagnostics)
            raise ShardplanError(*moved) from None


def _one_of(splits: Any, split: str, name: str) -> Any:
    if split not in splits:
        raise bad_data(f"{name} has no split {split}, only {listed(map(str, splits))}", "name one of those")
    return splits[split]


def sources_of(data: PlannedData, plan_folder: Path) -> list[DataSource]:
    """The data to train on, then the data to evaluate on if that is not held out from the first."""

    def located(path: str) -> Path | str:
        if path.startswith(HUB_PREFIX):
            return path.removeprefix(HUB_PREFIX).removeprefix("datasets/")
        return under(plan_folder, path)

    sources = [DataSource("data.path", located(data.path), data.subset, data.split, data.columns)]
    if data.eval and data.eval.path:
        subset = data.subset if data.eval.path == data.path else None
        sources.append(DataSource("data.eval.path", located(data.eval.path), subset, data.eval.split, data.columns))
    elif data.eval and data.eval.split:
        sources.append(DataSource("data.eval.split", located(data.path), data.subset, data.eval.split, data.columns))
    return sources
