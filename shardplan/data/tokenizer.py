"""Loads the model's tokenizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shardplan.files.model_files import load_config
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(plan: Plan, files: Sequence[Path]) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer  # which imports torch

    # Without its files, transformers would make up a tokenizer with an empty vocabulary.
    problem = "it has no tokenizer files"
    if any(file.name.startswith(("tokenizer", "vocab")) or file.suffix == ".model" for file in files):
        try:
            config = None if plan.model.remote_code else load_config(plan.model.config)
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                files[0].parent, config=config, trust_remote_code=plan.model.remote_code
            )
            return tokenizer
        except Exception as error:  # each tokenizer backend raises its own
            problem = str(error).strip().partition("\n")[0]
    message = f"the data holds text, and the model's tokenizer cannot be loaded: {problem}"
    raise ShardplanError(codes.NO_TOKENIZER.at("model.source", message, "add a tokenizer, or give rows as input_ids"))
