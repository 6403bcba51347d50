"""Checksums that show damage to a file. They are fast enough for checkpoints, and no defence against forgery."""

import hashlib
from pathlib import Path

from xxhash import xxh3_128


def checksum_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, xxh3_128).hexdigest()
