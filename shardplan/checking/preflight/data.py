"""The tokenizer's files, and whether the data is here. `check` also encodes the first rows, and `run` all of them."""

import json
import os
from pathlib import Path

from shardplan.checking.preflight.findings import Findings, Unchecked
from shardplan.checking.tokenizers import with_tokenizer
from shardplan.data.check import absent_data
from shardplan.files.tokenizer_files import TokenizerFiles, no_tokenizer
from shardplan.files.weight_headers import is_lfs_pointer
from shardplan.schemas import codes
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.plan import Plan
from shardplan.training.health import zero_rate


def _require_whole(file: Path) -> None:
    content = file.read_bytes()
    if is_lfs_pointer(content):
        raise no_tokenizer(f"{file} is a Git LFS pointer")
    try:
        if file.suffix == ".json":
            json.loads(content)
    except (ValueError, RecursionError) as error:
        raise no_tokenizer(f"{file} is truncated or damaged: {error}") from None


def tokenizer_findings(plan: Plan, plan_folder: Path) -> Findings:
    """Rows of token ids need no tokenizer, but the export would pass a damaged one on."""
    if plan.data is None or not isinstance(plan.model.family, LanguageModel):
        return
    files = TokenizerFiles.of(plan, plan_folder)
    is_in_folder = isinstance(files.source, FolderSource)
    if plan.tokenizer is None and is_in_folder:
        for file in files.paths:
            _require_whole(file)
    if plan.tokenizer:
        with_tokenizer(plan, plan_folder)
    if not (files.exist if is_in_folder else plan.tokenizer):
        yield Unchecked("the tokenizer")


def data_findings(plan: Plan, plan_folder: Path) -> Findings:
    if plan.data is None:
        return
    if plan.training.learning_rate == 0:
        yield from zero_rate().diagnostics
    is_first_node = os.environ.get("RANK", "0") == "0"  # no other rank reads the data
    for error in absent_data(plan.data, plan_folder, codes.BAD_DATA):
        yield Unchecked("the data", error=error if is_first_node else None)
