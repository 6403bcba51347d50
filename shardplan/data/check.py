"""What `check` can tell about the data from its first rows. It needs no torch."""

import itertools
import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from shardplan.data.chat.messages import Chat
from shardplan.data.chunks import Chunk, encode_chunk, nothing_to_learn
from shardplan.data.encoding import Encoder
from shardplan.data.forms import Form, form_of
from shardplan.data.frozen_rows import require_learnable
from shardplan.data.images import captioned_images
from shardplan.data.preference_forms import preference_forms
from shardplan.data.rows import BadRows, Row, nothing_to_hold_out
from shardplan.data.scores import score_of
from shardplan.data.settings import EncodingSettings
from shardplan.data.sources import DataSource, sources_of
from shardplan.files.cache import cache_entry, cached
from shardplan.files.tokenizer_files import TokenizerFiles
from shardplan.schemas import codes
from shardplan.schemas.base import Frozen
from shardplan.schemas.diagnostic import Code, Diagnostic, Diagnostics, ShardplanError
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.objectives import Diffusion, Objective, OnPreferences, Scoring
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.training import PlannedData

CHECKED_ROWS = 100
CHECKED_IMAGES = 10
_CHECKED_CHARACTERS = 2**20


class _Passed(Frozen):
    """Cached, so that a warm `check` does not load the tokenizer."""

    is_one_row: bool


def first_rows(source: DataSource) -> list[Row] | None:
    """Raises for the first bad row only, since a wrong column name makes all of them bad."""
    rows = source.first_rows(BadRows(stop_at_first=True), CHECKED_ROWS)
    if rows is None:
        return None
    taken: list[Row] = []
    characters = 0
    for row in rows:
        taken.append(row)
        if (characters := characters + len(repr(row.fields))) > _CHECKED_CHARACTERS:
            break
    return taken


def are_all_rows(first: Sequence[Row]) -> bool:
    return len(first) < CHECKED_ROWS and len(repr(first)) < _CHECKED_CHARACTERS


def encoded(rows: Sequence[Row], encoder: Encoder) -> Chunk:
    chunk = encode_chunk(rows, encoder)
    if chunk.errors:
        raise chunk.errors[0]
    return chunk


def _require_encodable(rows: Sequence[Row], source: DataSource, plan: Plan, encoder: Encoder) -> _Passed:
    def encode() -> _Passed:
        chunk = encoded(rows, encoder)
        chunk.tally.require_no_refusal(encoder.settings)
        if not source.is_evaluation:
            require_learnable(plan, chunk.tally.labelled_ids, encoder)
        if is_all_of_it and not chunk.examples:
            raise nothing_to_learn(source, chunk.tally)
        return _Passed(is_one_row=is_all_of_it and sum(each.may_part for each in chunk.boundaries) == 1)

    is_all_of_it = are_all_rows(rows)
    key = (repr(rows), encoder.settings.key, plan.fingerprint, str(source.is_evaluation))
    return cached(cache_entry("encoded-rows", *key), _Passed, encode)


def _is_absent(error: ShardplanError, files: TokenizerFiles) -> bool:
    """Whether the error is only that the tokenizer is not on this machine: a model's config often comes alone."""
    if error.diagnostics[0].code == codes.MODEL_NOT_FOUND.slug:
        return True
    if error.diagnostics[0].code != codes.NO_TOKENIZER.slug or not isinstance(files.source, FolderSource):
        return False
    return not files.exist and not any(files.folder.glob("*.safetensors"))


def _forms_in(row: Row, objective: Objective) -> list[Form]:
    if isinstance(objective, OnPreferences):
        return [answer for each in preference_forms(row, objective) for answer in each.answers]
    form = form_of(row, isinstance(objective, Scoring))
    score_of(row, objective)
    return [form]


def _row_problems(
    source: DataSource, objective: Objective, plan: Plan | None, encoder: Encoder | None
) -> Iterator[Diagnostic | _Passed]:
    if (rows := first_rows(source)) is None:
        return
    if not rows:
        raise nothing_to_learn(source, Chunk().tally)
    forms = [(row, form) for row in rows for form in _forms_in(row, objective)]
    if plan is None or encoder is None:
        return
    try:
        yield _require_encodable(rows, source, plan, encoder)
    except ShardplanError as error:
        if not _is_absent(error, encoder.settings.files):
            raise
        # A plan that was compiled from a lock file still has the template.
        for row, form in forms:
            if plan.tokenizer and isinstance(form, Chat):
                encoder.chat_renderer.passages(encoder.as_asked(form), row.place)
        message = f"the rows were not tokenised: {error.diagnostics[0].message}"
        yield codes.TOKENIZER_NOT_FOUND.at("model.source", message, "check again where the tokenizer is")


def _require_readable(images: Sequence[Path]) -> None:
    if find_spec("PIL"):  # the preflight reports its absence
        from shardplan.data.image_list import read_square  # which imports numpy

        for file in images:
            read_square(file, 1)


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises inside a folder that may not be read)


def absent_data(data: PlannedData, folder: Path, code: Code) -> Diagnostics:
    hint = "a relative path starts at the spec's folder; a hub dataset is written hf://datasets/OWNER/NAME"
    return tuple(
        code.at(source.key, f"{source.location} does not exist on this machine", hint)
        for source in sources_of(data, folder)
        if isinstance(source.location, Path) and not _exists(source.location)
    )


def _problems(
    source: DataSource, objective: Objective, plan: Plan | None, encoder: Encoder | None
) -> Iterator[Diagnostic | _Passed]:
    path = source.location
    if isinstance(path, Path) and not _exists(path):
        return
    try:
        with source.blamed():
            if isinstance(objective, Diffusion):
                images = captioned_images(path, BadRows(stop_at_first=True), source.left_out)
                first = list(itertools.islice(images, min(source.limit or CHECKED_ROWS, CHECKED_ROWS)))
                _require_readable([file for file, _ in first[:CHECKED_IMAGES]])
            else:
                yield from _row_problems(source, objective, plan, encoder)
    except ShardplanError as error:
        yield from error.diagnostics


def _small_data_problems(sources: Sequence[DataSource], plan: Plan, encoder: Encoder) -> Diagnostics:
    """For training sources whose first rows have passed. Nothing can be told unless those are all of their rows."""
    by_source = [first_rows(source) or [] for source in sources]
    if not all(map(are_all_rows, by_source)):
        return ()

    def count() -> Frozen:
        from shardplan.data.small_data import require_enough_examples  # which imports numpy

        require_enough_examples(plan, [encoded(rows, encoder) for rows in by_source])
        return Frozen()

    try:
        cached(cache_entry("small-data", repr(by_source), encoder.settings.key, plan.fingerprint), Frozen, count)
    except ShardplanError as error:
        return error.diagnostics
    return ()


def check_data(
    data: PlannedData, folder: Path, objective: Objective, plan: Plan | None, plan_folder: Path
) -> Diagnostics:
    """Absent data is only a warning, so that CI passes on a machine without it.

    The data's paths start at `folder`. Without a plan, only the form of the rows is checked.
    """
    encoder = Encoder(EncodingSettings.of(plan, plan_folder)) if plan and not plan.model.own_module else None
    sources, count = sources_of(data, folder), len(data.training_sources)
    found = [each for source in sources for each in _problems(source, objective, plan, encoder)]
    diagnostics = [each for each in found if isinstance(each, Diagnostic)]
    passed = [each for each in found if isinstance(each, _Passed)]
    if data.eval and data.eval.fraction and sum(each.is_one_row for each in passed) == count:
        diagnostics += nothing_to_hold_out().diagnostics
    elif plan and encoder and len(passed) == len(sources) and (data.deduplicate or (data.eval and data.eval.rows)):
        diagnostics += _small_data_problems(sources[:count], plan, encoder)
    return absent_data(data, folder, codes.DATA_NOT_FOUND) + tuple(dict.fromkeys(diagnostics))
