"""Copies what a model's source holds besides its config and weights.

Only files of known names are copied, because the source may be a project's folder with private files in it.
"""

import ast
import json
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from shardplan.files.model_files import (
    GENERATION_CONFIG,
    NAMED_TEMPLATES,
    TOKENIZER_FILES,
    fetch_files,
    files_in,
)
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.sources import HubSource, Source

LOCAL_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer_config.json", "tokenizer.model", "tokenizer.model.v[0-9]",
    "*piece*.model", "spm*.model", "tiktoken.model", "*.tiktoken", "*.spm", "vocab.json", "vocab.txt", "vocab.model",
    "merges.txt", "added_tokens.json", "special_tokens_map.json", "tekken.json", "bpe.codes", "emoji.json",
    "normalizer.json", "chat_template.jinja", "chat_template.json",
)  # fmt: skip
_TOKENIZER = (*LOCAL_TOKENIZER_FILES, NAMED_TEMPLATES)
_PROCESSOR = ("*processor_config.json", "audio_tokenizer_config.json")
# A processor keeps each further tokenizer in a folder of its own.
_PROCESSOR_PARTS = tuple(f"*_tokenizer/{pattern}" for pattern in LOCAL_TOKENIZER_FILES)
_PROCESSOR_TEMPLATE = "chat_template.json"
_LICENCES = tuple(
    spelling + suffix
    for name in ("license", "licence", "model_license", "notice", "copying", "use_policy")
    for spelling in (name, name.upper(), name.title())
    for suffix in ("", ".txt", ".md")
)
_PATTERNS = (GENERATION_CONFIG, *_TOKENIZER, *_PROCESSOR, *_LICENCES, "LICEN[CS]E-*")
# A class of another repository is written as owner/name--module.Class.
_LOCAL_CLASS = re.compile(r"((?:\w|-(?!-))+)\.\w+")


def _fetched(source: Source, base: Path, patterns: tuple[str, ...]) -> Path:
    """Training did not need all of these, so a hub that is out of reach must not cost the export."""
    try:
        return fetch_files(source, base, patterns)
    except ShardplanError as error:
        folder = fetch_files(source, base, ("config.json",))
        print(f"the export has only the source's cached files: {error.diagnostics[0].message}", file=sys.stderr)
        return folder


def _copy(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, target)


def copy_companions(source: Source, base: Path, export: Path, with_tokenizer: bool, with_template: bool) -> None:
    """The tokenizer with its templates, the generation config, the processor's files, and licences and notices."""
    folder = _fetched(source, base, (*_PATTERNS, *_PROCESSOR_PARTS, *TOKENIZER_FILES))
    tokenizer = set(files_in(folder, _TOKENIZER))
    # A tokenizer with code of its own may name its files as it likes. A hub model has no private ones.
    if isinstance(source, HubSource) or any(_named_modules(folder / "tokenizer_config.json")):
        tokenizer.update(files_in(folder, TOKENIZER_FILES))
    wanted = tokenizer.union(files_in(folder, _PATTERNS))
    if files_in(folder, _PROCESSOR):
        wanted.update(files_in(folder, _PROCESSOR_PARTS))
    if not with_tokenizer:
        wanted -= tokenizer - ({folder / _PROCESSOR_TEMPLATE} if with_template else set())
    for file in wanted:
        if file.suffix != ".py":
            _copy(file, export / file.relative_to(folder))


def _named_modules(config: Path) -> Iterator[PurePosixPath]:
    """The files that the config's `auto_map` names, and those of its sections."""
    with suppress(OSError, ValueError, AttributeError):
        content = json.loads(config.read_bytes())
        for section in (content, *(each for each in content.values() if isinstance(each, dict))):
            for text in re.findall(r'"([^"]*)"', json.dumps(section.get("auto_map"))):
                if found := _LOCAL_CLASS.fullmatch(text):
                    yield PurePosixPath(f"{found[1]}.py")


def _imported_modules(name: PurePosixPath, code: bytes) -> Iterator[PurePosixPath]:
    """The files that a module may import from its own folder."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(name.parents):
                package = name.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                yield from (package / f"{each.name}.py" for each in node.names if each.name != "*")
                if node.module:
                    yield from (package.with_suffix(".py"), package / "__init__.py")


def copy_named_code(source: Source, base: Path, export: Path) -> None:
    """The Python files that an `auto_map` in the export names, and those that they import. It runs none of them."""
    seen: set[PurePosixPath] = set()
    wanted = {name for config in export.glob("*config.json") for name in _named_modules(config)}
    while wanted:
        folder = _fetched(source, base, tuple(map(str, wanted)))
        seen |= wanted
        found = [name for name in wanted if (folder / name).is_file()]
        for name in found:
            if not (export / name).exists():
                _copy(folder / name, export / name)
        wanted = {each for name in found for each in _imported_modules(name, (folder / name).read_bytes())} - seen
