"""The rule for chat: each assistant turn is trained as the served model will meet it.

That is the template's rendering of the turns before it, with the generation prompt, then everything that the assistant
wrote, then a token that stops generation.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardplan.data.chat.messages import Message, from_json_text
from shardplan.data.chat.rendering import CannotRender, Renderer, Tools
from shardplan.schemas.graph.tokenizer import TemplateProbe, Thoughts

_USUAL_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")


class Turn(NamedTuple):
    prompt: str
    reply: str


def marker(number: int) -> str:
    """Text to look for in a rendering. No escaping, trimming or change of case alters it."""
    return f"7304{number:07}0437"


_LAST_CONTENT, _START, _END = map(marker, range(9_999_997, 10_000_000))


def shared_start(first: str, second: str) -> int:
    """The length of the common prefix, which never ends inside a tag such as `<think>`."""
    length = len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)
    unfinished = _UNFINISHED_TAG.search(first, max(length - 64, 0), length)
    return unfinished.start() if unfinished else length


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _with_arguments_as(form: str | None, call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if form != "text":
        arguments = from_json_text(arguments)
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


class TurnRenderer:
    def __init__(self, text: str, probe: TemplateProbe, variables: Mapping[str, Any]) -> None:
        self.probe = probe
        self._render = Renderer(text, variables)
        self._knows_developer = "developer" in text

    def adapted(self, message: Message) -> Message:
        """The message in the form that this template reads, but with its content as text."""
        probe = self.probe
        message = dict(message)
        if not isinstance(message["content"], str):
            message["content"] = probe.part_separator.join(message["content"])
        if message["role"] == "assistant" and probe.thoughts:
            _read_thought(message, probe.thoughts)
        if message["role"] == "developer" and not self._knows_developer:
            message["role"] = "system"
        if "reasoning" in message:
            message["reasoning_content"] = message["thinking"] = message["reasoning"]
        if "tool_calls" in message:
            message["tool_calls"] = [_with_arguments_as(probe.arguments, call) for call in message["tool_calls"]]
        return message

    def render(self, messages: Sequence[Message], tools: Tools, prompts: bool = False, **options: Any) -> str:
        if self.probe.content == "parts":
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return self._render(messages, tools, prompts, **options)

    def written_after(self, prompt: str, messages: Sequence[Message], tools: Tools, **options: Any) -> str:
        """What the template writes for the last message, given the `prompt` for the ones before it."""
        whole = self.render(messages, tools, **options)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template rewrote the history, or its generation prompt holds more than a turn's header. Compare only what
        # comes after the previous message.
        if len(messages) > 1:
            marked = [*messages[:-2], messages[-2] | {"content": _LAST_CONTENT}]
            prompt = self.render(marked, tools, True, **options).rpartition(_LAST_CONTENT)[2]
            whole = self.render([*marked, messages[-1]], tools, **options).rpartition(_LAST_CONTENT)[2]
        return whole[len(prompt) if whole.startswith(prompt) else shared_start(prompt, whole) :]

    def _with_thought(
        self, thoughts: Thoughts, messages: Sequence[Message], tools: Tools, inline: str, answer: str
    ) -> Turn:
        """A turn that has reasoning: in a field of its own, or as the start `inline` of its content."""
        opening, closing = thoughts.opening.strip(), thoughts.closing.strip()
        options: dict[str, Any] = dict(thoughts.switch)
        *before, message = messages
        prompt = self.render(before, tools, True, **options)
        if prompt.rstrip().endswith(closing):
            hint = "remove the reasoning from the rows, or set a tokenizer.chat_template that can think"
            raise CannotRender("the chat template always closes the thought, so the reasoning would be lost", hint)

        reply = self.written_after(prompt, messages, tools, **options)
        inline_text = _squeezed(inline).removeprefix(opening).removesuffix(closing)
        keeps_inline = inline_text in _squeezed(reply.rpartition(closing)[0])
        if keeps_inline and (thoughts.renders_field or "reasoning" not in message):
            return Turn(prompt, reply)

        # The template strips the reasoning, so it goes back in front of the rest.
        thought = inline
        if "reasoning" in message:
            thought = thoughts.opening + message["reasoning"].strip("\n") + thoughts.closing + inline
        if prompt.rstrip().endswith(opening):
            thought = thought.lstrip().removeprefix(opening)
            thought = thought.lstrip("\n") if prompt.endswith("\n") else thought
        bare = {
            key: field for key, field in message.items() if key not in ("reasoning", "reasoning_content", "thinking")
        }
        rest = self.written_after(prompt, [*before, bare | {"content": answer}], tools, **options)
        empty_thought = rf"\A\s*({re.escape(opening)})?\s*{re.escape(closing)}\s*"
        return Turn(prompt, thought + re.sub(empty_thought, "", rest))

    def _require_answer(self, turn: Turn, answer: str, messages: Sequence[Message], tools: Tools) -> None:
        """A template may escape or respace the text. It must not cut it."""
        if answer.strip() in turn.reply or _squeezed(answer) in _squeezed(turn.reply):
            return
        marked = self.render([*messages[:-1], messages[-1] | {"content": _START + answer + _END}], tools)
        if _START not in marked or _END not in marked:
            raise CannotRender("the chat template would drop text that the assistant wrote")

    def _ended(self, reply: str, has_calls: bool) -> str:
        ending = self.probe.call_ending if has_calls else self.probe.text_ending
        if not ending.stop:
            raise CannotRender("no token ends a turn, so the model could not learn to stop", "set tokenizer.eos_token")
        body = reply.removesuffix(ending.written) if reply.endswith(ending.written) else reply.rstrip()
        return body if body.endswith(ending.stop) else body + ending.trained

    def last_turn(self, messages: Sequence[Message], tools: Tools) -> Turn:
        """The prompt and the reply of the last message, which is the assistant's."""
        message, thoughts = messages[-1], self.probe.thoughts
        inline, answer = _split_thought(message["content"], thoughts)
        if thoughts and answer.lstrip().startswith(("<think>", thoughts.opening.strip())):
            raise CannotRender("a thought is opened and never closed", "close it, or remove the row if it was cut off")
        if thoughts and (inline or "reasoning" in message):
            turn = self._with_thought(thoughts, messages, tools, inline, answer)
        else:
            prompt = self.render(messages[:-1], tools, True)
            reply = self.written_after(prompt, messages, tools)
            is_open = thoughts and prompt.rstrip().endswith(thoughts.opening.strip())
            if thoughts and is_open and thoughts.closing.strip() not in reply:
                # Or a server would take the answer for a thought.
                reply = thoughts.closing + reply.lstrip()
            turn = Turn(prompt, reply)
        self._require_answer(turn, answer, messages, tools)
        return Turn(turn.prompt, self._ended(turn.reply, "tool_calls" in message))


def _split_thought(content: str, thoughts: Thoughts | None) -> tuple[str, str]:
    """The reasoning that starts the content, as written and with its tags, and the answer. Blank reasoning is none."""
    if thoughts is None or (closing := thoughts.closing.strip()) not in content:
        return "", content
    thought, _, rest = content.rpartition(closing)
    answer = rest.lstrip()
    is_blank = not thought.strip().removeprefix(thoughts.opening.strip()).strip()
    return "" if is_blank else content[: len(content) - len(answer)], answer


def _read_thought(message: Message, thoughts: Thoughts) -> None:
    """Rows mark reasoning with `<think>`. For a template with other marks, it moves into the field."""
    has_other_marks = thoughts.renders_field and thoughts.closing.strip() != "</think>"
    if has_other_marks and "reasoning" not in message and (thought := _USUAL_THOUGHT.match(message["content"])):
        message["content"] = message["content"][thought.end() :]
        if thought[1].strip():
            message["reasoning"] = thought[1].strip("\n")
