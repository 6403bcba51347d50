"""A conversation as examples."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import cached_property

from shardplan.data.chat.builtin import ALPACA
from shardplan.data.chat.coverage import require_covered, shape_of
from shardplan.data.chat.messages import Chat
from shardplan.data.chat.passages import Passage, passages_of
from shardplan.data.chat.probe import KnownTokens, probe_template
from shardplan.data.chat.rendering import CannotRender, template_variables
from shardplan.data.chat.turns import TurnRenderer
from shardplan.data.examples import IGNORED, Example
from shardplan.data.rows import bad_data
from shardplan.data.vocabulary import Vocabulary, tail_of
from shardplan.files.tokenizer_files import no_end_token
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.tokenizer import PlannedTokenizer

_MOST_SHAPES_KEPT = 10_000


class ChatRenderer:
    """Renders conversations with the plan's templates. It needs no vocabulary."""

    def __init__(self, tokenizer: PlannedTokenizer) -> None:
        self._tokenizer = tokenizer
        self._variables = template_variables(tokenizer.special_tokens, tokenizer.template_options, tokenizer.date)
        self._templates = {each.name: each for each in tokenizer.templates}
        self._renderers = {
            each.name: TurnRenderer(each.text, each.probe, self._variables)
            for each in tokenizer.templates
            if each.probe
        }
        self._covered: set[Hashable] = set()

    @cached_property
    def _alpaca(self) -> TurnRenderer:
        eos = [str(text) for name, text in self._tokenizer.special_tokens if name == "eos_token"]
        if not eos:
            raise no_end_token()
        probe = probe_template(ALPACA.text, self._variables, KnownTokens(eos, eos, eos[0]))
        return TurnRenderer(ALPACA.text, probe, self._variables)

    def _renderer_for(self, chat: Chat, place: str) -> TurnRenderer:
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        if name in self._renderers:
            return self._renderers[name]
        if name not in self._templates and chat.is_instruction:
            return self._alpaca
        problem = self._templates[name].problem if name in self._templates else "the tokenizer has no chat template"
        hint = "set tokenizer: {chat_template: chatml}, or use an instruct model"
        raise ShardplanError(codes.NO_TOKENIZER.at("model.source", f"{place} has messages, and {problem}", hint))

    def passages(self, chat: Chat, place: str) -> list[Passage]:
        renderer = self._renderer_for(chat, place)
        messages = [renderer.adapted(each) for each in chat.messages]
        try:
            if (shape := shape_of(messages, chat.labelled, chat.tools)) not in self._covered:
                require_covered(renderer, messages, chat.labelled, chat.tools)
                if len(self._covered) < _MOST_SHAPES_KEPT:
                    self._covered.add(shape)
            return passages_of(renderer, messages, chat.labelled, chat.tools)
        except CannotRender as problem:
            raise bad_data(f"{place}: {problem}", problem.hint) from None

    def whole(self, chat: Chat, place: str) -> str:
        """The conversation rendered in one piece, or nothing if the template refuses that."""
        renderer = self._renderer_for(chat, place)
        with suppress(CannotRender):
            return renderer.render([renderer.adapted(each) for each in chat.messages], chat.tools)
        return ""


def encode_passage(passage: Passage, vocabulary: Vocabulary) -> Iterator[Example]:
    """A server tokenises the prompt before there is a reply, so no token spans the two.

    If a later prompt would join them into one token, it starts a new example.
    """
    # Each text is tokenised after the end of the one before it, whose own tokens are then left out.
    texts = [text for each in passage for text in (each.context, each.reply)]
    tails = ["", *map(tail_of, texts[:-1])]
    encoded = vocabulary.encode([tail + text for tail, text in zip(tails, texts, strict=True)], False)
    ids: list[int] = []
    labels: list[int] = []
    is_joined = False
    for at, (tail, text, with_tail) in enumerate(zip(tails, texts, encoded, strict=True)):
        lead = vocabulary.encode_short(tail)
        is_apart = with_tail[: len(lead)] == lead
        if at % 2:
            reply = with_tail[len(lead) :] if is_apart else vocabulary.encode_continuation(text)
            ids += reply
            labels += reply
            is_joined = not is_apart
        elif is_joined or not is_apart:
            yield Example(ids, labels)
            (ids,) = vocabulary.encode(["".join(texts[: at + 1])], False)
            labels = [IGNORED] * len(ids)
        else:
            ids += with_tail[len(lead) :]
            labels += [IGNORED] * (len(ids) - len(labels))
    yield Example(ids, labels)
