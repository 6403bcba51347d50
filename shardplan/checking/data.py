"""Checks the data of a spec or a plan. Its diagnostics stay out of the plan, which is the same without the data."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardplan.checking.tokenizers import with_tokenizer
from shardplan.data.check import absent_data, are_all_rows, check_data, first_rows
from shardplan.data.sources import sources_of
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostics, ShardplanError
from shardplan.schemas.objectives import Objective
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.training import PlannedData


def data_diagnostics(
    data: PlannedData, folder: Path, objective: Objective, plan: Plan | None, plan_folder: Path
) -> Diagnostics:
    """The data's paths start at `folder`."""
    has_rows = len(absent_data(data, folder, codes.DATA_NOT_FOUND)) < len(sources_of(data, folder))
    try:
        if plan and has_rows:
            plan = with_tokenizer(plan, plan_folder)
    except ShardplanError as error:
        return error.diagnostics + check_data(data, folder, objective, None, plan_folder)
    return check_data(data, folder, objective, plan, plan_folder)


def unchecked_rows(data: PlannedData, folder: Path) -> Iterator[str]:
    for source in sources_of(data, folder):
        with suppress(ShardplanError):  # which the check of the rows has reported
            if (rows := first_rows(source)) is None:
                yield "the data"
            elif not are_all_rows(rows):
                yield f"rows past the first {len(rows)}"
