"""Holds a plan's tokenizer against this machine's files, and inspects what the compiler could not."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shardplan.compiler.passes.tokenizer import as_planned
from shardplan.data.frozen_rows import leaves_rows_frozen
from shardplan.data.snapshot import changed_tokenizer, snapshot_of
from shardplan.files.tokenizer_files import TokenizerFiles
from shardplan.models.locks import graph_of
from shardplan.models.sources import ModelFiles
from shardplan.models.tokenizer.record import inspect_tokenizer
from shardplan.models.tokenizer.settings import with_settings
from shardplan.models.tokenizer.untrained import untrained_ids
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.graph.tokenizer import PlannedTokenizer
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import tunes_whole_model


def _with(plan: Plan, tokenizer: PlannedTokenizer) -> Plan:
    """It keeps its fingerprint, which the ranks compare."""
    return Plan(**plan.fields_except("tokenizer"), tokenizer=tokenizer)


def _inspected_now(plan: Plan, plan_folder: Path) -> Plan:
    files = TokenizerFiles.of(plan, plan_folder)
    try:
        own = inspect_tokenizer(files)
    except ShardplanError:  # rows of token ids need none, and for other rows the encoder says why
        return plan
    request = plan.tokenizer_request
    if request is None:
        return _with(plan, as_planned(own, "."))
    # The model's path starts at the plan's folder, and the paths in the settings at the spec's.
    source = FolderSource(path=str(files.folder.resolve()), has_weights=False)
    record = with_settings(own, request.settings, replace(files, source=source, base=plan_folder / request.folder))
    assert record is not None
    is_larger = record.size > plan.model.vocab_size and (record.trained_ids or record.source)
    if is_larger or (record.trained_ids and not tunes_whole_model(plan.adapters)):
        message = "the tokenizer section adds or trains tokens, and the plan was compiled without the tokenizer"
        hint = "compile on a machine that has the tokenizer's files, or from a lock file that was written there"
        raise ShardplanError(codes.PLAN_MISMATCH.at("tokenizer", message, hint))
    return _with(plan, as_planned(record, request.folder))


def with_tokenizer(plan: Plan, plan_folder: Path) -> Plan:
    """The plan with its tokenizer, if there is one. Raises if the tokenizer's files have changed."""
    if not isinstance(plan.model.family, LanguageModel):
        return plan
    if plan.tokenizer is None:
        return _inspected_now(plan, plan_folder)
    files = TokenizerFiles.of(plan, plan_folder)
    if isinstance(files.source, FolderSource) and files.exist and files.digest != plan.tokenizer.digest:
        raise changed_tokenizer(files)
    return plan


def with_untrained_tokens(plan: Plan, plan_folder: Path) -> Plan:
    """Reads the rows of the added tokens now, if there were no weights to read before. It may import torch."""
    tokenizer, model = plan.tokenizer, plan.model
    if tokenizer is None or tokenizer.untrained_ids is not None or not leaves_rows_frozen(plan):
        return plan
    described = ModelFiles(source=model.source, config=model.config, quantization_config=None)
    graph = graph_of(described, plan_folder, model.remote_code)
    with suppress(ShardplanError):
        snapshot = snapshot_of(TokenizerFiles.of(plan, plan_folder), tokenizer.digest)
        untrained = untrained_ids(model.source, plan_folder, graph, snapshot.added_tokens)
        return _with(plan, PlannedTokenizer(**tokenizer.fields_except("untrained_ids"), untrained_ids=untrained))
    return plan


def ready_to_encode(plan: Plan, plan_folder: Path) -> Plan:
    return with_untrained_tokens(with_tokenizer(plan, plan_folder), plan_folder)
