"""An emulated GPU. Its tensors are plain CUDA tensors over host memory, and its kernels are Python.

It needs a CUDA build of torch, and no driver. See docs/emulated-gpu.md.
"""

from functools import cache


@cache
def install():
    """From here on, this process has GPUs."""
    import torch

    assert torch.version.cuda, "the emulated GPU needs a CUDA build of torch: use scripts/test-emulated"
    assert not torch.cuda.is_available(), "this machine has a real GPU: hide it with CUDA_VISIBLE_DEVICES="

    # On import, these would look for a driver once torch reports a GPU.
    import bitsandbytes  # noqa: F401
    import torch._dynamo
    import torch.distributed.fsdp

    from tests.emulated.gpu import compiler, copies, driver, flash, flex, matmuls, operators, optimizers, sdpa

    driver.install()
    operators.install(flash.KERNELS | matmuls.KERNELS | optimizers.KERNELS)
    for part in (copies, sdpa, flex, compiler):
        part.install()
