"""All uses of Lightning's private API. pyproject.toml pins the minor version that they were tested with."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, EarlyStopping
from lightning.pytorch.core.optimizer import _configure_optimizers, _configure_schedulers_automatic_opt
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer

from mlplab.runs.checkpoints import Checkpoint

PROGRESS_STAGES = "ready", "started", "processed", "completed"


def set_trainer(module: LightningModule, trainer: object | None) -> None:
    """Set `module.trainer` to any object, such as a stub."""
    module._trainer = trainer  # type: ignore[assignment]


def get_optimizers_and_schedulers(module: LightningModule) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
    """Call `configure_optimizers`, and normalize its result as the Trainer does."""
    configuration: Any = module.configure_optimizers() or []
    optimizers, schedulers, monitor = _configure_optimizers(configuration)
    return optimizers, _configure_schedulers_automatic_opt(schedulers, monitor)


def should_stop(callback: EarlyStopping, monitor_value: Tensor) -> bool:
    """Update `callback` with the result of one validation, and return whether training should stop."""
    return callback._evaluate_stopping_criteria(monitor_value)[0]


def get_hparams_name(module: LightningModule) -> str | None:
    """Return a checkpoint's `hparams_name`, which tells `load_from_checkpoint` how to pass the hyperparameters."""
    return getattr(module, "_hparams_name", None)


class NoOpSignalConnector(_SignalConnector):
    def register_signal_handlers(self) -> None:
        """Register nothing: Lightning's SIGTERM handler would exit with status 0, as if the run had finished."""


def disable_signal_handlers(trainer: Trainer) -> None:
    trainer._signal_connector = NoOpSignalConnector(trainer)


def stop_training(trainer: Trainer) -> None:
    """Stop in the current epoch, regardless of `min_epochs` and `min_steps`."""
    trainer.should_stop = True
    trainer.fit_loop.min_epochs = 0
    trainer.fit_loop.epoch_loop.min_steps = 0


def reset_restart_state(trainer: Trainer) -> None:
    """Make the first epoch after a resume an ordinary one, which restarts the loader and steps the schedulers."""
    trainer.fit_loop.on_iteration_done()
    trainer.fit_loop.epoch_loop.on_iteration_done()


def get_batch_size_attribute(finder: BatchSizeFinder) -> str:
    return finder._batch_arg_name


def has_version(logger: CSVLogger | TensorBoardLogger) -> bool:
    return logger._version is not None


def reset_version(logger: CSVLogger | TensorBoardLogger) -> None:
    logger._version = None


def dump_checkpoint(trainer: Trainer, epoch_count: int) -> Checkpoint:
    """Return what `save_checkpoint` would write, set to resume after `epoch_count` epochs. Tensors are not copied."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    set_epoch_progress(checkpoint["loops"]["fit_loop"], epoch_count)
    return checkpoint


def create_loop_state(epoch_count: int, step_count: int) -> dict[str, Any]:
    """Return a checkpoint's `loops` entry, from which the Trainer restores its epoch and step counters."""
    progress = {"total": {"ready": step_count, "completed": step_count}, "current": {}}
    fit_loop = {
        "state_dict": {},
        "epoch_loop.state_dict": {"_batches_that_stepped": step_count},
        "epoch_loop.batch_progress": progress.copy(),
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": {"step": progress, "zero_grad": progress}},
    }
    set_epoch_progress(fit_loop, epoch_count)
    return {"fit_loop": fit_loop, "validate_loop": {}, "test_loop": {}, "predict_loop": {}}


def set_epoch_progress(fit_loop: dict[str, Any], epoch_count: int) -> None:
    """Set the state dict `fit_loop` to the epoch boundary after `epoch_count` epochs."""
    fit_loop["epoch_progress"] = {scope: dict.fromkeys(PROGRESS_STAGES, epoch_count) for scope in ("total", "current")}
    fit_loop["epoch_loop.batch_progress"] |= {"current": dict.fromkeys(PROGRESS_STAGES, 0), "is_last_batch": False}
