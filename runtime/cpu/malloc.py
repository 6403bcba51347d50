"""On a CPU, keeps freed memory for the next step, as CUDA's allocator does, but no more than the plan has room for."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from shardplan.schemas.plan.estimates import Memory

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4
# Freed memory may fill this share of the headroom. The rest is for what the process grows between two looks.
_HEADROOM_KEPT = 0.75
# Kernels' code and caches alone can fill a tiny job's estimate. Trimming then slows it by half, and saves little.
_LEAST_ROOM = 2**29
# A core touches about 20 MB of new pages in this time.
_POLL_SECONDS = 0.01
# If what is in use is itself over the limit, the process may grow by this share of the limit between two trims.
_LEAST_GROWTH = 0.005


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the next step then pays a fault for each of its pages."""
    if _has_glibc():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MXFAST, 0)  # a small chunk in a fast bin keeps the holes on both sides of it apart


def resident_limit(memory: Memory) -> int:
    """The most that this process should take. Call it before the model is built."""
    resident: int = psutil.Process().memory_info().rss
    return resident + max(memory.peak_bytes + int(_HEADROOM_KEPT * memory.headroom_bytes), _LEAST_ROOM)


def _trim_above(limit: int, is_over: threading.Event) -> None:
    process, trim = psutil.Process(), ctypes.CDLL(None).malloc_trim
    threshold = limit
    while not is_over.wait(_POLL_SECONDS):
        if process.memory_info().rss > threshold:
            trim(0)
            threshold = max(limit, process.memory_info().rss + int(_LEAST_GROWTH * limit))


@contextmanager
def keeping_freed_memory(limit: int) -> Iterator[None]:
    """Gives the free pages back whenever the process has more than `limit` resident bytes.

    Tensors of changing sizes leave holes in the heap that later ones do not fit. That happens within a step, so a
    thread watches for it.
    """
    if not _has_glibc():
        yield
        return
    keep_freed_memory()
    is_over = threading.Event()
    watcher = threading.Thread(target=_trim_above, args=(limit, is_over), name="heap-trimmer", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
