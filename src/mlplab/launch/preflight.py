"""Validation that requires building a trial, and that runs before any training.

A sweep's parent process imports this module to send `validate_runs` to a worker, so torch is imported lazily.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mlplab.config.secrets import redact_secrets
from mlplab.engine.devices import count_ranks, select_device
from mlplab.errors import ConfigError, UserError, format_error, is_out_of_memory
from mlplab.runs.run import Run
from mlplab.settings import count_hidden_weights, is_builtin_mlp

if TYPE_CHECKING:
    from mlplab.engine.trial import TrialBuilder
    from mlplab.training import Trial

MIN_BYTES_PER_WEIGHT = 16  # the weight, its gradient and the checkpoint copies


def validate_runs(builder: "TrialBuilder", runs: Sequence[Run]) -> None:
    """Validate one of each set of `runs` that differ only in seed and learning rate."""
    for run in {get_validation_key(run): run for run in runs}.values():
        try:
            validate_run(builder, run)
        except UserError as error:
            message = redact_secrets(str(error), run.config)
            if message == str(error):
                raise
            raise type(error)(message) from None


def get_validation_key(run: Run) -> str:
    config = run.config | {"seed": 0, "optimizer": run.config["optimizer"] | {"lr": 0}}
    return json.dumps([config, run.result.get("data")])


def validate_run(builder: "TrialBuilder", run: Run) -> None:
    import torch
    from lightning import Trainer

    from mlplab.config.instantiate import validate_arguments
    from mlplab.engine.packed.eligibility import check_fallback, find_fallback_reason
    from mlplab.engine.trainer import validate_trainer_config
    from mlplab.runs.checkpoints import count_parameters

    config = run.config
    validate_arguments("trainer", Trainer, config["trainer"])
    if is_builtin_mlp(config):  # check before allocating, which could get this process killed
        validate_memory(count_hidden_weights(config["model"]))
    if config["data"].get("backbone"):
        select_device(config)  # initializes CUDA, so that the backbone's features are computed on the GPU

    try:
        trial = builder.build(run)
    except UserError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise ConfigError(format_error(error)) from None
        return  # a bug in user code fails only the affected trials, later and with a traceback

    validate_memory(count_parameters(trial.module))
    validate_optimizer(trial)

    if reason := find_fallback_reason(trial, torch.device("cpu")):
        check_fallback(config["engine"], reason)
        if count_ranks(config) == 1:
            validate_trainer_config(trial)


def validate_memory(weight_count: int) -> None:
    required_bytes = weight_count * MIN_BYTES_PER_WEIGHT
    total_bytes = get_total_memory()
    if total_bytes and required_bytes > total_bytes:
        raise ConfigError(
            f"Training {weight_count:,} weights requires over {required_bytes / 2**30:,.1f} GiB of memory, but this"
            f" machine has {total_bytes / 2**30:,.1f} GiB. Reduce model.hidden."
        )


def get_total_memory() -> int | None:
    """Return the smaller of the physical memory and the cgroup limit in bytes, or None if both are unknown."""
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)


def validate_optimizer(trial: "Trial") -> None:
    from mlplab.engine.packed.eligibility import TrainingLength, attach_trainer_stub
    from mlplab.model.module import MLPModule

    if type(trial.module).configure_optimizers is MLPModule.configure_optimizers:
        attach_trainer_stub(trial, TrainingLength(100, 1000, 1))  # arbitrary; the scheduler only needs some length
        try:
            trial.module.configure_optimizers()
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise ConfigError(f"Invalid optimizer or scheduler settings: {error}") from error
