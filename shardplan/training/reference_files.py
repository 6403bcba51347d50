"""The files in which a run keeps its reference log-probabilities."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from shardplan.files.durable import replacing

_TENSOR = "log_probs"


class References(NamedTuple):
    values: NDArray[np.float32]
    """(examples, 2). NaN: not computed, since no step of the run takes that example."""
    data: str
    """Identifies the job and the examples."""
    model: str
    """Identifies the weights that computed them."""

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.values.tobytes() + f"{self.data} {self.model}".encode()).hexdigest()


def write_references(file: Path, references: References) -> None:
    metadata = {"data": references.data, "model": references.model, "checksum": references.checksum}
    with replacing(file) as partial:
        file.parent.mkdir(exist_ok=True)
        save_file({_TENSOR: references.values}, partial, metadata)


def read_references(file: Path) -> References | None:
    """None if the file is missing or damaged."""
    with suppress(OSError, SafetensorError, KeyError), safe_open(file, "numpy") as stored:
        metadata = stored.metadata() or {}
        found = References(stored.get_tensor(_TENSOR).copy(), metadata["data"], metadata["model"])
        return found if found.checksum == metadata["checksum"] else None
    return None
