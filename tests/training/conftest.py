import pytest


@pytest.fixture(scope="module")
def one_process():
    """Ends the process group that a run in this process starts."""
    import torch.distributed as dist

    yield
    if dist.is_initialized():
        dist.destroy_process_group()
