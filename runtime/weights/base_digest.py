"""Takes the digest of a model's weight files, so that a checkpoint is never put on other base weights."""

from pathlib import Path

import torch.distributed as dist
from xxhash import xxh3_128

from shardplan.files.base_weights import base_weight_files, stamp_of
from shardplan.files.weight_headers import StoredTensor, read_header
from shardplan.runtime.parallel.control import from_every_rank
from shardplan.schemas.plan import PlannedModel
from shardplan.schemas.runs import BaseWeights

_BYTES_AT_ONCE = 2**20


def _hash_of(name: str, tensor: StoredTensor) -> int:
    digest = xxh3_128(repr((name, tensor.dtype, tensor.shape)).encode())
    with tensor.file.open("rb") as content:
        content.seek(tensor.start)
        for start in range(tensor.start, tensor.stop, _BYTES_AT_ONCE):
            digest.update(content.read(min(_BYTES_AT_ONCE, tensor.stop - start)))
    return digest.intdigest()


def identify_base_weights(model: PlannedModel, plan_folder: Path) -> BaseWeights | None:
    """A collective, in which each rank reads its share of the tensors. None unless the weights are in a folder.

    Even then the ranks meet here, so that one which is slow to download or load is waited for with no timeout.
    """
    files = base_weight_files(model, plan_folder)
    tensors = {
        f"{Path(name).parent}/{key}": tensor
        for name, file in files.items()
        for key, tensor in read_header(file).items()
    }
    own = sorted(tensors)[dist.get_rank() :: dist.get_world_size()]
    # A sum does not depend on how the tensors were shared out.
    total = sum(from_every_rank(lambda: sum(_hash_of(name, tensors[name]) for name in own)))
    return BaseWeights(digest=f"{total % 2**128:032x}", stamp=stamp_of(files)) if files else None
