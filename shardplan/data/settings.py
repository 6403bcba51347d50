"""The part of a plan that decides a row's tokens. It is small, so that it can be sent to other processes."""

import hashlib
import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from shardplan.files.tokenizer_files import TokenizerFiles
from shardplan.schemas.graph.tokenizer import PlannedTokenizer
from shardplan.schemas.objectives import Objective, Reward, WithScores
from shardplan.schemas.plan import Plan
from shardplan.schemas.spec.data import Overflow, TrainOn

ENCODING_REVISION = 2
"""Raise it whenever the same rows would give other tokens."""


def _pad_id(config: str) -> int | None:
    settings = json.loads(config)
    found = (settings.get("text_config") or settings).get("pad_token_id")
    return found if isinstance(found, int) else None


@dataclass(frozen=True)
class EncodingSettings:
    tokenizer: PlannedTokenizer | None
    files: TokenizerFiles
    vocab_size: int
    objective: Objective
    has_adapter: bool
    sets_eos: bool
    """The spec names the end token."""
    max_length: int
    overflow: Overflow | None
    refuses_truncation: bool
    as_in_format_1: bool = False
    """Keeps the unlabelled tokens and examples that format 1 kept, so that its runs get their tokens back."""
    pad_id: int | None = None
    """For a reward model, the padding token in the model's config."""
    system_prompt: str | None = None
    drop_system: bool = False
    train_on: TrainOn = "answers"
    min_length: int | None = None

    @classmethod
    def of(cls, plan: Plan, plan_folder: Path) -> "EncodingSettings":
        assert plan.data is not None
        return cls(
            tokenizer=plan.tokenizer,
            files=TokenizerFiles.of(plan, plan_folder),
            vocab_size=plan.model.vocab_size,
            objective=plan.objective,
            has_adapter=bool(plan.adapters),
            sets_eos=bool(plan.tokenizer_request and plan.tokenizer_request.settings.eos_token),
            max_length=plan.training.max_length,
            overflow=plan.data.overflow,
            refuses_truncation=plan.data.refuses_truncation,
            pad_id=_pad_id(plan.model.config) if isinstance(plan.objective, Reward) else None,
            system_prompt=plan.data.system_prompt,
            drop_system=plan.data.drop_system,
            train_on=plan.data.train_on,
            min_length=plan.data.min_length,
        )

    @property
    def is_scored(self) -> bool:
        return isinstance(self.objective, WithScores)

    @property
    def key(self) -> str:
        """A hash of the settings, for caches. It leaves out where the files are."""
        tokenizer = self.tokenizer and self.tokenizer.model_dump_json(exclude={"source"})
        others = [repr(each) for name, each in vars(self).items() if name not in ("tokenizer", "files")]
        parts = (
            ENCODING_REVISION,
            version("transformers"),
            version("tokenizers"),
            tokenizer,
            self.files.config,
            others,
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()
