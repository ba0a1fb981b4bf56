"""The memory allocators of this process."""

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

MMAP_THRESHOLD_BYTES, TRIM_THRESHOLD_BYTES = 2**30, 2**31 - 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC_MAX_DEFAULT_MMAP_THRESHOLD = 2**25


def free_gpu_memory() -> None:
    """Release torch's cached GPU memory, which training workers and vLLM need."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@contextmanager
def reuse_freed_memory() -> Iterator[None]:
    """Make glibc keep the pages of freed tensors. Otherwise every training step faults them in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, _GLIBC_MAX_DEFAULT_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _GLIBC_MAX_DEFAULT_MMAP_THRESHOLD)
        libc.malloc_trim(0)
