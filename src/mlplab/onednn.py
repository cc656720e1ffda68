"""Routing float32 CPU matmuls to oneDNN where that is faster than MKL and equally precise."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

MATMUL_BACKEND: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
SETTINGS_LOCK = threading.RLock()  # thread count and precision are process-wide


@cache
def is_onednn_exact() -> bool:
    """Return whether allowing bf16 moves matmuls to oneDNN (twice as fast on AMD) without rounding their inputs.

    oneDNN rounds to bf16 only on CPUs with AMX. A product that bf16 cannot represent confirms this.
    """
    capabilities = torch.cpu.get_capabilities()
    if not capabilities.get("avx512_bf16") or capabilities.get("amx_tile"):
        return False

    probe = torch.full((256, 256), 1 + 2**-23)
    with use_matmul_precision("bf16"):
        return torch.equal(probe @ torch.eye(256), probe)


@contextmanager
def use_matmul_precision(precision: str) -> Iterator[None]:
    previous = MATMUL_BACKEND.fp32_precision
    MATMUL_BACKEND.fp32_precision = precision
    try:
        yield
    finally:
        MATMUL_BACKEND.fp32_precision = previous


@contextmanager
def use_cpu_threads(threads: int) -> Iterator[None]:
    """Run the block on `threads` threads, with the fastest matmul backend that keeps float32 precision."""
    with SETTINGS_LOCK:
        previous = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            with use_matmul_precision("bf16" if is_onednn_exact() else "ieee"):
                yield
        finally:
            torch.set_num_threads(previous)
