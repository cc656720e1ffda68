"""`engine=lightning`: calls `mlplab.training` with the device, callbacks, logger and resume checkpoint of a run."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, EarlyStopping, LearningRateFinder, ProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyExperiment
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils.tensorboard import FileWriter, SummaryWriter

from mlplab import training
from mlplab.config.instantiate import create_factory
from mlplab.engine.callbacks import (
    ApplyFoundLearningRate,
    CheckpointRecorder,
    MetricRecorder,
    RedirectModelCheckpoints,
    RestoreState,
    StepPlateauAfterValidation,
    ValidateLastEpoch,
)
from mlplab.engine.devices import count_ranks
from mlplab.engine.lightning_internals import disable_signal_handlers, has_version, reset_version
from mlplab.engine.packed.eligibility import find_unpackable_class
from mlplab.engine.recorder import RunWriter
from mlplab.engine.selection import resolve_monitor
from mlplab.errors import ConfigError
from mlplab.runs.checkpoints import Checkpoint, count_parameters, get_training_weights, load_weights, write_checkpoint
from mlplab.runs.config_values import flatten_config
from mlplab.runs.tensorboard import EventWriter
from mlplab.seeding import seed_setup_hook
from mlplab.settings import Config
from mlplab.training import Metrics, Trial


def train_with_lightning(trial: Trial, writer: RunWriter, device: torch.device) -> Metrics:
    """Train or resume `trial`, and return the test metrics of its best epoch."""
    history = writer.history
    resolve_monitor(trial, {name for entry in history.entries for name in entry if "val" in name})
    has_user_code = find_unpackable_class(trial) or any(
        type(callback) is not EarlyStopping for callback in trial.callbacks
    )
    seed_setup_hook(trial.data)

    recorder = CheckpointRecorder(trial, writer)
    trainer = create_trainer(
        trial.config,
        device,
        callbacks=create_callbacks(trial, writer, recorder),
        logger=RunLogger(writer) if has_user_code else False,
        default_root_dir=writer.run.dir,
    )

    def load_best_weights() -> bool:
        finalize_fit(trainer, trial, writer)
        recorder.record_final_checkpoint(trainer)
        if history.outcome != "finished" or not writer.best_checkpoint:
            return False
        load_weights(trial.module, writer.best_checkpoint["state_dict"])
        return True

    with translate_trainer_errors(), open_logger_runs(trainer, trial.config):
        if history.outcome:  # resumed after the last epoch; MetricRecorder loads the best weights for the test
            is_testable = history.outcome == "finished" and writer.best_checkpoint
            return training.compute_test_metrics(trial, trainer) if is_testable else {}

        with TemporaryDirectory() as directory:
            ckpt_path = prepare_resume(trial, writer.last_checkpoint, Path(directory))
            return training.fit_and_test(trial, trainer, ckpt_path, load_best_weights)


def create_callbacks(trial: Trial, writer: RunWriter, recorder: CheckpointRecorder) -> list[Callback]:
    user_callbacks = trial.callbacks
    if writer.last_checkpoint:  # the checkpoint already contains the finders' results
        finder_classes = LearningRateFinder, BatchSizeFinder
        user_callbacks = [callback for callback in user_callbacks if not isinstance(callback, finder_classes)]

    lr_finders = [callback for callback in user_callbacks if isinstance(callback, LearningRateFinder)]
    return [
        recorder,
        RestoreState(trial, writer.last_checkpoint),
        RedirectModelCheckpoints(writer.run.checkpoint().parent),
        StepPlateauAfterValidation(),
        ValidateLastEpoch(),
        *(ApplyFoundLearningRate(trial, finder) for finder in lr_finders),
        *user_callbacks,
        MetricRecorder(recorder),
    ]


def create_trainer(config: Config, device: torch.device, **defaults: Any) -> Trainer:
    trainer_config = config["trainer"] | {"accelerator": device.type, "enable_checkpointing": True}
    world_size = count_ranks(config)
    if world_size == 1:
        trainer_config["devices"] = [device.index] if device.type == "cuda" else 1
    elif not isinstance(trainer_config["devices"], list):
        trainer_config["devices"] = world_size

    try:
        trainer = training.build_trainer(
            trainer_config,
            enable_model_summary=False,
            enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in defaults.get("callbacks", ())),
            num_sanity_val_steps=0,
            plugins=[LightningEnvironment()],  # otherwise the tasks of a Slurm job are treated as DDP ranks
            **defaults,
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise ConfigError(f"Invalid Trainer settings: {error}") from error

    disable_signal_handlers(trainer)
    return trainer


def validate_trainer_config(trial: Trial) -> None:
    """Raise ConfigError for invalid `trainer.*` settings. The logger is not instantiated, as that may start a run."""
    trainer_config = trial.config["trainer"]
    if isinstance(trainer_config.get("logger"), dict):
        create_factory("trainer.logger", trainer_config["logger"])
    create_trainer(trial.config | {"trainer": trainer_config | {"logger": False}}, torch.device("cpu"))


def prepare_resume(trial: Trial, checkpoint: Checkpoint | None, directory: Path) -> Path | None:
    """Write `checkpoint` to `directory` with its training weights in place of the validated ones. Return the path."""
    if not checkpoint:
        return None
    if "pruning" in checkpoint:
        trial.module.strict_loading = False  # RestoreState loads the pruned weights
    for name in checkpoint.get("unsaved_callbacks", []):
        trial.end_messages.append(f"The state of {name} was reset: checkpoints store only tensors and plain values.")

    path = directory / "resume.ckpt"
    write_checkpoint(checkpoint | {"state_dict": get_training_weights(checkpoint)}, path)
    return path


def finalize_fit(trainer: Trainer, trial: Trial, writer: RunWriter) -> None:
    if not writer.history.entries:
        raise ConfigError("The Trainer ran no epoch. Check trainer.max_epochs and trainer.limit_train_batches.")
    writer.history.outcome = writer.history.outcome or "finished"

    # The module's hooks may have added callbacks and layers.
    trial.callbacks += [callback for callback in trainer.early_stopping_callbacks if callback not in trial.callbacks]
    writer.metadata["parameters"] = count_parameters(trial.module)


@contextmanager
def translate_trainer_errors() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:  # the Trainer converts KeyboardInterrupt to SystemExit
        raise error.__context__ or error from None
    except MisconfigurationException as error:
        raise ConfigError(f"Lightning cannot run this trial: {error}") from error


@contextmanager
def open_logger_runs(trainer: Trainer, config: Config) -> Iterator[None]:
    """Start a run in each logger with `config` as its hyperparameters, and finish it on exit."""
    loggers = list(trainer.loggers) if trainer.is_global_zero else []
    existing_wandb_run = getattr(sys.modules.get("wandb"), "run", None)  # WandbLogger reuses it; the user finishes it
    hparams = {key: value for key, value in flatten_config(config) if not key.startswith("trainer.logger")}
    for logger in loggers:
        reserve_version_directory(logger)
        logger.log_hyperparams(hparams)

    has_failed = True
    try:
        yield
        has_failed = False
    finally:
        for logger in loggers:  # `Logger.finalize`, which the Trainer calls, does not finish a W&B run
            run: Any = getattr(logger, "experiment", None)
            if hasattr(run, "finish") and run is not existing_wandb_run:
                run.finish(**{"exit_code": 1} if has_failed and isinstance(logger, WandbLogger) else {})


def reserve_version_directory(logger: Logger) -> None:
    """Create the next free version_N directory atomically, so that concurrent trials get different versions."""
    if not isinstance(logger, CSVLogger | TensorBoardLogger) or has_version(logger) or "://" in logger.root_dir:
        return
    while True:
        try:
            Path(logger.log_dir).mkdir(parents=True)
            return
        except FileExistsError:
            reset_version(logger)


class RunLogger(TensorBoardLogger):
    """The default logger for user code: provides `experiment`, and logs custom metrics by step under steps/."""

    def __init__(self, writer: RunWriter) -> None:
        super().__init__(writer.run.dir, name="", version="")
        self.summary_writer = RunSummaryWriter(writer.events) if writer.is_rank_zero else DummyExperiment()

    @property
    def experiment(self) -> Any:
        return self.summary_writer

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        epoch_prefixes = ("epoch", "train/loss", "train/acc", "val/", "val_", "test/", "test_")  # RunWriter logs these
        step_metrics = {
            f"steps/{name}": value for name, value in metrics.items() if not name.startswith(epoch_prefixes)
        }
        super().log_metrics(step_metrics, step)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Disabled: Lightning's format would hide the metrics of all other runs in the HParams tab."""

    def save(self) -> None:
        """Disabled: the config is already saved in .hydra/."""


class RunSummaryWriter(SummaryWriter):
    """Appends to the run's event file, because TensorBoard follows only one file per directory."""

    def __init__(self, events: EventWriter) -> None:
        directory = str(events.path.parent)
        self.run_file_writer = FileWriter.__new__(FileWriter)  # `__init__` would open a second file
        self.run_file_writer.event_writer = SimpleNamespace(
            add_event=events.add_event, get_logdir=lambda: directory, flush=lambda: None, close=lambda: None
        )
        super().__init__(directory)

    def _get_file_writer(self) -> FileWriter:
        writer = self.run_file_writer
        vars(self).update(file_writer=writer, all_writers={writer.get_logdir(): writer})
        return writer
