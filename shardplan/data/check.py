"""What `check` can tell about the data from its first rows, without torch, a tokenizer or the network."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import assert_never

from shardplan.data.forms import form_of, renamed
from shardplan.data.images import captioned_images
from shardplan.data.readers import read_text_rows
from shardplan.data.rows import BadRows, Row, bad_data
from shardplan.data.scores import score_of
from shardplan.data.sources import DataSource, is_parquet, numbered, reading, sources_of
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Code, Diagnostic, Diagnostics, ShardplanError
from shardplan.schemas.objectives import Diffusion, Objective, Scoring, Sft
from shardplan.schemas.plan.training import PlannedData

CHECKED_ROWS = 100


def _first_rows(file: Path, source: DataSource, bad: BadRows) -> Iterator[Row]:
    if not is_parquet(file):
        yield from read_text_rows(file, source.columns, bad)
        return
    from pyarrow.parquet import ParquetFile

    with reading(file), ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        yield from numbered((row for rows in table.iter_batches(CHECKED_ROWS) for row in rows.to_pylist()), file)


def _require_first_rows(file: Path, source: DataSource, objective: Objective) -> None:
    """Raises for the first bad row only, since a wrong column name makes all of them bad."""
    bad = BadRows(stop_at_first=True)
    count = 0
    for row in itertools.islice(_first_rows(file, source, bad), CHECKED_ROWS):
        mapped = renamed(row, source.columns)
        form_of(mapped)
        score_of(mapped, objective)
        count += 1
    if not count:
        raise bad_data(f"{file} has no rows", "a table's first line names its columns, and the rows follow")


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises inside a folder that may not be read)


def absent_data(data: PlannedData, folder: Path, code: Code) -> Diagnostics:
    hint = "a relative path starts at the spec's folder; a hub dataset is written hf://datasets/OWNER/NAME"
    return tuple(
        code.at(source.key, f"{source.location} does not exist on this machine", hint)
        for source in sources_of(data, folder)
        if isinstance(source.location, Path) and not _exists(source.location)
    )


def _problems(source: DataSource, objective: Objective) -> Iterator[Diagnostic]:
    path = source.location
    if isinstance(path, Path) and not _exists(path):
        return
    try:
        with source.blamed():
            match objective:
                case Sft() | Scoring():
                    if isinstance(path, Path) and not path.is_dir():
                        source.require_plain_file(path)
                        _require_first_rows(path, source, objective)
                case Diffusion():
                    list(itertools.islice(captioned_images(path, BadRows(stop_at_first=True)), CHECKED_ROWS))
                case _:
                    assert_never(objective)
    except ShardplanError as error:
        yield from error.diagnostics


def check_data(data: PlannedData, folder: Path, objective: Objective) -> Diagnostics:
    """Absent data is only a warning, so that CI passes on a machine without it."""
    absent = absent_data(data, folder, codes.DATA_NOT_FOUND)
    return absent + tuple(found for source in sources_of(data, folder) for found in _problems(source, objective))
