"""Sharded checkpoints of what training changes. They load on any layout."""

import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import Metadata

from shardplan.files.durable import cause_of, unwritable, writing
from shardplan.files.formats import parse_record, to_json
from shardplan.files.step_folders import step_folders
from shardplan.runtime.parallel.control import on_first_rank
from shardplan.runtime.saving.atomic_folders import written_whole
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.tensors import TORCH_DTYPES, persistent_buffers
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan.layout import PlannedParameter
from shardplan.schemas.runs import CheckpointRecord, Progress

_RECORD = "checkpoint.json"


def _unusable(message: str, hint: str) -> ShardplanError:
    return ShardplanError(codes.BAD_CHECKPOINT.at("output", message, hint))


def _first_failure(error: dcp.CheckpointException) -> BaseException:
    """torch collects the error of each rank into one."""
    cause, _ = next(iter(error.failures.values()))
    return cause


def _state(sharded: ShardedModel[Any]) -> dict[str, torch.Tensor]:
    """The live tensors themselves, so that loading fills them in place."""
    sharded.reshard()
    state = {f"buffer/{name}": buffer for name, buffer in persistent_buffers(sharded.module).items()}
    state |= {f"weight/{name}": parameter.detach() for name, parameter in sharded.trainable.items()}
    return state | dict(sharded.optimizer.named_state())


def _record_if_complete(checkpoint: Path) -> CheckpointRecord | None:
    try:
        record = parse_record(checkpoint / _RECORD, (checkpoint / _RECORD).read_bytes(), CheckpointRecord)
        if record is None:
            return None
        is_complete = all((checkpoint / name).stat().st_size == size for name, size in record.file_sizes.items())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise _unusable(f"cannot read {checkpoint}: {error.strerror}", "check the folder's permissions") from None
    return record if is_complete else None


def _latest(folder: Path) -> tuple[Path, CheckpointRecord] | None:
    for checkpoint in step_folders(folder):
        if record := _record_if_complete(checkpoint):
            return checkpoint, record
    return None


def saved_progress(folder: Path) -> Progress:
    """The progress of the latest complete checkpoint, or step 0 if there is none."""
    latest = _latest(folder)
    if latest is None:
        return Progress()
    _, record = latest
    return record.progress


def _remove_old(folder: Path, saved: Path, keep: int) -> None:
    folders = step_folders(folder)
    earlier = folders[folders.index(saved) + 1 :]
    kept = [each for each in earlier if _record_if_complete(each)][: keep - 1]
    for each in (*earlier, *folder.glob(".step-*")):
        if each not in kept:
            shutil.rmtree(each, ignore_errors=True)


def _require_job(checkpoint: Path, record: CheckpointRecord, job_id: str) -> None:
    if record.job_id != job_id:
        message = f"{checkpoint} was saved by a job with another model, data or training settings"
        raise ShardplanError(codes.OUTPUT_IN_USE.at("output", message, "choose another folder"))


def save_checkpoint(sharded: ShardedModel[Any], folder: Path | str, step: int, examples: int = 0) -> None:
    """A collective. Writes `folder/step-N`. Older checkpoints are removed only once the new one is complete."""
    folder, plan = Path(folder), sharded.plan
    checkpoint = folder / f"step-{step}"
    progress = Progress(step=step, examples=examples)

    def write_record() -> None:
        with writing(checkpoint):
            sizes = {file.name: file.stat().st_size for file in sorted(partial.iterdir())}
            record = CheckpointRecord(job_id=plan.job_id, progress=progress, file_sizes=sizes)
            (partial / _RECORD).write_text(to_json(record))

    if latest := on_first_rank(lambda: _latest(folder)):
        latest_folder, latest_record = latest
        _require_job(latest_folder, latest_record, plan.job_id)
        if latest_record.progress.step > step:  # it would be loaded in place of this one
            message = f"{latest_folder} is later than step {step}"
            raise ShardplanError(codes.OUTPUT_IN_USE.at("output", message, "load it first, or choose another folder"))
    with written_whole(checkpoint) as partial:
        try:
            dcp.save(_state(sharded), storage_writer=dcp.FileSystemWriter(partial))
        except dcp.CheckpointException as error:
            raise unwritable(checkpoint, _first_failure(error)) from None
        on_first_rank(write_record)
    on_first_rank(lambda: _remove_old(folder, checkpoint, plan.training.keep_checkpoints))


def load_checkpoint(sharded: ShardedModel[Any], folder: Path | str) -> Progress:
    """A collective. Restores the latest complete checkpoint in `folder`. Without one, it returns step 0."""
    latest = on_first_rank(lambda: _latest(Path(folder)))
    if latest is None:
        return Progress()
    checkpoint, record = latest
    _require_job(checkpoint, record, sharded.plan.job_id)
    state, reader = _state(sharded), dcp.FileSystemReader(checkpoint)
    hint = "remove it to go back to the checkpoint before"
    try:
        dcp.load(state, storage_reader=reader)
    except dcp.CheckpointException as error:
        raise _unusable(f"cannot load {checkpoint}: {cause_of(_first_failure(error))}", hint) from None
    if unused := sorted(reader.read_metadata().state_dict_metadata.keys() - state.keys()):
        raise _unusable(f"{checkpoint} holds {unused[0]}, which this model does not train", hint)
    return record.progress


def kept_checkpoints(folder: Path) -> dict[int, Path]:
    """The complete checkpoints by step, latest first."""
    records = ((checkpoint, _record_if_complete(checkpoint)) for checkpoint in step_folders(folder))
    return {record.progress.step: checkpoint for checkpoint, record in records if record}


class _ReaderWithIndex(dcp.FileSystemReader):
    """Reads the checkpoint's index once, where torch would read it again for each load."""

    _index: Metadata | None = None

    def read_metadata(self, *arguments: Any, **options: Any) -> Metadata:
        if self._index is None:
            self._index = super().read_metadata(*arguments, **options)
        return self._index


class SavedWeights:
    """Reads the weights and buffers of a complete checkpoint whole, one at a time, with no other rank."""

    def __init__(self, checkpoint: Path, job_id: str) -> None:
        record = _record_if_complete(checkpoint)
        if record is None:
            raise _unusable(f"{checkpoint} is incomplete", "use another step")
        if record.job_id != job_id:
            message = f"{checkpoint} was saved by a job with another model, data or training settings"
            raise _unusable(message, "name the plan or the spec that it was trained with")
        self.checkpoint, self._reader = checkpoint, _ReaderWithIndex(checkpoint)
        try:
            keys = self._reader.read_metadata().state_dict_metadata
        except Exception as error:  # unpickling a damaged index may raise anything
            raise self._unreadable(error) from None
        self.names = {key.removeprefix("weight/") for key in keys if key.startswith("weight/")}
        """Of the trained weights."""

    def _unreadable(self, error: BaseException) -> ShardplanError:
        return _unusable(f"cannot load {self.checkpoint}: {cause_of(error)}", "use another step")

    def _load(self, state: dict[str, torch.Tensor]) -> None:
        try:
            dcp.load(state, storage_reader=self._reader)
        except dcp.CheckpointException as error:
            raise self._unreadable(_first_failure(error)) from None

    def weight(self, planned: PlannedParameter) -> torch.Tensor:
        weight = torch.empty(planned.shape, dtype=TORCH_DTYPES[planned.dtype])
        self._load({f"weight/{planned.name}": weight})
        return weight

    def fill_buffers(self, module: nn.Module) -> None:
        if buffers := persistent_buffers(module):
            self._load({f"buffer/{name}": buffer for name, buffer in buffers.items()})
