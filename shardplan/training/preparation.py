"""Gets a run's data ready in its output folder, and claims the folder. Nothing here imports torch."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardplan.data.encoding import Encoder
from shardplan.data.format_1_tokens import format_1_tokens
from shardplan.data.frozen_rows import require_learnable
from shardplan.data.image_list import list_images
from shardplan.data.settings import ENCODING_REVISION, EncodingSettings
from shardplan.data.token_cache import remove_all_but, tokenize
from shardplan.schemas.objectives import Diffusion
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import PreparedData, RunRecord
from shardplan.training.data_use import as_used, data_use_of
from shardplan.training.job_record import job_of
from shardplan.training.output import Output, in_use
from shardplan.training.token_rows import optional_token_ids, without_token_rows


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    """With only the token rows and stop tokens that the data uses, and any template that it fell back on."""
    data: list[PreparedData]
    """For each training source, and then for the evaluation source."""
    remark: str | None = None

    @property
    def digest(self) -> str:
        """Of the examples to train on."""
        first, *others = (each.digest for each in _training_part(self.plan, self.data))
        return hashlib.sha256(" ".join((first, *others)).encode()).hexdigest() if others else first


def _training_part(plan: Plan, data: Sequence[PreparedData]) -> Sequence[PreparedData]:
    assert plan.data is not None
    return data[: len(plan.data.training_sources)]


def prepare_data(plan: Plan, plan_folder: Path, folder: Path) -> Prepared:
    """Writes the examples into `folder`, unless they are there."""
    write = list_images if isinstance(plan.objective, Diffusion) else tokenize
    data = write(plan, plan_folder, folder)
    use = data_use_of(_training_part(plan, data))
    labelled = set(use.labelled_ids)
    require_learnable(plan, labelled, Encoder(EncodingSettings.of(plan, plan_folder)))
    optional_ids = optional_token_ids(plan, plan_folder)
    if optional_ids and labelled.isdisjoint(optional_ids):
        plan = without_token_rows(plan)
    return Prepared(as_used(plan, use), data)


def _as_it_began(plan: Plan, plan_folder: Path, output: Output, digest: str) -> Prepared:
    """A run of format 1 goes on with the tokens and the trained weights that it began with."""
    data, differ_today = format_1_tokens(plan, plan_folder, output.tokens, digest)
    if not data and differ_today:
        message = (
            f"{output.folder} cannot go on: shardplan 0.1.0 began it, its stored tokens were deleted or damaged, "
            "and today the rows give other tokens or labels"
        )
        raise in_use(message, "`shardplan export PLAN -o FOLDER` saves its last checkpoint; train in a new folder")
    if not data:
        raise in_use(f"{output.folder} holds the results of another job: the data's rows or the tokenizer have changed")
    remark = "this run goes on from the tokens that shardplan 0.1.0 stored, not from the rows"
    remark += "; a new run's tokens or labels would differ"
    plan = as_used(without_token_rows(plan), data_use_of(data[:1]))
    return Prepared(plan, data, remark if differ_today else None)


def prepare_run(plan: Plan, plan_folder: Path, output: Output) -> Prepared:
    """The caller holds the folder's lock."""
    # Which token rows are trained depends on the data, so they are compared afterwards.
    recorded = output.require_same_settings(job_of(plan, plan_folder, output.folder))
    has_tokens = not isinstance(plan.objective, Diffusion)
    if recorded and recorded.tokens and recorded.encoding < ENCODING_REVISION and has_tokens:
        return _as_it_began(plan, plan_folder, output, recorded.tokens)

    prepared = prepare_data(plan, plan_folder, output.tokens)
    sources = _training_part(plan, prepared.data)
    job = job_of(prepared.plan, plan_folder, output.folder)
    use = data_use_of(sources)
    output.claim(RunRecord(**job.fields_except(), tokens=prepared.digest, encoding=ENCODING_REVISION, data_use=use))
    remove_all_but(prepared.data, output.tokens)
    return prepared


def describe(prepared: Prepared) -> Iterator[str]:
    """A line for each source."""
    plan = prepared.plan
    count = len(_training_part(plan, prepared.data))
    unit = plan.training.unit
    for index, each in enumerate(prepared.data):
        line = f"{each.examples:,} {unit if index < count else f'evaluation {unit}'}"
        line += f" in source {index}" if index < count and count > 1 else ""
        if plan.model.vocab_size:
            line += f", {each.truncated:,} truncated to {plan.training.max_length} tokens"
            line += f" ({each.truncated_tokens:,} tokens lost)" if each.truncated_tokens else ""
            line += f", {each.split:,} split" if each.split else ""
            line += f", {each.dropped:,} dropped ({each.dropped_tokens:,} tokens)" if each.dropped else ""
            line += f", {each.duplicates:,} dropped as duplicates" if each.duplicates else ""
            line += f", {each.unlabelled:,} with no label"
        yield line
    if prepared.remark:
        yield prepared.remark
