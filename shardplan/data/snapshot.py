"""A tokenizer as transformers builds it, saved in a form that loads quickly and without torch."""

import pickle
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from shardplan.files.cache import cache_entry, cached
from shardplan.files.tokenizer_files import TokenizerFiles, no_tokenizer
from shardplan.schemas import codes
from shardplan.schemas.base import Frozen, NamedValues
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.tokenizer import Token


class Snapshot(Frozen):
    backend: str | None
    """The JSON of its `tokenizers.Tokenizer`. None: it is written in Python, and only transformers can run it."""
    size: int
    added_tokens: tuple[Token, ...]
    special_tokens: NamedValues
    templates: tuple[tuple[str, str], ...]


def _take(files: TokenizerFiles) -> Snapshot:
    tokenizer = files.load()
    backend = getattr(tokenizer, "backend_tokenizer", None)
    is_plain = type(tokenizer).__module__.startswith("transformers.") and not tokenizer.split_special_tokens
    templates = tokenizer.chat_template or {}
    added = tokenizer.added_tokens_decoder.items()
    return Snapshot(
        backend=backend.to_str() if backend and is_plain else None,
        size=max(tokenizer.get_vocab().values()) + 1,
        added_tokens=tuple(Token(text=token.content, id=index, special=token.special) for index, token in added),
        special_tokens=tuple(tokenizer.special_tokens_map.items()),
        templates=(("default", templates),) if isinstance(templates, str) else tuple(sorted(templates.items())),
    )


def _take_in_another_process(files: TokenizerFiles) -> Snapshot:
    with TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(pickle.dumps(files))
        # -P keeps the working folder's modules out.
        command = [sys.executable, "-P", "-c", f"from {__name__} import answer; answer()", str(exchange)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise no_tokenizer(done.stderr.strip().rpartition("\n")[2])
        outcome: Snapshot | ShardplanError = pickle.loads(exchange.read_bytes())
    if isinstance(outcome, ShardplanError):
        raise outcome
    return outcome


def snapshot_of(files: TokenizerFiles, digest: str) -> Snapshot:
    """`digest` is that of the files. They are not opened while the snapshot is cached."""

    def take() -> Snapshot:
        if not files.exist:
            raise no_tokenizer(f"{files.folder} has no tokenizer files")
        if files.digest != digest:
            raise changed_tokenizer(files)
        # transformers imports torch if it can, which takes seconds, and which a lock file is there to avoid.
        return _take(files) if "torch" in sys.modules or files.remote_code else _take_in_another_process(files)

    return cached(cache_entry("vocabularies", digest, files.config or "", version("transformers")), Snapshot, take)


def changed_tokenizer(files: TokenizerFiles) -> ShardplanError:
    message = f"the tokenizer in {files.folder} has changed since it was inspected"
    hint = "restore its files, or write the lock file and compile the plan again"
    return ShardplanError(codes.PLAN_MISMATCH.at("model.source", message, hint))


def answer() -> None:
    """The other process. It reads the files' description from its argument, and writes the outcome there."""
    exchange = Path(sys.argv[1])
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        outcome: Snapshot | ShardplanError = _take(pickle.loads(exchange.read_bytes()))
    except ShardplanError as error:
        outcome = error
    exchange.write_bytes(pickle.dumps(outcome))
