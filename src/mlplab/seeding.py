"""Seeds are derived from labels such as ("noise", seed, epoch), so that resuming needs no saved generator state."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(*labels: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(labels).encode(), digest_size=7).digest())


def seed_host_generators(*labels: object) -> int:
    """Seed the CPU generators. `torch.manual_seed` would also reseed the GPU generators of other packed trials."""
    seed = derive_seed(*labels)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    return seed


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the state of the Python, NumPy and torch generators on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_setup_hook(datamodule: Any) -> None:
    """Seed every later call of `datamodule.setup` identically, so all stages and trials draw the same random split.

    The Trainer has no hook directly before `setup`, so `datamodule` becomes an instance of a subclass of equal name.
    """
    base_class = type(datamodule)

    def setup(self: Any, stage: str) -> None:
        with preserve_rng_state():
            seed_host_generators("data")
            base_class.setup(self, stage)

    names = {"__module__": base_class.__module__, "__qualname__": base_class.__qualname__}
    datamodule.__class__ = type(base_class.__name__, (base_class,), names | {"setup": setup})
