"""A folder of captioned images. Nothing here imports torch."""

from collections.abc import Iterator
from pathlib import Path

from shardplan.data.readers import read_entries
from shardplan.data.rows import BadRows, ReadOptions, Row, bad_data, listed
from shardplan.schemas.diagnostic import ShardplanError

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
_TABLES = ("metadata.jsonl", "metadata.csv")
_CAPTION_COLUMNS = ("text", "caption", "prompt")
_HINT = "put each caption in a .txt file beside its image, or list file_name and text in metadata.jsonl"

Captioned = tuple[Path, str]


def _from_row(row: Row, folder: Path) -> Captioned:
    name = row.fields.get("file_name")
    caption = next((row.fields[column] for column in _CAPTION_COLUMNS if column in row.fields), None)
    if not isinstance(name, str) or not isinstance(caption, str):
        raise bad_data(f"{row.place} needs file_name and text, and has {listed(row.fields)}", _HINT)
    if not (folder / name).is_file():
        raise bad_data(f"{row.place}: {folder / name} does not exist", "file_name starts at the table's folder")
    return folder / name, caption


def _from_file_beside(image: Path) -> Captioned:
    file = image.with_suffix(".txt")
    try:
        return image, file.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise bad_data(f"{image} has no caption: cannot read {file.name}: {error.strerror}", _HINT) from None
    except UnicodeDecodeError:
        raise bad_data(f"{file} is not UTF-8 text", "save it as UTF-8") from None


def _images_in(folder: Path) -> list[Path]:
    """Skips hidden files, such as the `._` files that macOS writes."""
    files = (file for file in folder.rglob("*") if file.suffix.lower() in _IMAGE_SUFFIXES)
    return sorted(file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts))


def _evaluated(evaluation_folder: Path | None, folder: Path) -> set[Path]:
    if evaluation_folder is None or folder.resolve().is_relative_to(evaluation_folder.resolve()):
        return set()
    return {image.resolve() for image in _images_in(evaluation_folder)}


def captioned_images(folder: Path | str, bad: BadRows, left_out: Path | None = None) -> Iterator[Captioned]:
    """Each image with its caption. The error for an image with no caption goes to `bad`.

    `left_out` is the folder of the evaluation images, which may lie inside `folder`.
    """
    if isinstance(folder, str) or not folder.is_dir():
        raise bad_data(f"{folder} is not a folder of images on this machine", _HINT)
    table = next((folder / name for name in _TABLES if (folder / name).is_file()), None)
    evaluated = _evaluated(left_out, folder)
    found = 0
    entries = bad.passing(read_entries(table, ReadOptions())) if table else _images_in(folder)
    for entry in entries:
        image = folder / str(entry.fields.get("file_name")) if isinstance(entry, Row) else entry
        if evaluated and image.resolve() in evaluated:
            continue
        found += 1
        try:
            yield _from_row(entry, folder) if isinstance(entry, Row) else _from_file_beside(entry)
        except ShardplanError as error:
            bad.add(error)
    if not found and not bad:
        raise bad_data(f"{table or folder} has no images", f"use {', '.join(_IMAGE_SUFFIXES)} files")
