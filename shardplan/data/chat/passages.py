"""Joins a conversation's turns into as few passages as its template allows. Each passage becomes an example."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from shardplan.data.chat.messages import Message
from shardplan.data.chat.rendering import CannotRender, Tools
from shardplan.data.chat.turns import Turn, TurnRenderer

# Each turn's prompt is as long as the conversation so far. Past this many turns, short excerpts are cheaper.
_MOST_TURNS_RENDERED_WHOLE = 12


class Exchange(NamedTuple):
    """What one turn adds to its passage."""

    context: str
    reply: str
    at: int
    """The index of the assistant's message."""


Passage = list[Exchange]


def text_of(passage: Passage) -> str:
    return "".join(each.context + each.reply for each in passage)


def _continuation(earlier: Turn, later: Turn) -> str | None:
    """What comes between two turns. None if the template rewrote the earlier one, or its prompt."""
    text = earlier.prompt + earlier.reply
    return later.prompt[len(text) :] if later.prompt.startswith(text) else None


def _turn_by_turn(
    renderer: TurnRenderer, messages: Sequence[Message], labelled: Sequence[int], tools: Tools
) -> list[Passage]:
    passages: list[Passage] = []
    earlier = None
    for index in labelled:
        turn = renderer.last_turn(messages[: index + 1], tools)
        if earlier is None or (context := _continuation(earlier, turn)) is None:
            passages.append([Exchange(turn.prompt, turn.reply, index)])
        else:
            passages[-1].append(Exchange(context, turn.reply, index))
        earlier = turn
    return passages


def _predicted_exchange(
    renderer: TurnRenderer, opening: Sequence[Message], stretch: Sequence[Message], index: int, tools: Tools
) -> Exchange | None:
    """How the last message of `stretch` continues its first, as if that came straight after the opening."""
    with suppress(CannotRender):
        earlier = renderer.last_turn([*opening, stretch[0]], tools)
        later = renderer.last_turn([*opening, *stretch], tools)
        if (context := _continuation(earlier, later)) is not None:
            return Exchange(context, later.reply, index)
    return None


def _predicted_passages(
    renderer: TurnRenderer, messages: Sequence[Message], labelled: Sequence[int], tools: Tools
) -> Iterator[Passage]:
    first_reply = next(index for index, message in enumerate(messages) if index and message["role"] == "assistant")
    passage: Passage = []
    for index in labelled:
        exchange = None
        if passage:
            stretch = messages[passage[-1].at : index + 1]
            exchange = _predicted_exchange(renderer, messages[:first_reply], stretch, index, tools)
        if exchange is None:
            if passage:
                yield passage
            passage = [Exchange(*renderer.last_turn(messages[: index + 1], tools), index)]
        else:
            passage.append(exchange)
    yield passage


def _is_true(renderer: TurnRenderer, passage: Passage, messages: Sequence[Message], tools: Tools) -> bool:
    """Whether the whole rendering of the passage's last turn holds all of it."""
    if len(passage) == 1:
        return True
    last = renderer.last_turn(messages[: passage[-1].at + 1], tools)
    return last.reply == passage[-1].reply and last.prompt + last.reply == text_of(passage)


def _can_open(renderer: TurnRenderer, message: Message, tools: Tools) -> bool:
    """Whether the template can prompt for a turn with nothing before it. If not, no served model meets one."""
    with suppress(CannotRender):
        return renderer.render([message], tools).startswith(renderer.render([], tools, prompts=True))
    return False


def passages_of(
    renderer: TurnRenderer, messages: Sequence[Message], labelled: Sequence[int], tools: Tools
) -> list[Passage]:
    if labelled and labelled[0] == 0 and not _can_open(renderer, messages[0], tools):
        labelled = labelled[1:]
    if len(labelled) <= _MOST_TURNS_RENDERED_WHOLE:
        return _turn_by_turn(renderer, messages, labelled, tools)
    passages = []
    for passage in _predicted_passages(renderer, messages, labelled, tools):
        if _is_true(renderer, passage, messages, tools):
            passages.append(passage)
        else:
            passages += _turn_by_turn(renderer, messages, [each.at for each in passage], tools)
    return passages
