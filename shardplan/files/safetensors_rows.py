"""Reads a few rows of a weight matrix, from a folder or straight from the hub. Nothing here imports torch."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardplan.files.model_files import INDEX_FILE, SINGLE_FILE
from shardplan.files.paths import under
from shardplan.files.text import MAX_FILE_BYTES
from shardplan.schemas.graph.sources import HubSource, Source

ReadBytes = Callable[[str, int, int], bytes]
"""Given a file's name, an offset and the most bytes to read."""

_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_SECONDS_TO_ANSWER = 30


def _read_file(folder: Path, name: str, offset: int, size: int) -> bytes:
    with (folder / name).open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _read_hub(source: HubSource, name: str, offset: int, size: int) -> bytes:
    from huggingface_hub import get_session, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    if isinstance(local := try_to_load_from_cache(source.id, name, revision=source.revision), str):
        return _read_file(Path(local).parent, Path(local).name, offset, size)
    url = hf_hub_url(source.id, name, revision=source.revision)
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}"}
    try:
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_SECONDS_TO_ANSWER
        ) as answer:
            if answer.status_code == 206:  # anything else would be an error, or the whole file
                return answer.read()
    except Exception as error:  # the hub's HTTP client has an exception tree of its own
        raise OSError(str(error)) from None
    raise OSError(f"cannot read a part of {name}")


@dataclass(frozen=True)
class StoredMatrix:
    name: str
    shape: tuple[int, int]
    dtype: str
    read: Callable[[int, int], bytes]
    offset: int

    def rows(self, indices: Sequence[int]) -> NDArray[np.float32]:
        """`indices` are sorted. Each run of neighbours is one read."""
        dtype = np.dtype(_DTYPES[self.dtype])
        row_bytes = self.shape[1] * dtype.itemsize
        runs = ([index for _, index in run] for _, run in groupby(enumerate(indices), lambda each: each[1] - each[0]))
        content = b"".join(self.read(self.offset + run[0] * row_bytes, len(run) * row_bytes) for run in runs)
        stored = np.frombuffer(content, dtype).reshape(len(indices), self.shape[1])
        # bf16 is the upper half of fp32.
        return (stored.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else stored.astype(np.float32)


def _reader(source: Source, base: Path) -> ReadBytes:
    if isinstance(source, HubSource):
        return partial(_read_hub, source)
    return partial(_read_file, under(base, source.path))


def _weight_map(read: ReadBytes) -> dict[str, str] | None:
    """The file of each tensor. None: there is only one file."""
    try:
        read(SINGLE_FILE, 0, 1)
    except OSError:
        return dict(json.loads(read(INDEX_FILE, 0, MAX_FILE_BYTES))["weight_map"])
    return None


def _header(read: ReadBytes, file: str) -> tuple[dict[str, Any], int]:
    """With the offset at which the tensors start."""
    header_bytes = min(int.from_bytes(read(file, 0, 8), "little"), MAX_FILE_BYTES)
    return json.loads(read(file, 8, header_bytes)), 8 + header_bytes


def stored_keys(source: Source, base: Path) -> list[str]:
    """Raises `OSError` or `ValueError` if the files cannot be read."""
    read = _reader(source, base)
    return list(_weight_map(read) or _header(read, SINGLE_FILE)[0])


def stored_matrices(source: Source, base: Path, is_wanted: Callable[[str], bool]) -> Iterator[StoredMatrix]:
    """The unquantised matrices with wanted names. Raises `OSError` or `ValueError` if the files cannot be read."""
    read = _reader(source, base)
    weight_map = _weight_map(read)
    files = {SINGLE_FILE} if weight_map is None else {file for name, file in weight_map.items() if is_wanted(name)}
    for file in sorted(files):
        header, start = _header(read, file)
        for name, entry in header.items():
            if is_wanted(name) and len(entry.get("shape", ())) == 2 and entry["dtype"] in _DTYPES:
                offset = start + entry["data_offsets"][0]
                yield StoredMatrix(name, tuple(entry["shape"]), entry["dtype"], partial(read, file), offset)
