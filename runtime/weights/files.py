"""A model's safetensors files, read a slice at a time and dequantised where need be."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from shardplan.files.weight_headers import MXFP4_BLOCKS, WeightHeaders, bad_weights, fetch_weights, main_file
from shardplan.runtime.tensors import slices
from shardplan.runtime.weights.dequantize import dequantize_blocks, dequantize_mxfp4
from shardplan.schemas.plan import PlannedModel
from shardplan.schemas.plan.layout import Box


class WeightFiles(WeightHeaders):
    def __init__(self, model: PlannedModel, base: Path) -> None:
        files = fetch_weights(model, base, main_file(model))
        super().__init__(files, model.quantization)
        self._quantization = model.quantization
        self._opened = {file: safe_open(file, "pt") for file in files}

    def _slice(self, key: str) -> Any:
        return self._opened[self.stored[key].file].get_slice(key)

    def _whole(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = self._opened[self.stored[key].file].get_tensor(key)
        return tensor

    def read(self, key: str, box: Box | None = None) -> torch.Tensor:
        if box and not all(box):
            return torch.empty(tuple(map(len, box)))
        wanted = slices(box or ())
        if key not in self.stored:
            blocks, scales = (self._slice(name)[wanted[:1] or ...] for name in (key + MXFP4_BLOCKS, self.scales[key]))
            return dequantize_mxfp4(blocks, scales)[(slice(None), *wanted[1:])]
        if self._quantization and key in self.scales:
            try:
                weight = dequantize_blocks(self._whole(key), self._whole(self.scales[key]), self._quantization.block)
            except ValueError as error:
                raise bad_weights(f"cannot dequantise {key}: {error}", "use the model's bf16 checkpoint") from None
            return weight[wanted]
        part: torch.Tensor = self._slice(key)[wanted] if wanted else self._whole(key)
        return part

    def read_weight(self, key: str, box: Box | None = None) -> torch.Tensor:
        """As `read`, but raises if the tensor is quantised and has no scales."""
        self.require_weight(key)
        return self.read(key, box)
