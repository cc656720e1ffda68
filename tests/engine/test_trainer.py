"""Loggers under `engine=lightning`."""

import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import yaml
from helpers import InterruptCallback, read_scalars, train
from lightning import Callback
from lightning.pytorch.loggers import CSVLogger

from mlplab.engine.trainer import reserve_version_directory


def test_logger_experiment_writes_to_the_run_event_file():
    class LoggingCallback(Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.logger.experiment.add_scalar("custom", 7, trainer.current_epoch)
            trainer.logger.experiment.add_histogram("weights", torch.arange(9.0))

    run = train(callbacks=[LoggingCallback()])
    assert len(list(run.dir.glob("events.out.tfevents.*"))) == 1
    assert read_scalars(run, "custom") == [(0, 7), (1, 7), (2, 7)]
    assert len(read_scalars(run, "val/acc")) == 3


@pytest.fixture
def wandb(monkeypatch):
    """A fake `wandb` module, which like the real one has one active run per process."""

    class FakeRun:
        def __init__(self, **_):
            self.id = self.name = str(len(wandb.runs))
            self.settings, self.rows, self.exit_code = {}, [], None
            self.config = SimpleNamespace(update=lambda values, **_: self.settings.update(values))
            self.log = self.rows.append
            wandb.runs.append(self)
            wandb.run = self

        def finish(self, exit_code=0):
            wandb.run, self.exit_code = None, exit_code

    wandb = ModuleType("wandb")
    vars(wandb).update(run=None, runs=[], init=FakeRun, Run=FakeRun, RunDisabled=FakeRun)
    for name in ("wandb", "wandb.sdk", "wandb.sdk.lib", "wandb.wandb_run"):
        monkeypatch.setitem(sys.modules, name, wandb)
    monkeypatch.setattr("lightning.pytorch.loggers.wandb._WANDB_AVAILABLE", True)
    return wandb


def test_each_trial_gets_a_wandb_run_with_its_config(wandb, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    logger = "+trainer.logger._target_=lightning.pytorch.loggers.WandbLogger", "+trainer.logger.key=${oc.env:TOKEN}"
    runs = [train(*logger, f"optimizer.lr={lr}") for lr in (0.1, 0.01)]
    with pytest.raises(KeyboardInterrupt):
        train(*logger, callbacks=[InterruptCallback(1)])
    assert [run.settings["optimizer.lr"] for run in wandb.runs] == [0.1, 0.01, 0.001]
    assert [run.exit_code for run in wandb.runs] == [0, 0, 1]
    assert [run.rows[-1]["test/acc"] for run in wandb.runs[:2]] == [run.metrics["test/acc"] for run in runs]
    assert "hunter2" not in repr(wandb.runs[0].settings)


def test_existing_wandb_run_is_not_finished(wandb):
    existing_run = wandb.init()
    with pytest.warns(UserWarning, match="already in progress"):
        train("+trainer.logger._target_=lightning.pytorch.loggers.WandbLogger")
    assert wandb.run is existing_run and existing_run.settings["seed"] == 0


def test_csv_logger_receives_the_config():
    train("+trainer.logger._target_=lightning.pytorch.loggers.CSVLogger", "+trainer.logger.save_dir=logs", "seed=3")
    (directory,) = Path("logs/lightning_logs").iterdir()
    assert yaml.safe_load((directory / "hparams.yaml").read_text())["seed"] == 3
    assert "test/acc" in (directory / "metrics.csv").read_text()


def test_concurrent_loggers_get_distinct_versions():
    loggers = [CSVLogger("logs") for _ in range(3)]
    for logger in loggers:
        reserve_version_directory(logger)
    assert [logger.version for logger in loggers] == [0, 1, 2]
