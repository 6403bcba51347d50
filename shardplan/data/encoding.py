"""Turns a row of any form into examples, before their length is limited."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, assert_never

from shardplan.data.chat.messages import Chat
from shardplan.data.examples import IGNORED, Example
from shardplan.data.forms import Form, Ids, PlainText, Texts
from shardplan.data.rows import bad_data
from shardplan.data.settings import EncodingSettings
from shardplan.data.snapshot import snapshot_of
from shardplan.data.vocabulary import Vocabulary
from shardplan.files.tokenizer_files import no_end_token, no_tokenizer
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.tokenizer import PlannedTokenizer
from shardplan.schemas.objectives import Scoring

if TYPE_CHECKING:  # `check` waits for Jinja only if there are conversations
    from shardplan.data.chat.encoder import ChatRenderer

_SURROGATE = re.compile(r"\\ud[89a-f]")  # as `repr` writes one


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    if second[: len(first)] == first:
        return len(first)
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, len(second))


class Encoder:
    """Loads the vocabulary when a row first needs it. Rows of token ids need none."""

    def __init__(self, settings: EncodingSettings) -> None:
        self.settings = settings

    @property
    def _tokenizer(self) -> PlannedTokenizer:
        if self.settings.tokenizer is None:
            snapshot_of(self.settings.files, self.settings.files.digest)  # raises with the cause, if it does not load
            raise no_tokenizer("the plan was compiled without it")
        return self.settings.tokenizer

    @cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer, files = self._tokenizer, self.settings.files
        vocabulary = Vocabulary(snapshot_of(files, tokenizer.digest), files, tokenizer.new_tokens)
        for token in tokenizer.new_tokens:
            if vocabulary.id_of(token.text) != token.id:
                message = (
                    f"the tokenizer gives {token.text} the id {vocabulary.id_of(token.text)}, and the plan {token.id}"
                )
                hint = "compile the plan on a machine that has the tokenizer's files"
                raise ShardplanError(codes.PLAN_MISMATCH.at("tokenizer.add_tokens", message, hint))
        return vocabulary

    @cached_property
    def chat_renderer(self) -> "ChatRenderer":
        from shardplan.data.chat.encoder import ChatRenderer

        return ChatRenderer(self._tokenizer)

    @cached_property
    def _own_specials(self) -> list[int]:
        """What the tokenizer itself puts around every text."""
        return self.vocabulary.encode([""], True)[0]

    @property
    def _adds_bos(self) -> bool:
        return self._own_specials[:1] == [self._tokenizer.bos_id]

    def _encoded(self, *texts: str) -> list[list[int]]:
        """With the tokenizer's own special tokens, but with one BOS even if the text starts with it."""
        twice = [self._tokenizer.bos_id] * 2
        found = self.vocabulary.encode(list(texts), True)
        return [ids[1:] if ids[:2] == twice and self._adds_bos else ids for ids in found]

    def _without_own_end(self, ids: list[int]) -> list[int]:
        return ids[: len(ids) - len(self._own_specials[self._adds_bos :])]

    def _ended(self, ids: list[int], unlabelled: int) -> Example:
        eos = self._tokenizer.eos_id
        # At inference, a classifier gets text as the tokenizer encodes it, with no end token added.
        if not isinstance(self.settings.objective, Scoring):
            if eos is None:
                raise no_end_token()
            own_end = self._own_specials[self._adds_bos :][-1:]
            if own_end and ids[-1:] == own_end and (own_end == [eos] or self.settings.sets_eos):
                ids.pop()
                unlabelled = min(unlabelled, len(ids))
            if not (len(ids) > unlabelled and ids[-1] == eos):
                ids.append(eos)
            if self.settings.sets_eos and eos not in self._tokenizer.base_stop_ids:
                ids += self._base_stop
        return Example(ids, [IGNORED] * unlabelled + ids[unlabelled:])

    @cached_property
    def _base_stop(self) -> list[int]:
        """peft and the serving engines stop an adapter where they stop its base model, whatever its folder says."""
        tokenizer = self._tokenizer
        if not self.settings.has_adapter or self.settings.is_scored:
            return []
        return [each for each in tokenizer.base_stop_ids if each in tokenizer.labelled_ids][:1]

    def as_asked(self, chat: Chat) -> Chat:
        """With the system prompt and the labelled turns that the `data` section asks for."""
        settings = self.settings
        if settings.drop_system and chat.has_system:
            chat = chat.without_system()
        if settings.system_prompt and not chat.has_system:
            chat = chat.with_system(settings.system_prompt)
        return replace(chat, labelled=chat.labelled[-1:]) if settings.train_on == "last_answer" else chat

    def _labels_all(self, form: Form) -> bool:
        if self.settings.train_on == "all_but_prompts":
            return isinstance(form, Chat) and not form.has_prompt
        return self.settings.train_on == "all" and isinstance(form, Texts | Chat)

    def _conversation(self, chat: Chat, place: str) -> list[Example]:
        from shardplan.data.chat.encoder import encode_passage

        passages = self.chat_renderer.passages(chat, place)
        examples = [example for passage in passages for example in encode_passage(passage, self.vocabulary)]
        for index, example in enumerate(examples):
            if self._base_stop and example.input_ids[-1] not in self._tokenizer.base_stop_ids:
                examples[index] = Example([*example.input_ids, *self._base_stop], [*example.labels, *self._base_stop])
        if self.settings.is_scored or self.settings.as_in_format_1 or (examples and self._labels_all(chat)):
            return self._in_one_piece(chat, place, examples)
        return examples

    def _in_one_piece(self, chat: Chat, place: str, examples: list[Example]) -> list[Example]:
        """A score is for the whole conversation. `train_on: all` and format 1 also keep what follows the last stop."""
        (ids,) = self.vocabulary.encode([self.chat_renderer.whole(chat, place)], False)
        labels = [IGNORED] * len(ids)
        if self.settings.is_scored:
            # Format 1's labels are part of its digest, though a score takes their place.
            examples = examples[:1]
        if len(examples) == 1 and ids[: len(examples[0].input_ids)] == examples[0].input_ids:
            labels[: len(examples[0].labels)] = examples[0].labels
        elif examples and not self.settings.is_scored:
            return examples
        return [Example(ids, labels)]

    def _examples(self, form: Form, place: str) -> list[Example]:
        match form:
            case Ids():
                return [Example(form.input_ids, form.labels)]
            case PlainText():
                (ids,) = self._encoded(form.text)
                return [Example(ids, ids) if form.continues else self._ended(ids, int(self._adds_bos))]
            case Texts(are_apart=True):
                prompt, completion = map(self._without_own_end, self._encoded(form.prompt, form.completion))
                return [self._ended(prompt + completion[self._adds_bos :], len(prompt))]
            case Texts():
                # They are tokenised as one text. A token that straddles them belongs to the completion.
                prompt, ids = self._encoded(form.prompt, form.prompt + form.completion)
                return [self._ended(ids, _common_length(prompt, ids))]
            case Chat():
                return self._conversation(self.as_asked(form), place)
            case _:
                assert_never(form)

    def encode(self, form: Form, place: str) -> list[Example]:
        try:
            examples = self._examples(form, place)
        except (TypeError, UnicodeEncodeError):
            if not _SURROGATE.search(repr(form)):
                raise
            raise bad_data(f"{place} holds half of a surrogate pair", "remove the broken character") from None
        vocab_size = self.settings.vocab_size
        for example in examples:
            if not example.input_ids:
                raise bad_data(f"{place} has no tokens", "remove the row")
            ids = [*form.input_ids, *set(form.labels) - {IGNORED}] if isinstance(form, Ids) else example.input_ids
            if min(ids) < 0 or max(ids) >= vocab_size:
                outside = next(token for token in ids if not 0 <= token < vocab_size)
                message = f"{place}: token {outside} is outside the model's vocabulary of {vocab_size}"
                if isinstance(form, Ids):
                    raise bad_data(message, "tokenise with this model's tokenizer")
                raise bad_data(
                    message, f"list {self.vocabulary.decode([outside])} in tokenizer.add_tokens, which grows the model"
                )
        if self._labels_all(form):
            return [Example(each.input_ids, each.input_ids) for each in examples]
        return examples
