"""Prints this machine and the versions of the packages that bear on a GPU run: `python -m benchmarks.versions gpu`."""

import os
import platform
import sys
from importlib.metadata import PackageNotFoundError, version

from benchmarks.measure import header, row

_REQUIRED = ("torch", "transformers", "peft", "accelerate", "pydantic")
_OPTIONAL = ("triton", "bitsandbytes", "torchao", "trl", "liger-kernel", "flash-attn", "flash-attn-3", "flash-attn-4")


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def main(device: str) -> None:
    header("What", "Found")
    row("Python", f"{platform.python_version()}, on {os.cpu_count()} cores")
    for package in (*_REQUIRED, *_OPTIONAL):
        row(package, _version(package))
    # Only now, so that the versions are there to explain an import that fails.
    import torch

    from benchmarks.machine import cluster_of

    if device != "cpu":
        card = torch.cuda.get_device_properties(0)
        row("Card", f"{card.name}, compute capability {card.major}.{card.minor}, {card.total_memory / 2**30:.1f} GiB")
        row("CUDA or ROCm", torch.version.cuda or torch.version.hip)
    row("`cluster`", f"`{cluster_of(device, 1)}`")


if __name__ == "__main__":
    main(sys.argv[1])
