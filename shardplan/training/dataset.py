"""The tokenised data: written once for a job, and memory-mapped by every rank."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from datasets import Dataset, Features, List, Value
from datasets.arrow_writer import ArrowWriter
from filelock import FileLock
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from shardplan.runtime.model import companion_files, load_config
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.training.encoding import encode_rows
from shardplan.training.examples import IGNORED, Example
from shardplan.training.rows import Row, bad_data, read_rows
from shardplan.training.step import StepBatch

_ROWS_AT_ONCE = 1000
_FEATURES = Features(
    input_ids=List(Value("int32")),
    labels=List(Value("int32")),
    length=Value("int32"),
    label_count=Value("int32"),
    was_cut=Value("bool"),
)


class TokenizedData:
    def __init__(self, file: Path) -> None:
        self._table = Dataset.from_file(str(file))
        self._lengths, self._label_counts, was_cut = (
            self._table.data.column(name).to_numpy() for name in ("length", "label_count", "was_cut")
        )
        self.cut = int(was_cut.sum())
        self.unlabelled = int((self._label_counts == 0).sum())

    def __len__(self) -> int:
        return len(self._lengths)

    def batch(self, rows: Sequence[int]) -> StepBatch:
        def fetch(indices: Sequence[int]) -> list[Example]:
            found = self._table[[rows[index] for index in indices]]
            return list(map(Example, found["input_ids"], found["labels"]))

        chosen = np.asarray(rows)
        return StepBatch(self._lengths[chosen].tolist(), int(self._label_counts[chosen].sum()), fetch)


def _load_tokenizer(plan: Plan, files: Sequence[Path]) -> PreTrainedTokenizerBase:
    # Without its files, transformers would make up a tokenizer with an empty vocabulary.
    problem = "it has no tokenizer files"
    if any(file.name.startswith(("tokenizer", "vocab")) or file.suffix == ".model" for file in files):
        try:
            config = None if plan.model.remote_code else load_config(plan.model.config)
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                files[0].parent, config=config, trust_remote_code=plan.model.remote_code
            )
            return tokenizer
        except Exception as error:  # each tokenizer backend raises its own
            problem = str(error).strip().partition("\n")[0]
    message = f"the data holds text, and the model's tokenizer cannot be loaded: {problem}"
    raise ShardplanError(codes.NO_TOKENIZER.at("model.source", message, "add a tokenizer, or give rows as input_ids"))


def _cut(row: Row, example: Example, plan: Plan) -> Example:
    vocab_size, max_length = plan.model.vocab_size, plan.training.max_length
    if not example.input_ids:
        raise bad_data(f"{row.place} has no tokens", "remove the row")
    ids = [*example.input_ids, *(label for label in example.labels if label != IGNORED)]
    if min(ids) < 0 or max(ids) >= vocab_size:
        outside = next(token for token in ids if not 0 <= token < vocab_size)
        message = f"{row.place}: token {outside} is outside the model's vocabulary of {vocab_size}"
        raise bad_data(message, "tokenise with this model's tokenizer")
    return Example(example.input_ids[:max_length], example.labels[:max_length])


def _columns(plan: Plan, data_file: Path, companions: Sequence[Path]) -> Iterator[dict[str, Sequence[object]]]:
    get_tokenizer = cache(partial(_load_tokenizer, plan, companions))
    rows = read_rows(data_file)
    while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        whole = encode_rows(chunk, get_tokenizer)
        examples = [_cut(row, example, plan) for row, example in zip(chunk, whole, strict=True)]
        yield {
            "input_ids": [example.input_ids for example in examples],
            "labels": [example.labels for example in examples],
            "length": [len(example.input_ids) for example in examples],
            "label_count": [example.label_count for example in examples],
            "was_cut": [len(example.input_ids) > plan.training.max_length for example in whole],
        }


def data_digest(plan: Plan, plan_folder: Path, data_file: Path) -> str:
    """Changes whenever the tokens would."""
    digest = hashlib.sha256(f"{plan.training.max_length} {plan.model.vocab_size}".encode())
    for file in (data_file, *companion_files(plan, plan_folder)):
        try:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        except OSError as error:
            raise bad_data(f"cannot read {file}: {error.strerror}", "check the path") from None
    return digest.hexdigest()


def tokenize_once(plan: Plan, plan_folder: Path, data_file: Path, cache_file: Path) -> TokenizedData:
    """Whichever rank comes first does the work. A lock, unlike a barrier, has no timeout for large data to hit."""
    with FileLock(cache_file.with_suffix(".lock")):
        if not cache_file.exists():
            partial_file = cache_file.with_suffix(".partial")
            with ArrowWriter(features=_FEATURES, path=str(partial_file)) as writer:
                for columns in _columns(plan, data_file, companion_files(plan, plan_folder)):
                    writer.write_batch(columns)
                writer.finalize()
            partial_file.replace(cache_file)
    data = TokenizedData(cache_file)
    if data.unlabelled == len(data):
        problem = "no example has a labelled token within max_length" if len(data) else "it has no rows"
        raise bad_data(f"there is nothing to learn from {data_file}: {problem}", "check the data and data.max_length")
    return data
