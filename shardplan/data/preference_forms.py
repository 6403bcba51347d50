"""Reads a row of preference data as the usual forms, one for each of its answers."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from shardplan.data.chat.messages import Chat, from_json_text
from shardplan.data.forms import CONVERSATION_COLUMNS, Form, Texts, form_of
from shardplan.data.rows import Row, bad_data, listed
from shardplan.schemas.objectives import Kto, OnPreferences, Reward

_SIDES = ("chosen", "rejected")
_LABEL_COLUMNS = ("label", "kto_tag")
_CONTEXT_COLUMNS = ("messages", *CONVERSATION_COLUMNS)
# They would choose another form, or another answer. Beside a pair, they repeat one of its sides.
_OTHER_ANSWERS = ("input_ids", "completion", "text", "output", "response")
_LARGEST_MARGIN = 1e6


class PreferenceForm(NamedTuple):
    answers: tuple[Form, ...]
    """Each with its prompt."""
    mark: float = 0.0


def _as_turns(value: object) -> list[object] | None:
    """None unless it is a message or a list of them, perhaps as JSON text."""
    found = from_json_text(value)
    turns = found if isinstance(found, list) else [found]
    is_turn = (isinstance(each, dict) and not {"role", "from"}.isdisjoint(each) for each in turns)
    return turns if isinstance(value, list) or (turns and all(is_turn)) else None


def _sides(row: Row) -> list[str] | list[list[object]]:
    """Both as text, or both as messages."""
    if missing := [name for name in _SIDES if row.fields.get(name) is None]:
        hint = "rows need chosen and rejected; map other names with data.columns"
        if not row.fields.keys().isdisjoint(_LABEL_COLUMNS):
            hint = "for single answers with a label, use objective: kto"
        raise bad_data(f"{row.place} has no {missing[0]}, only {listed(row.fields)}", hint)
    sides = [row.fields[name] for name in _SIDES]
    turns = list(map(_as_turns, sides))
    for name, side, its_turns in zip(_SIDES, sides, turns, strict=True):
        if not (its_turns or isinstance(side, str)):
            raise bad_data(f"{row.place}: {name} must be text or messages", "write it in quotes, or as a list")
    texts = [side for side in sides if isinstance(side, str)]
    if len(texts) == len(sides) and not all(turns):  # as JSON text, one alone may be meant as text
        return texts
    return [each or [{"role": "assistant", "content": side}] for each, side in zip(turns, sides, strict=True)]


def _require_no_unread_prompt(row: Row) -> None:
    if others := [name for name, field in row.fields.items() if name not in _SIDES and isinstance(field, str)]:
        message = f"{row.place} has no prompt, and its chosen and rejected do not start alike"
        hint = f"name its column, as in data.columns: {{prompt: {others[0]}}}; or list {listed(others)} in "
        raise bad_data(message, hint + "data.ignore_columns, to train without one")


def _is_prompt_in(prompt: object, turns: list[object]) -> bool:
    """Whether the turns need no prompt before them: there is none, or it is text that one of them repeats."""
    contents = (each.get("content", each.get("value")) for each in turns if isinstance(each, dict))
    return prompt is None or (isinstance(prompt, str) and prompt.strip() in (str(each).strip() for each in contents))


def _prompted(row: Row) -> list[dict[str, object]]:
    """For each side, the columns of a row that has only that answer."""
    fields, sides = row.fields, _sides(row)
    chosen, rejected = sides
    prompt = fields.get("prompt")
    if isinstance(chosen, list) and len(chosen) > 1 and chosen[0] == rejected[0] and _is_prompt_in(prompt, chosen):
        return [{"messages": side} for side in sides]
    if prompt is not None:
        return [{"prompt": prompt, "completion": side} for side in sides]
    if context := next((_as_turns(fields[name]) for name in _CONTEXT_COLUMNS if name in fields), None):
        if context[-len(chosen) :] == chosen:
            context = context[: -len(chosen)]
        return [{"prompt": context, "completion": side} for side in sides]
    if "instruction" in fields or "input" in fields:
        return [{"output": side} for side in sides]
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (it is text, and no path)
        if not shared.strip():
            _require_no_unread_prompt(row)
        return [{"prompt": shared, "completion": side[len(shared) :]} for side in sides]
    _require_no_unread_prompt(row)
    return [{"messages": side} for side in sides]


def _from_where_they_differ(row: Row, chats: list[Chat]) -> list[Chat]:
    """Turns that both conversations have are the prompt, but for the last."""
    chosen, rejected = (each.messages for each in chats)
    turns = list(zip(chosen, rejected, strict=False))
    start = next((at for at, (one, other) in enumerate(turns) if one != other), len(turns) - 1)
    narrowed = [replace(chat, labelled=tuple(at for at in chat.labelled if at >= start)) for chat in chats]
    for name, chat in zip(_SIDES, narrowed, strict=True):
        if not chat.labelled:
            hint = "end both sides with the assistant's answer"
            raise bad_data(f"{row.place}: {name} has no assistant turn after the prompt", hint)
    return narrowed


def _pair(row: Row) -> tuple[Form, ...]:
    taken = (*_SIDES, *_OTHER_ANSWERS, *_CONTEXT_COLUMNS, "prompt")
    others = {name: field for name, field in row.fields.items() if name not in taken}
    forms = [
        form_of(replace(row, fields=others | fields, place=f"{row.place} ({name})"))
        for name, fields in zip(_SIDES, _prompted(row), strict=True)
    ]
    if all(isinstance(each, Texts) for each in forms):
        return tuple(forms)
    if len(chats := [each for each in forms if isinstance(each, Chat)]) < len(forms):
        raise bad_data(f"{row.place}: only one of chosen and rejected is a conversation", "write both as messages")
    return tuple(_from_where_they_differ(row, chats))


def _margin(row: Row) -> float:
    written = row.fields.get("margin") or 0
    with suppress(ValueError, TypeError, OverflowError):
        if abs(margin := float(written)) < _LARGEST_MARGIN:  # type: ignore[arg-type]
            return margin
    raise bad_data(f"{row.place}: margin must be a number, not {repr(written)[:40]}", "fix it, or leave it out")


def _labelled(row: Row) -> PreferenceForm:
    column = next((name for name in _LABEL_COLUMNS if name in row.fields), None)
    if column is None:
        hint = "kto needs a true or false label, or else chosen and rejected; map other names with data.columns"
        raise bad_data(f"{row.place} has no label, only {listed(row.fields)}", hint)
    label = row.fields[column]
    mark = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0}.get(str(label).strip().lower())
    if mark is None:
        hint = "write true for a good answer, and false for a bad one"
        raise bad_data(f"{row.place}: {column} must be true or false, not {repr(label)[:40]}", hint)
    form = form_of(replace(row, fields={name: each for name, each in row.fields.items() if name != column}))
    if isinstance(form, Chat) and "completion" not in row.fields:
        form = replace(form, labelled=form.labelled[-1:])
    return PreferenceForm((form,), mark)


def preference_forms(row: Row, objective: OnPreferences) -> list[PreferenceForm]:
    """One, unless KTO takes both sides of a pair."""
    if not isinstance(objective, Kto):
        return [PreferenceForm(_pair(row), _margin(row) if isinstance(objective, Reward) else 0)]
    if row.fields.keys().isdisjoint(_SIDES):
        return [_labelled(row)]
    chosen, rejected = _pair(row)
    return [PreferenceForm((chosen,), 1), PreferenceForm((rejected,), 0)]
