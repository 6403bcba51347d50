"""Text to token ids and back."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from shardplan.data.snapshot import Snapshot
from shardplan.files.tokenizer_files import TokenizerFiles
from shardplan.schemas.graph.tokenizer import Token

# A private-use character, which no vocabulary merges with the text after it.
_LEAD = "\uf8ff"
_LONGEST_TAIL = 64


class _Backend(Protocol):
    def encode(self, texts: list[str], special_tokens: bool) -> list[list[int]]: ...
    def decode(self, ids: Sequence[int]) -> str: ...
    def id_of(self, token: str) -> int | None: ...


class _RustBackend:
    def __init__(self, serialized: str, new_tokens: Sequence[Token]) -> None:
        from tokenizers import AddedToken, Tokenizer

        self._tokenizer = Tokenizer.from_str(serialized)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.add_tokens(
            [AddedToken(each.text, special=each.special, normalized=False) for each in new_tokens]
        )

    def encode(self, texts: list[str], special_tokens: bool) -> list[list[int]]:
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=special_tokens)]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found


class _TransformersBackend:
    def __init__(self, files: TokenizerFiles, new_tokens: Sequence[Token]) -> None:
        self._tokenizer = files.load(new_tokens)

    def encode(self, texts: list[str], special_tokens: bool) -> list[list[int]]:
        ids: list[list[int]] = self._tokenizer(texts, add_special_tokens=special_tokens, verbose=False)["input_ids"]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids)))

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.get_vocab().get(token)


def tail_of(context: str) -> str:
    """As much of a text's end as can change how the next text is tokenised. It starts at a marker, if there is one."""
    tail = context[-_LONGEST_TAIL:]
    return tail[max(tail.rfind("<"), tail.rfind("["), 0) :]


class Vocabulary:
    def __init__(self, snapshot: Snapshot, files: TokenizerFiles, new_tokens: Sequence[Token] = ()) -> None:
        backend: _Backend
        if snapshot.backend is None:
            backend = _TransformersBackend(files, new_tokens)
        else:
            backend = _RustBackend(snapshot.backend, new_tokens)
        self.encode, self.decode, self.id_of = backend.encode, backend.decode, backend.id_of
        self.encode_short = lru_cache(maxsize=1024)(lambda text: backend.encode([text], False)[0])

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts at the start of a text."""
        lead = self.encode_short(_LEAD)
        (alone,) = self.encode([text], False)
        (led,) = self.encode([_LEAD + text], False)
        is_same_text = self.decode(lead + alone) == self.decode(led)
        return alone if is_same_text or led[: len(lead)] != lead else led[len(lead) :]
