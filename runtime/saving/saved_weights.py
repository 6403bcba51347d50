"""The trained weights of a checkpoint, read whole, one at a time, by a process that has no other ranks."""

import torch
from torch import nn

from shardplan.files.checkpoint_folders import Checkpoint, bad_checkpoint
from shardplan.runtime.saving.checkpoint_reader import CheckpointReader
from shardplan.runtime.tensors import TORCH_DTYPES, persistent_buffers
from shardplan.schemas.plan.layout import PlannedParameter


class SavedWeights:
    def __init__(self, checkpoint: Checkpoint, job_id: str) -> None:
        if checkpoint.record.job_id != job_id:
            message = f"{checkpoint.folder} was saved by a job with another model, data or training settings"
            raise bad_checkpoint(message, "name the plan or the spec that it was trained with")
        self.checkpoint, self._reader = checkpoint.folder, CheckpointReader(checkpoint)
        if problem := self._reader.damage():
            raise bad_checkpoint(problem, "export another step")
        keys = self._reader.index.state_dict_metadata
        self.names = {key.removeprefix("weight/") for key in keys if key.startswith("weight/")}
        """Of the trained weights."""

    def weight(self, planned: PlannedParameter) -> torch.Tensor:
        weight = torch.empty(planned.shape, dtype=TORCH_DTYPES[planned.dtype])
        self._reader.load_into({f"weight/{planned.name}": weight})
        return weight

    def fill_buffers(self, module: nn.Module) -> None:
        if buffers := persistent_buffers(module):
            self._reader.load_into({f"buffer/{name}": buffer for name, buffer in buffers.items()})
