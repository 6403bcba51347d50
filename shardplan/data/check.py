"""What `check` can tell about the data from its first rows, without torch, a tokenizer or the network."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import assert_never

from shardplan.data.forms import form_of
from shardplan.data.images import captioned_images
from shardplan.data.rows import BadRows, bad_data
from shardplan.data.scores import score_of
from shardplan.data.sources import DataSource, sources_of
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Code, Diagnostic, Diagnostics, ShardplanError
from shardplan.schemas.objectives import Diffusion, Objective, Scoring, Sft
from shardplan.schemas.plan.training import PlannedData

CHECKED_ROWS = 100


def _require_first_rows(source: DataSource, objective: Objective) -> None:
    """Raises for the first bad row only, since a wrong column name makes all of them bad."""
    if (rows := source.first_rows(BadRows(stop_at_first=True), CHECKED_ROWS)) is None:
        return
    count = 0
    for row in rows:
        form_of(row)
        score_of(row, objective)
        count += 1
    if not count:
        raise bad_data(f"{source.location} has no rows", "a table's first line names its columns, and the rows follow")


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
                    _require_first_rows(source, objective)
                case Diffusion():
                    images = captioned_images(path, BadRows(stop_at_first=True), source.left_out)
                    list(itertools.islice(images, min(source.limit or CHECKED_ROWS, CHECKED_ROWS)))
                case _:
                    assert_never(objective)
    except ShardplanError as error:
        yield from error.diagnostics


def check_data(data: PlannedData, folder: Path, objective: Objective) -> Diagnostics:
    """Absent data is only a warning, so that CI passes on a machine without it."""
    absent = absent_data(data, folder, codes.DATA_NOT_FOUND)
    return absent + tuple(found for source in sources_of(data, folder) for found in _problems(source, objective))
