"""The spec's `tokenizer` section: whether it suits the model, and its entries in the plan."""

from collections.abc import Iterator

from shardplan.compiler.paths import source_seen_from
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.graph.tokenizer import PlannedTokenizer, TokenizerRecord, TokenizerRequest
from shardplan.schemas.objectives import OnPreferences
from shardplan.schemas.spec import Spec
from shardplan.schemas.spec.tokenizer import TokenizerSettings


def tokenizer_errors(spec: Spec, lock: ModelLock) -> Iterator[Diagnostic]:
    if not isinstance(lock.graph.family, LanguageModel):
        if spec.tokenizer != TokenizerSettings():
            message = f"the tokenizer section is for transformers' language models, not for {lock.graph.architecture}"
            yield codes.INVALID_VALUE.at("tokenizer", message, "remove it")
    elif lock.tokenizer is not None and lock.tokenizer.settings != spec.tokenizer:
        message = "compile_plan reads no files, and the lock's tokenizer was inspected with other settings"
        yield codes.INVALID_VALUE.at("tokenizer", message, "call compile_spec")


def inspected_tokenizer(spec: Spec, lock: ModelLock) -> TokenizerRecord | None:
    """The lock's record, if it is that of the spec's tokenizer."""
    record = lock.tokenizer
    if record is None or record.settings != spec.tokenizer or not isinstance(lock.graph.family, LanguageModel):
        return None
    return record


def splits_conversations(spec: Spec, lock: ModelLock) -> bool:
    if isinstance(spec.objective, OnPreferences):  # a row stays one example, within the same limit
        return False
    record = inspected_tokenizer(spec, lock)
    return bool(spec.data and record and any(each.probe and each.probe.rewrites_history for each in record.templates))


def unread_options(spec: Spec, lock: ModelLock) -> Iterator[Diagnostic]:
    record = inspected_tokenizer(spec, lock)
    for name in record.unread_options if record else ():
        message = f"the chat template does not read {name}, so it changes nothing"
        yield codes.OPTION_WITHOUT_EFFECT.at(f"tokenizer.template_options.{name}", message, "check its spelling")


def as_planned(record: TokenizerRecord, spec_folder: str) -> PlannedTokenizer:
    only_in_lock = TokenizerRecord.model_fields.keys() - PlannedTokenizer.model_fields.keys()
    source = source_seen_from(spec_folder, record.source) if record.source else None
    return PlannedTokenizer(**record.fields_except("source", *only_in_lock), source=source)


def plan_tokenizer(spec: Spec, lock: ModelLock, spec_folder: str) -> PlannedTokenizer | None:
    record = inspected_tokenizer(spec, lock)
    return as_planned(record, spec_folder) if record else None


def tokenizer_request(spec: Spec, spec_folder: str) -> TokenizerRequest | None:
    if spec.tokenizer == TokenizerSettings():
        return None
    return TokenizerRequest(settings=spec.tokenizer, folder=spec_folder)
