"""The spec's `tokenizer` section."""

from typing import Literal

from shardplan.schemas.base import Frozen, NamedValues, Text

TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2")


class TokenizerSettings(Frozen):
    source: Text | None = None
    """A hub id, a folder or a lock file to take the tokenizer from. Default: the model."""
    chat_template: Text | None = None
    """chatml, alpaca, a .jinja file, a template's text, or a model to borrow from. Default: the tokenizer's own."""
    own_template: bool | Text | tuple[Text, ...] = False
    """Prefer the tokenizer's own template: any, or one that has these texts and lacks those after `not:`.

    Without chat_template, require it.
    """
    template_options: NamedValues = ()
    """Variables for the template, such as enable_thinking. `date` is the day that it takes for today."""
    eos_token: Text | None = None
    """The token that ends a text. Default: the tokenizer's own."""
    bos_token: Text | None = None
    """The token that is expected to start a text. A tokenizer that has another is refused."""
    add_tokens: tuple[Text, ...] = ()
    """New tokens. Their rows in the embedding and the head are trained, also under an adapter."""
    train_tokens: tuple[Text, ...] | Literal["auto"] = "auto"
    """Other tokens whose rows an adapter trains. auto: labelled special tokens that the base model never trained."""
