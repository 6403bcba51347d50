"""Whether the output folder can be written, and whether this job may go on in it."""

import os
from pathlib import Path

from shardplan.checking.preflight.findings import Findings, Unchecked
from shardplan.checking.runnable import missing_keys
from shardplan.data.check import absent_data
from shardplan.files.base_weights import base_weight_files, stamp_of
from shardplan.files.checkpoint_folders import complete_checkpoints
from shardplan.files.paths import under
from shardplan.schemas import codes
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.training import Steps
from shardplan.training.job_record import job_of
from shardplan.training.output import Output

_MOST_NAME_BYTES = 255


def _nearest_existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.parents) if os.path.lexists(each))


def _unwritable(plan: Plan, output: Output) -> Findings:
    folder = output.folder
    nearest = _nearest_existing(folder.absolute())
    hint = "choose another output folder"
    trackers = {output.tensorboard: plan.training.tensorboard, output.mlflow: plan.training.mlflow}
    for path in (nearest, output.checkpoints, output.tokens, *(each for each, is_on in trackers.items() if is_on)):
        if os.path.lexists(path) and not path.is_dir():
            yield codes.FILE_UNWRITABLE.at("output", f"cannot write to {folder}: {path} is not a folder", hint)
            return
    if any(len(os.fsencode(name)) > _MOST_NAME_BYTES for name in folder.parts):
        yield codes.FILE_UNWRITABLE.at("output", "a name in the output's path is too long", hint)
    elif plan.training.mlflow and "MLFLOW_TRACKING_URI" not in os.environ and "artifacts" in folder.resolve().parts:
        message = "MLflow's file store cannot be under a folder that is named artifacts"
        yield codes.TRACKER_FAILED.at("train.mlflow", message, f"set MLFLOW_TRACKING_URI, or {hint}")
    elif not os.access(nearest, os.W_OK | os.X_OK):
        message = f"cannot write to {folder}: {nearest} is read-only for this user"
        error = codes.FILE_UNWRITABLE.at("output", message, hint)
        # Where the folder's parent is missing too, it may be on a volume that only the job's machines have.
        is_elsewhere = nearest not in (folder.absolute(), folder.absolute().parent)
        warning = codes.OUTPUT_NOT_FOUND.at("output", message, "check again where the job will run")
        yield Unchecked("the output folder", warning, error) if is_elsewhere else error


def _rewritten_weights(plan: Plan, plan_folder: Path, output: Output) -> Findings:
    files = base_weight_files(plan.model, plan_folder)
    for latest in complete_checkpoints(output.checkpoints)[:1]:
        saved = latest.record.base_weights
        if saved and all(file.exists() for file in files.values()) and saved.stamp != stamp_of(files):
            message = f"the model's weight files were written after {latest.folder} was trained on them"
            hint = "a run compares their values, and stops if they differ"
            yield Unchecked("the weights' values", codes.WEIGHTS_REWRITTEN.at("model.source", message, hint))


def output_findings(plan: Plan, plan_folder: Path) -> Findings:
    if plan.data is None or plan.model.own_module:
        return
    if plan.output is None:
        (error,) = missing_keys(plan, ["output"])
        # A spec that could not run here anyway may only size a job, and name data for the sake of its max_length.
        lacks_files = not all(file.exists() for file in base_weight_files(plan.model, plan_folder).values())
        is_sizing = plan.model.lacks_weights or lacks_files or absent_data(plan.data, plan_folder, codes.BAD_DATA)
        yield codes.NO_OUTPUT.at("output", error.message, error.hint) if is_sizing else error
        return
    output = Output(under(plan_folder, plan.output))
    if problems := list(_unwritable(plan, output)):
        yield from problems
        return
    if output.require_same_settings(job_of(plan, plan_folder, output.folder)) is None:
        return
    done, exported, length = output.latest_progress(), output.exported_step(), plan.training.length
    if isinstance(length, Steps) and exported < max(length.steps, done.step):
        output.require_resumable(done, is_past_the_end=done.step > length.steps)
    elif not exported:
        output.require_resumable(done, is_past_the_end=False)
    elif not done.step and not isinstance(length, Steps):
        message = f"{output.folder} holds a finished model but no checkpoint, so more epochs cannot be added"
        yield Unchecked(
            "that no steps are left", codes.CANNOT_EXTEND.at("output", message, "for more, use a new folder")
        )
    yield from _rewritten_weights(plan, plan_folder, output)
    yield Unchecked("the checkpoints' checksums, and that the rows are those that the run began with")
