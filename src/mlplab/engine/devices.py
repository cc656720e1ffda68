"""Selecting devices, workers and threads for trials. Importing this module does not import torch."""

import ctypes
import json
import os
import subprocess
import sys
import warnings
from functools import cache
from typing import Any

from mlplab.errors import ConfigError
from mlplab.settings import Config

GPU_ACCELERATORS = ("auto", "gpu", "cuda")
MISSING_GPU_ERROR = "no GPU has that index."
PROBE_TIMEOUT_SECONDS = 300
USABLE_GPUS: set[int] = set()  # failures are not cached, because a GPU that is out of memory may recover


@cache
def count_visible_gpus() -> int:
    """Return the NVIDIA driver's GPU count. It respects CUDA_VISIBLE_DEVICES and avoids the slow torch import."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def probe_gpu(index: int) -> str | None:
    """Run a kernel on GPU `index`. Return a one-sentence error message, or None on success."""
    import torch

    if index in USABLE_GPUS:
        return None
    if index >= count_visible_gpus():
        return MISSING_GPU_ERROR
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a build without CUDA."

    try:
        with warnings.catch_warnings(action="ignore"):  # torch's warnings repeat the exception message
            torch.ones(1, device=f"cuda:{index}").item()
    except Exception as error:
        return str(error).strip().splitlines()[0].split(". ")[0].rstrip(".") + "."
    USABLE_GPUS.add(index)
    return None


@cache
def probe_all_gpus() -> list[str | None]:
    """Return `probe_gpu` for every GPU. It runs in a subprocess, so that this process holds no CUDA context."""
    gpu_count = count_visible_gpus()
    if not gpu_count:
        return []

    command = [sys.executable, "-m", __name__]
    try:
        process = subprocess.run(command, capture_output=True, check=True, timeout=PROBE_TIMEOUT_SECONDS)
    except subprocess.SubprocessError:
        return ["a test kernel crashed or timed out. Check the driver with nvidia-smi."] * gpu_count
    return json.loads(process.stdout.splitlines()[-1])


def clear_failed_probes() -> None:
    """Clear the cache of `probe_all_gpus` if any GPU failed, so that the next sweep probes again."""
    if probe_all_gpus.cache_info().currsize and any(probe_all_gpus()):
        probe_all_gpus.cache_clear()


def select_gpus(config: Config) -> list[int]:
    """Return the indices of the GPUs across which a sweep distributes trials with `config`. It may be empty."""
    accelerator, devices = config["trainer"].get("accelerator", "auto"), config["trainer"].get("devices")
    if accelerator not in GPU_ACCELERATORS:
        return []

    probed = dict(enumerate(probe_all_gpus()))
    candidates = devices if isinstance(devices, list) else probed
    errors = {index: probed.get(index, MISSING_GPU_ERROR) for index in candidates}
    usable = [index for index, error in errors.items() if not error]
    if not usable:
        check_cpu_fallback(accelerator, errors)
    return usable


def select_device(config: Config, worker_gpu: int | None = None) -> tuple[str, str | None]:
    """Return the device for a trial in this process, and a message if it is the CPU because a GPU is unusable.

    `worker_gpu` is the GPU assigned to this worker. Only the returned GPU gets a CUDA context.
    """
    accelerator, devices = config["trainer"].get("accelerator", "auto"), config["trainer"].get("devices")
    if accelerator not in GPU_ACCELERATORS:
        return accelerator, None

    candidates = range(count_visible_gpus()) if worker_gpu is None else [worker_gpu]
    if isinstance(devices, list) and worker_gpu not in devices:
        candidates = devices[:1]
    errors = {}
    for index in candidates:
        errors[index] = probe_gpu(index)
        if not errors[index]:
            return f"cuda:{index}", None
    return "cpu", check_cpu_fallback(accelerator, errors)


def check_cpu_fallback(accelerator: str, errors: dict[int, str | None]) -> str | None:
    """Raise if `accelerator` requires a GPU. Otherwise return a message with the first of the GPU `errors`, if any."""
    reason = next((f"torch cannot use GPU {index}: {error}" for index, error in errors.items()), None)
    if accelerator != "auto":
        reason = reason or "no NVIDIA GPU is visible."
        raise ConfigError(f"trainer.accelerator is {accelerator}, but {reason} Set it to auto or cpu.")
    return reason and f"Training on the CPU, since {reason}"


def count_cores() -> int:
    from loky import cpu_count

    return cpu_count()


def count_ranks(config: Config) -> int:
    """Return the number of distributed processes that train one trial."""
    devices: Any = config["trainer"].get("devices", 1)
    if devices not in ("auto", -1):
        return len(devices) if isinstance(devices, list) else devices
    return len(select_gpus(config)) or (1 if config["trainer"].get("strategy", "auto") == "auto" else 2)


def count_workers(config: Config, trial_count: int, requested: int | None = None) -> int:
    """Return `requested`, or else one worker per GPU or per core, and at most `trial_count`."""
    capacity = len(select_gpus(config)) or count_cores() // (config["threads"] or 1)
    return max(1, min(requested or capacity, trial_count))


def count_threads(config: Config, worker_count: int = 1) -> int:
    """Divide the cores among the workers, or among the ranks of a distributed trial, up to OMP_NUM_THREADS."""
    rank_count = count_ranks(config)
    thread_count = count_cores() // (rank_count if rank_count > 1 else worker_count)
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(thread_count, int(limit) if limit.isdigit() else thread_count))


if __name__ == "__main__":
    print(json.dumps([probe_gpu(index) for index in range(count_visible_gpus())]))
