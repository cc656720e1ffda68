import logging
import os
import random
import signal
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import sweep, train
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from lightning import Callback
from torch import nn

import mlplab


def capture_process_state():
    return {
        "working_directory": Path.cwd(),
        "environment": dict(os.environ),
        "logging": [(log.level, log.handlers[:]) for log in map(logging.getLogger, ("", "lightning.pytorch"))],
        "warnings": warnings.filters[:],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "threads": torch.get_num_threads(),
        "matmul": (torch.get_float32_matmul_precision(), torch.backends.mkldnn.matmul.fp32_precision),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "hydra": (GlobalHydra.instance().is_initialized(), HydraConfig.initialized()),
    }


def test_process_state_is_preserved():
    class InterruptCallback(Callback):
        def on_train_epoch_end(self, trainer, module):
            signal.raise_signal(signal.SIGINT)

    mlplab.load(train("figures=true"))  # exclude the side effects of importing libraries
    before = capture_process_state()
    mlplab.load(train("threads=3", "figures=true"))
    train("+trainer.deterministic=true")
    sweep("seed=0,1")
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[InterruptCallback()])
    assert capture_process_state() == before


def test_repeated_calls_from_a_subdirectory_write_to_the_project_outputs(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir("notebooks")
    first, second = train(), train()
    assert first.dir != second.dir and first.dir.parent == second.dir.parent == tmp_path / "outputs"


def test_locally_defined_classes_are_swept_saved_and_loaded(tmp_path):
    class Sine(nn.Module):
        packable = True

        def forward(self, inputs):
            return inputs.sin()

    class Scaled(mlplab.MLPModule):
        packable = True

        def __init__(self, schema, scale=1.0, **settings):
            super().__init__(schema, **settings)

        def loss(self, outputs, targets):
            return self.hparams.scale * super().loss(outputs, targets)

    class Line(mlplab.TensorDataModule):
        def load(self):
            inputs = torch.randn(1000, 2)
            return mlplab.Examples(inputs, 10 + 9 * inputs[:, 0] - 2 * inputs[:, 1])

    sine = partial(Scaled, activation=Sine)
    settings = "optimizer.lr=0.01", "trainer.max_epochs=20", "data.batch_size=32,64", "+model.scale=2"
    table = sweep(*settings, module=[Scaled, sine], data=Line())
    assert len(table) == 4 and (table["test/r2"] > 0.99).all() and table["val/rmse"].nunique() == 4

    run = train(*settings[:2], module=sine, data=Line())
    assert run.result["engine"] == "packed"

    predicted = mlplab.load(run.dir, module=sine).predict(np.array([[1.0, 0.0]]))
    assert predicted.prediction[0] == pytest.approx(19, abs=1)


def test_single_run_updates_the_original_callback():
    class EpochCounter(Callback):
        epochs = 0

        def on_train_epoch_end(self, trainer, module):
            self.epochs += 1

    train(callbacks=[counter := EpochCounter()])
    assert counter.epochs == 3


def test_exception_in_user_code_propagates_unchanged():
    class FailingModule(mlplab.MLPModule):
        def loss(self, outputs, targets):
            return 1 / 0

    with pytest.raises(ZeroDivisionError):
        train(module=FailingModule)


def test_custom_module_receives_its_depth_argument():
    class Deep(mlplab.MLPModule):
        def __init__(self, schema, depth=1, **settings):
            super().__init__(schema, **settings)

    assert mlplab.load(train("model.depth=3", module=Deep), module=Deep).module.hparams.depth == 3


def test_override_shadowed_by_a_partial_is_rejected():
    with pytest.raises(mlplab.UserError, match="would have no effect"):
        train(module=partial(mlplab.MLPModule, hidden=[8]))


def test_device_tensors_are_released_after_training():
    caches = []

    class Digits(mlplab.DigitsDataModule):
        def get_training_source(self, storage_device):
            caches.append(self.device_tensors)
            return super().get_training_source(storage_device)

    train(data=Digits())
    assert caches and not any(caches)


def test_evaluating_a_datamodule_uses_the_stored_split():
    class Noise(mlplab.TensorDataModule):
        def load(self):
            return mlplab.Examples(torch.randn(200, 30), torch.arange(200) % 2)

    run = train("data.split_seed=1", data=(data := Noise()))
    assert "Noise" in run.dir.name
    for datamodule in (data, Noise(test_size=0.5)):
        assert mlplab.load(run).evaluate(datamodule).scores["test/loss"] == pytest.approx(run.metrics["test/loss"])
