"""Imports every training recipe under a peer's checkout, and counts why the others fail.

python -m benchmarks.recipes CHECKOUT [--gpus 8] [--device h100-80gb]
"""

import argparse
import contextlib
from collections import Counter
from pathlib import Path

from shardplan.checking.recipes import read_recipe
from shardplan.cli.output import with_devices
from shardplan.files.document import parse_document
from shardplan.files.importers.recipes import is_recipe
from shardplan.files.text import read_text
from shardplan.schemas.diagnostic import ShardplanError

_MEDIA = "images or audio"


def _recipes() -> list[Path]:
    files = sorted(Path("examples").rglob("*.y*ml"))
    contents = (parse_document(file, read_text(file), is_recipe).content for file in files)
    return [file for file, keys in zip(files, contents, strict=True) if isinstance(keys, dict) and is_recipe(keys)]


def _errors(file: Path, overrides: list[str]) -> list[str]:
    try:
        read_recipe(file, overrides, Path())
    except ShardplanError as error:
        return [each.message for each in error.diagnostics]
    return []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument("--device", default="h100-80gb")
    options = parser.parse_args()
    with contextlib.chdir(options.checkout):
        found = {file: _errors(file, with_devices((), options.gpus, options.device)) for file in _recipes()}
    of_text = {file: errors for file, errors in found.items() if not any(_MEDIA in each for each in errors)}
    for file, errors in of_text.items():
        if errors:
            print(file, *errors, sep="\n    ")
    print("\nRecipes by their first error:")
    for message, count in Counter(errors[0] for errors in of_text.values() if errors).most_common():
        print(f"{count:4} {message}")
    imported = sum(not errors for errors in found.values())
    print(f"\n{imported} import, of {len(found)} recipes, of which {len(of_text)} train on text alone")


if __name__ == "__main__":
    main()
