"""Helpers used by several test files."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mlplab
from mlplab.engine.recorder import RunWriter
from mlplab.launch.pool import WorkerPool
from mlplab.readers.table.inputs import read_inputs
from mlplab.runs.run import find_runs

TINY_OVERRIDES = ("model.hidden=[16]", "trainer.max_epochs=3", "threads=1", "figures=false")
BOTH_ENGINES = pytest.mark.parametrize("engine", ["engine=packed", "engine=lightning"])


def train(*overrides, **python_arguments):
    return mlplab.train(*TINY_OVERRIDES, *overrides, **python_arguments)


def sweep(*overrides, **python_arguments):
    return mlplab.sweep(*TINY_OVERRIDES, *overrides, **python_arguments)


@contextmanager
def disable_workers():
    with patch.object(WorkerPool, "start_workers"), patch.object(WorkerPool, "call"), patch.object(WorkerPool, "train"):
        yield


def create_planned_runs(*overrides, **python_arguments):
    """Create the run directories of a sweep without training them."""
    with disable_workers():
        return find_runs(mlplab.sweep(*overrides, **python_arguments).attrs["dir"])


def load_raw_checkpoint(run, name="last"):
    return torch.load(run.checkpoint(name), weights_only=True)


def assert_same_training(actual, expected):
    for key in ("status", "history", "best_epoch", "epochs", "steps", "metrics"):
        assert actual.result[key] == expected.result[key], key
    for name in ("best", "last"):
        first, second = load_raw_checkpoint(actual, name), load_raw_checkpoint(expected, name)
        assert first["epoch"] == second["epoch"]
        torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0, equal_nan=True)


def read_scalars(run, tag):
    events = EventAccumulator(str(run.dir), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def encode_table_inputs(source, schema):
    return torch.cat([chunk.inputs for chunk in read_inputs(source, schema)])


class InterruptCallback(Callback):
    """Raises KeyboardInterrupt at the start of `epoch`, or after its first batch if `midway`. None disables it."""

    def __init__(self, epoch=None, midway=False):
        self.epoch, self.midway = epoch, midway

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == self.epoch and not self.midway:
            raise KeyboardInterrupt

    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == self.epoch and self.midway:
            raise KeyboardInterrupt


@contextmanager
def expect_interrupt_at(interrupt_epoch):
    """Raise KeyboardInterrupt when the metrics of `interrupt_epoch` are logged, and assert that it propagates."""
    log_epoch = RunWriter.log_epoch

    def log_epoch_or_interrupt(self, metrics, epoch, planned_epochs):
        if epoch == interrupt_epoch:
            raise KeyboardInterrupt
        log_epoch(self, metrics, epoch, planned_epochs)

    with patch.object(RunWriter, "log_epoch", log_epoch_or_interrupt), pytest.raises(KeyboardInterrupt):
        yield
