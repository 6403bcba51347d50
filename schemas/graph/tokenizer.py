"""A tokenizer and its chat templates as data: what inspection records, and what a plan holds."""

from typing import Annotated, Literal

from shardplan.schemas.base import Count, Frozen, NamedValues, Natural, Unhashed
from shardplan.schemas.graph.sources import Source
from shardplan.schemas.spec.tokenizer import TokenizerSettings


class Token(Frozen):
    text: str
    id: Natural
    special: bool = True


class TurnEnding(Frozen):
    written: str = ""
    """What the template writes at the end of an assistant turn."""
    trained: str = ""
    """What is trained in its place. It ends with `stop`."""
    stop: str = ""


class Thoughts(Frozen):
    """How a template marks the assistant's reasoning."""

    opening: str
    closing: str
    renders_field: bool
    """The template writes a last turn's `reasoning_content`. Otherwise the rule puts it back."""
    switch: NamedValues = ()
    """The options that turn thinking on, where the generation prompt closes an empty thought."""


class TemplateProbe(Frozen):
    """What rendering probe conversations showed."""

    content: Literal["text", "parts"] = "text"
    part_separator: str = "\n"
    arguments: Literal["object", "text"] | None = None
    """The form in which the template takes a tool call's arguments. None: it writes no calls."""
    writes_tools: bool = False
    writes_date: bool = False
    rewrites_history: bool = False
    """Some conversations become several examples."""
    thoughts: Thoughts | None = None
    text_ending: TurnEnding = TurnEnding()
    call_ending: TurnEnding = TurnEnding()
    labelled_tokens: tuple[str, ...] = ()
    """The added tokens that the template puts into an assistant turn."""


class ChatTemplate(Frozen):
    name: str = "default"
    """As in transformers, `tool_use` renders conversations with tools, and `default` the others."""
    text: str
    probe: TemplateProbe | None
    """None: it renders no conversation."""
    problem: Annotated[str | None, Unhashed.COMMENTARY] = None
    """Why not."""


class PlannedTokenizer(Frozen):
    """A tokenizer with the spec's settings applied."""

    source: Source | None = None
    """None: the model's."""
    digest: str
    """A hash of the tokenizer's files."""
    size: Count
    """One more than the highest id, with `new_tokens`."""
    special_tokens: NamedValues = ()
    """bos_token and the like, which templates use."""
    bos_id: Natural | None = None
    eos_id: Natural | None = None
    """The token that ends a text."""
    base_stop_ids: tuple[Natural, ...] = ()
    """The tokens at which the base model stops generating."""
    stop_ids: tuple[Natural, ...] = ()
    """Those, and the tokens that end a text or a turn in this job."""
    new_tokens: tuple[Token, ...] = ()
    """What the spec adds to the tokenizer."""
    trained_ids: tuple[Natural, ...] = ()
    """The tokens whose rows an adapter always trains: the new ones, and `train_tokens`."""
    labelled_ids: tuple[Natural, ...] = ()
    """The added tokens that this job may label, whatever its rows say: those of the template, and the end tokens."""
    untrained_ids: Annotated[tuple[Natural, ...] | None, Unhashed.GUARD] = None
    """The added tokens whose rows the base model never trained. None: there were no weights to read."""
    templates: tuple[ChatTemplate, ...] = ()
    template_options: NamedValues = ()
    date: str | None = None
    """The day that a template takes for today, if one asks."""


class TokenizerRecord(PlannedTokenizer):
    """What a lock holds. In a lock file, the settings are the default ones."""

    settings: TokenizerSettings = TokenizerSettings()
    added_tokens: tuple[Token, ...] = ()
    """The tokens that are matched as a whole, apart from the vocabulary. The special ones are among them."""
    unread_options: tuple[str, ...] = ()
    """The `template_options` that no template reads."""


class TokenizerRequest(Frozen):
    """The spec's `tokenizer` section, as it was written."""

    settings: TokenizerSettings
    folder: str
    """Where its relative paths start, from the plan's folder."""
