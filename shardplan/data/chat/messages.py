"""Reads conversations as people store them (OpenAI's form, ShareGPT's, JSON text) into one form."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardplan.data.rows import Row, bad_data, column_name, listed
from shardplan.schemas.diagnostic import ShardplanError

Message = dict[str, Any]
"""`role`, and `content` as text or as a list of texts. Only if they are not empty: `reasoning` and `tool_calls`."""

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "ai", "bard", "bing", "bot", "chatbot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
_TEXT_PARTS = ("text", "input_text", "output_text")
_HINT = 'write it as [{"role": "user", "content": "..."}, ...]'


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    labelled: tuple[int, ...]
    """The assistant turns that are learnt. The others are only context."""
    tools: list[dict[str, Any]] | None = None
    is_instruction: bool = False
    """It came from Alpaca's columns, which can do without a chat template."""
    has_prompt: bool = False
    """Its first turns came from a column of their own."""

    @property
    def has_system(self) -> bool:
        return bool(self.messages) and self.messages[0]["role"] in ("system", "developer")

    def with_system(self, prompt: str) -> "Chat":
        messages = [{"role": "system", "content": prompt}, *self.messages]
        return replace(self, messages=messages, labelled=tuple(index + 1 for index in self.labelled))

    def without_system(self) -> "Chat":
        return replace(self, messages=self.messages[1:], labelled=tuple(index - 1 for index in self.labelled))


class _BadMessage(Exception):
    """Says what is wrong, in words that follow `message 3`."""


def is_known_role(name: str) -> bool:
    return column_name(name) in (*_ROLES, *_USUAL_ROLES)


def from_json_text(value: object) -> object:
    """Tables and Arrow often hold lists and objects as JSON text. Other values are returned as they are."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def _call(written: object) -> dict[str, Any]:
    call = from_json_text(written)
    function = from_json_text(call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise _BadMessage("has a tool call with no name")
    arguments: object = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), {})
    if not arguments and (unknown := function.keys() - {"name", "id", "type", "index", *_ARGUMENT_KEYS}):
        raise _BadMessage(f"calls {function['name']} with no arguments, but with {listed(sorted(unknown))}")
    if not isinstance(from_json_text(arguments), dict):
        raise _BadMessage(f"calls {function['name']} with arguments that are not a JSON object")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _calls(written: object) -> list[dict[str, Any]]:
    calls = from_json_text(written) or []
    return [_call(each) for each in (calls if isinstance(calls, list) else [calls])]


def _read_parts(parts: list[Any], message: Message) -> list[str]:
    """The text parts. A part that holds reasoning goes into `message`."""
    texts = []
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        text = part.get("text", part.get(str(kind))) if isinstance(part, dict) else part
        if kind not in (*_TEXT_PARTS, *_REASONING_KEYS):
            raise _BadMessage(f"has a part of type {kind}, and only text can be trained")
        if not isinstance(text, str):
            raise _BadMessage("has a part with no text")
        if kind in _TEXT_PARTS:
            texts.append(text)
        else:
            message["reasoning"] = message.get("reasoning", "") + text
    return texts


def _is_in_parts(content: object) -> bool:
    kinds = (*_TEXT_PARTS, "image", "image_url")
    return isinstance(content, list) and all(isinstance(each, dict) and each.get("type") in kinds for each in content)


def _is_learnt(message: Message) -> bool:
    marks = [message.pop(key) for key in _WEIGHT_KEYS if key in message]
    if any(mark not in (0, 1) for mark in marks):
        raise _BadMessage("has a weight other than 0 or 1")
    return all(marks)


def _message(written: object) -> tuple[Message, bool]:
    """The message, and whether its weight lets it be learnt."""
    if not isinstance(written, dict) and not isinstance(written := from_json_text(written), dict):
        raise _BadMessage("is not an object")
    message = {column_name(key): field for key, field in written.items() if field is not None}
    role, content = message.pop("from", message.get("role")), message.pop("value", message.get("content"))
    if not isinstance(role, str):
        raise _BadMessage("needs a role")
    if not message.keys().isdisjoint(MEDIA_KEYS) and any(map(message.get, MEDIA_KEYS)):
        raise _BadMessage("has images, video or audio, and only text can be trained")
    role = column_name(role)
    if role in _CALL_ROLES:
        message["tool_calls"], content = content, None
    role = message["role"] = _ROLES.get(role, role)

    if reasoning := next(filter(None, [message.pop(key, None) for key in _REASONING_KEYS]), None):
        if not isinstance(reasoning, str):
            raise _BadMessage("has reasoning that is not text")
        if reasoning.strip():
            message["reasoning"] = reasoning
    if calls := _calls(message.pop("tool_calls", None)) + _calls(message.pop("function_call", None)):
        message["tool_calls"] = calls

    if content is None and (calls or "reasoning" in message):
        content = ""
    elif role == "tool" and not isinstance(content, str | None) and not (content and _is_in_parts(content)):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str | list):
        raise _BadMessage("needs a content, as text")
    message["content"] = content if isinstance(content, str) else _read_parts(content, message)
    return message, _is_learnt(message)


def _without_nulls(schema: Any) -> Any:
    """Arrow gives each tool the keys of all the others, and files that were exported from it keep them."""
    if isinstance(schema, list):
        return [_without_nulls(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_nulls(each) for key, each in schema.items() if each is not None or key in ("default", "const")
    }


def _tools(row: Row) -> list[dict[str, Any]] | None:
    written = from_json_text(row.fields.get("tools") or row.fields.get("functions")) or []
    tools = [from_json_text(each) for each in (written if isinstance(written, list) else [written])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise bad_data(f"{row.place}: tools must be a list of JSON objects", "give each tool's JSON schema")
    # Templates expect OpenAI's wrapper, which ShareGPT files leave out.
    wrapped = [each if "function" in each else {"type": "function", "function": each} for each in _without_nulls(tools)]
    return wrapped or None


def _remove_padded_arguments(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> None:
    """A null argument that the tool does not declare is Arrow's padding. One that it declares was meant."""
    declared: dict[str, Any] = {}
    for function in (tool["function"] for tool in tools):
        if isinstance(function, dict) and isinstance(parameters := function.get("parameters"), dict):
            declared[str(function.get("name"))] = parameters.get("properties") or ()
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        names, arguments = declared.get(function["name"]), function["arguments"]
        if isinstance(names, dict | tuple) and isinstance(arguments, dict):
            function["arguments"] = {key: each for key, each in arguments.items() if each is not None or key in names}


def _bad_column(row: Row, column: str, problem: str) -> ShardplanError:
    return bad_data(f"{row.place}: {column} {problem}", _HINT)


def _require_known_answers(row: Row, messages: Sequence[Message], weighted: Sequence[int]) -> None:
    """Templates may have roles of their own. One that stands between two user turns is likely meant to be learnt."""
    roles = [*(message["role"] for message in messages), "user"]
    for index in weighted:
        if roles[index] not in _USUAL_ROLES and index and roles[index - 1] == roles[index + 1] == "user":
            message = f"{row.place}: message {index + 1} answers the user under the unknown role {roles[index]}"
            raise bad_data(message, 'name the role assistant, or give the message "weight": 0 to keep it as context')


def chat_of(row: Row, context: Sequence[str], learnt: str) -> Chat:
    """The conversation in the columns `context`, whose turns are never labelled, and then `learnt`."""
    messages: list[Message] = []
    weighted = []
    for column in (*context, learnt):
        written = from_json_text(row.fields.get(column))
        if not (isinstance(written, list) and written):
            raise _bad_column(row, column, "must be a list of objects with role and content")
        for number, each in enumerate(written, start=1):
            try:
                message, is_learnt = _message(each)
            except _BadMessage as problem:
                raise _bad_column(row, f"message {number}", str(problem)) from None
            if is_learnt and column == learnt:
                weighted.append(len(messages))
            messages.append(message)
    _require_known_answers(row, messages, weighted)
    labelled = [index for index in weighted if messages[index]["role"] == "assistant"]
    if tools := _tools(row):
        _remove_padded_arguments(messages, tools)

    chat = Chat(messages, tuple(labelled), tools, has_prompt=bool(context))
    system = row.fields.get("system")
    if not system or system == messages[0]["content"]:
        return chat
    if not isinstance(system, str) or messages[0]["role"] == "system":
        hint = "keep one system prompt, as text, or name the column in data.ignore_columns"
        raise bad_data(f"{row.place}: the system column is not text, or differs from the system message", hint)
    return chat.with_system(system)
