"""Which files in an export's folder the export wrote. All others are the user's."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from shardplan.files.formats import parse_record, to_json
from shardplan.schemas.base import Frozen, Natural, Versioned

MANIFEST = ".shardplan-export"
_MOST_HASHED_BYTES = 64 * 2**20
_WEIGHTS_OR_DESCRIPTOR = re.compile(
    r"config\.json|model\.safetensors(\.index\.json)?|model-\d{5}-of-\d{5}\.safetensors"
    r"|(adapter/)?(adapter_config\.json|shardplan_adapter\.json"
    r"|(adapter_model|shardplan_adapter|pytorch_lora_weights)\.safetensors)"
)


class WrittenFile(Frozen):
    size: Natural
    sha256: str | None
    """None for a large file, which is known by its size."""


class ExportManifest(Versioned):
    files: Mapping[str, WrittenFile]
    """By their paths in the folder."""


def _described(file: Path) -> WrittenFile:
    size = file.stat().st_size
    is_small = size <= _MOST_HASHED_BYTES
    return WrittenFile(size=size, sha256=hashlib.sha256(file.read_bytes()).hexdigest() if is_small else None)


def write_manifest(folder: Path) -> None:
    """Lists all that the folder holds."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    manifest = ExportManifest(files={file.relative_to(folder).as_posix(): _described(file) for file in files})
    (folder / MANIFEST).write_text(to_json(manifest), encoding="utf-8")


def _is_plain_file(path: Path, folder: Path) -> bool:
    """Whether it is a file inside the folder, with no link on the way. An export writes no links."""
    return path.is_file() and path.resolve() == path and path.is_relative_to(folder)


def weights_and_descriptors(folder: Path) -> list[Path]:
    """The entries that decide which model a library loads from the folder, whoever wrote them."""
    entries = list(folder.iterdir())
    if not (folder / "adapter").is_symlink():
        entries += folder.glob("adapter/*")
    return sorted(each for each in entries if _WEIGHTS_OR_DESCRIPTOR.fullmatch(each.relative_to(folder).as_posix()))


def written_files(folder: Path) -> list[Path]:
    """The files that are still as an export wrote them. `folder` is a resolved path."""
    if not (folder / MANIFEST).is_file():
        return []
    text = (folder / MANIFEST).read_bytes()
    if not text:  # format 1 listed nothing
        return [file for file in weights_and_descriptors(folder) if _is_plain_file(file, folder)]
    manifest = parse_record(folder / MANIFEST, text, ExportManifest)
    listed = {folder / name: written for name, written in manifest.files.items()} if manifest else {}
    return [file for file, written in listed.items() if _is_plain_file(file, folder) and _described(file) == written]
