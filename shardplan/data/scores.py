"""The `label` of a row, for a head that scores whole examples. Nothing here imports torch."""

from contextlib import suppress

from shardplan.data.rows import Row, bad_data, listed
from shardplan.schemas.objectives import Objective, Scoring

_LARGEST = 1e18


def _label_of(row: Row, outputs: int) -> float:
    """A number if the head has one output, and else a class."""
    if (label := row.fields.get("label")) is None:
        hint = "mlp_head trains on rows with a label; map another name with data.columns.label"
        raise bad_data(f"{row.place} has no label, only {listed(row.fields)}", hint)
    with suppress(ValueError, TypeError, OverflowError):
        # A table's cells are text.
        score = float({"true": 1, "false": 0}.get(str(label).strip().lower(), label))  # type: ignore[arg-type]
        if abs(score) < _LARGEST and (outputs == 1 or (score.is_integer() and 0 <= score < outputs)):
            return score
    wanted = "a number" if outputs == 1 else f"a class from 0 to {outputs - 1}"
    hint = "number the classes from 0, and set mlp_head's out_features to their count"
    raise bad_data(f"{row.place}: label must be {wanted}, not {repr(label)[:40]}", hint)


def score_of(row: Row, objective: Objective) -> float | None:
    """None for an objective that does not score whole examples."""
    return _label_of(row, objective.outputs) if isinstance(objective, Scoring) else None
