"""Lets a CUDA build of torch run its backward pass on a machine with no driver."""

import ctypes
from pathlib import Path

import torch

# In the virtual table of ATen's AcceleratorHooksInterface. Two entries come before the first method, in the header.
_HEADER, _IS_AVAILABLE, _HAS_PRIMARY_CONTEXT, _MOST_ENTRIES = 2, 3, 4, 128


def deny_contexts() -> None:
    """The autograd engine asks if each GPU has a context, which raises without a driver. Now it is told no.

    CUDA's hooks get a copy of their virtual table, in which `isAvailable` answers in place of `hasPrimaryContext`.
    """
    entries = ctypes.POINTER(ctypes.c_void_p)
    get_hooks = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))._ZN2at6detail12getCUDAHooksEv
    allocate = ctypes.CDLL(None).malloc  # never freed, since the hooks outlive Python
    get_hooks.restype = allocate.restype = entries
    entry_bytes = ctypes.sizeof(ctypes.c_void_p)
    hooks, table = get_hooks(), allocate(_MOST_ENTRIES * entry_bytes)
    ctypes.memmove(table, hooks[0] - _HEADER * entry_bytes, _MOST_ENTRIES * entry_bytes)
    table[_HEADER + _HAS_PRIMARY_CONTEXT] = table[_HEADER + _IS_AVAILABLE]
    hooks[0] = ctypes.addressof(table.contents) + _HEADER * entry_bytes
