"""Applies `data.columns` to a row: renames its columns and the keys of its messages, or fills in a format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from string import Formatter

from shardplan.data.chat.messages import from_json_text
from shardplan.data.forms import CONVERSATION_COLUMNS, PREFERENCE_COLUMNS, instruction_of
from shardplan.data.rows import Row, column_name, listed
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.spec.data import Columns, RowFormat

# A row that has the columns of several forms takes the first.
_FORMS = (
    ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"),
    ("messages",),
    ("prompt", "completion"),
    ("text",),
)
# Some rows may lack these.
_OPTIONAL = ("input", "system", "history", "tools")
_ALPACA = ("instruction", "output")
_MESSAGE_COLUMNS = ("messages", *CONVERSATION_COLUMNS, "prompt", "completion", "chosen", "rejected")


def _bad_column(key: str, message: str) -> ShardplanError:
    return ShardplanError(codes.BAD_DATA.at(f"data.columns.{key}", message, "check the column's name"))


def _pieces(pattern: str) -> Iterator[tuple[str, str | None]]:
    """Each stretch of text, and the column that follows it."""
    return ((text, name and column_name(name)) for text, name, _, _ in Formatter().parse(pattern))


def _placeholders(pattern: str) -> list[str]:
    return [name for _, name in _pieces(pattern) if name]


def named_columns(columns: Columns) -> set[str]:
    """The data's names for the columns that `columns` reads."""
    patterns = (pattern for _, each in columns.format or () for pattern in each or ())
    return {*map(column_name, columns.mapped.values()), *(name for each in patterns for name in _placeholders(each))}


def _filled(row: Row, key: str, patterns: Sequence[str]) -> str:
    fields = row.fields
    # A column that every pattern has cannot decide between them.
    needed = [set(_placeholders(each)) for each in patterns]
    empty = {name for name in set.union(*needed) - set.intersection(*needed) if fields.get(name, "") == ""}
    usable = (each for each, names in zip(patterns, needed, strict=True) if not names & empty)
    pattern = next(usable, patterns[-1])
    for name in _placeholders(pattern):
        if name not in fields:
            raise _bad_column(f"format.{key}", f"{row.place} has no {name}, only {listed(fields)}")
        if not isinstance(fields[name], str | int | float):
            raise _bad_column(f"format.{key}", f"{row.place}: {name} must be text, not {type(fields[name]).__name__}")
    return "".join(text + (str(fields[name]) if name else "") for text, name in _pieces(pattern))


def _formatted(row: Row, row_format: RowFormat, label: str | None) -> Row:
    fields: dict[str, object] = {key: _filled(row, key, patterns) for key, patterns in row_format if patterns}
    if label:
        fields["label"] = row.fields[label]
    return replace(row, fields=fields, is_formatted=True)


def _unchosen_columns(mapped: Mapping[str, str]) -> set[str]:
    """Mapping a column also chooses its form, so the other forms' columns are dropped."""
    unchosen = [form for form in _FORMS if mapped.keys().isdisjoint(form)]
    has_chosen = len(unchosen) < len(_FORMS) or "output" in mapped
    dropped = {name for form in unchosen for name in form} if has_chosen else set()
    if "output" in mapped:
        dropped.update(CONVERSATION_COLUMNS)
    learnt = {theirs for ours, theirs in mapped.items() if ours not in ("chosen", "rejected")}
    if not learnt.isdisjoint(PREFERENCE_COLUMNS):  # the user has picked the side to learn
        dropped.update(PREFERENCE_COLUMNS)
    dropped.update({"label", *PREFERENCE_COLUMNS}.intersection(mapped.values()))
    return dropped | {theirs for ours, theirs in mapped.items() if ours in (*_ALPACA, *_OPTIONAL)}


def _renamed_message(message: object, columns: Columns) -> object:
    if not isinstance(message, dict):
        return message
    keys = {columns.role_key: "role", columns.content_key: "content"}
    renamed = {key: field for key, field in message.items() if key not in keys}
    renamed |= {ours: message[theirs] for theirs, ours in keys.items() if theirs in message}
    for key in ("role", "from"):
        if isinstance(role := renamed.get(key), str):
            renamed[key] = dict(columns.roles).get(role, role)
    return renamed


def _with_renamed_messages(fields: Mapping[str, object], columns: Columns) -> dict[str, object]:
    found = dict(fields)
    for name in fields.keys() & _MESSAGE_COLUMNS:
        written = from_json_text(fields[name])
        messages = [_renamed_message(each, columns) for each in (written if isinstance(written, list) else [written])]
        if written not in (messages, *messages[:1]):  # an answer that only looks like JSON stays text
            found[name] = messages
    return found


def with_columns(row: Row, columns: Columns) -> Row:
    mapped = {ours: column_name(theirs) for ours, theirs in columns.mapped.items()}
    for ours, theirs in mapped.items():
        if theirs not in row.fields and ours not in _OPTIONAL:
            raise _bad_column(ours, f"{row.place} has no {theirs}, only {listed(row.fields)}")
    if columns.format:
        return _formatted(row, columns.format, mapped.get("label"))
    dropped = row.fields.keys() if columns.others == "ignore" else _unchosen_columns(mapped) | mapped.keys()
    fields = {name: field for name, field in row.fields.items() if name not in dropped}
    fields |= {ours: row.fields[theirs] for ours, theirs in mapped.items() if theirs in row.fields}
    if mapped.get("prompt") == "instruction" and isinstance(fields["prompt"], str):
        unmapped = {name: field for name, field in row.fields.items() if name not in mapped.values()}
        fields["prompt"] = instruction_of(replace(row, fields=unmapped | {"instruction": fields["prompt"]}))
    if {"instruction", "chosen"} <= mapped.keys() and isinstance(fields["instruction"], list):
        fields["prompt"] = fields.pop("instruction")  # it is a conversation already
    if columns.role_key or columns.content_key or columns.roles:
        fields = _with_renamed_messages(fields, columns)
    return replace(row, fields=fields)


def renamed_optional_columns(columns: Columns) -> dict[str, str]:
    """Those that single rows may lack, by the data's name. One that no row has is likely misspelt."""
    return {
        column_name(theirs): ours for ours, theirs in columns.mapped.items() if ours in _OPTIONAL and ours != theirs
    }


def no_row_has(source: object, ours: str, theirs: str) -> ShardplanError:
    return _bad_column(ours, f"no row of {source} has {theirs}")
