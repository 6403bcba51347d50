"""The process-wide settings of a rank of `shardplan run`. Each gives way to the user's own."""

import os
from contextlib import suppress

from shardplan.files.cores import cores_for_each

# torch reads the first of these that is set.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def use_expandable_segments() -> None:
    """Keeps batches of changing lengths from fragmenting a GPU's memory. Call it before torch is imported."""
    if not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"


def _has_torchruns_default_threads() -> bool:
    """torchrun sets OMP_NUM_THREADS=1 for its ranks if it was itself started without the variable."""
    import psutil  # which `check` need not wait for

    if os.environ.get("OMP_NUM_THREADS") == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(psutil.Error):
            return "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ()  # as it was at the start
    return False


def share_cores(ranks_on_node: int) -> None:
    """Gives this rank its share of the node's cores, for loading, merging and an offloaded optimizer."""
    import torch

    is_left_open = "OMP_NUM_THREADS" not in os.environ or _has_torchruns_default_threads()
    if ranks_on_node > 1 and is_left_open and "MKL_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores_for_each(ranks_on_node))
