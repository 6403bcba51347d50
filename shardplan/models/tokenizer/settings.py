"""Applies the spec's `tokenizer` section to a tokenizer's record. It reads the files that the section names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from functools import cache, partial
from pathlib import Path

from shardplan.compiler.wording import suggest
from shardplan.data.chat.builtin import BUILTIN_TEMPLATES
from shardplan.files.cache import cached
from shardplan.files.paths import under
from shardplan.files.text import read_text
from shardplan.files.tokenizer_files import TokenizerFiles
from shardplan.models.cache import tokenizer_entry
from shardplan.models.lock_files import lock_in
from shardplan.models.sources import HUB_ID, find_model_files
from shardplan.models.tokenizer.record import DATE_OPTION, base_stop_ids, inspect_tokenizer, probed
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError, in_brief
from shardplan.schemas.graph.sources import FolderSource, HubSource, Source
from shardplan.schemas.graph.tokenizer import Token, TokenizerRecord
from shardplan.schemas.spec.tokenizer import TEMPLATE_SUFFIXES, TokenizerSettings

Templates = tuple[tuple[str, str], ...]


def _invalid(key: str, message: str, hint: str) -> ShardplanError:
    return ShardplanError(codes.INVALID_VALUE.at(f"tokenizer.{key}", message, hint))


@contextmanager
def _blamed(key: str) -> Iterator[None]:
    try:
        yield
    except ShardplanError as error:
        moved = (
            Diagnostic(**each.fields_except("path", "file"), path=f"tokenizer.{key}") for each in error.diagnostics
        )
        raise ShardplanError(*moved) from None


def _hub_commit(repository: str) -> HubSource:
    """A tokenizer's repository needs no config.json."""
    from huggingface_hub import hf_hub_download

    try:
        commit = Path(hf_hub_download(repository, "tokenizer_config.json")).parent.name
    except Exception as error:  # the hub's HTTP client has an exception tree of its own
        message = f"{repository} is not a path, nor a hub model whose tokenizer can be fetched: {in_brief(error)[:150]}"
        hint = f"check the name and the network; the built-in templates are {' and '.join(BUILTIN_TEMPLATES)}"
        raise ShardplanError(codes.MODEL_NOT_FOUND.at("", message, hint)) from None
    return HubSource(id=repository, revision=commit, has_weights=False)


def _tokenizer_at(name: str, model: TokenizerFiles) -> tuple[TokenizerRecord, TokenizerFiles]:
    path = under(model.base, name)
    source: Source
    if path.is_dir():
        source = FolderSource(path=name, has_weights=False)
    elif HUB_ID.fullmatch(name) and not name.endswith(".json") and not path.exists():
        source = cached(tokenizer_entry("commit", name), HubSource, partial(_hub_commit, name))
    else:
        found = find_model_files(name, model.base)
        lock = lock_in(found, path)
        source = lock.source if lock else found.source
        if lock and lock.tokenizer:
            return lock.tokenizer, replace(model, source=source, config=None)
    files = replace(model, source=source, config=None)
    return inspect_tokenizer(files), files


def _templates_of(record: TokenizerRecord) -> Templates:
    return tuple((each.name, each.text) for each in record.templates)


def _named_templates(name: str, model: TokenizerFiles) -> tuple[Templates, Sequence[Token]]:
    """The templates that `chat_template` names, and the tokens that belong to them. Their ids mean nothing here."""
    if builtin := BUILTIN_TEMPLATES.get(name):
        return (("default", builtin.text),), [Token(text=each, id=0) for each in builtin.tokens]
    if "{%" in name or "{{" in name:
        return (("default", name),), ()
    if name.endswith(TEMPLATE_SUFFIXES):
        return (("default", read_text(under(model.base, name))),), ()
    lender, _ = _tokenizer_at(name, model)
    if not lender.templates:
        raise _invalid("chat_template", f"{name} has no chat template", "name an instruct model, or chatml")
    text = "".join(each.text for each in lender.templates)
    return _templates_of(lender), [each for each in lender.added_tokens if each.text.strip() and each.text in text]


def _meets(template: str, condition: str) -> bool:
    text = condition.removeprefix("not:")
    return (text in template) == (text == condition)


def _keeps_own_template(record: TokenizerRecord, settings: TokenizerSettings) -> bool:
    """Raises if `own_template` is not met, and no `chat_template` takes its place."""
    wanted = settings.own_template
    if not wanted:
        return False
    conditions = () if wanted is True else (wanted,) if isinstance(wanted, str) else wanted
    if any(all(_meets(each.text, condition) for condition in conditions) for each in record.templates):
        return True
    if settings.chat_template:
        return False
    problem = f"does not write {', '.join(conditions)}" if record.templates else "is missing"
    message = f"the job asks for the tokenizer's own chat template, which {problem}"
    raise _invalid("own_template", message, "set tokenizer.chat_template to a model that has it, or to a .jinja file")


def _check_bos(record: TokenizerRecord, settings: TokenizerSettings) -> None:
    own = dict(record.special_tokens).get("bos_token")
    if settings.bos_token and settings.bos_token != own:
        message = f"the tokenizer starts a text with {own or 'no token'}, and cannot change to {settings.bos_token}"
        raise _invalid("bos_token", message, "remove it, or name a tokenizer.source that has it")


def _check_date(settings: TokenizerSettings) -> None:
    written = dict(settings.template_options).get(DATE_OPTION)
    try:
        if written is not None:
            date.fromisoformat(str(written))
    except ValueError:
        raise _invalid(
            f"template_options.{DATE_OPTION}", f"{written} is not a date", "write it as 2026-03-31"
        ) from None


def _applied(
    record: TokenizerRecord,
    settings: TokenizerSettings,
    files: TokenizerFiles,
    templates: Templates,
    needed: Sequence[Token],
) -> TokenizerRecord:
    from shardplan.data.snapshot import snapshot_of
    from shardplan.data.vocabulary import Vocabulary

    added = {token.text: token.id for token in record.added_tokens}
    vocabulary = cache(lambda: Vocabulary(snapshot_of(files, record.digest), files))
    new_tokens: dict[str, Token] = {}

    def id_of(text: str) -> int | None:
        if text in added or text in new_tokens:
            return added[text] if text in added else new_tokens[text].id
        with suppress(ShardplanError):  # with only a lock file, `run` compares the ids with the tokenizer's
            return vocabulary().id_of(text)
        return None

    size = record.size
    asked = [Token(text=each, id=0, special=each == settings.eos_token) for each in settings.add_tokens]
    if settings.eos_token and id_of(settings.eos_token) is not None:
        asked.append(Token(text=settings.eos_token, id=0))
    for token in (*needed, *asked):
        if token.text not in added and token.text not in new_tokens:
            index = id_of(token.text)
            new_tokens[token.text] = Token(text=token.text, id=size if index is None else index, special=token.special)
            size += index is None

    def known(key: str, text: str) -> int:
        if (index := id_of(text)) is None:
            hint = suggest(text, added, "list it in tokenizer.add_tokens")
            raise _invalid(key, f"{text} is not a token of the tokenizer", hint)
        return index

    if settings.eos_token:
        known("eos_token", settings.eos_token)
    trained = {token.id for token in new_tokens.values() if token.id >= record.size}
    trained |= {known("add_tokens", each) for each in settings.add_tokens}
    if settings.train_tokens != "auto":
        trained |= {known(f"train_tokens.{index}", each) for index, each in enumerate(settings.train_tokens)}

    result = probed(record, templates, tuple(new_tokens.values()), settings)
    if settings.chat_template and (problem := next(filter(None, (each.problem for each in result.templates)), None)):
        raise _invalid("chat_template", problem.replace("refuses it", "fails"), "fix the template, or name another")
    return TokenizerRecord(**result.fields_except("trained_ids"), trained_ids=tuple(sorted(trained)))


def with_settings(
    own: TokenizerRecord | None, settings: TokenizerSettings, model: TokenizerFiles
) -> TokenizerRecord | None:
    """`own` is the model's tokenizer, if it was inspected. None: the tokenizer is not on this machine."""
    if settings == TokenizerSettings():
        return own
    _check_date(settings)
    with _blamed("chat_template"):
        named = _named_templates(settings.chat_template, model) if settings.chat_template else None
    record, files = own, model
    if settings.source:
        with _blamed("source"):
            other, files = _tokenizer_at(settings.source, model)
        # The model's stops hold only where both tokenizers have the same token there.
        stops = own.base_stop_ids if own else base_stop_ids(model)
        replaced = {each.id for each in set(own.added_tokens).difference(other.added_tokens)} if own else set()
        record = TokenizerRecord(
            **other.fields_except("source", "base_stop_ids", "untrained_ids"),
            source=files.source,
            base_stop_ids=tuple(each for each in stops if each not in replaced),
        )
    elif record is None:
        with suppress(ShardplanError):
            record = inspect_tokenizer(model)
    if record is None:
        return None
    _check_bos(record, settings)
    if _keeps_own_template(record, settings):
        named = None
    templates, needed = named or (_templates_of(record), ())
    entry = tokenizer_entry(record.model_dump_json(), settings.model_dump_json(), repr((templates, needed)))
    return cached(entry, TokenizerRecord, partial(_applied, record, settings, files, templates, needed))
