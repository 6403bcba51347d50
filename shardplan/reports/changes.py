"""What differs between two plans, in the terms of `explain`."""

from collections.abc import Iterator

from shardplan.compiler.identity import settings_outside_job_id
from shardplan.reports.facts import MESH, tables_of
from shardplan.reports.tables import Table
from shardplan.schemas.plan import Plan, ServingPlan

_ABSENT = "-"
Cells = dict[str, dict[str, str]]


def _cells(plan: Plan | ServingPlan) -> dict[str, Cells]:
    """By table, row and column. A choice's reason follows from the rest, so it is left out."""
    tables: dict[str, Cells] = {}
    for table in tables_of(plan):
        rows = tables[table.title] = {}
        # Each node's coordinates follow from the mesh's size.
        compared = table.rows[:1] if table.title == MESH else table.rows
        for name, *values in compared:
            while name in rows:
                name += "'"
            cells = zip(table.columns[1:] or ("",), values, strict=True)
            rows[name] = {column: value for column, value in cells if column != "reason"}
    return tables


def _joined(row: dict[str, str] | None) -> str:
    return ", ".join((row or {}).values()) or _ABSENT


def _changed_rows(before: Cells, after: Cells) -> Iterator[tuple[str, ...]]:
    for name in before | after:
        old, new = before.get(name), after.get(name)
        if old is None or new is None:
            yield name, _joined(old), "->", _joined(new)
            continue
        for column in (each for each in old | new if old.get(each) != new.get(each)):
            label = f"{name}: {column}" if len(old | new) > 1 else name
            yield label, old.get(column, _ABSENT), "->", new.get(column, _ABSENT)


def changes_between(old: Plan | ServingPlan, new: Plan | ServingPlan) -> list[Table]:
    """Empty only if the plans are the same."""
    before, after = _cells(old), _cells(new)
    tables = (
        Table(title, (), list(_changed_rows(before.get(title, {}), after.get(title, {})))) for title in before | after
    )
    found = [table for table in tables if table.rows]
    if found or old.fingerprint == new.fingerprint:
        return found
    fields = (name for name, value in old if name != "fingerprint" and value != getattr(new, name))
    return [Table("Details", (), [(name, "differs below what these tables show") for name in fields])]


def effect_on_results(old: Plan | ServingPlan, new: Plan | ServingPlan) -> str | None:
    if not (isinstance(old, Plan) and isinstance(new, Plan)):
        return None
    if old.job_id == new.job_id and settings_outside_job_id(old) == settings_outside_job_id(new):
        return "The maths is the same: a run of one plan can resume under the other."
    return "The maths differs: a run of one plan cannot resume under the other."
