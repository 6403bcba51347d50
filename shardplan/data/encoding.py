"""Turns rows of the four data forms into examples."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, assert_never

from shardplan.data.chat import common_prefix_length, encode_chat
from shardplan.data.examples import IGNORED, Example
from shardplan.data.forms import Chat, Ids, Texts, form_of
from shardplan.data.rows import BadRows, Row
from shardplan.schemas.diagnostic import ShardplanError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

GetTokenizer = Callable[[], "PreTrainedTokenizerBase"]


def _from_texts(
    pairs: Sequence[tuple[str, str]], tokenizer: "PreTrainedTokenizerBase", with_end: bool
) -> list[Example]:
    """Prompt and completion are tokenised as one text. A token that straddles them belongs to the completion."""
    prompts = tokenizer([prompt for prompt, _ in pairs], verbose=False)["input_ids"]
    wholes = tokenizer([prompt + completion for prompt, completion in pairs], verbose=False)["input_ids"]
    examples = []
    for prompt, ids in zip(prompts, wholes, strict=True):
        unlabelled = common_prefix_length(prompt, ids)
        has_end = len(ids) > unlabelled and ids[-1] == tokenizer.eos_token_id
        if with_end and tokenizer.eos_token_id is not None and not has_end:
            ids = [*ids, tokenizer.eos_token_id]
        examples.append(Example(ids, [IGNORED] * unlabelled + ids[unlabelled:]))
    return examples


def encode_rows(
    rows: Iterable[Row], get_tokenizer: GetTokenizer, bad: BadRows, with_end: bool = True
) -> list[tuple[Row, Example]]:
    """The good rows in order, each with its example. Errors go to `bad`. Rows of token ids need no tokenizer.

    `with_end` closes a text with the end-of-text token.
    """
    good: list[tuple[Row, Example | Texts]] = []
    for row in rows:
        try:
            match form := form_of(row):
                case Ids():
                    good.append((row, Example(form.input_ids, form.labels)))
                case Chat():
                    good.append((row, encode_chat(row, form, get_tokenizer())))
                case Texts():
                    good.append((row, form))
                case _:
                    assert_never(form)
        except ShardplanError as error:
            bad.add(error)
    # All texts in one call, which the tokenizer spreads over its threads.
    texts = [(each.prompt, each.completion) for _, each in good if isinstance(each, Texts)]
    encoded = iter(_from_texts(texts, get_tokenizer(), with_end) if texts else ())
    return [(row, next(encoded) if isinstance(each, Texts) else each) for row, each in good]
