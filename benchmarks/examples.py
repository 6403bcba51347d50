"""The rows of token ids that every contender trains on."""

import json
import random
from pathlib import Path

from benchmarks.measure import source_of, write_spec
from shardplan import load_plan
from shardplan.checking.preview import preview_plan

IGNORED = -100
Row = dict[str, list[int]]


def tokenised_rows(data: Path, model: str, count: int, length: int, folder: Path, plain: bool = False) -> list[Row]:
    """The file's examples, repeated as needed. `plain` joins them and splits that text into rows of `length`."""
    spec = write_spec(
        folder / "examples-spec.json",
        model={"source": source_of(model), "init": "random"},
        cluster={"device": "cpu"},
        data={"path": data.resolve(), "shuffle": False, "overflow": "truncate"},
    )
    examples = preview_plan(load_plan(spec), folder, count=2**31).examples
    rows = [{"input_ids": each.input_ids[:length], "labels": each.labels[:length]} for each in examples]
    # shardplan would drop a row that is all prompt, and its steps would then differ from the peers'.
    rows = [row for row in rows if label_count(row)]
    if plain:
        stream = [token for each in examples for token in each.input_ids]
        pieces = (stream[start : start + length] for start in range(0, len(stream) - length, length))
        rows = [{"input_ids": piece, "labels": piece} for piece in pieces]
    return [rows[index % len(rows)] for index in range(count)]


def synthetic_rows(vocab_size: int, count: int, length: int, plain: bool = False) -> list[Row]:
    """Random ids, all labelled. Unless `plain`, a row has from a quarter of `length` to all of it."""
    generator = random.Random(0)
    lengths = [length if plain else generator.randint(length // 4, length) for _ in range(count)]
    examples = (generator.choices(range(vocab_size), k=each) for each in lengths)
    return [{"input_ids": ids, "labels": ids} for ids in examples]


def within_vocabulary(row: Row, vocab_size: int) -> Row:
    return {key: [each if each == IGNORED else each % vocab_size for each in ids] for key, ids in row.items()}


def label_count(row: Row) -> int:
    return sum(label != IGNORED for label in row["labels"][1:])


def write_rows(file: Path, rows: list[dict]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
