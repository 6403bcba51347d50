"""Reads a data file's rows, each with the place where it stands."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from datasets import IterableDataset

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError


@dataclass(frozen=True)
class Row:
    fields: Mapping[str, object]
    place: str
    """Such as `train.jsonl, line 7`."""


def bad_data(message: str, hint: str) -> ShardplanError:
    return ShardplanError(codes.BAD_DATA.at("data.path", message, hint))


def _row(value: object, place: str) -> Row:
    if not isinstance(value, dict):
        raise bad_data(f"{place}: a row must be an object", 'write each row as in {"text": "..."}')
    return Row({key.strip().lower(): field for key, field in value.items() if field is not None}, place)


def _json_rows(path: Path) -> Iterator[Row]:
    # The JSON reader of `datasets` loses line numbers, and changes text that looks like a date.
    with path.open(encoding="utf-8-sig") as file:
        is_array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        for number, text in enumerate([file.read()] if is_array else file, start=1):
            try:
                values = [json.loads(text)] if text.strip() else []
            except json.JSONDecodeError as error:
                place = f"{path}, line {error.lineno if is_array else number}"
                raise bad_data(f"{place} is not valid JSON: {error.msg}", "write one JSON object a line") from None
            if is_array:
                yield from (_row(value, f"{path}, row {index}") for index, value in enumerate(values[0], start=1))
            else:
                yield from (_row(value, f"{path}, line {number}") for value in values)


def _parquet_rows(path: Path) -> Iterator[Row]:
    for index, value in enumerate(IterableDataset.from_parquet(str(path)), start=1):
        yield _row(value, f"{path}, row {index}")


def read_rows(path: Path) -> Iterator[Row]:
    try:
        yield from _parquet_rows(path) if path.suffix.lower() == ".parquet" else _json_rows(path)
    except UnicodeDecodeError:
        raise bad_data(f"{path} is not UTF-8 text", "save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise bad_data(f"cannot read {path}: {error}", "use a JSONL, JSON or Parquet file") from None
