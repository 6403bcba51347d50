"""The size of one epoch, found quickly: from the prepared data, or else from the first rows of local files."""

import hashlib
import itertools
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from shardplan.checking.tokenizers import with_tokenizer
from shardplan.data.check import encoded
from shardplan.data.encoding import Encoder
from shardplan.data.images import captioned_images
from shardplan.data.readers import format_of, read_entries
from shardplan.data.rows import BadRows, ReadOptions, Row
from shardplan.data.settings import EncodingSettings
from shardplan.data.slices import UNCOUNTED
from shardplan.data.sources import DataSource, sources_of
from shardplan.data.splits import Split
from shardplan.files.formats import parse_record
from shardplan.files.paths import under
from shardplan.reports.forecast import EpochSize
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.families import DiffusionUNet, LanguageModel
from shardplan.schemas.objectives import OnPairs
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.training import PlannedData
from shardplan.schemas.runs import PreparedData

_SAMPLED_ROWS = 1000
_SAMPLED_CHARACTERS = 2**17
# The rows in this much of a file are counted, and the rest is taken to be alike.
_COUNTED_BYTES = 2**20
_MOST_IMAGES_COUNTED = 20_000
_MOST_ORDERS_TRIED = 5000


class _SourceSize(NamedTuple):
    examples: float
    tokens: float


def _last_change(source: DataSource) -> float:
    """0 if the source is not plain files on this machine."""
    files = [file for _, stored in source.parts for file in stored.files] if source.open_quickly() else []
    return max((file.stat().st_mtime for file in files), default=0)


def _prepared(plan: Plan, plan_folder: Path, sources: Sequence[DataSource]) -> list[_SourceSize] | None:
    """What `prepare` or a run of this job counted. Hashing the data would be slow, so its files' times must do."""
    from shardplan.training.output import Output

    output = Output(under(plan_folder, plan.output)) if plan.output else None
    job = output.job() if output else None
    if output is None or job is None or job.job_id != plan.job_id:
        return None
    files = sorted(output.tokens.glob("*.json"), key=lambda file: file.stat().st_mtime)
    if not files or max(map(_last_change, sources)) > files[-1].stat().st_mtime:
        return None
    parsed = (parse_record(file, file.read_bytes(), PreparedData) for file in files)
    records = [record for record in parsed if record and (record.tokens or record.duplicates)]
    # A record does not name its source, but the job's digest is of the sources' digests in order.
    for ordered in itertools.islice(itertools.permutations(records, len(sources)), _MOST_ORDERS_TRIED):
        digests = " ".join(record.digest for record in ordered)
        if job.tokens in (digests, hashlib.sha256(digests.encode()).hexdigest()):
            return [_SourceSize(record.examples, record.tokens) for record in ordered if record.examples]
    return None


def _start_of(file: Path) -> bytes:
    with file.open("rb") as content:
        return content.read(_COUNTED_BYTES)


def _rows_per_byte(file: Path, options: ReadOptions) -> float:
    size = max(file.stat().st_size, 1)
    if format_of(file) in (".parquet", ".pq"):
        from pyarrow.parquet import read_metadata

        return int(read_metadata(file).num_rows) / size
    if format_of(file) in (".arrow", ".feather"):
        return sum(1 for _ in read_entries(file, options, skip=UNCOUNTED)) / size
    rows = 0
    with TemporaryDirectory() as folder, suppress(ShardplanError):  # the copy ends in the middle of a row
        start = Path(folder, file.name)
        start.write_bytes(_start_of(file))
        for _ in read_entries(start, options, skip=UNCOUNTED):
            rows += 1
    return rows / min(size, _COUNTED_BYTES)


def _row_count(stored: Split, are_documents: bool) -> int:
    if are_documents:
        return len(stored.files)
    if stored.size() <= _COUNTED_BYTES:
        return stored.count()
    largest = max(stored.files, key=lambda file: file.stat().st_size)
    return round(_rows_per_byte(largest, stored.options) * stored.size())


def _text_bytes(stored: Split) -> float:
    """The size of the files once they are decompressed."""
    first = stored.files[0]
    if first.suffix.lower() != ".gz":
        return stored.size()
    start, gzip = _start_of(first), zlib.decompressobj(zlib.MAX_WBITS | 16)
    text = gzip.decompress(start, _COUNTED_BYTES)
    return stored.size() * len(text) / (len(start) - len(gzip.unconsumed_tail))


def _sample(source: DataSource) -> list[Row]:
    rows, characters = [], 0
    for row in source.first_rows(BadRows(stop_at_first=True), _SAMPLED_ROWS) or ():
        rows.append(row)
        characters += len(repr(row.fields))
        if characters > _SAMPLED_CHARACTERS:
            break
    return rows


def _estimated(source: DataSource, encoder: Encoder) -> _SourceSize | None:
    if not (rows := _sample(source)):
        return None
    first = source.parts[0][1]
    are_documents = all(format_of(file) == ".txt" for file in first.files) and len(rows) <= len(first.files)
    selected_rows, selected_bytes = 0, 0.0
    for part, stored in source.parts:
        count = _row_count(stored, are_documents)
        taken = len(part.rows_among(count)[: source.limit - selected_rows if source.limit else None])
        selected_rows += taken
        selected_bytes += _text_bytes(stored) * taken / count if are_documents and taken else 0

    scale = selected_rows / len(rows)
    # A document is one row of any length, so where it is split into examples, its size counts.
    if are_documents and encoder.settings.overflow in (None, "split"):
        texts = [str(row.fields.get("text", ""))[:_SAMPLED_CHARACTERS] for row in rows]
        rows = [Row({"text": text}, row.place) for text, row in zip(texts, rows, strict=True)]
        scale = selected_bytes / max(len("".join(texts).encode()), 1)
    examples = encoded(rows, encoder).examples
    sequences = 2 if isinstance(encoder.settings.objective, OnPairs) else 1
    return _SourceSize(scale * len(examples) / sequences, scale * sum(len(each.input_ids) for each in examples))


def _images(source: DataSource, tokens_each: int) -> _SourceSize | None:
    images = itertools.islice(captioned_images(source.location, BadRows(), source.left_out), source.limit)
    count = sum(1 for _ in itertools.islice(images, _MOST_IMAGES_COUNTED + 1))
    return _SourceSize(count, count * tokens_each) if count <= _MOST_IMAGES_COUNTED else None


def _joined(data: PlannedData, found: Sequence[_SourceSize | None], origin: str) -> EpochSize | None:
    """An epoch has as many examples as all the sources, which their weights share out."""
    sizes = [size for size in found if size and size.examples]
    if len(sizes) < len(found):
        return None
    weights = data.weights or [size.examples for size in sizes]
    lengths = [size.tokens / size.examples for size in sizes]
    mean_length = sum(weight * length for weight, length in zip(weights, lengths, strict=True)) / sum(weights)
    examples = sum(size.examples for size in sizes)
    if held_out := data.held_out:  # a row is taken to be one example
        examples = examples * (1 - (held_out.fraction or 0)) - (held_out.rows or 0)
    return EpochSize(examples, examples * mean_length, origin) if examples > 0 else None


def epoch_size(plan: Plan, plan_folder: Path) -> EpochSize | None:
    """None if the data or the tokenizer is not on this machine, or cannot be sized quickly."""
    if (data := plan.data) is None:
        return None
    with suppress(ShardplanError, OSError):  # `check` reports what is wrong
        sources = sources_of(data, plan_folder)[: len(data.training_sources)]
        if isinstance(plan.model.family, DiffusionUNet):
            return _joined(data, [_images(each, plan.training.max_length) for each in sources], "as counted here")
        if prepared := _prepared(plan, plan_folder, sources):
            return _joined(data, prepared, "from the prepared data")
        if isinstance(plan.model.family, LanguageModel):
            encoder = Encoder(EncodingSettings.of(with_tokenizer(plan, plan_folder), plan_folder))
            return _joined(data, [_estimated(each, encoder) for each in sources], "estimated from the first rows")
    return None
