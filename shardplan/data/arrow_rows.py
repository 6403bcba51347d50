"""Reads Parquet and Arrow data as the rows that it was made from. pyarrow is imported only when there is some."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardplan.data.rows import Entry, ReadOptions, bad_data, column_name, make_entry
from shardplan.schemas.diagnostic import ShardplanError, in_brief

ROWS_AT_ONCE = 256
Restore = Callable[[Any], object]


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except ShardplanError:
        raise
    except Exception as error:  # Arrow, datasets and the hub's HTTP client each have an exception tree
        hint = "check the name, subset and split; a private or gated dataset needs `hf auth login`"
        message = f"cannot read {name}: {in_brief(error.__cause__ or error)}"
        raise bad_data(message, "check the file" if isinstance(name, Path) else hint) from None


def _unchanged(value: object) -> object:
    return value


def _from_json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:  # Arrow does not check the text of a JSON column
        return text


def _restorer(kind: Any) -> Restore:
    """Undoes what Arrow did to a value of this type. Above all, it gave each struct the others' keys, as nulls."""
    import pyarrow as pa

    if getattr(kind, "extension_name", None) == "arrow.json":
        return _from_json
    if isinstance(kind, pa.StructType):
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda struct: {name: fields[name](value) for name, value in struct.items() if value is not None}
    if isinstance(kind, pa.MapType):
        restore_value = _restorer(kind.item_type)
        return lambda pairs: {key: None if value is None else restore_value(value) for key, value in pairs}
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        restore_item = _restorer(kind.value_type)
        if restore_item is not _unchanged:
            return lambda items: [None if item is None else restore_item(item) for item in items]
    return _unchanged


def _kept(names: Iterable[str], options: ReadOptions) -> list[str]:
    return [name for name in names if column_name(name) not in options.ignored]


def batch_rows(
    batches: Iterable[Any], name: object, options: ReadOptions, skip: int, start: int = 0
) -> Iterator[Entry]:
    """The rows of Arrow tables or record batches. `start` is the number of rows that came before them."""
    number = start
    for batch in batches:
        skipped = min(max(skip - number, 0), len(batch))
        yield from itertools.repeat(None, skipped)
        number += skipped
        wanted = batch.select(_kept(batch.schema.names, options))
        restorers = {field.name: _restorer(field.type) for field in wanted.schema}
        for first in range(skipped, len(batch), ROWS_AT_ONCE):
            for stored in wanted.slice(first, ROWS_AT_ONCE).to_pylist():
                number += 1
                row = {key: restorers[key](value) for key, value in stored.items() if value is not None}
                yield make_entry(row, f"{name}, row {number}", options.ignored)


def parquet_rows(path: Path, options: ReadOptions, skip: int) -> Iterator[Entry]:
    from pyarrow.parquet import ParquetFile

    with reading(path), ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        columns = _kept(file.schema_arrow.names, options)
        start = 0
        for group in range(file.num_row_groups):
            rows = file.metadata.row_group(group).num_rows
            if start + rows <= skip:
                yield from itertools.repeat(None, rows)
            else:
                batches = file.iter_batches(ROWS_AT_ONCE, row_groups=[group], columns=columns)
                yield from batch_rows(batches, path, options, skip, start)
            start += rows


def arrow_file_rows(path: Path, options: ReadOptions, skip: int) -> Iterator[Entry]:
    """Reads both of Arrow's layouts: the stream that `datasets` writes, and the file that Feather is."""
    import pyarrow as pa

    with reading(path), pa.memory_map(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            batches = pa.ipc.open_stream(file)
        else:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from batch_rows(batches, path, options, skip)
