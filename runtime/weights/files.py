"""A model's safetensors files, read a slice at a time and dequantised where need be."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from shardplan.files.model_files import SINGLE_FILE, fetch_files
from shardplan.runtime.tensors import slices
from shardplan.runtime.weights.dequantize import dequantize_blocks, dequantize_mxfp4
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import PlannedModel
from shardplan.schemas.plan.layout import Box

_MXFP4_BLOCKS, _MXFP4_SCALES = "_blocks", "_scales"


def bad_weights(
    message: str, hint: str = "check that the config and the weight files belong together"
) -> ShardplanError:
    return ShardplanError(codes.BAD_WEIGHTS.at("model.source", message, hint))


def _open(file: Path) -> safe_open:
    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise bad_weights(f"cannot read {file}: {error}", "fetch the file again") from None


def _list_files(model: PlannedModel, base: Path, single: str) -> list[Path]:
    index = f"{single}.index.json"
    folder = fetch_files(model.source, base, (single, index))
    if (folder / single).exists() or not (folder / index).exists():
        return [folder / single]
    try:
        parts = set(json.loads((folder / index).read_bytes())["weight_map"].values())
        names = sorted((Path(single).parent / part).as_posix() for part in parts)
    except (ValueError, KeyError) as error:
        raise bad_weights(f"cannot read {folder / index}: {error!r}", "fetch the file again") from None
    return [fetch_files(model.source, base, tuple(names)) / names[0], *(folder / name for name in names[1:])]


class WeightFiles:
    def __init__(self, model: PlannedModel, base: Path, single: str = SINGLE_FILE) -> None:
        self._quantization = model.quantization
        self._files = {key: file for file in map(_open, _list_files(model, base, single)) for key in file.keys()}  # noqa: SIM118
        self._scales: dict[str, str] = {}
        method = model.quantization and model.quantization.method
        for key in self._files:
            if method == "mxfp4" and key.endswith(_MXFP4_BLOCKS):
                self._scales[key.removesuffix(_MXFP4_BLOCKS)] = key.removesuffix(_MXFP4_BLOCKS) + _MXFP4_SCALES
            elif method == "fp8" and self._slice(key).get_dtype().startswith(("F8_E4", "F8_E5", "I8")):
                names = (f"{key}_scale_inv", f"{key}_scale", f"{key.removesuffix('.weight')}.scale")
                if scales := next((name for name in names if name in self._files), None):
                    self._scales[key] = scales

    def _slice(self, key: str) -> Any:
        return self._files[key].get_slice(key)

    def _whole(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = self._files[key].get_tensor(key)
        return tensor

    def keys(self) -> set[str]:
        """The names of the weights after dequantisation, so without those of their scales."""
        packed = {key + _MXFP4_BLOCKS for key in self._scales}
        return (self._files.keys() | self._scales.keys()) - packed - set(self._scales.values())

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self._files:
            experts, outputs, groups, width = self._slice(key + _MXFP4_BLOCKS).get_shape()
            return experts, groups * width * 2, outputs
        shape = tuple(self._slice(key).get_shape())
        is_fp4 = key in self._scales and self._slice(key).get_dtype() == "I8"
        return (*shape[:-1], shape[-1] * 2) if is_fp4 else shape

    def read(self, key: str, box: Box | None = None) -> torch.Tensor:
        if box and not all(box):
            return torch.empty(tuple(map(len, box)))
        wanted = slices(box or ())
        if key not in self._files:
            blocks, scales = (self._slice(name)[wanted[:1] or ...] for name in (key + _MXFP4_BLOCKS, self._scales[key]))
            return dequantize_mxfp4(blocks, scales)[(slice(None), *wanted[1:])]
        if self._quantization and key in self._scales:
            try:
                weight = dequantize_blocks(self._whole(key), self._whole(self._scales[key]), self._quantization.block)
            except ValueError as error:
                raise bad_weights(f"cannot dequantise {key}: {error}", "use the model's bf16 checkpoint") from None
            return weight[wanted]
        part: torch.Tensor = self._slice(key)[wanted] if wanted else self._whole(key)
        return part

    def read_weight(self, key: str, box: Box | None = None) -> torch.Tensor:
        """As `read`, but raises if the tensor is quantised and has no scales."""
        part = self.read(key, box)
        if not part.is_floating_point() or part.element_size() == 1:
            message = f"{key} is stored as {part.dtype}, without scales that the config accounts for"
            raise bad_weights(message, "use the model's bf16 checkpoint")
        return part
