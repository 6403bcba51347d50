"""The rule for chat, applied turn by turn with transformers' own renderer and tokenizer, as an oracle.

`tools/templates.py` holds any folder of templates against it.
"""

import copy
import json
from datetime import datetime
from itertools import groupby
from unittest.mock import patch

from shardplan import ShardplanError, load_plan
from tests.data.projects import assistant, call, chat, result, schema, system, user

_TOOLS = [schema("tide", "port")]
_CALL = call("tide", {"port": "Dover"})


def _exchanges(count, **fields):
    return [
        message
        for n in range(count)
        for message in (user(f"question {n}"), assistant(f"answer {n}.", **{k: f"{v} {n}." for k, v in fields.items()}))
    ]


def _tool_loop(count, **fields):
    calls = [assistant("", tool_calls=[call("tide", {"port": f"port {n}."})], **fields) for n in range(count)]
    return [message for n, each in enumerate(calls) for message in (each, result(f"level {n}."))]


CONVERSATIONS = {
    "plain": chat(*_exchanges(1)),
    "system": chat(system("Be brief."), *_exchanges(2)),
    "multi-turn": chat(*_exchanges(3)),
    "long": chat(*_exchanges(15)),
    "reasoning": chat(*_exchanges(3, reasoning_content="thought")),
    "long reasoning": chat(*_exchanges(14, reasoning_content="thought")),
    "inline reasoning": chat(user("q"), assistant("<think>\nfirst idea\n</think>\n\nOak."), *_exchanges(1)),
    "tools": chat(user("Tide?"), *_tool_loop(1), assistant("At noon."), *_exchanges(1), tools=_TOOLS),
    "tool loop": chat(user("Tides?"), *_tool_loop(14), assistant("At noon."), tools=_TOOLS),
    "thoughtful tools": chat(
        user("Tide?"),
        *_tool_loop(2, reasoning_content="look"),
        assistant("Noon.", reasoning_content="so"),
        tools=_TOOLS,
    ),
    "two calls": chat(user("Tide?"), assistant("", tool_calls=[_CALL, call("tide", {"port": "Hull"})]), tools=_TOOLS),
}


def _renderings(tokenizer, messages, tools, date, **options):
    """In each form in which a server may hand the messages over, if the template takes that form."""
    for in_parts in (False, True):
        for as_text in (False, True):
            given = copy.deepcopy(messages)
            for message in given:
                if "reasoning_content" in message:
                    message["thinking"] = message["reasoning_content"]
                if in_parts:
                    message["content"] = [{"type": "text", "text": message["content"]}]
                for each in message.get("tool_calls", ()) if as_text else ():
                    each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
            try:
                with patch("transformers.utils.chat_template_utils.datetime", now=lambda: date):
                    text = tokenizer.apply_chat_template(given, tools=tools, tokenize=False, **options)
            except Exception:
                continue
            question = next(each["content"] for each in messages if each["role"] == "user")
            if question in text and "'text'" not in text and "{'port'" not in text:
                yield text
                return


def _with_thought_in_field(message):
    thought, mark, answer = message["content"].removeprefix("<think>").partition("</think>")
    return message | {"content": answer.strip(), "reasoning_content": thought.strip()} if mark else message


def _written(message):
    """Each piece of text that a message holds."""
    pieces = message["content"].replace("<think>", "").split("</think>")
    pieces += [message.get("reasoning_content", "")]
    pieces += [each["function"]["arguments"]["port"] for each in message.get("tool_calls", ())]
    return [each.strip() for each in pieces if each.strip()]


def _labelled_runs(example):
    start = 0
    for is_labelled, run in groupby(label != -100 for label in example.labels):
        end = start + len(list(run))
        if is_labelled:
            assert example.labels[start:end] == example.input_ids[start:end]
            yield example.input_ids[:start], example.input_ids[start:end]
        start = end


def _loses_something(render, messages):
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt, whole = render(messages[:index], add_generation_prompt=True), render(messages[: index + 1])
            if not (prompt and whole):
                return True
            is_closed = prompt.rstrip().endswith("</think>") and (
                "reasoning_content" in message or "</think>" in message["content"]
            )
            needed = [messages[0], *([messages[index - 1]] if messages[index - 1]["role"] != "assistant" else [])]
            needed = [each for each in needed if each["role"] != "user" or each is messages[index - 1]]
            if is_closed or not all(each in whole for each in _written(message)):
                return True
            if not all(piece in prompt for each in needed for piece in _written(each)):
                return True
    return False


def held_against_the_rule(project, row):
    """Asserts that the row's examples are those of the rule. Returns how many there are, or 0 for a right refusal."""
    tokenizer, messages = project.tokenizer, row["messages"]
    data = {"max_length": 2**16}
    planned = load_plan(project.spec([row], data)).tokenizer
    date = datetime.fromisoformat(planned.date or "2000-01-01")

    def render(some, **options):
        return next(_renderings(tokenizer, some, row.get("tools"), date, **options), "")

    # Rows mark reasoning with <think>. A template that has other marks gets it in the field.
    thoughtful = render(_exchanges(1, reasoning_content="thought"))
    if "thought 0." in thoughtful and "</think>" not in thoughtful:
        messages = list(map(_with_thought_in_field, messages))
    try:
        examples = project.preview(data=data).examples
    except ShardplanError as error:
        assert _loses_something(render, messages), error
        return 0
    runs = [run for example in examples for run in _labelled_runs(example)]
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(runs) == len(turns)
    expected_count, so_far = 0, None
    for index, (context, reply) in zip(turns, runs, strict=True):
        message, options = messages[index], {}
        prompt = render(messages[:index], add_generation_prompt=True)
        if ("reasoning_content" in message or "</think>" in message["content"]) and prompt.rstrip().endswith(
            "</think>"
        ):
            options = {"enable_thinking": True, "ponder": True}
            prompt = render(messages[:index], add_generation_prompt=True, **options)
            assert not prompt.rstrip().endswith("</think>")
        assert context == tokenizer.encode(prompt, add_special_tokens=False)
        assert reply[-1] in planned.stop_ids and not set(reply[:-1]) & set(planned.stop_ids)
        text, whole = tokenizer.decode(reply[:-1]), render(messages[: index + 1], **options)
        assert all(piece in text for piece in _written(message))
        if whole.startswith(prompt) and all(piece in whole[len(prompt) :] for piece in _written(message)):
            rest = whole[len(prompt) :]
            assert rest.startswith(text + tokenizer.decode(reply[-1:])) or rest.rstrip() == text
        expected_count += so_far is None or context[: len(so_far)] != so_far
        so_far = context + reply
    assert len(examples) == expected_count
    return len(examples)
