"""Finds the added tokens that a model never trained, from their rows in its head.

A token that was never a target has had the same updates as every other such token, so their rows are nearly equal.
With the head frozen, no adapter can make one of them likelier than the others.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shardplan.files.cache import cached
from shardplan.files.model_files import files_in
from shardplan.files.paths import under
from shardplan.models.cache import tokenizer_entry
from shardplan.schemas.base import Frozen
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.sources import HubSource, Source
from shardplan.schemas.graph.tokenizer import Token, TokenizerRecord
from shardplan.schemas.names import leaf_of, parent_of

if TYPE_CHECKING:
    from shardplan.files.safetensors_rows import StoredMatrix

# As a share of an ordinary row's distance from the mean. SmolLM2's `<|im_end|>` is at 2%, and 20% once tuned.
_TWIN_DISTANCE = 0.07
_ORDINARY_ROWS = 256
_LAST_ROWS = 256
_ROWS_AT_ONCE = 512


class _Untrained(Frozen):
    ids: tuple[int, ...] | None


def _stored_head(source: Source, base: Path, graph: ModelGraph) -> "StoredMatrix | None":
    """Files may name their modules differently from the model, so the head is the wide matrix that is no embedding."""
    from shardplan.files.safetensors_rows import stored_matrices

    outside_blocks = stored_matrices(source, base, lambda name: not re.search(r"\.\d+\.", name))
    wide = sorted(
        (each for each in outside_blocks if each.shape[0] == graph.vocab_size), key=lambda each: len(each.name)
    )
    is_tied = any(f"{graph.head}.weight" in each.names and each.aliases for each in graph.parameters)
    embedding = leaf_of(graph.embedding or "")
    heads = [each for each in wide if (leaf_of(parent_of(each.name)) == embedding) == is_tied]
    return next(iter(heads or wide), None)


def _twins(head: "StoredMatrix", ids: Sequence[int]) -> tuple[int, ...]:
    import numpy as np

    count = head.shape[0]
    ids = [each for each in ids if each < count]
    # The last rows are often padding, which no token has.
    compared = sorted({*ids, *range(max(count - _LAST_ROWS, 0), count)})
    rows = head.rows(compared).astype(np.float64)
    ordinary = head.rows(range(count // 4, min(count // 4 + _ORDINARY_ROWS, count // 2 + 1)))
    limit = _TWIN_DISTANCE * np.median(np.linalg.norm(ordinary - ordinary.mean(axis=0), axis=1))
    squares = (rows**2).sum(axis=1)
    untrained = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        block = np.arange(start, min(start + _ROWS_AT_ONCE, len(rows)))
        distances = squares[block, None] + squares - 2 * rows[block] @ rows.T
        distances[block - start, block] = squares[block]  # a row of zeros needs no twin
        untrained += [compared[at] for at in block[distances.min(axis=1) <= limit**2]]
    return tuple(sorted(set(untrained).intersection(ids)))


def _find(source: Source, base: Path, graph: ModelGraph, ids: Sequence[int]) -> _Untrained:
    try:
        head = _stored_head(source, base, graph)
        return _Untrained(ids=_twins(head, ids) if head else None)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # loading the weights names what is wrong
        return _Untrained(ids=None)


def untrained_ids(source: Source, base: Path, graph: ModelGraph, tokens: Sequence[Token]) -> tuple[int, ...] | None:
    """The ids of those tokens that are untrained. None: the weights cannot be read."""
    if not source.has_weights:
        return None
    if isinstance(source, HubSource):
        identity = f"{source.id}@{source.revision}"
    else:
        files = files_in(under(base, source.path), ("*.safetensors",))
        identity = repr([(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    ids = sorted(token.id for token in tokens if token.text.strip())
    entry = tokenizer_entry("untrained", identity, graph.config, repr(ids))
    find = partial(_find, source, base, graph, ids)
    return cached(entry, _Untrained, find, keep_if=lambda found: found.ids is not None).ids


def with_untrained_ids(record: TokenizerRecord, source: Source, base: Path, graph: ModelGraph) -> TokenizerRecord:
    untrained = untrained_ids(source, base, graph, record.added_tokens)
    return TokenizerRecord(**record.fields_except("untrained_ids"), untrained_ids=untrained)
