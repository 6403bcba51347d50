"""Fetches the files of a model's source."""

import json
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from shardplan.files.paths import under
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.sources import FolderSource, Source
from shardplan.schemas.plan import Plan

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = (
    "tokenizer*",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
)
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
GENERATION_CONFIG = "generation_config.json"
# Format 1 named a run's tokens after a hash of these files, so the list stays as it is.
COMPANION_FILES = (*TOKENIZER_FILES, GENERATION_CONFIG, "*processor_config.json")

_LARGEST_FP32 = 3.4028234663852886e38


def fetch_files(source: Source, base: Path, patterns: tuple[str, ...]) -> Path:
    """The source's folder, with at least its files that match `patterns`. Relative paths start at `base`."""
    if isinstance(source, FolderSource):
        return under(base, source.path)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source.id, revision=source.revision, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's HTTP client has an exception tree of its own
        first_line, _, _ = str(error).partition("\n")
        message = f"cannot download {source.id}: {first_line}"
        hint = "check the network, or fetch it first with `hf download`"
        raise ShardplanError(codes.MODEL_NOT_FOUND.at("model.source", message, hint)) from None


def files_in(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def companion_files(plan: Plan, base: Path) -> list[Path]:
    if plan.model.own_module and plan.model.init == "random":
        return []
    patterns = (*COMPANION_FILES, "*.py") if plan.model.remote_code else COMPANION_FILES
    return files_in(fetch_files(plan.model.source, base, patterns), patterns)


def _as_fp32_holds_it(number: str) -> float:
    """JSON has no infinity, so some configs write a bound as 1e308. torch refuses to clamp an fp32 tensor to that."""
    value = float(number)
    return math.copysign(math.inf, value) if abs(value) > _LARGEST_FP32 else value


def load_config(text: str) -> "PreTrainedConfig":
    """Parses the config through a file, so that it means exactly what it would to `from_pretrained`."""
    from transformers import AutoConfig  # which imports torch

    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(json.loads(text, parse_float=_as_fp32_holds_it)))
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return config
