"""Joins answers that are conversations to their prompt, which a row may have in several columns and in the answers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardplan.data.chat.messages import Chat, Message, chat_of, from_json_text, is_known_role
from shardplan.data.forms import CONVERSATION_COLUMNS, form_of
from shardplan.data.rows import Row, bad_data

HISTORY_COLUMNS = ("messages", *CONVERSATION_COLUMNS)
_ALPACA_COLUMNS = ("instruction", "input", "context", "history")
_CONTENT_KEYS = {"content", "value", "tool_calls", "function_call"}
_SPEAKERS = re.compile(r"^(Human|User):|Assistant:$")


def _is_message(value: object) -> bool:
    if not isinstance(value, dict) or _CONTENT_KEYS.isdisjoint(value):
        return False
    return is_known_role(str(value.get("role", value.get("from"))))


def turns_in(value: object) -> list[object] | None:
    """None unless it is a message or a list of them, perhaps as JSON text."""
    found = from_json_text(value)
    turns = found if isinstance(found, list) else [found]
    return (
        turns if turns and (not isinstance(value, str | None | int | float) or all(map(_is_message, turns))) else None
    )


def _read(row: Row, column: str, turns: object) -> list[Message]:
    return chat_of(Row({column: turns}, row.place), (), column).messages


def text_of(message: Message) -> str:
    return "".join(message["content"]).strip()


def _gist(messages: Sequence[Message]) -> list[object]:
    """What tells turns apart: not their outer spaces, nor the ids of their tool calls."""
    return [
        (each["role"], text_of(each), each.get("reasoning"), [call["function"] for call in each.get("tool_calls", ())])
        for each in messages
    ]


def _history(row: Row, column: str, answers: Sequence[list[Message]]) -> list[Message]:
    """Such a column often ends with one of the answers, which is then no part of the prompt."""
    history = _read(row, column, row.fields[column])
    for answer in answers:
        if _gist(history[-len(answer) :]) == _gist(answer):
            if answer[0]["role"] == "assistant":
                return history[: -len(answer)]
            return [] if all(each[0]["role"] != "assistant" for each in answers) else history[:-1]
    return history


def _contexts(row: Row, answers: Sequence[list[Message]]) -> Iterator[tuple[str, list[Message]]]:
    """Each column with turns that come before the answers, the latest turns first."""
    fields = row.fields
    if prompt := fields.get("prompt"):
        yield "prompt", _read(row, "prompt", turns_in(prompt) or [{"role": "user", "content": prompt}])
    elif fields.get("instruction") or fields.get("input"):
        alpaca = form_of(
            Row({"output": "", **{key: fields[key] for key in _ALPACA_COLUMNS if key in fields}}, row.place)
        )
        assert isinstance(alpaca, Chat)
        yield "instruction", alpaca.messages[:-1]
    are_whole = all(each[0]["role"] != "assistant" for each in answers)
    for column in filter(fields.get, HISTORY_COLUMNS):
        # Beside whole conversations, it may be their source in a form of its own.
        if not are_whole or all(map(_is_message, turns_in(fields[column]) or [None])):
            yield column, _history(row, column, answers)


def _is_within(context: list[Message], turns: list[Message]) -> bool:
    if [each["role"] for each in context] == ["user"]:
        asked = _SPEAKERS.sub("", text_of(context[0])).strip()
        return any(asked in text_of(each) for each in turns if each["role"] == "user")
    wanted, found = _gist(context), _gist(turns)
    return any(found[at : at + len(wanted)] == wanted for at in range(len(found)))


def _to_put_before(column: str, context: list[Message], turns: list[Message]) -> list[Message] | None:
    """The part of the context that the turns lack. None if they cannot follow it."""
    if _is_within(context, turns):
        return []
    for overlap in range(min(len(context), len(turns) - 1), 0, -1):
        if _gist(context[-overlap:]) == _gist(turns[:overlap]):
            return context[:-overlap]
    last, first = context[-1]["role"], turns[0]["role"]
    # A prompt may end with an earlier turn of the assistant. In a whole conversation, that would be a third answer.
    is_second_turn = last == first == "assistant" and column == "prompt"
    return context if is_second_turn or first not in ("system", last) else None


def _prompted(
    row: Row, others: dict[str, object], name: str, written: list[object], contexts: dict[str, list[Message]]
) -> Chat:
    answer = _read(row, name, written)
    before: list[Message] = []
    for column, context in contexts.items():
        if (missing := _to_put_before(column, context, before + answer)) is None:
            hint = f"make them agree, or list {column} in data.ignore_columns"
            raise bad_data(f"{row.place}: {column} is not a prompt that {name} follows or repeats", hint)
        before = missing + before
    chat = form_of(Row(others | {"messages": [*before, *written]}, f"{row.place} ({name})"))
    assert isinstance(chat, Chat)
    return replace(chat, is_instruction="instruction" in contexts)


def after_last_user_turn(messages: Sequence[Message]) -> int:
    return max((at + 1 for at, each in enumerate(messages) if each["role"] == "user"), default=0)


def _first_difference(row: Row, chats: Sequence[Chat], needs_one_prompt: bool) -> int:
    turns = list(zip(*(_gist(each.messages) for each in chats), strict=False))
    start = next((at for at, (one, other) in enumerate(turns) if one != other), len(turns) - 1)
    if needs_one_prompt and any(each.messages[start]["role"] != "assistant" for each in chats):
        hint = "both sides must have the same turns up to an answer of the assistant"
        raise bad_data(f"{row.place}: chosen and rejected have different prompts, from message {start + 1}", hint)
    return start


def labelled_from(row: Row, name: str, chat: Chat, start: int) -> Chat:
    if not (labelled := tuple(at for at in chat.labelled if at >= start)):
        raise bad_data(f"{row.place}: {name} has no assistant turn after the prompt", "end it with the answer")
    return replace(chat, labelled=labelled)


def prompted_chats(row: Row, names: Sequence[str], others: dict[str, object], needs_one_prompt: bool) -> list[Chat]:
    """`others` are the columns that each conversation keeps, such as its tools."""
    written = {
        name: turns_in(row.fields[name]) or [{"role": "assistant", "content": row.fields[name]}] for name in names
    }
    answers = [_read(row, name, turns) for name, turns in written.items()]
    contexts = {column: turns for column, turns in _contexts(row, answers) if turns}
    if "instruction" in contexts:
        others = {name: field for name, field in others.items() if name != "history"}
    chats = [_prompted(row, others, name, turns, contexts) for name, turns in written.items()]
    if len(chats) > 1:
        start = _first_difference(row, chats, needs_one_prompt)
    elif answers[0][0]["role"] == "assistant" and after_last_user_turn(chats[0].messages[: -len(answers[0])]):
        start = len(chats[0].messages) - len(answers[0])
    else:
        start = after_last_user_turn(chats[0].messages)
    return [labelled_from(row, name, chat, start) for name, chat in zip(names, chats, strict=True)]
