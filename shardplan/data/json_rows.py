"""Reads JSON rows: an object a line, a list of objects, or objects that each take several lines."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from shardplan.data.lines import MAX_ROW_CHARACTERS, read_lines, too_long
from shardplan.data.rows import Entry, ReadOptions, Row, bad_data, listed, make_entry
from shardplan.schemas.diagnostic import ShardplanError

_PIECE = 2**16
_BLANK = re.compile(r"\s*")
_LINES_HINT = (
    "write one JSON object a line; a table's name must end in .csv, .tsv or .parquet, and plain text's in .txt"
)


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


def decoded(text: str, place: str, hint: str) -> object:
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        raise _not_json(place, error, hint) from None


def json_lines(file: TextIO, path: Path, options: ReadOptions, skip: int) -> Iterator[Entry]:
    """Tokenising in parallel waits for this loop, so a row like the one before it takes a short path."""
    prefix = f"{path}, line "
    clean_names: set[str] = set()  # column names that are known to need no change
    for number, line in enumerate(read_lines(file, path), start=1):
        text = line.lstrip("\ufeff").strip()  # files that were joined keep their byte-order marks
        if not text:
            continue
        if skip:
            skip -= 1
            yield None
            continue
        place = f"{prefix}{number}"
        try:
            value, end = _JSON.raw_decode(text)
            if end < len(text):
                raise json.JSONDecodeError("Extra data", text, end)
        except (ValueError, RecursionError) as error:
            yield _not_json(place, error, _LINES_HINT)
            continue
        if type(value) is dict and clean_names.issuperset(value) and None not in value.values():
            yield Row(value, place)
            continue
        entry = make_entry(value, place, options.ignored)
        if isinstance(entry, Row):
            clean_names = set(entry.fields)
        yield entry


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
                        raise too_long(self.place) from None
                    self._move_to(error.pos)
                raise _not_json(self.place, error, "fix the JSON here, or just before") from None
            self._move_to(end)
            return value


def json_values(file: TextIO, path: Path, options: ReadOptions, skip: int) -> Iterator[Entry]:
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
        yield make_entry(value, place, options.ignored) if number > skip else None
    if stream.peek():
        raise bad_data(f"{stream.place}: more follows the list of rows", "write one list, or one object a line")
