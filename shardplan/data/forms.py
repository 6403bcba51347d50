"""The forms that a row of text data can take, and how its columns choose one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardplan.data.chat.messages import MEDIA_KEYS, Chat, chat_of, from_json_text
from shardplan.data.examples import IGNORED
from shardplan.data.rows import Row, bad_data, listed
from shardplan.schemas.diagnostic import ShardplanError

_FORMS_HINT = (
    "rows need text, prompt and completion, messages, instruction and output, or input_ids; "
    "map other names with data.columns"
)
CONVERSATION_COLUMNS = ("conversations", "conversation")

PREFERENCE_COLUMNS = ("chosen", "rejected", "rejected_response", "kto_tag")
_UNHONOURED = {
    **dict.fromkeys(MEDIA_KEYS, "only text can be trained"),
    **dict.fromkeys(PREFERENCE_COLUMNS, "it marks a preference, and this job learns every answer"),
    "loss_mask": "tools differ in whether it is shifted; give labels or completion_mask",
    "chat_template_kwargs": "tokenizer.template_options sets them for all rows",
}


@dataclass(frozen=True)
class Ids:
    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Texts:
    prompt: str
    completion: str
    are_apart: bool = False
    """Each is tokenised by itself, as a server tokenises a prompt before there is a reply."""


@dataclass(frozen=True)
class PlainText:
    text: str
    continues: bool = False
    """The next row goes on with it, so it gets no end token."""


Form = Ids | Texts | PlainText | Chat


def _text(row: Row, column: str) -> str:
    value = row.fields.get(column)
    if value is None:
        raise bad_data(f"{row.place} has no {column}, only {listed(row.fields)}", _FORMS_HINT)
    if not isinstance(value, str):
        raise bad_data(f"{row.place}: {column} must be text, not {type(value).__name__}", "write it in quotes")
    return value


def _numbers(row: Row, column: str) -> list[int]:
    value = from_json_text(row.fields[column])
    if not isinstance(value, list) or set(map(type, value)) != {int}:
        raise bad_data(f"{row.place}: {column} must be a list of whole numbers, and not empty", "write it as [1, 2, 3]")
    return value


def _ids(row: Row) -> Ids:
    ids = _numbers(row, "input_ids")
    labels = _numbers(row, "labels") if "labels" in row.fields else ids
    for column in ("completion_mask", "assistant_masks"):
        if column in row.fields:
            if len(is_learnt := _numbers(row, column)) != len(labels):
                raise bad_data(f"{row.place}: {column} must have an entry for each of the input_ids", "fix the row")
            labels = [label if learnt else IGNORED for label, learnt in zip(labels, is_learnt, strict=True)]
    mask = _numbers(row, "attention_mask") if "attention_mask" in row.fields else [1] * len(ids)
    if not len(ids) == len(labels) == len(mask) or not any(mask):
        message = f"{row.place}: labels and attention_mask must have an entry for each of the {len(ids)} input_ids"
        raise bad_data(message, "give labels unshifted, with -100 where there is no loss")
    if all(mask):
        return Ids(ids, labels)
    kept = [index for index, is_real in enumerate(mask) if is_real]
    return Ids([ids[index] for index in kept], [labels[index] for index in kept])


def instruction_of(row: Row) -> str:
    """Alpaca's instruction, with its input on the next line."""
    columns = (column for column in ("instruction", "input", "context") if row.fields.get(column) not in (None, ""))
    return "\n".join(_text(row, column) for column in columns)


def _alpaca(row: Row) -> Chat:
    history = from_json_text(row.fields.get("history")) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise bad_data(f"{row.place}: history must be a list of pairs", 'write it as [["question", "answer"], ...]')
    answer = _text(row, "response" if "response" in row.fields and "output" not in row.fields else "output")
    turns = [
        {"role": role, "content": text}
        for pair in (*history, (instruction_of(row), answer))
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    chat = chat_of(replace(row, fields={**row.fields, "history": turns}), (), "history")
    return replace(chat, is_instruction=True)


def _unhonoured(row: Row, column: str, reason: str) -> ShardplanError:
    hint = f"remove such rows, or to train without the column, set data.ignore_columns: [{column}]"
    if column in (*PREFERENCE_COLUMNS, "label"):
        hint = f"set objective: {'kto' if column in ('kto_tag', 'label') else 'dpo'}; or {hint}"
    return bad_data(f"{row.place} has the column {column}, which would be ignored: {reason}", hint)


def _conversation(row: Row, context: Sequence[str], learnt: str) -> Chat:
    for column in ("history", "documents"):
        if from_json_text(row.fields.get(column)):
            raise _unhonoured(row, column, "only the messages, the tools and the system prompt are rendered")
    return chat_of(row, context, learnt)


def _messages_in(value: object) -> list[dict[str, object]] | None:
    found = from_json_text(value)
    is_messages = isinstance(found, list) and all(isinstance(each, dict) and "role" in each for each in found)
    return found if isinstance(found, list) and found and is_messages else None


def _prompt_and_completion(row: Row) -> Texts | Chat:
    prompt, completion = row.fields.get("prompt"), row.fields.get("completion")
    if _messages_in(prompt) and _messages_in(completion):  # as JSON text, one alone may be meant as text
        prompt, completion = _messages_in(prompt), _messages_in(completion)
    if not (isinstance(prompt, list) or isinstance(completion, list)):
        for column in ("system", "history", "tools"):
            if from_json_text(row.fields.get(column)):
                raise _unhonoured(row, column, "a plain prompt has no place for it, as messages and Alpaca rows do")
        return Texts(_text(row, "prompt"), _text(row, "completion"), row.is_formatted)

    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    # In preference data, the answer is often the whole conversation, with the prompt in it again.
    turns = _messages_in(completion) or []
    if isinstance(prompt, str):
        repeats = [at for at, each in enumerate(turns[:-1]) if (each["role"], each.get("content")) == ("user", prompt)]
        prompt = turns[: repeats[0] + 1] if repeats else [{"role": "user", "content": prompt}]
    if isinstance(prompt, list) and len(turns) > len(prompt) and turns[: len(prompt)] == prompt:
        completion = turns[len(prompt) :]
    fields = {**row.fields, "prompt": prompt, "completion": completion}
    return _conversation(replace(row, fields=fields), ("prompt",), "completion")


def _require_honoured(row: Row, is_scored: bool) -> None:
    for column in sorted(_UNHONOURED.keys() & row.fields.keys()):
        if from_json_text(row.fields[column]) not in ("", [], {}):
            raise _unhonoured(row, column, _UNHONOURED[column])
    if row.fields.get("weight") in (0, "0"):
        raise _unhonoured(row, "weight", "a row cannot be weighted, though a message can")
    if not is_scored and "label" in row.fields and str(row.fields["label"]).lower() in ("true", "false"):
        raise _unhonoured(row, "label", "it marks answers as good or bad, and this job learns every answer")


def form_of(row: Row, is_scored: bool = False) -> Form:
    """`is_scored`: the job learns the row's `label`."""
    _require_honoured(row, is_scored)
    fields = row.fields
    if "input_ids" in fields:
        return _ids(row)
    if "messages" in fields:
        return _conversation(row, (), "messages")
    if "completion" in fields:
        return _prompt_and_completion(row)
    if "text" in fields:
        return PlainText(_text(row, "text"), row.continues)
    for column in CONVERSATION_COLUMNS:
        if column in fields:
            return _conversation(row, (), column)
    if "instruction" in fields or ("input" in fields and "output" in fields):
        return _alpaca(row)
    if "prompt" in fields:
        return _prompt_and_completion(row)
    raise bad_data(f"{row.place} has only the columns {listed(fields)}", _FORMS_HINT)
