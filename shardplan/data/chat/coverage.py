"""Refuses a conversation of which the template would drop a part, by rendering it with a marker for each part."""

import itertools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from shardplan.data.chat.messages import Message
from shardplan.data.chat.passages import passages_of
from shardplan.data.chat.rendering import CannotRender, Tools
from shardplan.data.chat.turns import TurnRenderer, marker

_MARKER = re.compile(marker(0).replace("0000000", "[0-9]{7}"))
_TOOLS_HINT = "set tokenizer.chat_template to a template that writes tool calls, or remove such rows"
_HINTS = {
    "system prompt": "move it into the first user message, or set another tokenizer.chat_template",
    "tool call": f"{_TOOLS_HINT}; some templates take only one call a turn",
    "tool result": _TOOLS_HINT,
    "reasoning": "write it into the content, remove it, or set a tokenizer.chat_template that writes thoughts",
    "text": "check the message's role, or set another tokenizer.chat_template",
}


_Kind = Literal["system prompt", "tool call", "tool result", "reasoning", "text"]
_CONTENT_KINDS: Mapping[str, _Kind] = {"system": "system prompt", "developer": "system prompt", "tool": "tool result"}


class _Part(NamedTuple):
    kind: _Kind
    at: int
    marker: str


def shape_of(messages: Sequence[Message], labelled: Sequence[int], tools: Tools) -> Hashable:
    """Conversations of one shape have the same markers, so one of them is enough to check."""
    turns = (
        (each["role"], not each["content"].strip(), "reasoning" in each, len(each.get("tool_calls", ())))
        for each in messages
    )
    return (tuple(labelled), bool(tools), *turns)


def _marked(renderer: TurnRenderer, messages: Sequence[Message]) -> tuple[list[Message], list[list[_Part]]]:
    """The messages with a marker in place of each text, and the parts of each."""
    markers = map(marker, itertools.count())
    marked: list[Message] = []
    parts: list[list[_Part]] = [[] for _ in messages]

    def mark(kind: _Kind, index: int) -> str:
        parts[index].append(_Part(kind, index, next(markers)))
        return parts[index][-1].marker

    for index, original in enumerate(messages):
        message = dict(original)
        if original["content"].strip():
            message["content"] = mark(_CONTENT_KINDS.get(original["role"], "text"), index)
        if "reasoning" in original:
            message["reasoning"] = mark("reasoning", index)
        if "tool_calls" in original:
            message["tool_calls"] = [
                call | {"function": {"name": mark("tool call", index), "arguments": {"key": mark("tool call", index)}}}
                for call in original["tool_calls"]
            ]
        marked.append(renderer.adapted(message))
    return marked, parts


def _dropped(
    renderer: TurnRenderer, messages: Sequence[Message], labelled: Sequence[int], tools: Tools
) -> Iterator[_Part]:
    """A turn must hold all of its parts. Its prompt must hold each system prompt, and what came since the last turn."""
    marked, parts = _marked(renderer, messages)
    system_prompts = [part for each in parts for part in each if part.kind == "system prompt"]
    previous = 0
    for passage in passages_of(renderer, marked, labelled, tools):
        seen: set[str] = set()
        for context, reply, index in passage:
            seen.update(_MARKER.findall(context))
            # A template may leave earlier thoughts and remarks out of the history, as it will when it is served.
            since = (
                part
                for at in range(previous, index)
                for part in parts[at]
                if part.kind == "tool call" or messages[at]["role"] != "assistant"
            )
            yield from (part for part in (*system_prompts, *since) if part.at < index and part.marker not in seen)
            yield from (part for part in parts[index] if part.marker not in reply)
            previous = index + 1


def require_covered(renderer: TurnRenderer, messages: Sequence[Message], labelled: Sequence[int], tools: Tools) -> None:
    if part := next(_dropped(renderer, messages, labelled, tools), None):
        raise CannotRender(f"the chat template would drop the {part.kind} of message {part.at + 1}", _HINTS[part.kind])
    if tools and not (renderer.probe.writes_tools or renderer.probe.arguments):
        hint = "set tokenizer.chat_template to a template that writes tools, or data.ignore_columns: [tools]"
        raise CannotRender("the chat template would drop its tools", hint)
