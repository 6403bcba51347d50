"""Finds the prompt of a row's answers, wherever the row has it, and gives each answer with that prompt once."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from shardplan.data.chat.messages import Chat, Message, chat_of, from_json_text
from shardplan.data.forms import CONVERSATION_COLUMNS, Form, form_of
from shardplan.data.rows import Row, bad_data, listed
from shardplan.schemas.diagnostic import ShardplanError

Turns = list[object]
"""Messages as the row has them."""

_HISTORY_COLUMNS = ("messages", *CONVERSATION_COLUMNS)
# They would choose another form. Beside a prompt and its answers, they repeat some of those.
_OTHER_FORMS = ("input_ids", "prompt", "completion", "text", "output", "response", *_HISTORY_COLUMNS)
_PROMPT_LIKE = ("question", "query", "context", "problem")
_CONTENT_KEYS = {"content", "value", "tool_calls", "function_call"}
_PYTHON_MESSAGES = re.compile(r"\[\{'(role|content|from|value)': ")


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and not ({"role", "from"}.isdisjoint(value) or _CONTENT_KEYS.isdisjoint(value))


def _turns_in(row: Row, column: str) -> Turns | None:
    """None unless it has a message or a list of them, perhaps as JSON text."""
    value = row.fields.get(column)
    if isinstance(value, str) and _PYTHON_MESSAGES.match(value):
        raise bad_data(f"{row.place}: {column} has messages as Python prints them", "write them as JSON, or use JSONL")
    found = from_json_text(value)
    turns = found if isinstance(found, list) else [found]
    return turns if turns and (isinstance(value, list) or all(map(_is_message, turns))) else None


def _read(row: Row, column: str, turns: Turns) -> list[Message]:
    return chat_of(Row({column: turns}, row.place), (), column).messages


def _text_of(message: Message) -> str:
    return "".join(message["content"]).strip()


def _gist(messages: Sequence[Message]) -> list[object]:
    return [(each["role"], _text_of(each), each.get("tool_calls")) for each in messages]


def _no_prompt(row: Row, unread: Sequence[str]) -> ShardplanError:
    if not unread:
        return bad_data(f"{row.place} has no prompt, and no user turn before its answer", "add a prompt")
    likely = next((name for name in unread if name in _PROMPT_LIKE), unread[0])
    hint = f"name its column, as in data.columns: {{prompt: {likely}}}; or list {listed(unread)} in data.ignore_columns"
    return bad_data(f"{row.place} has no prompt, and its {likely} would not be read", hint)


def _unread(row: Row, names: Sequence[str]) -> list[str]:
    read = (*names, "prompt", "system", "margin")
    return [name for name, field in row.fields.items() if name not in read and field and isinstance(field, str | list)]


def _texts(row: Row, names: Sequence[str], answers: list[str]) -> list[dict[str, object]]:
    prompt, shared = row.fields.get("prompt"), os.path.commonprefix(answers)  # noqa: RUF071 (text, and no path)
    if prompt is None and len(answers) > 1:
        unread = _unread(row, names)
        if shared.strip():  # which may be only how every answer starts
            unread = [name for name in unread if name in _PROMPT_LIKE or _turns_in(row, name)]
        if unread:
            raise _no_prompt(row, unread)
        prompt = shared
    if prompt is None:
        raise _no_prompt(row, _unread(row, names))
    # A single answer that starts like its prompt may be meant so.
    repeats = isinstance(prompt, str) and len(answers) > 1 and shared.startswith(prompt)
    return [{"prompt": prompt, "completion": each.removeprefix(str(prompt)) if repeats else each} for each in answers]


def _mentions(messages: Sequence[Message], prompt: str) -> bool:
    """Whether a user turn is this prompt, but for something around either, such as `Human:`."""
    asked = (_text_of(each) for each in messages if each["role"] == "user")
    return any(prompt.strip() in each or (each and each in prompt) for each in asked)


def _two_prompts(row: Row, one: str, other: str) -> ShardplanError:
    hint = f"make them agree, or list {one} in data.ignore_columns"
    return bad_data(f"{row.place}: {one} is not the prompt that {other} has", hint)


def _context(row: Row, answers: Sequence[list[Message]]) -> tuple[str, list[Message]]:
    """The column that has the turns before the answers, and those turns."""
    fields, prompt = row.fields, row.fields.get("prompt") or None
    if turns := _turns_in(row, "prompt"):
        return "prompt", _read(row, "prompt", turns)
    if not isinstance(prompt, str | None):
        raise bad_data(f"{row.place}: prompt must be text or messages", "write it in quotes, or as a list")
    column = next((name for name in _HISTORY_COLUMNS if fields.get(name)), None)
    if column and all(each[0]["role"] == "assistant" for each in answers):
        history = _read(row, column, _turns_in(row, column) or [])
        if prompt and not _mentions(history, prompt):
            raise _two_prompts(row, "prompt", column)
        ends = (len(each) for each in answers if _gist(history[-len(each) :]) == _gist(each))
        return column, history[: len(history) - next(ends, 0)]
    if prompt:
        return "prompt", [{"role": "user", "content": prompt}]
    if fields.get("instruction") or fields.get("input"):
        asked = {name: fields[name] for name in ("instruction", "input", "context", "history") if name in fields}
        alpaca = form_of(Row(asked | {"output": ""}, row.place))
        assert isinstance(alpaca, Chat)
        return "instruction", alpaca.messages[:-1]
    return "prompt", []


def _before(row: Row, column: str, context: list[Message], name: str, answer: list[Message]) -> list[Message]:
    """What of the context must be put before the answer, which may be a whole conversation."""
    if not context or _gist(answer[: len(context)]) == _gist(context):
        return []
    last, first = context[-1]["role"], answer[0]["role"]
    if first not in ("user", "system"):
        if last == first == "assistant":
            raise bad_data(
                f"{row.place}: {column} ends with an answer, and {name} is another", "end it with the prompt"
            )
        return context
    if first == "user" and last in ("assistant", "system"):
        return context
    if not all(_mentions(answer, _text_of(each)) for each in context if each["role"] == "user"):
        raise _two_prompts(row, column, name)
    return context[:1] if context[0]["role"] == "system" and first != "system" else []


def _chats(row: Row, names: Sequence[str], answers: list[list[Message]]) -> list[Form]:
    column, context = _context(row, answers)
    taken = (*names, *_OTHER_FORMS, *(["history"] if column == "instruction" else []))
    others = {name: field for name, field in row.fields.items() if name not in taken}
    chats, starts = [], []
    for name, answer in zip(names, answers, strict=True):
        before = _before(row, column, context, name, answer)
        chat = form_of(Row(others | {"messages": [*before, *_turns_of(row, name)]}, f"{row.place} ({name})"))
        assert isinstance(chat, Chat)
        chats.append(replace(chat, is_instruction=column == "instruction"))
        # Of a single conversation that came whole, the answer is the last turn.
        starts.append(len(chat.messages) - (len(answer) if answer[0]["role"] == "assistant" else 1))
    if len(chats) > 1:
        turns = list(zip(*(each.messages for each in chats), strict=False))
        starts = [next((at for at, (one, other) in enumerate(turns) if one != other), len(turns) - 1)] * 2
    return [_labelled_from(row, names, *each) for each in zip(names, chats, starts, strict=True)]


def _labelled_from(row: Row, names: Sequence[str], name: str, chat: Chat, start: int) -> Chat:
    labelled = tuple(at for at in chat.labelled if at >= start)
    if not labelled:
        raise bad_data(f"{row.place}: {name} has no assistant turn after the prompt", "end it with the answer")
    if all(each["role"] != "user" for each in chat.messages[: labelled[0]]):
        raise _no_prompt(row, _unread(row, names))
    return replace(chat, labelled=labelled)


def _turns_of(row: Row, name: str) -> Turns:
    return _turns_in(row, name) or [{"role": "assistant", "content": row.fields[name]}]


def prompted_answers(row: Row, names: Sequence[str]) -> list[Form]:
    """`names` are the answers' columns. Turns or text that two answers start with alike are part of the prompt."""
    fields = row.fields
    for name in names:
        if not (isinstance(fields[name], str) or _turns_in(row, name)):
            raise bad_data(f"{row.place}: {name} must be text or messages", "write it in quotes, or as a list")
    texts = [text for name in names if isinstance(text := fields[name], str) and not _turns_in(row, name)]
    chat_columns = (*_HISTORY_COLUMNS, *(("system",) if fields.get("prompt") else ("instruction", "input")))
    if len(texts) < len(names) or _turns_in(row, "prompt") or any(map(fields.get, chat_columns)):
        return _chats(row, names, [_read(row, name, _turns_of(row, name)) for name in names])
    others = {name: field for name, field in fields.items() if name not in (*names, *_OTHER_FORMS)}
    return [form_of(Row(others | each, row.place)) for each in _texts(row, names, texts)]
