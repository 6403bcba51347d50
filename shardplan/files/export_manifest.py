"""Which files in an export's folder the export wrote. All others are the user's."""

import re
from collections.abc import Container, Mapping
from pathlib import Path

from shardplan.files.checksums import checksum_of
from shardplan.files.formats import parse_record, to_json
from shardplan.schemas.base import Frozen, Natural, Versioned
from shardplan.schemas.saved_adapter import OWN_CONFIG

MANIFEST = ".shardplan-export"
_WEIGHTS_OR_DESCRIPTOR = re.compile(
    r"config\.json|model\.safetensors(\.index\.json)?|model-\d{5}-of-\d{5}\.safetensors"
    r"|(adapter/)?(adapter_config\.json|shardplan_adapter\.json"
    r"|(adapter_model|shardplan_adapter|pytorch_lora_weights)\.safetensors)"
)


class WrittenFile(Frozen):
    size: Natural
    checksum: str


class ExportManifest(Versioned):
    files: Mapping[str, WrittenFile]
    """By their paths in the folder."""


def _described(file: Path) -> WrittenFile:
    return WrittenFile(size=file.stat().st_size, checksum=checksum_of(file))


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


def is_of_format_1(folder: Path) -> bool:
    """It listed nothing."""
    return (folder / MANIFEST).is_file() and not (folder / MANIFEST).stat().st_size


def _written_in_format_1(folder: Path) -> list[Path]:
    """It wrote an adapter or a whole model at the top of the folder, never both. An adapter has its description."""
    is_adapter = (folder / OWN_CONFIG).exists()
    files = (file for file in weights_and_descriptors(folder) if _is_plain_file(file, folder))
    if is_adapter:
        return [file for file in files if file.parent == folder and not file.name.startswith(("model", "config"))]
    return [file for file in files if file.parent != folder or file.name.startswith(("model", "config"))]


def written_files(folder: Path, among: Container[str] | None = None) -> list[Path]:
    """The files that are still as an export wrote them. `folder` is a resolved path."""
    if not (folder / MANIFEST).is_file():
        return []
    if is_of_format_1(folder):
        return [file for file in _written_in_format_1(folder) if among is None or file.name in among]
    manifest = parse_record(folder / MANIFEST, (folder / MANIFEST).read_bytes(), ExportManifest)
    files = manifest.files if manifest else {}
    listed = {folder / name: written for name, written in files.items() if among is None or name in among}
    return [file for file, written in listed.items() if _is_plain_file(file, folder) and _described(file) == written]
