"""Relative paths, as seen from another folder. No file is touched."""

import posixpath

from shardplan.schemas.graph.sources import FolderSource, Source


def seen_from(folder: str, path: str) -> str:
    """Joins `folder` and a path that is relative to it. Absolute and `~/` paths do not depend on `folder`."""
    return path if path.startswith("~/") else posixpath.normpath(posixpath.join(folder, path))


def source_seen_from(folder: str, source: Source) -> Source:
    if isinstance(source, FolderSource):
        return FolderSource(**source.fields_except("path"), path=seen_from(folder, source.path))
    return source
