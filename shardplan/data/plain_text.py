"""Reads a plain text file as one document, in blocks so that its size does not matter."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from shardplan.data.rows import Entry, ReadOptions, Row

BLOCK_CHARACTERS = 2**20
# Where a block may end, best first. Tokenizers join a run of blanks, and join a space to the word after it.
_BLOCK_ENDS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\n(?=\S)", r".*\n", r".*\S(?=\s)")]


def _end_of_block(text: str) -> int:
    for pattern in _BLOCK_ENDS:
        if match := pattern.match(text, len(text) // 2):
            return match.end()
    return len(text)


def document_blocks(file: TextIO, path: Path, options: ReadOptions, skip: int) -> Iterator[Entry]:
    """All blocks but the last have `continues`, and together they count as one row. A blank file has no row."""

    def block(content: str, continues: bool) -> Row:
        fields = {} if "text" in options.ignored else {"text": content}
        return Row(fields, f"{path}, line {line}", continues)

    line = 1
    text = file.read(BLOCK_CHARACTERS)
    if len(text) < BLOCK_CHARACTERS and not text.strip():
        return
    if skip:
        yield None
        return
    while more := file.read(BLOCK_CHARACTERS):
        end = _end_of_block(text)
        yield block(text[:end], continues=True)
        line += text.count("\n", 0, end)
        text = text[end:] + more
    yield block(text, continues=False)
