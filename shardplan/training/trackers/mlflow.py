"""Metrics and settings in MLflow. Unlike `mlflow.start_run`, its client records no user, source file or commit."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import mlflow
from mlflow.entities import Metric, Param, Run
from mlflow.exceptions import MlflowException

from shardplan.schemas.diagnostic import in_brief
from shardplan.training.trackers.settings import Setting
from shardplan.training.trackers.tracker import LoggedStep, Status, cannot_start, default_variables

# By default, a server that is not there is tried for four minutes.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


def _experiment_id(client: mlflow.MlflowClient) -> str:
    if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return given
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "shardplan"
    experiment = client.get_experiment_by_name(name)
    return str(experiment.experiment_id if experiment else client.create_experiment(name))


def _earlier_run(client: mlflow.MlflowClient, run_id: str) -> Run | None:
    try:
        run = client.get_run(run_id)
        if run.info.lifecycle_stage == "active":
            return run
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    print(f"MLflow does not have the run {run_id}, so a new one starts", file=sys.stderr)
    return None


def _new_params(run: Run, settings: Mapping[str, Setting], done: int) -> list[Param]:
    """A param cannot change, so a setting that has changed gets a key that says from which step."""
    logged = run.data.params
    params = {}
    for key, value in settings.items():
        if logged.get(key) != str(value):
            params[f"{key}.from_step_{done + 1}" if key in logged else key] = str(value)
    return [Param(key, value) for key, value in params.items() if key not in logged]


class MlflowTracker:
    name = "MLflow"

    def __init__(self, store: Path, settings: Mapping[str, Setting], run_id: str | None, done: int) -> None:
        """`store` is the folder to use unless MLFLOW_TRACKING_URI is set."""
        store = store.resolve()
        run_id = run_id or os.environ.get("MLFLOW_RUN_ID")
        try:
            with default_variables(_IMPATIENT):
                client = mlflow.MlflowClient(None if mlflow.is_tracking_uri_set() else store.as_uri())
                run = _earlier_run(client, run_id) if run_id else None
                run = run or client.create_run(_experiment_id(client), run_name=store.parent.name)
                client.update_run(run.info.run_id, status="RUNNING")
                client.log_batch(run.info.run_id, params=_new_params(run, settings, done), synchronous=True)
        except Exception as error:  # its own errors, those of a database's driver, and the system's
            hint = f"check the MLFLOW_ variables; without MLFLOW_TRACKING_URI, the run is kept in {store}"
            raise cannot_start("train.mlflow", self.name, in_brief(error), hint) from None
        self._client = client
        self.run_id: str = run.info.run_id

    def log(self, steps: Sequence[LoggedStep]) -> None:
        metrics = [
            Metric(name, value, int(wall_time * 1000), step)
            for step, wall_time, values in steps
            for name, value in values.items()
        ]
        self._client.log_batch(self.run_id, metrics=metrics, synchronous=True)

    def finish(self, status: Status) -> None:
        self._client.set_terminated(self.run_id, status.upper())
