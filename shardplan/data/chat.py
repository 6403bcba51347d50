"""Renders a conversation with the chat template, and labels the assistant's turns."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from shardplan.data.examples import IGNORED, Example
from shardplan.data.forms import Chat, Message
from shardplan.data.rows import Row, bad_data
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Render = Callable[..., str]
# Private-use characters, which no real content starts with.
_PLACEHOLDER = "\uf8fe\uf8fd"


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _span_by_placeholder(messages: list[Message], index: int, text: str, render: Render) -> tuple[int, int]:
    """Finds a turn by replacing its content with a placeholder, and seeing where the rendered text changes."""
    is_in_parts = isinstance(messages[index]["content"], list)
    content = [{"type": "text", "text": _PLACEHOLDER}] if is_in_parts else _PLACEHOLDER
    turn = messages[index] | {"content": content}
    changed = render([*messages[:index], turn, *messages[index + 1 :]])
    _, found, after = changed.rpartition(_PLACEHOLDER)
    _, _, ending = render([*messages[:index], turn]).rstrip().rpartition(_PLACEHOLDER)
    later_turns = after[common_prefix_length(ending, after) :]
    if not found or not text.endswith(later_turns):
        raise ValueError(f"message {index + 1} cannot be found in the rendered conversation")
    return common_prefix_length(changed, text), len(text) - len(later_turns)


def _assistant_span(messages: list[Message], index: int, text: str, render: Render) -> tuple[int, int]:
    """The characters of `text` that the assistant wrote in one turn, with the marker that ends it."""
    if index:
        before = render(messages[:index], add_generation_prompt=True)
        through = render(messages[: index + 1]).rstrip()
        if text.startswith(before) and text.startswith(through):
            return len(before), len(through)
    # Some templates write a turn differently once another follows it.
    return _span_by_placeholder(messages, index, text, render)


def encode_chat(row: Row, chat: Chat, tokenizer: "PreTrainedTokenizerBase") -> Example:
    if tokenizer.chat_template is None:
        message = f"{row.place} has messages, and the model's tokenizer has no chat template"
        hint = "use an instruct model, or prompt and completion"
        raise ShardplanError(codes.NO_TOKENIZER.at("model.source", message, hint))

    def render(turns: list[Message], **options: Any) -> str:
        return str(tokenizer.apply_chat_template(turns, tools=chat.tools, tokenize=False, **options))

    labelled_turns = [
        index
        for index, message in enumerate(chat.messages)
        if message["role"] == "assistant" and index >= chat.first_labelled
    ]
    try:
        text = render(chat.messages)
        spans = [_assistant_span(chat.messages, index, text, render) for index in labelled_turns]
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    except (TemplateError, TypeError, ValueError, NotImplementedError) as error:
        raise bad_data(f"{row.place}: the chat template refuses it: {error}", "check the roles and contents") from None
    labels = [
        token if any(start < last and first < end for start, end in spans) else IGNORED
        for token, (first, last) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    ]
    return Example(encoded["input_ids"], labels)
