"""bitsandbytes, which is optional, and its tables of 8-bit levels."""

from functools import cache
from types import ModuleType

import torch

from shardplan.runtime.compat.torch import unset_fake_temporarily
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError


def bitsandbytes_kernels() -> ModuleType:
    try:
        from bitsandbytes import functional
    except ImportError:
        message = "quantised weights and 8-bit optimizer state need bitsandbytes"
        raise ShardplanError(codes.MISSING_EXTRA.at("", message, "pip install bitsandbytes")) from None
    kernels: ModuleType = functional
    return kernels


@cache
def dynamic_levels(device: torch.device, signed: bool = True) -> torch.Tensor:
    """The 256 values that a byte stands for, as shares of its block's scale. They are denser near zero."""
    with unset_fake_temporarily():  # the cache outlives a dry run
        levels: torch.Tensor = bitsandbytes_kernels().create_dynamic_map(signed=signed).to(device)
    return levels
