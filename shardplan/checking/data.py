"""Checks the data of a spec or a plan. Its diagnostics stay out of the plan, which is the same without the data."""

from pathlib import Path

from shardplan.checking.tokenizers import with_tokenizer
from shardplan.data.check import absent_data, check_data
from shardplan.data.sources import sources_of
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostics, ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.training import PlannedData


def data_diagnostics(data: PlannedData, folder: Path, plan: Plan | None, plan_folder: Path) -> Diagnostics:
    """The data's paths start at `folder`."""
    has_rows = len(absent_data(data, folder, codes.DATA_NOT_FOUND)) < len(sources_of(data, folder))
    try:
        if plan and has_rows:
            plan = with_tokenizer(plan, plan_folder)
    except ShardplanError as error:
        return error.diagnostics + check_data(data, folder, None, plan_folder)
    return check_data(data, folder, plan, plan_folder)
