"""Warm starts with `init_from`, and the messages printed after training."""

import shutil

import pytest
import torch
from helpers import BOTH_ENGINES, load_raw_checkpoint, train

import mlplab
from mlplab.errors import ConfigError, RunError


def test_init_from_inherits_settings_weights_and_optimizer_state():
    first = train("data=moons", "model.hidden=[24,8]", "model.norm=batch", "optimizer.lr=0.01")
    saved = first.checkpoint().read_bytes()
    second = mlplab.train(f"init_from={first.dir}", "model.dropout=0.1", "trainer.max_epochs=1")
    assert second.dir != first.dir and first.checkpoint().read_bytes() == saved
    assert (second.config["data"], second.config["model"]["hidden"]) == (first.config["data"], [24, 8])
    assert second.history["train/loss"][0] < first.history["train/loss"][0]
    steps = load_raw_checkpoint(second)["optimizer_states"][0]["state"][0]["step"]
    assert steps == load_raw_checkpoint(first, "best")["global_step"] + second.result["steps"]


def test_init_from_reinitializes_the_output_layer_for_other_classes(capsys):
    first = train("data=moons", "model.hidden=[24,8]")
    shutil.copy(first.checkpoint(), "model.ckpt")
    second = mlplab.train(
        "init_from=model.ckpt",
        "data=moons",
        "data.task=multiclass",
        "optimizer.lr=1e-12",
        "figures=false",
        "trainer.max_epochs=1",
    )
    assert "output layer is reinitialized" in capsys.readouterr().out
    before, after = load_raw_checkpoint(first, "best")["state_dict"], load_raw_checkpoint(second)["state_dict"]
    torch.testing.assert_close(before["net.0.weight"], after["net.0.weight"])
    assert after["net.4.weight"].shape == (2, 8)


def test_init_from_rejects_incompatible_checkpoints():
    source = f"init_from={train().dir}"
    with pytest.raises(ConfigError, match=r"model.hidden=\[16\]"):
        mlplab.train(source, "model.hidden=[5]")
    with pytest.raises(ConfigError, match="takes inputs of"):
        mlplab.train(source, "data=moons")
    torch.save({"state_dict": {}, "code": shutil.Error()}, "pickled.ckpt")
    with pytest.raises(RunError, match="pickled code"):
        mlplab.train("init_from=pickled.ckpt")


CONSTANT_METRIC_OVERRIDES = "optimizer.lr=1e-30", "data=xor", "data.batch_size=null"


def test_early_stopping_is_disabled_by_default(capsys):
    assert train(*CONSTANT_METRIC_OVERRIDES, "trainer.max_epochs=120").result["epochs"] == 120
    assert "Stopped early" not in capsys.readouterr().out


@BOTH_ENGINES
def test_early_stopping_reason_is_printed(engine, capsys):
    run = train(engine, *CONSTANT_METRIC_OVERRIDES, "trainer.max_epochs=20", "callbacks.early_stopping.patience=5")
    assert run.result["epochs"] == 6
    assert "Stopped early: val/acc did not improve for patience=5" in capsys.readouterr().out


def test_min_delta_requires_patience_but_stopping_threshold_does_not():
    assert train("+callbacks.early_stopping.stopping_threshold=0.0").result["epochs"] == 1
    with pytest.raises(ConfigError, match="patience"):
        train("callbacks.early_stopping.min_delta=0.1")
