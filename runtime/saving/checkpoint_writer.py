"""Writes checkpoints, from the live tensors or in the background from a copy in host memory.

A written checkpoint is hidden until it is published, so that a run can first make sure that its weights are sound.
"""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from shardplan.files.checkpoint_folders import RECORD_FILE, partial_folder, publish, remove_unfinished
from shardplan.files.checksums import checksum_of, with_checksum
from shardplan.files.durable import sync, unwritable, writing
from shardplan.files.formats import to_json
from shardplan.runtime.compat.torch import checkpoint_files_of, like, local
from shardplan.runtime.parallel.control import from_every_rank, largest, saving_group
from shardplan.runtime.saving.checkpoint_reader import first_failure
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.tensors import persistent_buffers
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.runs import CheckpointRecord, Progress, Results

State = dict[str, torch.Tensor]


def live_state(sharded: ShardedModel[Any]) -> State:
    """The live tensors themselves, so that loading fills them in place."""
    sharded.reshard()
    state = {f"buffer/{name}": buffer for name, buffer in persistent_buffers(sharded.module).items()}
    state |= {f"weight/{name}": parameter for name, parameter in sharded.trainable.items()}
    return state | dict(sharded.optimizer.named_state())


def _host_twin(state: State, device: torch.device) -> State:
    """Zeros, because the first write to new memory takes longer than the copy itself."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # a new thread starts on the first GPU
    shards = {name: local(tensor) for name, tensor in state.items()}
    return {name: like(state[name], torch.zeros(shard.shape, dtype=shard.dtype)) for name, shard in shards.items()}


class CheckpointWriter:
    """Every method is a collective."""

    def __init__(self, sharded: ShardedModel[Any], folder: Path) -> None:
        self._sharded, self._folder = sharded, folder
        self._group = saving_group()
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._work: list[Future[None]] = []
        self._copy: Future[State] | None = None
        self._unpublished: int | None = None

    @property
    def has_unpublished(self) -> bool:
        return self._unpublished is not None

    def work_in_background(self) -> None:
        """Sets aside host memory for a copy of this rank's shards, which lasts as long as the writer."""
        self._copy = self._thread.submit(_host_twin, live_state(self._sharded), self._sharded.ranks.device)

    def _together(self, checkpoint: Path, work: Callable[[], Any], on_all: bool = False) -> list[Any]:
        """Runs `work` on the first rank or on all. If it cannot write, every rank raises."""

        def attempt() -> Any:
            with writing(checkpoint):
                return work() if on_all or dist.get_rank() == 0 else None

        return from_every_rank(attempt, self._group)

    def _write(self, state: State, progress: Progress, results: Results | None) -> None:
        folder, checkpoint = partial_folder(self._folder, progress.step), self._folder / f"step-{progress.step}"

        def begin() -> None:
            remove_unfinished(self._folder)
            folder.mkdir(parents=True)

        def own_checksums() -> dict[str, str]:
            return {file.name: checksum_of(file) for file in folder.glob(checkpoint_files_of(dist.get_rank()))}

        def write_record(by_rank: list[dict[str, str]]) -> None:
            checksums = {name: checksum for each in by_rank for name, checksum in each.items()}
            checksums |= {file.name: checksum_of(file) for file in folder.iterdir() if file.name not in checksums}
            record = CheckpointRecord(
                job_id=self._sharded.plan.job_id,
                progress=progress,
                file_sizes={name: (folder / name).stat().st_size for name in sorted(checksums)},
                checksums=dict(sorted(checksums.items())),
                base_weights=self._sharded.base_weights,
                results=results,
            )
            (folder / RECORD_FILE).write_text(to_json(with_checksum(record)))
            sync(folder / RECORD_FILE)
            sync(folder)

        self._together(checkpoint, begin)
        try:
            try:
                # Copying ahead is for tensors on a GPU, and would open a stream there.
                has_device_tensors = any(local(each).is_cuda for each in state.values())
                writer = dcp.FileSystemWriter(folder, **({} if has_device_tensors else {"per_thread_copy_ahead": 0}))  # type: ignore[arg-type]
                dcp.save(state, storage_writer=writer, process_group=self._group)
            except dcp.CheckpointException as error:
                raise unwritable(checkpoint, first_failure(error)) from None
            self._together(checkpoint, partial(write_record, self._together(checkpoint, own_checksums, on_all=True)))
        except ShardplanError:
            shutil.rmtree(folder, ignore_errors=True)  # frees the space, in case the disk is full
            raise

    @torch.no_grad()
    def write(self, progress: Progress, results: Results | None = None, wait: bool = False) -> None:
        """Takes the place of any checkpoint that was not published."""
        self.wait()
        state = live_state(self._sharded)
        if wait or self._copy is None:
            self._write({name: tensor.detach() for name, tensor in state.items()}, progress, results)
        else:
            copy = self._copy.result()
            for name, tensor in state.items():
                local(copy[name]).copy_(local(tensor))
            self._work.append(self._thread.submit(self._write, copy, progress, results))
        self._unpublished = progress.step

    def _publish(self, step: int, remove_old: bool, after: list[Future[None]]) -> None:
        for each in after:
            each.result()
        training = self._sharded.plan.training
        work = partial(
            publish, self._folder, step, training.keep_checkpoints if remove_old else None, training.keep_best
        )
        self._together(self._folder / f"step-{step}", work)

    def publish(self, remove_old: bool = True) -> None:
        """Publishes the last checkpoint as soon as it is written, and then removes old ones."""
        if self._unpublished is not None:
            self._work.append(self._thread.submit(self._publish, self._unpublished, remove_old, list(self._work)))
            self._unpublished = None

    def discard(self) -> None:
        """Removes a checkpoint that was not published."""
        self.wait()
        self._unpublished = None
        self._together(self._folder, partial(remove_unfinished, self._folder))

    def wait(self) -> None:
        """Raises if a write failed."""
        work, self._work = self._work, []
        for each in work:
            each.result()

    def raise_if_failed(self) -> None:
        """Does not wait for a write that is under way."""
        if self._work and not largest(not all(each.done() for each in self._work)):
            self.wait()

    def close(self) -> None:
        self._thread.shutdown()


@contextmanager
def checkpoint_writer(sharded: ShardedModel[Any], folder: Path) -> Iterator[CheckpointWriter]:
    writer = CheckpointWriter(sharded, folder)
    try:
        yield writer
        writer.wait()
    finally:
        writer.close()
