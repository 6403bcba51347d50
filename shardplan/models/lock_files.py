"""Opens a lock file that a `model.source` names. Nothing here imports torch."""

from pathlib import Path

from shardplan.compiler.paths import source_seen_from
from shardplan.files.formats import as_stored, is_lock, parse_lock
from shardplan.models.sources import ModelFiles
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.graph.sources import FolderSource


def lock_in(files: ModelFiles, file: Path) -> ModelLock | None:
    """The lock, if a `model.source` named a lock file and not a config. `files` is what was found at `file`."""
    if not isinstance(files.source, FolderSource):
        return None
    content = as_stored(file, files.config)
    if content is None or not is_lock(content):
        return None
    lock = parse_lock(file, content)
    return ModelLock(**lock.fields_except("source"), source=source_seen_from(files.source.path, lock.source))
