"""The record of a tokenizer: its tokens, its probed templates, and the tokens that stop generation."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version

from shardplan.files.cache import cached
from shardplan.files.model_files import GENERATION_CONFIG
from shardplan.files.text import read_text
from shardplan.files.tokenizer_files import TokenizerFiles, no_tokenizer
from shardplan.models.cache import tokenizer_entry
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.sources import HubSource
from shardplan.schemas.graph.tokenizer import ChatTemplate, Token, TokenizerRecord
from shardplan.schemas.spec.tokenizer import TokenizerSettings

DATE_OPTION = "date"


def _declared_stops(config: object) -> Iterator[int]:
    if isinstance(config, dict):
        declared = config.get("eos_token_id")
        if declared is None:
            yield from _declared_stops(config.get("text_config"))
        yield from (
            each for each in (declared if isinstance(declared, list) else [declared]) if type(each) is int and each >= 0
        )


def base_stop_ids(model: TokenizerFiles) -> tuple[int, ...]:
    """Where `generate` stops the model: as its generation config says, or else its config."""
    with suppress(ShardplanError, ValueError):
        if stops := tuple(_declared_stops(json.loads(read_text(model.folder / GENERATION_CONFIG)))):
            return stops
    return tuple(_declared_stops(json.loads(model.config or "{}")))


def _distinct(ids: Iterable[int | None]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(each for each in ids if each is not None))


def probed(
    record: TokenizerRecord,
    templates: Sequence[tuple[str, str]],
    new_tokens: Sequence[Token],
    settings: TokenizerSettings,
) -> TokenizerRecord:
    """The tokenizer with these templates and settings. Every token that the settings name must be known."""
    from shardplan.data.chat.probe import KnownTokens, probe_template
    from shardplan.data.chat.rendering import DEFAULT_DATE, CannotRender, template_variables, variable_names

    ids = {token.text: token.id for token in (*record.added_tokens, *new_tokens)}
    texts = {index: text for text, index in ids.items()}
    special = dict(record.special_tokens) | ({"eos_token": settings.eos_token} if settings.eos_token else {})
    base_stops = [texts[index] for index in record.base_stop_ids if index in texts]
    # A tokenizer with no end token of its own takes the model's.
    eos = str(special.get("eos_token") or next(iter(base_stops), "")) or None
    if eos:
        special["eos_token"] = eos
    options = dict(settings.template_options)
    date = str(options.pop(DATE_OPTION, DEFAULT_DATE))
    variables = template_variables(tuple(special.items()), tuple(options.items()), date)
    known = KnownTokens(ids.keys(), {*base_stops, *filter(None, [eos])}, eos)

    def probe(name: str, text: str) -> ChatTemplate:
        try:
            return ChatTemplate(name=name, text=text, probe=probe_template(text, variables, known))
        except CannotRender as problem:
            return ChatTemplate(name=name, text=text, probe=None, problem=str(problem))

    chat_templates = tuple(probe(name, text) for name, text in templates)
    probes = [each.probe for each in chat_templates if each.probe]
    stops = (ending.stop for each in probes for ending in (each.text_ending, each.call_ending))
    eos_id = ids.get(eos or "")
    # An adapter is also taught the base model's stop: see `Encoder`.
    labelled = (eos, *base_stops[:1], *(token for each in probes for token in each.labelled_tokens))
    writes_date = any(each.writes_date for each in probes)
    read = {name for each in chat_templates if each.probe for name in variable_names(each.text)} - {DATE_OPTION}
    read |= {DATE_OPTION} if writes_date else set()
    return TokenizerRecord(
        source=record.source,
        digest=record.digest,
        size=max([record.size, *(token.id + 1 for token in new_tokens)]),
        special_tokens=tuple(special.items()),
        bos_id=ids.get(str(special.get("bos_token"))),
        eos_id=eos_id,
        base_stop_ids=record.base_stop_ids,
        stop_ids=_distinct((*record.base_stop_ids, eos_id, *map(ids.get, stops))),
        new_tokens=tuple(new_tokens),
        labelled_ids=_distinct(ids.get(token or "") for token in labelled),
        untrained_ids=record.untrained_ids,
        templates=chat_templates,
        template_options=tuple(options.items()),
        date=date if writes_date else None,
        settings=settings,
        added_tokens=record.added_tokens,
        unread_options=tuple(name for name, _ in settings.template_options if name not in read),
    )


def _inspected(files: TokenizerFiles) -> TokenizerRecord:
    from shardplan.data.snapshot import snapshot_of

    snapshot = snapshot_of(files, files.digest)
    unprobed = TokenizerRecord(
        digest=files.digest,
        size=snapshot.size,
        special_tokens=snapshot.special_tokens,
        base_stop_ids=base_stop_ids(files),
        added_tokens=snapshot.added_tokens,
    )
    return probed(unprobed, snapshot.templates, (), TokenizerSettings())


def inspect_tokenizer(files: TokenizerFiles, refresh: bool = False) -> TokenizerRecord:
    """Raises if there is no tokenizer that loads."""
    if isinstance(files.source, HubSource):  # a commit never changes, so nothing needs to be fetched
        identity = f"{files.source.id}@{files.source.revision}"
    elif files.exist:
        identity = f"{files.digest} {base_stop_ids(files)}"
    else:
        raise no_tokenizer(f"{files.folder} has no tokenizer files")
    entry = tokenizer_entry(identity, files.config or "", version("transformers"))
    return cached(entry, TokenizerRecord, partial(_inspected, files), refresh)
