from pathlib import Path

import pytest
import torch
from fake_trials import add_trial
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

import mlplab
from mlplab.reports.best_trial import escape_config, format_experiment, write_best_experiments
from mlplab.runs.checkpoints import read_checkpoint
from mlplab.runs.ranking import find_best_runs
from mlplab.runs.run import find_runs

TINY_OVERRIDES = ("data=moons", "data.samples=100", "trainer.max_epochs=2", "figures=false", "threads=1")


def assert_reproduced(run, directory, name="winner"):
    rerun = mlplab.train(f"experiment={name}", config_dir=directory)
    assert rerun.config == run.config
    weights = [read_checkpoint(trial.checkpoint())["state_dict"] for trial in (run, rerun)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer=sgd", "scheduler=cosine", "model.hidden=[8,4]", "model.dropout=0.1", "seed=3"],
        ["~callbacks.early_stopping", "+optimizer.eps=1e-6", "optimizer=adam"],
        ["scheduler=linear", "scheduler.epochs=10", "model.width=5", "model.depth=3"],
    ],
)
def test_experiment_reproduces_the_config_and_weights(overrides, tmp_path):
    run = mlplab.train(*TINY_OVERRIDES, *overrides)
    assert write_best_experiments(tmp_path / "saved", [run]) == [tmp_path / "saved" / "experiment" / "winner.yaml"]
    assert_reproduced(run, tmp_path / "saved")


def test_experiment_is_independent_of_user_config_files(tmp_path):
    files = {
        "experiment/custom.yaml": "# @package _global_\ndefaults: [override /optimizer: custom]\nmodel: {hidden: [4]}\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {seed: '0,1'}}}",
        "optimizer/custom.yaml": "_target_: torch.optim.SGD\nlr: 0.3",
    }
    for name, text in files.items():
        Path("custom", name).parent.mkdir(parents=True)
        Path("custom", name).write_text(text)
    directory = Path(
        mlplab.sweep("experiment=custom", "hydra/launcher=basic", *TINY_OVERRIDES, config_dir="custom").attrs["dir"]
    )
    Path("custom").rename("moved")
    assert_reproduced(find_best_runs(find_runs(directory))[0], directory)


def test_each_dataset_gets_an_experiment_that_preserves_init_from(tmp_path):
    first = mlplab.train(*TINY_OVERRIDES, "model.hidden=[4]")
    runs = [mlplab.train(f"init_from='{first.dir}'"), mlplab.train("data=xor", *TINY_OVERRIDES[1:])]
    assert [path.stem for path in write_best_experiments(tmp_path, runs)] == ["winner", "winner_2"]
    assert_reproduced(runs[0], tmp_path)
    assert_reproduced(runs[1], tmp_path, "winner_2")


def test_experiment_accepts_overrides(tmp_path):
    write_best_experiments(tmp_path, [mlplab.train(*TINY_OVERRIDES, "scheduler=cosine")])
    config = mlplab.train("experiment=winner", "trainer.max_epochs=3", "optimizer=sgd", config_dir=tmp_path).config
    assert (config["scheduler"]["epochs"], config["optimizer"]["_target_"]) == (3, "torch.optim.SGD")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["${", "}", "\\", "$", "seed", " ", "'", "1e3", ":"]), max_size=6).map("".join))
def test_escaped_strings_are_not_interpolated(text):
    written = OmegaConf.to_yaml(escape_config({"data": {"target": text, "drop": [text]}}))
    assert OmegaConf.to_container(OmegaConf.create(written), resolve=True) == {"data": {"target": text, "drop": [text]}}


def test_secret_reference_is_preserved_while_unset():
    run = add_trial(0.9, edits=["trainer.logger.token=${oc.env:NOT_SET_HERE}"])
    assert "token: ${oc.env:NOT_SET_HERE}" in format_experiment(run)
