"""The forms that a row of text data can take, and how its columns choose one."""

from dataclasses import dataclass
from typing import Any

from shardplan.data.rows import Row, bad_data, column_name, listed
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.spec.data import Columns

# A row that has the columns of several forms takes the first.
_FORMS = (("input_ids", "labels", "attention_mask"), ("messages", "tools"), ("prompt", "completion"), ("text",))
_FORMS_HINT = "rows need text, prompt and completion, messages, or input_ids; map other names with data.columns"
Message = dict[str, Any]


@dataclass(frozen=True)
class Ids:
    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Texts:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Any = None
    first_labelled: int = 0
    """Assistant turns before this index are only context, and have no loss."""


Form = Ids | Texts | Chat


def renamed(row: Row, columns: Columns) -> Row:
    """Applies `data.columns`. Mapping a column also chooses its form, so the other forms' columns are dropped."""
    mapped = {ours: column_name(theirs) for ours, theirs in vars(columns).items() if theirs}
    if not mapped:
        return row
    if missing := [ours for ours, theirs in mapped.items() if theirs not in row.fields]:
        message = f"{row.place} has no {mapped[missing[0]]}, only {listed(row.fields)}"
        raise ShardplanError(codes.BAD_DATA.at(f"data.columns.{missing[0]}", message, "check the column's name"))
    unchosen = [form for form in _FORMS if mapped.keys().isdisjoint(form)]
    dropped = {name for form in unchosen for name in form} if len(unchosen) < len(_FORMS) else set()
    kept = {name: field for name, field in row.fields.items() if name not in dropped}
    return Row(kept | {ours: row.fields[theirs] for ours, theirs in mapped.items()}, row.place)


def _valid_unicode(text: str, row: Row, column: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise bad_data(f"{row.place}: {column} holds half of a surrogate pair", "remove the broken character") from None
    return text


def _text(row: Row, column: str) -> str:
    value = row.fields.get(column)
    if value is None:
        raise bad_data(f"{row.place} has no {column}, only {listed(row.fields)}", _FORMS_HINT)
    if not isinstance(value, str):
        raise bad_data(f"{row.place}: {column} must be text, not {type(value).__name__}", "write it in quotes")
    return _valid_unicode(value, row, column)


def _numbers(row: Row, column: str) -> list[int]:
    value = row.fields[column]
    if not isinstance(value, list) or set(map(type, value)) != {int}:
        raise bad_data(f"{row.place}: {column} must be a list of whole numbers, and not empty", "write it as [1, 2, 3]")
    return value


def _ids(row: Row) -> Ids:
    ids = _numbers(row, "input_ids")
    labels = _numbers(row, "labels") if "labels" in row.fields else ids
    mask = _numbers(row, "attention_mask") if "attention_mask" in row.fields else [1] * len(ids)
    if not len(ids) == len(labels) == len(mask) or not any(mask):
        message = f"{row.place}: labels and attention_mask must have an entry for each of the {len(ids)} input_ids"
        raise bad_data(message, "give labels unshifted, with -100 where there is no loss")
    if all(mask):
        return Ids(ids, labels)
    kept = [index for index, is_real in enumerate(mask) if is_real]
    return Ids([ids[index] for index in kept], [labels[index] for index in kept])


def _messages(row: Row, column: str) -> list[Message]:
    value = row.fields.get(column)
    hint = 'write it as [{"role": "user", "content": "..."}, ...]'
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        raise bad_data(f"{row.place}: {column} must be a list of objects with role and content", hint)
    # Parquet gives each message the keys of all the others, as nulls.
    messages = [{column_name(key): field for key, field in each.items() if field is not None} for each in value]
    for number, message in enumerate(messages, start=1):
        content = message.setdefault("content", "" if "tool_calls" in message else None)
        if not isinstance(message.get("role"), str) or not isinstance(content, str | list):
            raise bad_data(f"{row.place}: message {number} needs a role and a content, both text", hint)
        _valid_unicode(str(content), row, column)
        message["role"] = column_name(message["role"])
    return messages


def form_of(row: Row) -> Form:
    fields = row.fields
    if "input_ids" in fields:
        return _ids(row)
    if "messages" in fields:
        return Chat(_messages(row, "messages"), fields.get("tools"))
    if isinstance(fields.get("prompt"), list) and isinstance(fields.get("completion"), list):
        prompt = _messages(row, "prompt")
        return Chat(prompt + _messages(row, "completion"), fields.get("tools"), len(prompt))
    if "completion" in fields or ("prompt" in fields and "text" not in fields):
        return Texts(_text(row, "prompt"), _text(row, "completion"))
    if "text" in fields:
        return Texts("", _text(row, "text"))
    raise bad_data(f"{row.place} has only the columns {listed(fields)}", _FORMS_HINT)
