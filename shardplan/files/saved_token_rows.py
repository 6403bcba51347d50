"""Which token rows a saved adapter holds, and whether a plan would go on training all of them. Needs no torch."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardplan.files.formats import parse_record
from shardplan.files.text import read_text
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.peft_layout import TOKEN_ROWS_SUFFIX
from shardplan.schemas.plan.adapters import ResolvedTokenRows, token_rows_in
from shardplan.schemas.saved_adapter import OWN_CONFIG, PEFT_CONFIG, SavedAdapter

_MOST_IDS_NAMED = 8


@dataclass(frozen=True)
class SavedRows:
    module: str
    key: str
    """In the adapter's weight file, without peft's prefix."""
    ids: tuple[int, ...]


def _own_rows(folder: Path) -> Iterator[SavedRows]:
    saved = None
    with suppress(ShardplanError):  # a folder that peft wrote has no description
        saved = parse_record(folder / OWN_CONFIG, read_text(folder / OWN_CONFIG), SavedAdapter)
    if saved and (rows := token_rows_in(saved.adapters)):
        yield from (SavedRows(matrix.module, matrix.rows, rows.ids) for matrix in rows.untied_matrices)


def _peft_rows(folder: Path, key: str) -> SavedRows | None:
    """peft's config has the ids of the embedding, or those of each layer under the end of its name."""
    module = key.removesuffix(TOKEN_ROWS_SUFFIX)
    with suppress(ShardplanError, ValueError, KeyError, TypeError, StopIteration):
        ids = json.loads(read_text(folder / PEFT_CONFIG))["trainable_token_indices"]
        if isinstance(ids, dict):
            ids = next(each for ending, each in ids.items() if module.endswith(ending))
        return SavedRows(module, key, tuple(map(int, ids)))
    return None


def saved_rows(folder: Path, keys: Collection[str]) -> list[SavedRows]:
    """The token rows among `keys`, which are those of the folder's weight file."""
    of_peft = (_peft_rows(folder, key) for key in keys if key.endswith(TOKEN_ROWS_SUFFIX))
    return [each for each in (*_own_rows(folder), *of_peft) if each and each.key in keys]


def lost_rows(saved: Collection[SavedRows], planned: ResolvedTokenRows | None) -> str | None:
    """Says which saved rows the planned ones leave out, if any."""
    trained = {matrix.module: planned.ids for matrix in planned.untied_matrices} if planned else {}
    for each in saved:
        if lost := sorted(set(each.ids).difference(trained.get(each.module, ()))):
            named = ", ".join(map(str, lost[:_MOST_IDS_NAMED])) + (" and more" if len(lost) > _MOST_IDS_NAMED else "")
            return f"has trained rows of {each.module} for the tokens {named}, which would be lost"
    return None
