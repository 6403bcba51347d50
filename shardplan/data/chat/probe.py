"""Finds out what a chat template reads, keeps and ends a turn with, by rendering probe conversations."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from shardplan.data.chat.messages import Message
from shardplan.data.chat.passages import passages_of
from shardplan.data.chat.rendering import CannotRender, Renderer, Tools, variable_names
from shardplan.data.chat.turns import TurnRenderer, marker, shared_start
from shardplan.schemas.base import NamedValues
from shardplan.schemas.graph.tokenizer import TemplateProbe, Thoughts, TurnEnding

_QUESTION, _ANSWER, _THOUGHT, _NAME, _VALUE, _RESULT, _NEXT, _TOOL_NAME = map(marker, range(8))
_CALL_ID = "call00001"
_USER: Message = {"role": "user", "content": _QUESTION}
_REPLY: Message = {"role": "assistant", "content": _ANSWER}
_THOUGHTFUL_REPLY: Message = _REPLY | {"reasoning": _THOUGHT}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": {"name": _NAME, "arguments": {"key": _VALUE}}}],
}
_TOOL_RESULT: Message = {"role": "tool", "content": _RESULT, "name": _NAME, "tool_call_id": _CALL_ID}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": _TOOL_NAME, "description": "A tool", "parameters": _PARAMETERS}}]
_LAST_TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])[^<>\[\]]*\Z")
_OPEN_TAG = re.compile(r"<([\w:]+)>(\s*)\Z")


@dataclass(frozen=True)
class KnownTokens:
    added: Collection[str]
    stops: Collection[str]
    """The tokens at which the base model stops."""
    eos: str | None

    def within(self, text: str) -> list[re.Match[str]]:
        present = sorted((token for token in self.added if token in text and token.strip()), key=len, reverse=True)
        return list(re.finditer("|".join(map(re.escape, present)), text)) if present else []


@dataclass(frozen=True)
class _Subject:
    """A template, and what is known of it so far."""

    text: str
    variables: Mapping[str, Any]
    probe: TemplateProbe

    def knowing(self, **facts: Any) -> "_Subject":
        return _Subject(self.text, self.variables, TemplateProbe(**self.probe.fields_except(*facts), **facts))

    @property
    def renderer(self) -> TurnRenderer:
        return TurnRenderer(self.text, self.probe, self.variables)

    def render(self, *messages: Message, tools: Tools = None, prompts: bool = False, **options: Any) -> str:
        """Empty if the template raises."""
        renderer = self.renderer
        with suppress(CannotRender):
            return renderer.render([renderer.adapted(each) for each in messages], tools, prompts, **options)
        return ""

    def reply(self, message: Message, tools: Tools = None) -> str:
        renderer = self.renderer
        with suppress(CannotRender):
            prompt = self.render(_USER, tools=tools, prompts=True)
            return renderer.written_after(prompt, [_USER, renderer.adapted(message)], tools)
        return ""


def _content_form(subject: _Subject) -> Literal["text", "parts"]:
    for form in ("text", "parts"):
        rendered = subject.knowing(content=form).render(_USER, _REPLY)
        if _QUESTION in rendered and _ANSWER in rendered:
            return form
    subject.renderer.render([_USER, _REPLY], None)  # raises the template's own error, if it has one
    raise CannotRender("the chat template does not write a user's and an assistant's message")


def _part_separator(subject: _Subject) -> str:
    """What the template puts between text parts. For one that takes only text, servers join them with a newline."""
    parts = [{"type": "text", "text": text} for text in (_QUESTION, _NEXT)]
    with suppress(CannotRender):
        rendered = Renderer(subject.text, subject.variables)([{"role": "user", "content": parts}], prompts=True)
        if found := re.search(rf"{_QUESTION}(\s*){_NEXT}", rendered):
            return found[1]
    return "\n"


def _argument_form(subject: _Subject) -> Literal["object", "text"] | None:
    for form in ("object", "text"):
        rendered = subject.knowing(arguments=form).render(_USER, _CALL, tools=_TOOLS)
        is_python_repr = str({"key": _VALUE}) in rendered
        if _NAME in rendered and _VALUE in rendered and not is_python_repr:
            return form
    return None


def _thinking_switch(subject: _Subject, closing: str) -> NamedValues:
    """An option with which the generation prompt no longer closes an empty thought."""
    if not subject.render(_USER, prompts=True).rstrip().endswith(closing):
        return ()
    names = variable_names(subject.text) - {"messages", "tools", "prompts", "self", "add_generation_prompt"}
    for name in sorted(names, key=lambda name: ("think" not in name, name)):
        for value in (True, False):
            option: dict[str, Any] = {name: value}
            prompt = subject.render(_USER, prompts=True, **option)
            if _QUESTION in prompt and not prompt.rstrip().endswith(closing):
                return ((name, value),)
    return ()


def _thoughts(subject: _Subject) -> Thoughts | None:
    before, _, after = subject.render(_USER, _THOUGHTFUL_REPLY).partition(_THOUGHT)
    opening, closing = _LAST_TAG.search(before), after.partition(_ANSWER)[0]
    if opening and closing.strip():
        switch = _thinking_switch(subject, closing.strip())
        return Thoughts(opening=opening[0], closing=closing, renders_field=True, switch=switch)

    # The template takes no field. It may still open a thought in its generation prompt, or strip one from the content.
    switch = _thinking_switch(subject, "</think>")
    options: dict[str, Any] = dict(switch)
    prompt = subject.render(_USER, prompts=True, **options)
    if _THOUGHT in subject.render(_USER, _THOUGHTFUL_REPLY, **options):
        return _thoughts_when_on(subject, switch)
    beyond_header = prompt[shared_start(prompt, subject.render(_USER, _REPLY, **options)) :]
    if tag := _OPEN_TAG.search(prompt if prompt.rstrip().endswith("<think>") else beyond_header):
        name, space = tag.groups()
    elif "</think>" in subject.text:
        name, space = "think", "\n"
    else:
        return None
    closing = f"{space}</{name}>{space}{space}"
    return Thoughts(opening=f"<{name}>{space}", closing=closing, renders_field=False, switch=switch)


def _thoughts_when_on(subject: _Subject, switch: NamedValues) -> Thoughts | None:
    """For a template that writes the reasoning only with thinking on."""
    if not switch:
        return None
    found = _thoughts(_Subject(subject.text, {**subject.variables, **dict(switch)}, subject.probe))
    return found and Thoughts(**found.fields_except("switch"), switch=switch)


def _ending(as_last: str, before_next: str, tokens: KnownTokens) -> TurnEnding:
    """Both texts start where the assistant's own text ends: in the last turn, and in one that another follows."""
    # Some templates close the whole conversation too. The part that the history repeats is the end of the turn.
    shared = as_last[: shared_start(as_last, before_next)]
    for text in (shared, as_last):
        found = tokens.within(text)
        stops = [each for each in found if each[0] in tokens.stops]
        # The next turn's header may follow, so only the first run of tokens counts.
        closers = list(_first_run(found))
        if stop := next(iter(stops), closers[-1] if closers else None):
            return TurnEnding(written=as_last[stop.start() :], trained=stop[0], stop=stop[0])
    # Nothing ends the turn but the next role's marker.
    following = tokens.within(before_next)
    if following and following[0][0] in tokens.stops and not before_next[: following[0].start()].strip():
        return TurnEnding(written=as_last, trained=before_next[: following[0].end()], stop=following[0][0])
    space = as_last[len(as_last.rstrip()) :]
    return TurnEnding(written=space, trained=tokens.eos or "", stop=tokens.eos or "")


def _first_run(found: Sequence[re.Match[str]]) -> Iterator[re.Match[str]]:
    """The first token, and those that directly follow it."""
    end = None
    for each in found:
        if end is not None and each.start() != end:
            return
        end = each.end()
        yield each


def _text_ending(subject: _Subject, tokens: KnownTokens) -> TurnEnding:
    as_last = subject.render(_USER, _REPLY).rpartition(_ANSWER)[2]
    continued = subject.render(_USER, _REPLY, _USER | {"content": _NEXT}, prompts=True)
    return _ending(as_last, continued.partition(_ANSWER)[2].partition(_NEXT)[0], tokens)


def _call_ending(subject: _Subject, tokens: KnownTokens, text_ending: TurnEnding) -> TurnEnding:
    """After its arguments, a call has closing marks of its own, which may be tokens and are not the end of the turn."""
    as_last = subject.render(_USER, _CALL, tools=_TOOLS).rpartition(_VALUE)[2]
    continued = subject.render(_USER, _CALL, _TOOL_RESULT, tools=_TOOLS, prompts=True)
    before_next = continued.partition(_VALUE)[2].partition(_RESULT)[0]
    found = tokens.within(as_last)
    stops = [each for each in found if each[0] in tokens.stops or each[0] == text_ending.stop]
    if stops:
        return TurnEnding(written=as_last[stops[0].start() :], trained=stops[0][0], stop=stops[0][0])
    ends_with_token = bool(found) and not as_last[found[-1].end() :].strip()
    if ends_with_token and text_ending.stop in text_ending.written:
        return TurnEnding(written=as_last[found[-1].start() :], trained=found[-1][0], stop=found[-1][0])
    space = as_last[len(as_last.rstrip()) :]
    return _ending(space, before_next.removeprefix(as_last.rstrip()), tokens)


def _rewrites_history(subject: _Subject) -> bool:
    renderer = subject.renderer
    for first in (_REPLY, _THOUGHTFUL_REPLY, _CALL, _CALL | {"reasoning": _THOUGHT}):
        is_call = "tool_calls" in first
        messages = (_USER, first, *([_TOOL_RESULT, _REPLY] if is_call else []), _USER, _REPLY)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        with suppress(CannotRender):
            if (
                len(passages_of(renderer, list(map(renderer.adapted, messages)), turns, _TOOLS if is_call else None))
                > 1
            ):
                return True
    return False


def probe_template(text: str, variables: Mapping[str, Any], tokens: KnownTokens) -> TemplateProbe:
    """Raises `CannotRender` if the template renders no conversation."""
    subject = _Subject(text, variables, TemplateProbe())
    subject = subject.knowing(content=_content_form(subject), part_separator=_part_separator(subject))
    subject = subject.knowing(arguments=_argument_form(subject))
    thoughts = _thoughts(subject)
    text_ending = _text_ending(subject, tokens)
    call_ending = _call_ending(subject, tokens, text_ending) if subject.probe.arguments else text_ending

    labelled = text_ending.trained + call_ending.trained + (thoughts.closing if thoughts else "")
    for message, ending in ((_REPLY, text_ending), (_THOUGHTFUL_REPLY, text_ending), (_CALL, call_ending)):
        labelled += subject.reply(message, _TOOLS if message is _CALL else None).removesuffix(ending.written)
    subject = subject.knowing(
        writes_tools=_TOOL_NAME in subject.render(_USER, tools=_TOOLS, prompts=True),
        writes_date="strftime_now" in variable_names(text),
        thoughts=thoughts,
        text_ending=text_ending,
        call_ending=call_ending,
        labelled_tokens=tuple(dict.fromkeys(each[0] for each in tokens.within(labelled))),
    )
    return subject.knowing(rewrites_history=_rewrites_history(subject)).probe
