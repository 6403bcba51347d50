"""Starts the trackers that a plan names. A library is imported only if its tracker is on."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardplan.files.durable import replace_text, writing
from shardplan.schemas.plan import Plan
from shardplan.training.output import Output
from shardplan.training.trackers.settings import settings_of
from shardplan.training.trackers.tracker import Tracker

VARIABLES = {
    # Nothing is sent but metrics and settings.
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # MLflow otherwise refuses a folder as its store, and mlflow-skinny has no database.
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
"""The defaults of the libraries' environment variables. Some are read on import."""


def _stored_id(file: Path) -> str | None:
    with suppress(OSError, ValueError):
        return file.read_text().strip() or None
    return None


def start_trackers(plan: Plan, output: Output, done: int) -> Iterator[Tracker]:
    """A run that resumes after step `done` goes on in the same tracker runs."""
    training = plan.training
    if not done:  # ids from a start that saved nothing, which may have been another job's
        with writing(output.folder):
            output.wandb_id.unlink(missing_ok=True)
            output.mlflow_id.unlink(missing_ok=True)
    if training.tensorboard:
        from shardplan.training.trackers.tensorboard import TensorBoardTracker

        yield TensorBoardTracker(output.tensorboard, done)
    if training.wandb:
        from shardplan.training.trackers.wandb import WandbTracker

        wandb = WandbTracker(output.folder, settings_of(plan), _stored_id(output.wandb_id))
        yield wandb
        replace_text(output.wandb_id, f"{wandb.run_id}\n")
    if training.mlflow:
        from shardplan.training.trackers.mlflow import MlflowTracker

        mlflow = MlflowTracker(output.mlflow, settings_of(plan), _stored_id(output.mlflow_id), done)
        yield mlflow
        replace_text(output.mlflow_id, f"{mlflow.run_id}\n")
