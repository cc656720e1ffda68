"""The callbacks that `engine=lightning` adds to the Trainer.

User callbacks and hooks may modify the weights at any time, but the saved weights must be the validated ones. Therefore
`CheckpointRecorder` runs before all other callbacks, and `MetricRecorder` after them, when all metrics are logged.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.callbacks import Checkpoint as CheckpointCallback
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_hasattr, lightning_setattr
from torch.optim import Optimizer

from mlplab.engine.lightning_internals import (
    dump_checkpoint,
    get_batch_size_attribute,
    reset_restart_state,
    stop_training,
)
from mlplab.engine.packed.eligibility import compute_training_length
from mlplab.engine.process_state import disable_tf32
from mlplab.engine.recorder import RunWriter
from mlplab.engine.selection import resolve_monitor, validate_monitor
from mlplab.engine.trial import load_optimizer_state
from mlplab.runs.checkpoints import (
    Checkpoint,
    Weights,
    are_weights_equal,
    clone_state,
    copy_weights,
    get_pruning_state,
    load_pruning_state,
    load_weights,
)
from mlplab.seeding import seed_host_generators
from mlplab.training import Metrics, Trial


class CheckpointRecorder(Callback):
    """Seeds each epoch, evaluates without TF32, and passes a checkpoint to `writer` between epochs."""

    def __init__(self, trial: Trial, writer: RunWriter) -> None:
        self.trial = trial
        self.writer = writer
        self.original_keys = list(trial.module.state_dict())  # before compilation or pruning renames them
        self.evaluation_context = ExitStack()

        self.validated_weights: Weights | None = None  # of the current epoch's last validation
        self.validation_metrics: Metrics = {}
        self.is_checkpoint_pending = False  # the writer has the epoch's metrics, but not yet its checkpoint
        self.final_checkpoint: Checkpoint = {}
        self.weights_at_train_end: Weights = {}  # before other `on_train_end` and `on_fit_end` hooks

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_checkpoint_pending:  # not earlier: a plateau scheduler steps after all `on_train_epoch_end` hooks
            self.writer.update_checkpoints(self.create_checkpoint(trainer))

        torch.manual_seed(
            seed_host_generators("noise", self.trial.config["seed"], trainer.current_epoch, trainer.global_rank)
        )
        self.validated_weights = None
        self.validation_metrics = {}
        self.is_checkpoint_pending = False

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.previous_metrics = dict(trainer.callback_metrics)
        self.evaluation_context.enter_context(disable_tf32())

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.validated_weights = self.copy_weights()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.evaluation_context.close()
        if not trainer.sanity_checking:
            self.validation_metrics = get_new_metrics(trainer, self.previous_metrics)
            resolve_monitor(self.trial, self.validation_metrics)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_checkpoint_pending:
            self.final_checkpoint = clone_state(self.create_checkpoint(trainer))
            self.weights_at_train_end = self.copy_weights()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.evaluation_context.enter_context(disable_tf32())

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.evaluation_context.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.evaluation_context.close()

    def copy_weights(self) -> Weights:
        return copy_weights(self.trial.module, self.original_keys)

    def create_checkpoint(self, trainer: Trainer) -> Checkpoint:
        """Return a checkpoint with the validated weights, plus `training_state_dict` if the current ones differ."""
        checkpoint = dump_checkpoint(trainer, self.writer.history.epoch_count)
        validated_weights = self.validated_weights or self.copy_weights()

        if not are_weights_equal(validated_weights, checkpoint["state_dict"]):
            checkpoint["training_state_dict"] = checkpoint["state_dict"]
        if pruning_state := get_pruning_state(self.trial.module):
            checkpoint["pruning"] = pruning_state
        return checkpoint | {"state_dict": validated_weights}

    def record_final_checkpoint(self, trainer: Trainer) -> None:
        """Record the last checkpoint after `fit`. If a hook replaced the weights, validate them as an extra epoch."""
        trial, writer, history, checkpoint = self.trial, self.writer, self.writer.history, self.final_checkpoint
        if not checkpoint:  # a resumed run had no remaining epoch
            return
        if history.outcome != "finished":
            writer.update_checkpoints(checkpoint)
            return

        final_weights = self.copy_weights()
        is_averaged = has_swa_weights(trainer)
        is_replaced = is_averaged or not are_weights_equal(final_weights, self.weights_at_train_end)
        needs_validation = is_replaced and not are_weights_equal(final_weights, self.validated_weights or {})

        if not trainer.enable_validation:
            checkpoint = checkpoint | {"state_dict": final_weights}
        elif trainer.strategy.reduce_boolean_decision(needs_validation, all=False):
            writer.update_checkpoints(checkpoint)
            trainer.validate(trial.module, datamodule=trial.data, verbose=False)
            train_metrics = {} if trial.monitor in self.validation_metrics else history.entries[-1]
            writer.log_epoch(train_metrics | self.validation_metrics, history.epoch_count, history.epoch_count + 1)
            checkpoint = checkpoint | {"state_dict": self.validated_weights}

        if is_averaged and history.outcome == "finished" and trial.monitor in history.entries[-1]:
            history.best_epoch = history.epoch_count - 1  # even if a single epoch has a better metric
            trial.end_messages.append("The saved model is the StochasticWeightAveraging average.")
        writer.update_checkpoints(checkpoint)


class MetricRecorder(CheckpointCallback):  # the Trainer runs checkpoint callbacks last
    """Passes each validated epoch's metrics to the RunWriter, stops on divergence or pruning, and tests best.ckpt."""

    def __init__(self, checkpoint_recorder: CheckpointRecorder) -> None:
        self.checkpoint_recorder = checkpoint_recorder
        self.writer = checkpoint_recorder.writer

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.previous_metrics = dict(trainer.callback_metrics)
        self.lr_metric = {"lr": float(trainer.optimizers[0].param_groups[0]["lr"])} if trainer.optimizers else {}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = get_new_metrics(trainer, self.previous_metrics)
        if self.checkpoint_recorder.validation_metrics:
            validate_monitor(self.writer.trial.monitor, metrics)
        elif trainer.enable_validation and not trainer.should_stop:
            return

        self.writer.log_epoch(metrics | self.lr_metric, trainer.current_epoch, get_planned_epochs(trainer))
        self.checkpoint_recorder.is_checkpoint_pending = True
        if self.writer.history.outcome:
            stop_training(trainer)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0 and self.writer.best_checkpoint:  # an earlier test hook may have replaced the weights
            load_weights(pl_module, self.writer.best_checkpoint["state_dict"])


def get_new_metrics(trainer: Trainer, previous_metrics: Mapping[str, Any]) -> Metrics:
    """Return the metrics logged since `previous_metrics` was copied, without `_step` and `_epoch` duplicates."""
    metrics = trainer.callback_metrics
    duplicates = {f"{name}_{suffix}" for name in metrics for suffix in ("step", "epoch")}
    return {
        name: float(value)
        for name, value in metrics.items()
        if value is not previous_metrics.get(name) and name not in duplicates
    }


def get_planned_epochs(trainer: Trainer) -> int | None:
    if not math.isfinite(trainer.num_training_batches):
        return trainer.max_epochs

    limits = {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}
    length = compute_training_length(limits, math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
    return length.epochs if length else None


def has_swa_weights(trainer: Trainer) -> bool:
    """Return whether StochasticWeightAveraging has loaded its average, which it does only at `max_epochs`."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    has_started = any(isinstance(callback, StochasticWeightAveraging) and callback.n_averaged for callback in callbacks)
    return has_started and trainer.current_epoch >= (trainer.max_epochs or 0)


class RestoreState(Callback):
    """Restores what `ckpt_path` does not: pruning masks, a tuned batch size, and the optimizer state of `init_from`."""

    def __init__(self, trial: Trial, resume_checkpoint: Checkpoint | None) -> None:
        self.trial = trial
        self.resume_checkpoint = resume_checkpoint or {}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        finders = [callback for callback in self.trial.callbacks if isinstance(callback, BatchSizeFinder)]
        if attributes := [get_batch_size_attribute(finder) for finder in finders]:
            checkpoint["found"] = {name: lightning_getattr(pl_module, name) for name in attributes}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name, batch_size in self.resume_checkpoint.get("found", {}).items():
            lightning_setattr(pl_module, name, batch_size)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.resume_checkpoint:
            load_pruning_state(pl_module, self.resume_checkpoint.get("pruning", {}))
            reset_restart_state(trainer)
        elif self.trial.init_checkpoint:
            load_optimizer_state(trainer.optimizers[0], self.trial.init_checkpoint)


class RedirectModelCheckpoints(Callback):
    """Moves a user's ModelCheckpoint to `directory`/extra, where it cannot overwrite best.ckpt or last.ckpt."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and Path(callback.dirpath or self.directory) == self.directory:
                callback.dirpath = str(self.directory / "extra")


class ValidateLastEpoch(Callback):
    """Validates the last epoch even if `max_steps` truncates it or `check_val_every_n_epoch` would skip it."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        reached_max_steps = 0 < trainer.max_steps <= trainer.global_step
        reached_max_epochs = trainer.current_epoch + 1 == trainer.max_epochs and trainer.is_last_batch
        if reached_max_steps or reached_max_epochs:
            trainer.check_val_every_n_epoch = 1
            stop_training(trainer)  # the Trainer validates before it stops


class StepPlateauAfterValidation(Callback):
    """Steps ReduceLROnPlateau only after validated epochs. By default the Trainer steps it after every epoch."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.is_validated = False
        self.frequencies = [
            (config, config.frequency)
            for config in trainer.lr_scheduler_configs
            if config.reduce_on_plateau and config.interval == "epoch" and "train" not in str(config.monitor)
        ]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.is_validated = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        skip_frequency = trainer.current_epoch + 2  # a scheduler steps if its frequency divides current_epoch + 1
        for config, frequency in self.frequencies:
            config.frequency = frequency if self.is_validated or not trainer.enable_validation else skip_frequency
        self.is_validated = False


class ApplyFoundLearningRate(Callback):
    """Applies the result of `finder` to the schedulers, and keeps the ratios between the parameter groups' `lr`."""

    def __init__(self, trial: Trial, finder: LearningRateFinder) -> None:
        self.trial = trial
        self.finder = finder

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not any(lightning_hasattr(pl_module, name) for name in ("lr", "learning_rate")):
            pl_module.lr = None  # type: ignore[assignment]  # the finder requires one of these attributes

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # µP and Muon use a different lr per group, but the finder assigns one value to all groups.
        self.configured_lrs = [group.get("initial_lr", group["lr"]) for group in trainer.optimizers[0].param_groups]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizer = trainer.optimizers[0]
        found_lr = self.finder.optimal_lr.suggestion() if self.finder.optimal_lr else None
        if found_lr is None or found_lr != optimizer.param_groups[0]["lr"]:
            return

        self.trial.end_messages.append(f"LearningRateFinder set the learning rate to {found_lr:.3g}.")
        lrs = [found_lr * (lr / self.configured_lrs[0]) for lr in self.configured_lrs]
        for group, lr in zip(optimizer.param_groups, lrs):
            group["lr"] = lr
        for config in trainer.lr_scheduler_configs:
            set_base_lrs(config.scheduler, optimizer, lrs)


def set_base_lrs(scheduler: Any, optimizer: Optimizer, lrs: list[float]) -> None:
    """Rescale a scheduler that has not stepped yet, keeping its initial warmup factor."""
    if not hasattr(scheduler, "base_lrs"):
        return
    for group, lr, base_lr, first_lr in zip(optimizer.param_groups, lrs, scheduler.base_lrs, scheduler.get_last_lr()):
        group.update(initial_lr=lr, lr=lr * first_lr / base_lr)
    scheduler.base_lrs = lrs
