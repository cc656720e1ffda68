"""Process-wide tuning of the allocator and the garbage collector. Imports no torch."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def retain_freed_memory() -> None:
    """Let glibc keep up to 256 MiB of freed memory, so that activations do not page-fault on every step.

    This cannot be undone, so call it only in processes that mlplab started.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**28)


@contextmanager
def collect_new_garbage() -> Iterator[None]:
    """On exit, collect the reference cycles created in the block. Lightning's cycles keep the whole data set alive.

    Older objects are frozen meanwhile, because scanning torch's objects takes longer than a small run.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()
