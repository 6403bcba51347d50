"""The tables of `explain` that read a job's data: the forecast, and one example."""

from contextlib import suppress
from pathlib import Path

from shardplan.checking.data_size import epoch_size
from shardplan.checking.tokenizers import with_tokenizer
from shardplan.data.check import encoded, first_rows
from shardplan.data.encoding import Encoder
from shardplan.data.settings import EncodingSettings
from shardplan.data.sources import sources_of
from shardplan.reports.examples import LEGEND, Decode, marked, shortened
from shardplan.reports.forecast import forecast
from shardplan.reports.tables import Table
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.plan import Plan, ServingPlan
from shardplan.schemas.plan.training import Epochs

_MOST_CHARACTERS = 600


def decoder_of(encoder: Encoder) -> Decode | None:
    with suppress(ShardplanError):  # rows of token ids need no tokenizer
        return encoder.vocabulary.decode
    return None


def _sample_tables(plan: Plan, plan_folder: Path) -> list[Table]:
    """Empty if the data or the tokenizer is not on this machine."""
    if plan.data is None or not isinstance(plan.model.family, LanguageModel):
        return []
    rows = []
    with suppress(ShardplanError):  # `check` has reported what is wrong
        encoder = Encoder(EncodingSettings.of(with_tokenizer(plan, plan_folder), plan_folder))
        for source in sources_of(plan.data, plan_folder)[: len(plan.data.training_sources)]:
            for row in (first_rows(source) or [])[:1]:
                for example in encoded([row], encoder).examples[: plan.training.sequences]:
                    text = marked(example, decoder_of(encoder)).replace("\n", "\\n")
                    rows.append((row.place, shortened(text, _MOST_CHARACTERS)))
    return [Table("Sample", (), rows, f"{LEGEND} `shardplan preview` shows more.")] if rows else []


def local_tables(plan: Plan | ServingPlan, plan_folder: Path) -> list[Table]:
    if not isinstance(plan, Plan):
        return []
    size = epoch_size(plan, plan_folder) if isinstance(plan.training.length, Epochs) else None
    return [forecast(plan, size), *_sample_tables(plan, plan_folder)]
