"""Reads a checkpoint's files: finds damage in them, and loads tensors without running anything that they hold."""

import io
import pickle
import zipfile
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import Metadata

from shardplan.files.checkpoint_folders import Checkpoint, bad_checkpoint
from shardplan.files.checksums import checksum_of
from shardplan.files.durable import cause_of
from shardplan.runtime.compat.torch import CHECKPOINT_INDEX, CHECKPOINT_INDEX_NAMES, stored_pieces
from shardplan.runtime.parallel.control import from_every_rank, side_group
from shardplan.schemas.diagnostic import ShardplanError


class _IndexUnpickler(pickle.Unpickler):
    """torch pickles the index. This builds the records that an index is made of, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):  # where the checkpoint was written, which is never used
            return PurePosixPath
        if name not in CHECKPOINT_INDEX_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def first_failure(error: dcp.CheckpointException) -> BaseException:
    """torch collects the error of each rank into one."""
    cause, _ = next(iter(error.failures.values()))
    return cause


class CheckpointReader(dcp.FileSystemReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.folder)
        self.checkpoint = checkpoint

    @cached_property
    def index(self) -> Metadata:
        with (self.checkpoint.folder / CHECKPOINT_INDEX).open("rb") as file:
            index = _IndexUnpickler(file).load()
        # torch would unpickle any entry that is not a tensor.
        if any(type(each) is not dcp.TensorStorageMetadata for each in index.state_dict_metadata.values()):
            raise pickle.UnpicklingError("it holds more than tensors")
        if type(index) is not Metadata or {name for name, _, _ in stored_pieces(index)} - self._file_names:
            raise pickle.UnpicklingError("it is not this checkpoint's")
        return index

    @property
    def _file_names(self) -> set[str]:
        return set(self.checkpoint.record.file_sizes)

    def read_metadata(self, *arguments: Any, **options: Any) -> Metadata:
        return self.index

    def _has_sound_archives(self, name: str) -> bool:
        """Format 1 recorded no checksums, but each tensor is a zip archive that has its own."""
        with (self.checkpoint.folder / name).open("rb") as file:
            for _, offset, length in sorted(each for each in stored_pieces(self.index) if each[0] == name):
                file.seek(offset)
                if zipfile.ZipFile(io.BytesIO(file.read(length))).testzip():
                    return False
        return True

    def damage(self, share: slice = slice(None)) -> str | None:
        """None if the index and that share of the files are sound."""
        folder, checksums = self.checkpoint.folder, self.checkpoint.record.checksums
        name = CHECKPOINT_INDEX
        try:
            _ = self.index
            for name in sorted(self._file_names)[share]:
                is_sound = (
                    checksum_of(folder / name) == checksums[name] if checksums else self._has_sound_archives(name)
                )
                if not is_sound:
                    return f"{folder / name} does not match its checksum"
        except (PermissionError, MemoryError) as error:  # these say nothing about the content
            raise self.unreadable(error) from None
        except Exception as error:  # a damaged pickle or archive may raise anything
            return f"{folder / name} is damaged: {cause_of(error)}"
        return None

    def damage_on_any_rank(self) -> str | None:
        """A collective, in which each rank reads its share of the files."""
        share = slice(dist.get_rank(), None, dist.get_world_size())
        return next(filter(None, from_every_rank(partial(self.damage, share))), None)

    def unreadable(self, error: BaseException) -> ShardplanError:
        message = f"cannot load {self.checkpoint.folder}: {cause_of(error) or type(error).__name__}"
        return bad_checkpoint(message, "check that it is this job's, and that it may be read")

    def load_into(self, state: dict[str, torch.Tensor]) -> None:
        """A collective."""
        try:
            dcp.load(state, storage_reader=self, process_group=side_group())  # which waits for the slowest reader
        except dcp.CheckpointException as error:
            raise self.unreadable(first_failure(error)) from None
