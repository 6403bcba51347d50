"""A tokenizer's files, and loading them with transformers."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from shardplan.files.model_files import (
    GENERATION_CONFIG,
    NAMED_TEMPLATES,
    TOKENIZER_FILES,
    fetch_files,
    files_in,
    load_config,
)
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError, in_brief
from shardplan.schemas.graph.sources import Source
from shardplan.schemas.graph.tokenizer import Token
from shardplan.schemas.plan import Plan

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_HINT = "fetch its files again, set tokenizer.source, or give rows as input_ids"


def no_tokenizer(problem: str) -> ShardplanError:
    return ShardplanError(codes.NO_TOKENIZER.at("model.source", f"the tokenizer cannot be loaded: {problem}", _HINT))


@dataclass(frozen=True)
class TokenizerFiles:
    source: Source
    base: Path
    """Where a relative source starts."""
    config: str | None
    """The model's config.json, which may choose the tokenizer's class. None: the one beside the tokenizer, if any."""
    remote_code: bool

    @classmethod
    def of(cls, plan: Plan, plan_folder: Path) -> "TokenizerFiles":
        model = plan.model
        if plan.tokenizer and plan.tokenizer.source:
            return cls(plan.tokenizer.source, plan_folder, None, model.remote_code)
        return cls(model.source, plan_folder, model.config, model.remote_code)

    @property
    def _patterns(self) -> tuple[str, ...]:
        return (*TOKENIZER_FILES, NAMED_TEMPLATES, *(["*.py"] if self.remote_code else []))

    @cached_property
    def folder(self) -> Path:
        """Downloads the files of a hub model."""
        return fetch_files(self.source, self.base, (*self._patterns, GENERATION_CONFIG, "config.json"))

    @cached_property
    def paths(self) -> list[Path]:
        return files_in(self.folder, self._patterns)

    @property
    def exist(self) -> bool:
        return any(file.name.startswith(("tokenizer", "vocab")) or file.suffix == ".model" for file in self.paths)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for file in self.paths:
            try:
                digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
            except OSError as error:
                raise no_tokenizer(f"cannot read {file}: {error.strerror}") from None
        return digest.hexdigest()

    def load(self, new_tokens: Iterable[Token] = ()) -> "PreTrainedTokenizerBase":
        from transformers import AddedToken, AutoTokenizer  # which imports torch

        # Without its files, transformers makes up a tokenizer with an empty vocabulary.
        if not self.exist:
            raise no_tokenizer(f"{self.folder} has no tokenizer files")
        try:
            config = None if self.remote_code or self.config is None else load_config(self.config)
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.folder, config=config, trust_remote_code=self.remote_code
            )
        except Exception as error:  # each tokenizer backend raises its own
            raise no_tokenizer(in_brief(error)) from None
        # Some classes make up a token or two of their own.
        if len(tokenizer) - len(tokenizer.added_tokens_decoder) <= 2 and not (self.folder / "tokenizer.json").exists():
            raise no_tokenizer(f"{self.folder} lacks its vocabulary, such as tokenizer.json")
        tokenizer.add_tokens([AddedToken(each.text, special=each.special, normalized=False) for each in new_tokens])
        return tokenizer


def no_end_token() -> ShardplanError:
    message = "the tokenizer has no end token, so the model could not learn to stop"
    return ShardplanError(codes.NO_TOKENIZER.at("tokenizer.eos_token", message, "set tokenizer.eos_token"))
