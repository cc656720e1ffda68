"""A plain LightningModule receives and stores only the settings that were set explicitly."""

from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from torch import nn

import mlplab
from mlplab.errors import ConfigError
from mlplab.reports.best_trial import write_best_experiments
from mlplab.runs.run import to_yaml

SMALL_RUN_OVERRIDES = "trainer.max_epochs=1", "threads=1", "figures=false", "data=moons", "data.samples=60"


class Net(lightning.LightningModule):
    def __init__(self, dropout=0.5, hidden=(3,)):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, hidden[0]), nn.Dropout(dropout), nn.Linear(hidden[0], 2))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class OptimizerNet(Net):
    def __init__(self, hidden, optimizer=torch.optim.Adagrad):
        super().__init__(hidden=hidden)
        self.optimizer_factory = optimizer

    def configure_optimizers(self):
        return self.optimizer_factory(self.parameters())


def train(*overrides, experiment="", module=Net):
    Path("conf/experiment").mkdir(parents=True, exist_ok=True)
    Path("conf/experiment/mine.yaml").write_text(f"# @package _global_\n{experiment}")
    return mlplab.train(
        *SMALL_RUN_OVERRIDES, *overrides, *["experiment=mine"] * bool(experiment), module=module, config_dir="conf"
    )


def load_layers(run, module=Net):
    return mlplab.load(run.dir, module=module).module.net


def test_config_omits_mlp_defaults():
    run = train()
    assert ([*run.config["model"]], run.config["optimizer"], load_layers(run)[1].p) == (["_target_"], {}, 0.5)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_file_value_applies_even_if_it_equals_the_mlp_default(dropout):
    assert load_layers(train(experiment=f"model: {{dropout: {dropout}}}"))[1].p == dropout


def test_best_trial_experiment_keeps_a_value_equal_to_the_mlp_default(tmp_path):
    run = train("model.dropout=0.0")
    write_best_experiments(tmp_path, [run])
    retrained = mlplab.train("experiment=winner", module=Net, config_dir=tmp_path)
    assert (retrained.config, retrained.score, load_layers(retrained)[1].p) == (run.config, run.score, 0.0)


@pytest.mark.parametrize(
    "line", ["model: {ema: 0.9}", "optimizer: {lr: 0.5}", "defaults: [override /optimizer: adamw]"]
)
def test_unaccepted_setting_in_a_user_file_raises(line):
    with pytest.raises(ConfigError, match=r"A config file sets (model.ema|optimizer), which would have no effect"):
        train(experiment=line)


def test_builtin_experiment_supplies_only_accepted_settings():
    run = train("experiment=xor", "model.width=7")
    assert load_layers(run)[0].out_features == 7 and run.config["optimizer"] == {}


def test_required_argument_receives_the_config_default():
    run = train(module=OptimizerNet)
    assert (
        load_layers(run, OptimizerNet)[0].out_features == run.config["model"]["hidden"][0]
        and run.config["optimizer"] == {}
    )
    run = train(experiment="defaults: [override /optimizer: sgd]", module=OptimizerNet)
    assert "momentum" in torch.load(run.checkpoint("last"))["optimizer_states"][0]["param_groups"][0]


def test_only_inherited_overrides_may_be_ignored_under_init_from():
    source = train("model.dropout=0.1")
    assert train(f"init_from={source.dir}", module=partial(Net, dropout=0.2)).status == "finished"
    with pytest.raises(ConfigError, match=r"optimizer.lr=0.5 would have no effect"):
        train(f"init_from={source.dir}", "optimizer.lr=0.5")


def test_format_1_run_keeps_its_stored_mlp_defaults():
    run = train("model.hidden=[4]")
    config = {key: value for key, value in run.config.items() if key != "score_at"}
    config["model"] |= {"dropout": 0.0, "width": None, "activation": "relu"}
    (run.dir / ".hydra/config.yaml").write_text(to_yaml(config))
    assert load_layers(run)[1].p == 0.0
