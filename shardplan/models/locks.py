"""A model's graph and tokenizer: from a lock file, from the cache, or by inspecting them."""

from contextlib import suppress
from pathlib import Path

from shardplan.files.cache import cached
from shardplan.files.paths import under
from shardplan.files.tokenizer_files import TokenizerFiles
from shardplan.models.cache import graph_entry
from shardplan.models.lock_files import lock_in
from shardplan.models.sources import ModelFiles, find_model_files
from shardplan.models.tokenizer.record import inspect_tokenizer
from shardplan.models.tokenizer.settings import with_settings
from shardplan.models.tokenizer.untrained import with_untrained_ids
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph import ModelGraph, ModelLock
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.spec import Model, Spec


def graph_of(
    files: ModelFiles, base: Path, trust_remote_code: bool, refresh: bool = False, traces: bool = True
) -> ModelGraph:
    """Without `traces` it takes a fraction of the time, and activations can only be guessed."""

    def inspect() -> ModelGraph:
        from shardplan.models.inspect import inspect_files

        return inspect_files(files, base, trust_remote_code, traces)

    entry = graph_entry(files.config, files.quantization_text, *([] if traces else ["untraced"]))
    # The repository's code is not part of the key.
    return cached(entry, ModelGraph, inspect, refresh, keep_if=lambda graph: not graph.remote_code)


def load_lock(model: Model, base: Path, refresh: bool = False, traces: bool = True) -> ModelLock:
    """`base` is where a relative source starts, and where the returned source's path does."""
    files = find_model_files(model.source, base, model.revision, refresh)
    if isinstance(files.source, FolderSource) and model.revision is not None:
        message = f"a revision applies to a hub model, and {model.source} is on disk"
        raise ShardplanError(codes.INVALID_VALUE.at("model.revision", message, "remove it"))
    if lock := lock_in(files, under(base, model.source)):
        return lock
    graph = graph_of(files, base, model.trust_remote_code, refresh, traces)
    tokenizer = None
    if isinstance(graph.family, LanguageModel):
        with suppress(ShardplanError):  # rows of token ids need none, and for other rows the data's check says why
            tokenizer = inspect_tokenizer(TokenizerFiles(files.source, base, graph.config, graph.remote_code), refresh)
    return ModelLock(source=files.source, graph=graph, tokenizer=tokenizer, config_file=files.config_file)


def load_job_lock(spec: Spec, base: Path) -> ModelLock:
    """The model's lock, with the tokenizer as the spec sets it up."""
    lock = load_lock(spec.model, base)
    graph = lock.graph
    if not isinstance(graph.family, LanguageModel):
        return lock
    files = TokenizerFiles(lock.source, base, graph.config, graph.remote_code)
    tokenizer = with_settings(lock.tokenizer, spec.tokenizer, files)
    # A lock file stands in for the model's files, so they are not opened on its behalf.
    written = under(base, spec.model.source)
    is_from_lock_file = lock_in(find_model_files(spec.model.source, base, spec.model.revision), written) is not None
    wants_rows = spec.adapters and spec.model.init == "pretrained"
    if tokenizer and tokenizer.untrained_ids is None and wants_rows and not is_from_lock_file:
        tokenizer = with_untrained_ids(tokenizer, lock.source, base, graph)
    return ModelLock(**lock.fields_except("tokenizer"), tokenizer=tokenizer)
