"""Reads CSV and TSV tables as spreadsheets and scripts write them."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

from shardplan.data.columns import named_columns
from shardplan.data.json_rows import decoded
from shardplan.data.lines import MAX_ROW_CHARACTERS, read_lines
from shardplan.data.rows import Entry, ReadOptions, Row, bad_data, column_name, listed
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.spec.data import COLUMN_NAMES, Columns

_LIST_COLUMNS = ("input_ids", "labels", "attention_mask", "messages", "tools")
_QUOTING_HINT = "put a cell that holds the separator, a quote or a line break in double quotes, and double its quotes"
# With those of `Columns`, these names tell a header from a title.
_OTHER_COLUMNS = ("conversations", "file_name", "caption")
_MOST_TITLE_LINES = 5
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.IGNORECASE)
_QUOTED = re.compile(r'"[^"]*"')


class _Header(NamedTuple):
    """A line that may name the columns."""

    number: int
    line: str
    delimiter: str

    @property
    def names(self) -> list[str]:
        cells = re.findall(rf'(?:"[^"]*"|[^{re.escape(self.delimiter)}])+', self.line)
        return [name for cell in cells if (name := column_name(cell.replace('"', "")))]


def _first_lines(file: TextIO, path: Path, usual_delimiter: str) -> Iterator[_Header]:
    declared = None
    numbered = enumerate(read_lines(file, path), start=1)
    for index, (number, line) in enumerate(each for each in numbered if each[1].strip(" ,;\t\n")):
        if index == 0 and (match := _SEPARATOR_LINE.fullmatch(line)):
            declared = match[1]
            continue
        # Spreadsheets in much of the world write semicolons. Column names rarely contain any of the three.
        yield _Header(number, line, declared or max((usual_delimiter, ",", ";", "\t"), key=_QUOTED.sub("", line).count))


def _find_header(file: TextIO, path: Path, columns: Columns, usual_delimiter: str) -> _Header | None:
    """The first line, or the first after titles: lines of one cell, above a line that names a known column."""
    known = {*COLUMN_NAMES, *_OTHER_COLUMNS, *named_columns(columns)}
    above: list[_Header] = []
    for header in itertools.islice(_first_lines(file, path, usual_delimiter), _MOST_TITLE_LINES + 1):
        if recognised := known.intersection(header.names):
            if all(len(title.names) == 1 for title in above):
                return header
            if len(recognised) > 1 or len(header.names) != len(above[0].names):
                message = f"{path}, line {above[0].number} looks like a title: line {header.number} names the columns"
                raise bad_data(message, f"remove what is above line {header.number}")
        above.append(header)
    if len(above) > 1 and len(above[0].names) == 1 and all(len(each.names) > 1 for each in above[1:]):
        message = f"{path}, line {above[0].number} looks like a title: it has one cell, and the lines below have more"
        raise bad_data(message, "remove that line, or name the columns in data.columns")
    return next(iter(above), None)


def _contains_a_row(cell: str, columns: int) -> bool:
    """Whether a later line of a quoted cell looks like a whole row of the TSV table."""
    later_lines = (line.split("\t") for line in cell.split("\n")[1:])
    return any(len(parts) == columns > 1 and all(map(str.strip, parts)) for parts in later_lines)


def _cells(lines: Iterator[str], path: Path, header: _Header) -> Iterator[tuple[str, list[str]]]:
    delimiter = header.delimiter
    spaced = f"{delimiter} " in header.line
    from_header = itertools.islice(lines, header.number - 1, None)
    reader = csv.reader(from_header, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        place = f"{path}, line {reader.line_num + header.number}"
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
    with suppress(ShardplanError):
        if isinstance(cell, str) and cell.lstrip().startswith("[") and (found := decoded(cell, "", "")):
            assert isinstance(found, list)
            return found if all(isinstance(each, dict) and "role" in each for each in found) else None
    return None


def _table_row(
    header: list[str], cells: list[str], place: str, lists: set[str], pair: list[str], ignored: frozenset[str]
) -> Row:
    """`pair` names the prompt and the completion, which are text unless both are lists of messages."""
    if len(cells) != len(header):
        message = f"{place} has {len(cells)} cells, and the header has {len(header)}: {listed(header)}"
        raise bad_data(message, f"the first line must name the columns; {_QUOTING_HINT}")
    if [column_name(cell.lstrip("\ufeff")) for cell in cells] == header:
        raise bad_data(f"{place} repeats the header", "remove that line")
    fields = {
        name: decoded(cell, f"{place}: {name}", "write the cell as a JSON list") if name in lists else cell
        for name, cell in zip(header, cells, strict=True)
        if name and cell and name not in ignored
    }
    turns = {name: _conversation(fields.get(name)) for name in pair}
    return Row(fields | turns if all(turns.values()) else fields, place)


def _json_columns(header: list[str], columns: Columns) -> set[str]:
    """The columns whose cells are JSON lists."""
    lists = {column_name(getattr(columns, name, None) or name) for name in _LIST_COLUMNS}
    lists -= {column_name(theirs) for ours, theirs in columns.mapped.items() if ours not in _LIST_COLUMNS}
    # Without token ids or messages beside them, `labels` and `tools` are ordinary columns.
    present = lists.intersection(header) - {"labels", "tools"}
    return lists if present else set()


def table_rows(file: TextIO, path: Path, options: ReadOptions, skip: int, usual_delimiter: str) -> Iterator[Entry]:
    columns = options.columns
    if (found := _find_header(file, path, columns, usual_delimiter)) is None:
        return
    file.seek(0)
    rows = _cells(read_lines(file, path), path, found)
    place, names = next(rows, ("", []))
    header = list(map(column_name, names))
    named = [name for name in header if name and name not in options.ignored]
    if len(set(named)) < len(named):
        raise bad_data(f"{place} names a column twice: {listed(header)}", "rename one")
    lists = _json_columns(named, columns)
    pair = [column_name(columns.prompt or "prompt"), column_name(columns.completion or "completion")]
    for number, (place, cells) in enumerate(rows, start=1):
        try:
            yield _table_row(header, cells, place, lists, pair, options.ignored) if number > skip else None
        except ShardplanError as error:
            yield error
