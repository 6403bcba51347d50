"""What the headers of a model's safetensors files say. No weight is read, and nothing here imports torch."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from shardplan.files.durable import cause_of
from shardplan.files.four_bit_headers import METHOD, SCALES, FourBitState, state_keys
from shardplan.files.model_files import SINGLE_FILE, fetch_files
from shardplan.files.text import read_text
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph import Quantization
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.graph.sources import UNET_WEIGHTS
from shardplan.schemas.names import parent_of
from shardplan.schemas.plan import PlannedModel
from shardplan.schemas.plan.packing import Packing

Shape = tuple[int, ...]

MXFP4_BLOCKS, _MXFP4_SCALES = "_blocks", "_scales"
_FULL_WIDTH = ("F64", "F32", "F16", "BF16")
_WIDEST_STORAGE = 8
"""Values in 4 bits are padded to a whole number of the dtype that they are stored as."""
_LFS_POINTER = b"version https://git-lfs"


class StoredTensor(NamedTuple):
    file: Path
    dtype: str
    shape: Shape
    start: int
    stop: int


def bad_weights(
    message: str, hint: str = "check that the config and the weight files belong together"
) -> ShardplanError:
    return ShardplanError(codes.BAD_WEIGHTS.at("model.source", message, hint))


def wrong_shape(name: str, found: Shape, wanted: Shape) -> ShardplanError:
    return bad_weights(f"{name} has the shape {found} in the weight files and {wanted} in the model")


def is_lfs_pointer(start: bytes) -> bool:
    """Whether a file that starts so is what Git leaves in place of a large one that it did not fetch."""
    return start.startswith(_LFS_POINTER)


def read_header(file: Path) -> dict[str, StoredTensor]:
    try:
        with file.open("rb") as content:
            start = content.read(len(_LFS_POINTER))
            if is_lfs_pointer(start):
                raise bad_weights(f"{file} is a Git LFS pointer, and not the weights", "run `git lfs pull` there")
            safe_open(file, "numpy")  # it holds the header against the file's size
            content.seek(8)
            header = json.loads(content.read(int.from_bytes(start[:8], "little")))
            offset = content.tell()
    except OSError as error:
        raise bad_weights(f"cannot read {file}: {cause_of(error)}", "fetch the file again") from None
    except SafetensorError as error:
        raise bad_weights(f"{file} is truncated or damaged: {error}", "fetch the file again") from None
    header.pop("__metadata__", None)
    return {
        key: StoredTensor(file, entry["dtype"], tuple(entry["shape"]), *(offset + at for at in entry["data_offsets"]))
        for key, entry in header.items()
    }


def main_file(model: PlannedModel) -> str:
    """The name of the model's weight file, if it has only one. Its index has `.index.json` after that."""
    return UNET_WEIGHTS if isinstance(model.family, DiffusionUNet) else SINGLE_FILE


def weight_file_names(folder: Path, single: str) -> list[str]:
    """The single file, or the shards that the index names. They may not exist."""
    index = folder / f"{single}.index.json"
    if (folder / single).exists() or not index.exists():
        return [single]
    try:
        parts = set(json.loads(read_text(index))["weight_map"].values())
        names = sorted((Path(single).parent / part).as_posix() for part in parts)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        names = []
    if not names or not all(name.isprintable() for name in names):
        raise bad_weights(f"{index} is damaged, and does not list the weight files", "fetch the file again")
    return names


def fetch_weights(model: PlannedModel, base: Path, single: str) -> list[Path]:
    """Downloads the files of a hub model."""
    names = weight_file_names(fetch_files(model.source, base, (single, f"{single}.index.json")), single)
    folder = fetch_files(model.source, base, tuple(names))
    return [folder / name for name in names]


class WeightHeaders:
    """The weights as they are after dequantisation."""

    def __init__(self, files: Iterable[Path], quantization: Quantization | None) -> None:
        self.stored = {key: tensor for file in files for key, tensor in read_header(file).items()}
        self.scales: dict[str, str] = {}
        """For each quantised weight, the key of its scales."""
        method = quantization and quantization.method
        self._state_keys = state_keys(self.stored) if method == METHOD else {}
        self._states: dict[str, FourBitState] = {}
        self.scales |= {key: key + SCALES for key in self._state_keys}
        for key, tensor in self.stored.items():
            names: Sequence[str] = ()
            if method == "mxfp4" and key.endswith(MXFP4_BLOCKS) and len(tensor.shape) == 4:
                key = key.removesuffix(MXFP4_BLOCKS)
                names = (key + _MXFP4_SCALES,)
            elif method == "fp8" and tensor.dtype.startswith(("F8_E4", "F8_E5", "I8")):
                names = (f"{key}_scale_inv", f"{key}_scale", f"{key.removesuffix('.weight')}.scale")
            if scales := next((name for name in names if name in self.stored), None):
                self.scales[key] = scales

    def keys(self) -> set[str]:
        """Without those of the scales."""
        packed = {key + MXFP4_BLOCKS for key in self.scales}
        keys = (self.stored.keys() | self.scales.keys()) - packed - set(self.scales.values())
        if not self._state_keys:
            return keys
        return {key for key in keys if parent_of(key) not in self._state_keys} - set(self._state_keys.values())

    def _read_state(self, key: str) -> FourBitState:
        tensor = self.stored[self._state_keys[key]]
        with tensor.file.open("rb") as content:
            content.seek(tensor.start)
            state = FourBitState.parse(content.read(tensor.stop - tensor.start))
        for suffix, size in state.part_bytes.items():
            part = self.stored.get(key + suffix)
            if part is None:
                raise ValueError(f"{key + suffix} is missing")
            if not size <= part.stop - part.start < size + (1 if suffix else _WIDEST_STORAGE):
                raise ValueError(f"{key + suffix} has {part.stop - part.start:,} bytes, and not {size:,}")
        return state

    def four_bit_state(self, key: str) -> FourBitState | None:
        """None unless the weight is in bitsandbytes' 4 bits. Raises if a part of it is missing or of the wrong size."""
        if key in self._state_keys and key not in self._states:
            try:
                self._states[key] = self._read_state(key)
            except ValueError as error:
                raise bad_weights(f"cannot dequantise {key}: {error}", "fetch the model again") from None
        return self._states.get(key)

    def require_four_bit(self, key: str, packing: Packing) -> None:
        """Raises unless the packing can hold the weight's stored values as they are."""
        state = self.four_bit_state(key)
        if state is None:
            hint = "write the lock file and the plan again, on a machine that has the weights"
            raise bad_weights(f"{key} is not in 4 bits in the weight files, and the plan takes it to be", hint)
        if misfit := state.misfit(packing):
            raise bad_weights(
                f"{key} {misfit}", "use scheme: lora, which dequantises it, or the model's bf16 checkpoint"
            )

    def shape(self, key: str) -> Shape:
        """A linear layer's weight in 4 bits is (outputs, inputs), even where the model holds it transposed."""
        if state := self.four_bit_state(key):
            return state.shape
        if key not in self.stored:
            experts, outputs, groups, width = self.stored[key + MXFP4_BLOCKS].shape
            return experts, groups * width * 2, outputs
        shape = self.stored[key].shape
        is_fp4 = key in self.scales and self.stored[key].dtype == "I8"
        return (*shape[:-1], shape[-1] * 2) if is_fp4 else shape

    def is_weight(self, key: str) -> bool:
        """Whether it can be read as real numbers."""
        return key in self.scales or self.stored[key].dtype in _FULL_WIDTH

    def require_weight(self, key: str) -> None:
        if not self.is_weight(key):
            message = f"{key} is stored as {self.stored[key].dtype}, without scales that the config accounts for"
            raise bad_weights(message, "use the model's bf16 checkpoint")
