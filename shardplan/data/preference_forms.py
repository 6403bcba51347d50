"""Reads a row of preference data as the usual forms, one for each of its answers."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from shardplan.data.chat.messages import Chat
from shardplan.data.forms import Form, form_of
from shardplan.data.prompted_answers import prompted_answers
from shardplan.data.prompted_chats import after_last_user_turn, labelled_from
from shardplan.data.rows import Row, bad_data, listed
from shardplan.schemas.objectives import Kto, OnPreferences, Reward

_SIDES = ("chosen", "rejected")
_LABEL_COLUMNS = ("label", "kto_tag")
_LARGEST_MARGIN = 1e6


class PreferenceForm(NamedTuple):
    answers: tuple[Form, ...]
    """Each with its prompt."""
    mark: float = 0.0


def _pair(row: Row, objective: OnPreferences) -> tuple[Form, ...]:
    if missing := [name for name in _SIDES if name not in row.fields]:
        hint = "every row needs chosen and rejected, and neither cell may be empty; map other names with data.columns"
        if not row.fields.keys().isdisjoint(_LABEL_COLUMNS):
            hint = "for single answers with a label, use objective: kto"
        raise bad_data(f"{row.place} has no {missing[0]}, only {listed(row.fields)}", hint)
    if labels := [name for name in _LABEL_COLUMNS if str(row.fields.get(name)).lower() in ("true", "false")]:
        hint = f"chosen is always the better answer; if that is so here, set data.ignore_columns: [{labels[0]}]"
        raise bad_data(f"{row.place} is a pair, and its {labels[0]} would be ignored", hint)
    return tuple(prompted_answers(row, _SIDES, needs_one_prompt=not isinstance(objective, Kto | Reward)))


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
    row = replace(row, fields={name: each for name, each in row.fields.items() if name != column})
    if "completion" in row.fields:
        return PreferenceForm(tuple(prompted_answers(row, ["completion"])), mark)
    form = form_of(row)
    if isinstance(form, Chat):
        form = labelled_from(row, "the conversation", form, after_last_user_turn(form.messages))
    return PreferenceForm((form,), mark)


def preference_forms(row: Row, objective: OnPreferences) -> list[PreferenceForm]:
    """One, unless KTO takes both sides of a pair."""
    if not isinstance(objective, Kto):
        return [PreferenceForm(_pair(row, objective), _margin(row) if isinstance(objective, Reward) else 0)]
    if row.fields.keys().isdisjoint(_SIDES):
        return [_labelled(row)]
    chosen, rejected = _pair(row, objective)
    return [PreferenceForm((chosen,), 1), PreferenceForm((rejected,), 0)]
