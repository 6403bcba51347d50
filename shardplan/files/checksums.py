"""Checksums that show damage to a file. They are fast enough for checkpoints, and no defence against forgery."""

import hashlib
from pathlib import Path

from xxhash import xxh3_128

from shardplan.compiler.identity import digest
from shardplan.schemas.runs import CheckpointRecord


def checksum_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, xxh3_128).hexdigest()


def with_checksum(record: CheckpointRecord) -> CheckpointRecord:
    others = record.fields_except("checksum")
    return CheckpointRecord(**others, checksum=digest(CheckpointRecord(**others)))


def is_unchanged(record: CheckpointRecord) -> bool:
    """Format 1 has no checksums at all."""
    return with_checksum(record).checksum == record.checksum if record.checksum or record.checksums else True
