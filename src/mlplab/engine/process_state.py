"""Setting and restoring the process-wide state that training changes: precision, threads, signals and logging."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any, NamedTuple

import lightning  # noqa: F401  (importing it sets state that `preserve_process_state` must save)
import torch

from mlplab.model.mlp import find_linear_layers
from mlplab.onednn import is_onednn_exact
from mlplab.seeding import preserve_rng_state
from mlplab.settings import Config

LARGE_MATMUL = 2_000_000  # multiplications; below this, extra threads and oneDNN's setup cost more than they save
LOG_LEVELS = {"lightning.pytorch": "WARNING", "lightning.fabric": "WARNING", "lightning.pytorch.profilers": "INFO"}
IGNORED_WARNINGS = [
    r".*LeafSpec.* is deprecated",
    r"GPU available but not used",
    r"The number of training batches .* is smaller than the logging interval",
    r".*does not have many workers",
    r"This instance was constructed with capturable=True",  # raised by the eager steps before graph capture
    r"Detected call of `lr_scheduler.step\(\)` before",  # the packed loop precomputes an epoch's learning rates
    r"Synchronization debug mode is a prototype",
    r"The `srun` command is available",
]


class ComputeSettings(NamedTuple):
    matmul_precision: str = "highest"  # a value for torch.set_float32_matmul_precision
    thread_count: int = 1

    def apply(self) -> None:
        set_float32_precision(self.matmul_precision)
        if self.thread_count != torch.get_num_threads():
            torch.set_num_threads(self.thread_count)


def select_compute_settings(
    module: torch.nn.Module, batch_size: int | None, device: torch.device, config: Config
) -> ComputeSettings:
    if device.type != "cpu":
        return ComputeSettings("high" if config["tf32"] else "highest", config["threads"])

    sizes = [layer.in_features * layer.out_features for layer in find_linear_layers(module)]
    is_small = sizes and (batch_size or 1024) * fmean(sizes) < LARGE_MATMUL and sum(sizes) < LARGE_MATMUL / 2
    has_convolution = any(parameter.ndim > 2 for parameter in module.parameters())
    if is_small and not has_convolution:
        return ComputeSettings()
    return ComputeSettings("medium" if is_onednn_exact() else "highest", config["threads"])


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Silence expected warnings, and on exit restore all global state that an engine may have changed."""
    with ExitStack() as stack:
        stack.callback(restore_cuda_variables, get_cuda_variables())
        # Lightning sets this to allow forking. It makes every optimizer step reload NVIDIA's management library.
        if (nvml_check := os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)) is not None:
            stack.callback(os.environ.update, PYTORCH_NVML_BASED_CUDA_CHECK=nvml_check)

        backends: Any = torch.backends
        for backend in (backends.mkldnn.matmul, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.conv.fp32_precision == "tf32")
        stack.callback(setattr, backends.cudnn, "benchmark", backends.cudnn.benchmark)
        stack.callback(torch.set_float32_matmul_precision, get_matmul_precision())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        stack.enter_context(preserve_rng_state())
        stack.enter_context(torch.enable_grad())

        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, signal_number, signal.getsignal(signal_number) or signal.SIG_DFL)

        for name, level in LOG_LEVELS.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        stack.enter_context(warnings.catch_warnings())
        for pattern in IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        yield


def get_cuda_variables() -> dict[str, str]:
    """Return the environment variables that a Trainer on a GPU may set."""
    return {name: value for name, value in os.environ.items() if name.startswith(("CUDA_", "CUBLAS_"))}


def restore_cuda_variables(variables: dict[str, str]) -> None:
    for name in get_cuda_variables():
        del os.environ[name]
    os.environ.update(variables)


def get_matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # the precision was set per backend, and each backend is restored separately
        return "highest"


def set_float32_precision(precision: str) -> None:
    """Set the matmul precision. cuDNN convolutions use TF32 only if matmuls do, that is with "high"."""
    torch.set_float32_matmul_precision(precision)
    torch.backends.cudnn.allow_tf32 = precision == "high"


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute in full float32, so that validation and test metrics match `predict`."""
    previous = get_matmul_precision()
    set_float32_precision("highest" if previous == "high" else previous)
    try:
        yield
    finally:
        set_float32_precision(previous)


@contextmanager
def use_eval_mode(module: torch.nn.Module, layers: list[torch.nn.Module]) -> Iterator[None]:
    """Call `module.eval()`, and on exit restore the mode of each of `layers`, so that frozen layers stay frozen."""
    modes = [layer.training for layer in layers]
    module.eval()
    yield
    for layer, training in zip(layers, modes):
        vars(layer)["training"] = training
