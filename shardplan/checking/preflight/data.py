"""The tokenizer's files, and whether the data is here. `check` also encodes the first rows, and `run` all of them."""

import os
from pathlib import Path

from shardplan.checking.preflight.findings import Findings, Unchecked
from shardplan.checking.preflight.json_files import damage_in
from shardplan.checking.tokenizers import with_tokenizer
from shardplan.data.check import CHECKED_IMAGES, absent_data
from shardplan.files.model_files import GENERATION_CONFIG, files_in
from shardplan.files.paths import under
from shardplan.files.tokenizer_files import TokenizerFiles, no_tokenizer
from shardplan.schemas import codes
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.objectives import Diffusion
from shardplan.schemas.plan import Plan
from shardplan.training.health import zero_rate


def tokenizer_findings(plan: Plan, plan_folder: Path) -> Findings:
    """Rows of token ids need no tokenizer, but the export would pass a damaged one on."""
    if plan.data is None or not isinstance(plan.model.family, LanguageModel):
        return
    files = TokenizerFiles.of(plan, plan_folder)
    is_in_folder = isinstance(files.source, FolderSource)
    if plan.tokenizer is None and is_in_folder:
        for problem in filter(None, map(damage_in, files.paths)):
            raise no_tokenizer(problem)
    if isinstance(plan.model.source, FolderSource):
        settings = files_in(under(plan_folder, plan.model.source.path), (GENERATION_CONFIG, "*processor_config.json"))
        for problem in filter(None, map(damage_in, settings)):
            yield codes.FILE_UNREADABLE.at("model.source", problem, "fetch the file again, or remove it")
    if plan.tokenizer:
        with_tokenizer(plan, plan_folder)
    if not (files.exist if is_in_folder else plan.tokenizer):
        yield Unchecked("the tokenizer")


def data_findings(plan: Plan, plan_folder: Path) -> Findings:
    if plan.data is None:
        return
    if plan.training.learning_rate == 0:
        yield from zero_rate().diagnostics
    if isinstance(plan.objective, Diffusion):
        yield Unchecked(f"images past the first {CHECKED_IMAGES}")
    is_first_node = os.environ.get("RANK", "0") == "0"  # no other rank reads the data
    for error in absent_data(plan.data, plan_folder, codes.BAD_DATA):
        yield Unchecked("the data", error=error if is_first_node else None)
