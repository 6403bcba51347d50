"""A job's data as it will be trained: its first examples, and counts over all of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from shardplan.checking.runnable import require_data
from shardplan.checking.sample import decoder_of
from shardplan.checking.tokenizers import with_tokenizer
from shardplan.data.encoding import Encoder
from shardplan.data.examples import Example, ExampleSource
from shardplan.data.order import Order
from shardplan.data.preference_files import PreferenceData, open_examples
from shardplan.data.preferences import Preference
from shardplan.data.settings import EncodingSettings
from shardplan.data.token_files import TokenizedData
from shardplan.reports.examples import marked
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.objectives import Diffusion
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import PreparedData
from shardplan.training.preparation import prepare_data

_LOSSES = ("truncated", "truncated_tokens", "dropped", "dropped_tokens", "duplicates", "unlabelled")


class Shown(NamedTuple):
    """One sequence of the `number`th example."""

    number: int
    example: Example
    side: str | None = None
    """Of a preference: chosen or rejected, or for KTO desirable or undesirable."""


def _sides(number: int, preference: Preference) -> Iterator[Shown]:
    is_pair = len(preference.answers) > 1
    names = ("chosen", "rejected") if is_pair else ("desirable" if preference.mark else "undesirable",)
    for name, answer in zip(names, preference.answers, strict=True):
        yield from (Shown(number, sequence, name) for sequence in answer.sequences)


@dataclass(frozen=True)
class Preview:
    shown: list[Shown]
    texts: list[str]
    counts: dict[str, Any]

    @property
    def examples(self) -> list[Example]:
        return [each.example for each in self.shown]


def _counts(
    plan: Plan,
    sources: Sequence[PreparedData],
    sequences: TokenizedData,
    data: ExampleSource,
    held_out: ExampleSource | None,
) -> dict[str, Any]:
    assert plan.data is not None
    tokens, labels = int(sequences.lengths.sum(dtype=np.int64)), int(sequences.label_counts.sum(dtype=np.int64))
    quantiles = np.quantile(sequences.lengths, [0, 0.5, 0.95, 1], method="higher").tolist()
    weights = plan.data.weights or data.source_sizes
    return {
        "rows": sum(each.rows for each in sources),
        "examples": len(data),
        "unit": plan.training.unit,
        "tokens": tokens,
        "labelled_tokens": labels,
        "labelled_share": labels / tokens,
        "lengths": dict(zip(("min", "median", "p95", "max"), quantiles, strict=True)),
        "max_length": plan.training.max_length,
        **{name: sum(getattr(each, name) for each in sources) for name in ("split", *_LOSSES)},
        "evaluation_examples": len(held_out) if held_out else 0,
        "steps": Order(plan, data).total_steps(),
        "sources": [
            {"path": source.path, "examples": size, "share": weight / sum(weights)}
            for source, size, weight in zip(plan.data.training_sources, data.source_sizes, weights, strict=True)
        ],
    }


def preview_plan(plan: Plan, plan_folder: Path, count: int) -> Preview:
    """Tokenises all the data into a temporary folder. It needs no weights, and leaves the output folder alone."""
    require_data(plan, plan_folder)
    if isinstance(plan.objective, Diffusion):
        raise ShardplanError(
            codes.INVALID_VALUE.at("data", "preview shows tokens, and this job has images", "use check")
        )
    plan = with_tokenizer(plan, plan_folder)
    with TemporaryDirectory() as name:
        sources = prepare_data(plan, plan_folder, Path(name)).data
        data, held_out = open_examples(plan, sources, Path(name))
        order = Order(plan, data)
        first = enumerate(order.examples_at(range(min(count, order.epoch)))[:count], start=1)
        if isinstance(data, PreferenceData):
            sequences = data.sequences
            shown = [each for number, index in first for each in _sides(number, data.preference(index))]
        else:
            sequences, shown = data, [Shown(number, data.example(index)) for number, index in first]
        counts = _counts(plan, sources[: len(data.source_sizes)], sequences, data, held_out)
    decode = decoder_of(Encoder(EncodingSettings.of(plan, plan_folder)))
    return Preview(shown, [marked(each.example, decode) for each in shown], counts)
