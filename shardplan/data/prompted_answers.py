"""Gives each of a row's answers with its prompt, once, and refuses a row whose prompt would go unread."""

import os
import re
import string
from collections.abc import Sequence

from shardplan.data.forms import Form, form_of
from shardplan.data.prompted_chats import HISTORY_COLUMNS, prompted_chats, text_of, turns_in
from shardplan.data.rows import Row, bad_data, listed
from shardplan.schemas.diagnostic import ShardplanError

# They would choose another form. Beside a prompt and its answers, they repeat some of those.
_OTHER_FORMS = ("input_ids", "prompt", "completion", "text", "output", "response", *HISTORY_COLUMNS)
_PROMPT_LIKE = ("question", "query", "problem", "instruction", "input", "context")
_PYTHON_MESSAGE = re.compile(r"\[?\{('(content|value)': .*, )?'(role|from)': '\w+'")
# A shorter start that two texts share may be only how every answer starts.
_SHORTEST_IMPLIED_PROMPT = 32


def _unread_prompt(row: Row, columns: Sequence[str]) -> ShardplanError:
    hint = f"list {listed(columns)} in data.ignore_columns, to train without that"
    if not row.fields.get("prompt"):
        likely = next((name for name in columns if name in _PROMPT_LIKE), "NAME")
        key = "instruction" if row.fields.get("system") else "prompt"
        hint = f"name the prompt's column, as in data.columns: {{{key}: {likely}}}; or {hint}"
    return bad_data(f"{row.place} may have its prompt in {listed(columns)}, which would not be read", hint)


def _require_read(row: Row, prompt: str) -> None:
    """A column whose name says that it is a prompt must be in what is trained."""
    given = {name: field for name in _PROMPT_LIKE if isinstance(field := row.fields.get(name), str | list) and field}
    texts = {name: field for name, field in given.items() if isinstance(field, str)}
    if unread := [name for name in given if (texts[name].strip() not in prompt if name in texts else not prompt)]:
        raise _unread_prompt(row, unread)


def _require_no_other_prompt(row: Row, names: Sequence[str]) -> None:
    read = (*names, "system", "margin")
    if unread := [
        name for name, field in row.fields.items() if name not in read and isinstance(field, str | list) and field
    ]:
        raise _unread_prompt(row, unread)


def _starts_with_words(text: str, start: str) -> bool:
    return text.startswith(start) and not (start[-1:].isalnum() and text[len(start) : len(start) + 1].isalnum())


def _split_texts(row: Row, names: Sequence[str], texts: list[str]) -> tuple[str, list[str]]:
    """The prompt, and the answers without it."""
    prompt = row.fields.get("prompt", "")
    assert isinstance(prompt, str)
    if not prompt and len(texts) > 1:
        # A word that the answers start alike belongs to them.
        prompt = os.path.commonprefix(texts).rstrip(string.ascii_letters).rstrip()  # noqa: RUF071 (text, and no path)
        if len(prompt) < _SHORTEST_IMPLIED_PROMPT:
            _require_no_other_prompt(row, names)
    elif "prompt" not in row.fields:
        raise bad_data(f"{row.place} has no prompt, only {listed(row.fields)}", "map its column with data.columns")
    elif len(texts) == 1 or not all(_starts_with_words(each, prompt) for each in texts):
        return prompt, texts
    return prompt, [each.removeprefix(prompt) for each in texts]


def _is_conversation(row: Row, names: Sequence[str]) -> bool:
    fields = row.fields
    has_instruction = not fields.get("prompt") and (fields.get("instruction") or fields.get("input"))
    has_turns = any(turns_in(fields.get(name)) for name in (*names, "prompt"))
    return bool(has_instruction or has_turns or any(map(fields.get, HISTORY_COLUMNS)))


def _require_text_or_messages(row: Row, column: str) -> None:
    value = row.fields[column]
    if isinstance(value, str) and _PYTHON_MESSAGE.match(value):
        raise bad_data(f"{row.place}: {column} has messages as Python prints them", "write them as JSON, or use JSONL")
    if not (isinstance(value, str) or turns_in(value)):
        raise bad_data(f"{row.place}: {column} must be text or messages", "write it in quotes, or as a list")


def prompted_answers(row: Row, names: Sequence[str], needs_one_prompt: bool = False) -> list[Form]:
    """`names` are the answers' columns. Turns or text that two answers start with alike are part of the prompt."""
    fields = row.fields
    for column in filter(fields.__contains__, (*names, "prompt")):
        _require_text_or_messages(row, column)
    others = {name: field for name, field in fields.items() if name not in (*names, *_OTHER_FORMS)}
    if _is_conversation(row, names):
        chats = prompted_chats(row, names, others, needs_one_prompt)
        asked = [text_of(each) for each in chats[0].messages[: chats[0].labelled[0]] if each["role"] != "system"]
        _require_read(row, "\n".join(asked))
        if not chats[0].labelled[0]:
            _require_no_other_prompt(row, names)
        return list(chats)
    prompt, answers = _split_texts(row, names, [str(fields[name]) for name in names])
    _require_read(row, prompt)
    if fields.get("system"):
        hint = "to make each row a conversation, map the prompt's column as data.columns.instruction"
        raise bad_data(f"{row.place} has a system prompt, for which a plain prompt has no place", hint)
    return [form_of(Row(others | {"prompt": prompt, "completion": each}, row.place)) for each in answers]
