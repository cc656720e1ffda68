"""Deciding whether the packed loop supports a trial, and preparing the trial for it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.core.hooks import DataHooks, ModelHooks
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from mlplab.data.datamodule import TensorDataModule
from mlplab.engine.devices import count_ranks
from mlplab.engine.lightning_internals import get_optimizers_and_schedulers, set_trainer
from mlplab.engine.packed.guards import TrainerStub
from mlplab.errors import ConfigError
from mlplab.model.module import MLPModule
from mlplab.settings import Config
from mlplab.training import Trial

BF16_PRECISIONS = ("bf16-mixed", "bf16")
# Trainer arguments that the packed loop supports with any value, and those that it supports only with these values.
SUPPORTED_ARGUMENTS = {
    *("max_epochs", "max_steps", "check_val_every_n_epoch", "accelerator", "devices"),
    *("gradient_clip_val", "gradient_clip_algorithm", "log_every_n_steps"),
}
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "precision": ("32-true", "32", 32, None, *BF16_PRECISIONS),
    "strategy": ("auto",),
    "min_epochs": (None, 0, 1),
    "accumulate_grad_batches": (1,),
    "num_sanity_val_steps": (0,),
    "deterministic": (None, False),
    "enable_progress_bar": (False,),
    "enable_model_summary": (False,),
    "logger": (False,),
}
HOOKS = [name for hooks in (ModelHooks, DataHooks) for name in vars(hooks) if not name.startswith("_")]
OPTIMIZATION_HOOKS = ["backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"]
PACKABLE_LIBRARIES = "torch.nn.", "torch.optim.", "torchmetrics."


@dataclass
class TrainingLength:
    steps_per_epoch: int
    total_steps: int
    validation_interval: int  # in epochs

    @property
    def epochs(self) -> int:
        return math.ceil(self.total_steps / self.steps_per_epoch)

    def count_steps(self, epoch: int) -> int:
        """Return the number of steps in `epoch`. `max_steps` may truncate the last one."""
        return min(self.steps_per_epoch, self.total_steps - epoch * self.steps_per_epoch)

    def should_validate(self, epoch: int) -> bool:
        """Return True every `validation_interval` epochs and for the last, as only validated weights are saved."""
        return (epoch + 1) % self.validation_interval == 0 or epoch + 1 == self.epochs


def compute_training_length(trainer: Config, steps_per_epoch: int) -> TrainingLength | None:
    """Return the length set by the lower of `max_epochs` and `max_steps`, or None if neither is set."""
    limits = [(trainer.get("max_epochs") or -1) * steps_per_epoch, trainer.get("max_steps") or -1]
    total_steps = min((limit for limit in limits if limit > 0), default=None)
    if not total_steps:
        return None
    return TrainingLength(steps_per_epoch, total_steps, trainer.get("check_val_every_n_epoch") or 1)


class PackedSetup(NamedTuple):
    optimizer: Optimizer
    scheduler_configs: list[LRSchedulerConfig]
    length: TrainingLength


def prepare_packing(trial: Trial, device: torch.device) -> tuple[PackedSetup | None, str | None]:
    """Return (setup, None) for a trial that will be packed, and otherwise (None, a message or None)."""
    engine, module = trial.config["engine"], trial.module
    if engine == "lightning":
        return None, None
    if reason := find_fallback_reason(trial, device):
        return None, check_fallback(engine, reason)

    length = compute_training_length(trial.config["trainer"], len(trial.data.batches("train", device)))
    assert length
    attach_trainer_stub(trial, length)
    optimizers, scheduler_configs = get_optimizers_and_schedulers(module.to(device))
    if reason := find_unsupported_optimization(optimizers, scheduler_configs):
        set_trainer(module, None)
        return None, check_fallback(engine, reason)
    return PackedSetup(optimizers[0], scheduler_configs, length), None


def attach_trainer_stub(trial: Trial, length: TrainingLength) -> None:
    """Let `configure_optimizers` read the training length from `self.trainer`."""
    stub = TrainerStub(
        type(trial.module).__name__,
        estimated_stepping_batches=length.total_steps,
        num_training_batches=length.steps_per_epoch,
        max_steps=trial.config["trainer"].get("max_steps") or -1,
        accumulate_grad_batches=1,
    )
    set_trainer(trial.module, stub)


def check_fallback(engine: str, reason: str) -> str:
    """Raise if `engine` requires packing. Otherwise return the message that announces the fallback to the Trainer."""
    if engine == "packed":
        raise ConfigError(f"This trial cannot be packed: {reason}. Set engine=auto.")
    return f"Training on the Lightning Trainer, not packed: {reason}."


def find_fallback_reason(trial: Trial, device: torch.device) -> str | None:
    """Return the first reason why `trial` needs the Trainer, or None."""
    return next(filter(None, iterate_fallback_reasons(trial, device)), None)


def iterate_fallback_reasons(trial: Trial, device: torch.device) -> Iterator[str | None]:
    module, data, trainer = trial.module, trial.data, trial.config["trainer"]
    if count_ranks(trial.config) > 1:
        yield "it trains on several devices"
    if device.type not in ("cpu", "cuda"):
        yield f"it trains on {device.type}"
    if not compute_training_length(trainer, 1):
        yield "neither trainer.max_epochs nor trainer.max_steps sets a limit"
    for name, value in trainer.items():
        if name not in SUPPORTED_ARGUMENTS and value not in SUPPORTED_VALUES.get(name, ()):
            yield f"the packed loop does not support trainer.{name}={value}"
    for callback in trial.callbacks:
        if type(callback) is not EarlyStopping:
            yield f"the callback {type(callback).__name__} needs a Trainer"

    if not isinstance(data, TensorDataModule):
        yield f"{type(data).__name__} is not a TensorDataModule"
        return
    if not data.fits_on_device(device):
        yield "the data does not fit in device memory"
    if unpackable_class := find_unpackable_class(trial):
        yield f"{unpackable_class.__name__} does not declare `packable = True`"

    base_class = MLPModule if isinstance(module, MLPModule) else LightningModule
    yield find_overridden_hook(type(module), LightningModule, *HOOKS, *OPTIMIZATION_HOOKS)
    yield find_overridden_hook(type(module), base_class, "configure_callbacks")
    yield find_overridden_hook(type(data), TensorDataModule, *HOOKS, "batches")
    if not module.automatic_optimization:
        yield "the module uses manual optimization"
    if type(module).validation_step is LightningModule.validation_step:
        yield "the module has no validation_step"
    if trainer.get("gradient_clip_val") and not overrides_gradient_clipping(module):
        yield "Lightning's default gradient clipping needs a Trainer"


def find_unsupported_optimization(optimizers: list[Optimizer], configs: list[LRSchedulerConfig]) -> str | None:
    if len(optimizers) != 1:
        return f"the module has {len(optimizers)} optimizers"

    optimizer_class = type(optimizers[0])
    if optimizer_class not in (Adam, AdamW, SGD, RMSprop):
        if optimizer_class.__module__.startswith("torch."):
            return f"the packed loop does not support the {optimizer_class.__name__} optimizer"
        if not is_packable(optimizer_class):
            return f"{optimizer_class.__name__} does not declare `packable = True`"

    for config in configs:
        scheduler_class = type(config.scheduler)
        if config.frequency != 1 or (config.interval == "step" and config.reduce_on_plateau):
            return f"{scheduler_class.__name__} does not step once per epoch or once per step"
        if getattr(config.scheduler, "cycle_momentum", False) or not is_packable(scheduler_class):
            return f"{scheduler_class.__name__} may change more than the learning rate"
    return None


def find_unpackable_class(trial: Trial) -> type | None:
    """Return the first class in the model or the augmentation that is not known to be safe in a CUDA graph."""
    augment = getattr(trial.data, "augment", None)
    layers = [*trial.module.modules(), *(augment.modules() if isinstance(augment, torch.nn.Module) else [])]
    return next((type(layer) for layer in layers if not is_packable(type(layer))), None)


def is_packable(cls: type) -> bool:
    """Return `packable` of `cls` itself, or whether it is in PACKABLE_LIBRARIES. A subclass may add Python state."""
    return vars(cls).get("packable", cls.__module__.startswith(PACKABLE_LIBRARIES))


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith((*PACKABLE_LIBRARIES, "mlplab."))


def overrides_gradient_clipping(module: LightningModule) -> bool:
    return type(module).configure_gradient_clipping is not LightningModule.configure_gradient_clipping


def find_overridden_hook(cls: type, base_class: type, *hooks: str) -> str | None:
    for hook in hooks:
        if getattr(cls, hook, None) is not getattr(base_class, hook, None):
            return f"the packed loop does not call {cls.__name__}.{hook}"
    return None
