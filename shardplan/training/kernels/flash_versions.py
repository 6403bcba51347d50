"""FlashAttention 3 and 4, which torch runs in place of its own where their packages are installed."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from torch.nn import attention

from shardplan.schemas.gpus import FlashVersion

_MODULES: dict[FlashVersion, str] = {"FA3": "flash_attn_interface", "FA4": "flash_attn.cute"}


def is_installed(version: FlashVersion) -> bool:
    try:
        return find_spec(_MODULES[version]) is not None
    except ImportError:  # of the package around the module
        return False


@contextmanager
def flash_attention(version: FlashVersion | None) -> Iterator[None]:
    """None leaves attention as it is."""
    if version is None:
        yield
        return
    attention.activate_flash_attention_impl(version)
    try:
        yield
    finally:
        attention.restore_flash_attention_impl()
