"""Turns rows of the four data forms into examples."""

from collections.abc import Callable, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.training.examples import IGNORED, Example
from shardplan.training.rows import Row, bad_data

_FORMS = "give each row text, prompt and completion, messages, or input_ids"

GetTokenizer = Callable[[], PreTrainedTokenizerBase]


def _shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _text(row: Row, column: str) -> str:
    value = row.fields.get(column)
    if not isinstance(value, str):
        problem = "is missing" if value is None else f"must be text, not {type(value).__name__}"
        raise bad_data(f"{row.place}: {column} {problem}", _FORMS)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise bad_data(f"{row.place}: {column} holds half of a surrogate pair", "remove the broken character") from None
    return value


def _numbers(row: Row, column: str) -> list[int]:
    value = row.fields[column]
    if not isinstance(value, list) or not value or any(type(number) is not int for number in value):
        raise bad_data(f"{row.place}: {column} must be a list of whole numbers, and not empty", _FORMS)
    return value


def _from_ids(row: Row) -> Example:
    ids = _numbers(row, "input_ids")
    labels = _numbers(row, "labels") if "labels" in row.fields else ids
    mask = _numbers(row, "attention_mask") if "attention_mask" in row.fields else [1] * len(ids)
    if not len(ids) == len(labels) == len(mask) or not any(mask):
        message = f"{row.place}: labels and attention_mask must have an entry for each of the {len(ids)} input_ids"
        raise bad_data(message, "give labels unshifted, with -100 where there is no loss")
    kept = [index for index, is_real in enumerate(mask) if is_real]
    return Example([ids[index] for index in kept], [labels[index] for index in kept])


def _from_texts(pairs: Sequence[tuple[str, str]], tokenizer: PreTrainedTokenizerBase) -> list[Example]:
    """Prompt and completion are tokenised as one text. A token that straddles them belongs to the completion."""
    prompts = tokenizer([prompt for prompt, _ in pairs], verbose=False)["input_ids"]
    wholes = tokenizer([prompt + completion for prompt, completion in pairs], verbose=False)["input_ids"]
    examples = []
    for prompt, ids in zip(prompts, wholes, strict=True):
        unlabelled = _shared_start(prompt, ids)
        if tokenizer.eos_token_id is not None and ids[unlabelled:][-1:] != [tokenizer.eos_token_id]:
            ids = [*ids, tokenizer.eos_token_id]
        examples.append(Example(ids, [IGNORED] * unlabelled + ids[unlabelled:]))
    return examples


def _assistant_spans(messages: list[dict[str, Any]], text: str, render: Callable[..., str]) -> list[tuple[int, int]]:
    """The characters of `text` that the assistant wrote, with the marker that ends each turn."""
    spans: list[tuple[int, int]] = []
    for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
        before = render(messages[:index], add_generation_prompt=True) if index else ""
        through = render(messages[: index + 1]).rstrip()
        start = max(_shared_start(before, text), spans[-1][1] if spans else 0)
        content = str(messages[index].get("content") or "").rpartition("</think>")[2].strip()
        if index and text.startswith(before) and text.startswith(through):
            spans.append((start, len(through)))
        elif content and (found := text.find(content, start)) >= 0:
            # Some templates write a turn differently once another follows it.
            ending = through.rpartition(content)[2]
            shared = _shared_start(ending, text[found + len(content) :])
            spans.append((found, found + len(content) + shared))
        else:
            raise ValueError(f"message {index + 1} cannot be found in the rendered conversation")
    return spans


def _from_messages(row: Row, tokenizer: PreTrainedTokenizerBase) -> Example:
    messages = row.fields["messages"]
    if not (
        isinstance(messages, list) and messages and all(isinstance(each, dict) and "role" in each for each in messages)
    ):
        raise bad_data(f"{row.place}: messages must be a list of objects with role and content", _FORMS)
    if tokenizer.chat_template is None:
        message = f"{row.place} has messages, and the model's tokenizer has no chat template"
        raise ShardplanError(
            codes.NO_TOKENIZER.at("model.source", message, "use an instruct model, or prompt and completion")
        )

    def render(turns: list[dict[str, Any]], **options: Any) -> str:
        return str(tokenizer.apply_chat_template(turns, tools=row.fields.get("tools"), tokenize=False, **options))  # type: ignore[arg-type]

    try:
        text = render(messages)
        spans = _assistant_spans(messages, text, render)
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    except (TemplateError, TypeError, ValueError, NotImplementedError) as error:
        raise bad_data(f"{row.place}: the chat template refuses it: {error}", "check the roles and contents") from None
    labels = [
        token if any(start < last and first < end for start, end in spans) else IGNORED
        for token, (first, last) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    ]
    return Example(encoded["input_ids"], labels)


def encode_rows(rows: Sequence[Row], get_tokenizer: GetTokenizer) -> list[Example]:
    """Rows of token ids never ask for the tokenizer."""
    examples: dict[int, Example] = {}
    texts: dict[int, tuple[str, str]] = {}
    for index, row in enumerate(rows):
        if "input_ids" in row.fields:
            examples[index] = _from_ids(row)
        elif "messages" in row.fields:
            examples[index] = _from_messages(row, get_tokenizer())
        elif "completion" in row.fields or ("prompt" in row.fields and "text" not in row.fields):
            texts[index] = (_text(row, "prompt"), _text(row, "completion"))
        elif "text" in row.fields:
            texts[index] = ("", _text(row, "text"))
        else:
            raise bad_data(f"{row.place} has only the columns {', '.join(row.fields) or '(none)'}", _FORMS)
    if texts:
        examples |= zip(texts, _from_texts(list(texts.values()), get_tokenizer()), strict=True)
    return [examples[index] for index in range(len(rows))]
