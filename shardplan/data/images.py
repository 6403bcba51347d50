"""A folder of captioned images. Nothing here imports torch."""

from collections.abc import Iterator
from pathlib import Path

from shardplan.data.readers import read_text_rows
from shardplan.data.rows import BadRows, Row, bad_data, listed
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.spec.data import Columns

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


def captioned_images(folder: Path | str, bad: BadRows) -> Iterator[Captioned]:
    """Each image with its caption. The error for an image with no caption goes to `bad`."""
    if isinstance(folder, str) or not folder.is_dir():
        raise bad_data(f"{folder} is not a folder of images on this machine", _HINT)
    table = next((folder / name for name in _TABLES if (folder / name).is_file()), None)
    found = 0
    entries = read_text_rows(table, Columns(), bad) if table else _images_in(folder)
    for entry in entries:
        found += 1
        try:
            yield _from_row(entry, folder) if isinstance(entry, Row) else _from_file_beside(entry)
        except ShardplanError as error:
            bad.add(error)
    if not found and not bad:
        raise bad_data(f"{table or folder} has no images", f"use {', '.join(_IMAGE_SUFFIXES)} files")
