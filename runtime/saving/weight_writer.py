"""Writes a whole model's tensors to safetensors files, with one file's worth in memory."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from shardplan.files.model_files import INDEX_FILE, SINGLE_FILE
from shardplan.runtime.adapters.scheme import Tensors, Weights
from shardplan.schemas.plan.layout import EXPORT_FILE_BYTES


def fills_a_file(size: int) -> bool:
    return size >= EXPORT_FILE_BYTES


class WeightWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: Tensors = {}
        self._pending_bytes = 0
        self._written_bytes = 0
        self._files = 0
        self._file_of: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def add(self, tensors: Weights) -> None:
        """The tensors go into one file."""
        for name, tensor in tensors.items():
            # Copied, because safetensors refuses views of one storage, as the experts of a fused tensor are.
            self._pending[name] = tensor.clone(memory_format=torch.contiguous_format)
            self._pending_bytes += tensor.nbytes
            self._file_of[name] = self._files
        if fills_a_file(self._pending_bytes):
            self._write_pending()

    def _write_pending(self) -> None:
        save_file(self._pending, self._folder / str(self._files), metadata={"format": "pt"})
        self._files += 1
        self._written_bytes += self._pending_bytes
        self._pending, self._pending_bytes = {}, 0

    def finish(self) -> None:
        """Names the files, now that their number is known."""
        if self._pending:
            self._write_pending()
        if self._files == 1:
            (self._folder / "0").rename(self._folder / SINGLE_FILE)
            return
        names = [f"model-{index + 1:05}-of-{self._files:05}.safetensors" for index in range(self._files)]
        for index, name in enumerate(names):
            (self._folder / str(index)).rename(self._folder / name)
        weight_map = {key: names[index] for key, index in self._file_of.items()}
        index_content = {"metadata": {"total_size": self._written_bytes}, "weight_map": weight_map}
        (self._folder / INDEX_FILE).write_text(json.dumps(index_content))
