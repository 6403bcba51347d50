"""A model's graph: from a lock file, from the cache, or by inspecting it."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from shardplan.files.paths import under
from shardplan.files.text import read_text, write_text
from shardplan.models.cache import graph_entry
from shardplan.models.lock_files import lock_in
from shardplan.models.sources import ModelFiles, find_model_files
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph import ModelGraph, ModelLock
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.spec import Model


def _graph_of(files: ModelFiles, base: Path, trust_remote_code: bool, refresh: bool) -> ModelGraph:
    entry = graph_entry(files.config, files.quantization_config or "")
    if not refresh:
        with suppress(ShardplanError, ValidationError):
            return ModelGraph.model_validate_json(read_text(entry))
    from shardplan.models.inspect import inspect_files

    graph = inspect_files(files, base, trust_remote_code)
    if not graph.remote_code:  # the repository's code is not part of the key
        with suppress(ShardplanError):
            write_text(entry, graph.model_dump_json())
    return graph


def load_lock(model: Model, base: Path, refresh: bool = False) -> ModelLock:
    """`base` is where a relative source starts, and where the returned source's path does."""
    files = find_model_files(model.source, base, model.revision, refresh)
    if isinstance(files.source, FolderSource) and model.revision is not None:
        message = f"a revision applies to a hub model, and {model.source} is on disk"
        raise ShardplanError(codes.INVALID_VALUE.at("model.revision", message, "remove it"))
    if lock := lock_in(files, under(base, model.source)):
        return lock
    return ModelLock(source=files.source, graph=_graph_of(files, base, model.trust_remote_code, refresh))
