"""Reads JSONL, JSON, CSV and TSV files a row at a time. Nothing here imports torch.

The readers of `datasets` lose line numbers, and change text that looks like a date, a number or a null.
"""

import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from shardplan.data.rows import BadRows, Row, bad_data, column_name, listed, make_row
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.spec.data import Columns

MAX_ROW_CHARACTERS = 2**26
_PIECE = 2**16
_BLANK = re.compile(r"\s*")
_LIST_COLUMNS = ("input_ids", "labels", "attention_mask", "messages", "tools")
_QUOTING_HINT = "put a cell that holds the separator, a quote or a line break in double quotes, and double its quotes"


def _too_long(place: str) -> ShardplanError:
    return bad_data(f"{place} is past the limit of {MAX_ROW_CHARACTERS:,} characters in a row", "split it")


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError(f"a key is repeated among {listed(key for key, _ in pairs)}")
    return content


_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _not_json(place: str, error: Exception, hint: str) -> ShardplanError:
    problem = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        problem = error.msg.removesuffix(" at")
    return bad_data(f"{place} is not valid JSON: {problem}", hint)


def _decoded(text: str, place: str, hint: str) -> object:
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        raise _not_json(place, error, hint) from None


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise _too_long(f"{path}, line {number}")
        yield line


def _json_lines(file: TextIO, path: Path, bad: BadRows) -> Iterator[Row]:
    hint = "write one JSON object a line; a table's name must end in .csv, .tsv or .parquet"
    for number, line in enumerate(_lines(file, path), start=1):
        if text := line.lstrip("\ufeff").strip():  # files that were joined keep their byte-order marks
            place = f"{path}, line {number}"
            try:
                yield make_row(_decoded(text, place, hint), place)
            except ShardplanError as error:
                bad.add(error)


class _JsonStream:
    """JSON values one after another, with little more than one of them in memory."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text = ""
        self._at = 0
        self._line = 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _read_more(self) -> bool:
        more = self._file.read(max(len(self._text) - self._at, _PIECE))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def peek(self) -> str:
        """Skips blanks. Returns the next character, or nothing at the end."""
        while True:
            if blank := _BLANK.match(self._text, self._at):
                self._move_to(blank.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        if is_next:
            self._at += 1
        return is_next

    def value(self) -> object:
        while True:
            try:
                value, end = _JSON.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError):
                    is_within_limit = len(self._text) - self._at <= MAX_ROW_CHARACTERS
                    if is_within_limit and self._read_more():
                        continue
                    if not is_within_limit and (error.pos > len(self._text) - 16 or "Unterminated" in error.msg):
                        raise _too_long(self.place) from None
                    self._move_to(error.pos)
                raise _not_json(self.place, error, "fix the JSON here, or just before") from None
            self._move_to(end)
            return value


def _json_values(file: TextIO, path: Path, bad: BadRows) -> Iterator[Row]:
    """The objects of one list, or objects that each take several lines."""
    stream = _JsonStream(file, path)
    is_list = stream.take("[")
    for number in itertools.count(1):
        is_at_end = stream.take("]") if is_list else not stream.peek()
        if is_at_end:
            break
        if is_list and number > 1 and not stream.take(","):
            raise bad_data(f"{stream.place} is not valid JSON: expecting , or ]", "check that the file is complete")
        stream.peek()
        place = f"{stream.place} (row {number})"
        value = stream.value()
        try:
            yield make_row(value, place)
        except ShardplanError as error:
            bad.add(error)
    if stream.peek():
        raise bad_data(f"{stream.place}: more follows the list of rows", "write one list, or one object a line")


def _contains_a_row(cell: str, columns: int) -> bool:
    """Whether a later line of a quoted cell looks like a whole row of the TSV table."""
    later_lines = (line.split("\t") for line in cell.split("\n")[1:])
    return any(len(parts) == columns > 1 and all(map(str.strip, parts)) for parts in later_lines)


def _cells(lines: Iterator[str], path: Path, delimiter: str, spaced: bool) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        place = f"{path}, line {reader.line_num + 1}"
        # The limit belongs to the whole process, so it is raised only while a row is read.
        callers_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise bad_data(f"{place} has a stray or unclosed quote: {error}", _QUOTING_HINT) from None
        finally:
            csv.field_size_limit(callers_limit)
        if cells is None:
            return
        # Many writers of TSV quote nothing, so a cell may merely start with a quotation mark.
        if delimiter == "\t" and any(_contains_a_row(cell, len(cells)) for cell in cells):
            raise bad_data(f"{place} opens a quote that takes in the rows after it", "save the file as JSONL or CSV")
        if "".join(cells).strip():
            yield place, cells


def _conversation(cell: object) -> object | None:
    with suppress(ValueError, RecursionError):
        if isinstance(cell, str) and cell.lstrip().startswith("[") and (found := _JSON.decode(cell)):
            return found if all(isinstance(each, dict) and "role" in each for each in found) else None
    return None


def _table_row(header: list[str], cells: list[str], place: str, lists: set[str], pair: list[str]) -> Row:
    """`pair` names the prompt and the completion, which are text unless both are lists of messages."""
    if len(cells) != len(header):
        message = f"{place} has {len(cells)} cells, and the header has {len(header)}: {listed(header)}"
        raise bad_data(message, f"the first line must name the columns; {_QUOTING_HINT}")
    if [column_name(cell.lstrip("\ufeff")) for cell in cells] == header:
        raise bad_data(f"{place} repeats the header", "remove that line")
    fields = {
        name: _decoded(cell, f"{place}: {name}", "write the cell as a JSON list") if name in lists else cell
        for name, cell in zip(header, cells, strict=True)
        if name and cell
    }
    turns = {name: _conversation(fields.get(name)) for name in pair}
    return Row(fields | turns if all(turns.values()) else fields, place)


def _json_columns(header: list[str], columns: Columns) -> set[str]:
    """The columns whose cells are JSON lists."""
    lists = {column_name(getattr(columns, name, None) or name) for name in _LIST_COLUMNS}
    lists -= {column_name(theirs) for ours, theirs in columns if theirs and ours not in _LIST_COLUMNS}
    # Without token ids or messages beside them, `labels` and `tools` are ordinary columns.
    present = lists.intersection(header) - {"labels", "tools"}
    return lists if present else set()


def _table(file: TextIO, path: Path, bad: BadRows, columns: Columns, usual_delimiter: str) -> Iterator[Row]:
    first = next((line for line in _lines(file, path) if line.strip(" ,;\t\n")), "")
    file.seek(0)
    # Spreadsheets in much of the world write semicolons. Column names rarely contain any of the three.
    delimiter = max((usual_delimiter, ",", ";", "\t"), key=re.sub(r'"[^"]*"', "", first).count)
    rows = _cells(_lines(file, path), path, delimiter, spaced=f"{delimiter} " in first)
    place, names = next(rows, ("", []))
    header = list(map(column_name, names))
    named = [name for name in header if name]
    if len(set(named)) < len(named):
        raise bad_data(f"{place} names a column twice: {listed(header)}", "rename one")
    lists = _json_columns(header, columns)
    pair = [column_name(columns.prompt or "prompt"), column_name(columns.completion or "completion")]
    for place, cells in rows:
        try:
            yield _table_row(header, cells, place, lists, pair)
        except ShardplanError as error:
            bad.add(error)


def read_text_rows(path: Path, columns: Columns, bad: BadRows) -> Iterator[Row]:
    """An error in one row goes to `bad`. An error that makes the rest of the file unreadable is raised."""
    name = path.name.lower()
    try:
        with (gzip.open if name.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as file:
            start = file.read(_PIECE).lstrip()
            file.seek(0)
            if name.removesuffix(".gz").endswith((".csv", ".tsv")):
                yield from _table(file, path, bad, columns, "\t" if ".tsv" in name else ",")
            elif re.match(r"\[|\{\s*\n", start):
                yield from _json_values(file, path, bad)
            else:
                yield from _json_lines(file, path, bad)
    except UnicodeDecodeError:
        raise bad_data(f"{path} is not UTF-8 text", "save it as JSONL, JSON, CSV or TSV in UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise bad_data(f"cannot read {path}: {getattr(error, 'strerror', None) or error}", "check the file") from None
