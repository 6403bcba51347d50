"""A model's safetensors files, read a slice at a time and dequantised where need be."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from shardplan.files.weight_headers import MXFP4_BLOCKS, Shape, WeightHeaders, bad_weights, fetch_weights, main_file
from shardplan.runtime.tensors import slices
from shardplan.runtime.weights.dequantize import block_factors, fp4_part, mxfp4_part
from shardplan.runtime.weights.four_bit import FourBitWeight
from shardplan.schemas.graph import Quantization
from shardplan.schemas.plan import PlannedModel
from shardplan.schemas.plan.layout import Box

_MOST_MAPPED_BYTES = 2**26


class WeightFiles(WeightHeaders):
    def __init__(self, files: Sequence[Path], quantization: Quantization | None) -> None:
        super().__init__(files, quantization)
        self._quantization = quantization
        self._opened: dict[Path, Any] = {}
        self._bytes_touched = 0
        self.transposed: Collection[str] = ()
        """The keys of the model's (inputs, outputs) weights. In 4 bits they are stored the other way round."""

    @classmethod
    def of(cls, model: PlannedModel, base: Path) -> "WeightFiles":
        return cls(fetch_weights(model, base, main_file(model)), model.quantization)

    def shape(self, key: str) -> Shape:
        shape = super().shape(key)
        return shape[::-1] if key in self.transposed and self.four_bit_state(key) else shape

    def four_bit(self, key: str) -> FourBitWeight:
        state = self.four_bit_state(key)
        assert state is not None
        return FourBitWeight(state, lambda suffix: self._whole(key + suffix))

    def _file_with(self, key: str) -> Any:
        """What was read of an open file stays in the process's resident memory, so files are closed now and then."""
        tensor = self.stored[key]
        if self._bytes_touched > _MOST_MAPPED_BYTES:
            self._opened, self._bytes_touched = {}, 0
        self._bytes_touched += tensor.stop - tensor.start
        if tensor.file not in self._opened:
            self._opened[tensor.file] = safe_open(tensor.file, "pt")
        return self._opened[tensor.file]

    def _slice(self, key: str) -> Any:
        return self._file_with(key).get_slice(key)

    def _whole(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = self._file_with(key).get_tensor(key)
        return tensor

    def _dequantized(self, key: str, box: Box) -> torch.Tensor:
        assert self._quantization is not None
        if self.four_bit_state(key):
            weight = self.four_bit(key)
            return weight.dequantized(box[::-1]).T if key in self.transposed else weight.dequantized(box)
        if key not in self.stored:
            blocks = key + MXFP4_BLOCKS
            return mxfp4_part(self._slice(blocks), self._slice(self.scales[key]), self.stored[blocks].shape[-1], box)
        try:
            factors = block_factors(self._whole(self.scales[key]), self._quantization.block, self.shape(key), box)
        except ValueError as error:
            raise bad_weights(f"cannot dequantise {key}: {error}", "use the model's bf16 checkpoint") from None
        is_fp4 = self.stored[key].dtype == "I8"
        values = fp4_part(self._slice(key), box) if is_fp4 else self._stored_part(key, box).float()
        return values.mul_(factors)

    def _stored_part(self, key: str, box: Box | None) -> torch.Tensor:
        part: torch.Tensor = self._slice(key)[slices(box)] if box else self._whole(key)
        return part

    def read(self, key: str, box: Box | None = None) -> torch.Tensor:
        if box and not all(box):
            return torch.empty(tuple(map(len, box)))
        if key in self.scales:
            return self._dequantized(key, box or tuple(map(range, self.shape(key))))
        return self._stored_part(key, box)

    def read_weight(self, key: str, box: Box | None = None) -> torch.Tensor:
        """As `read`, but raises if the tensor is quantised and has no scales."""
        self.require_weight(key)
        return self.read(key, box)
