import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import optuna
import pytest
from helpers import disable_workers, sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.storages.journal import JournalFileBackend, JournalStorage

import mlplab
from mlplab.config.overrides import parse_override
from mlplab.launch.search import Study
from mlplab.runs.run import find_runs, read_planned_trial_count

SEARCH_SPACE = (
    "optimizer.lr=tag(log,interval(1e-5,1e-1))",
    "model.depth=range(1,3)",
    "model.width=tag(log,interval(4,32))",
    "optimizer=adam,sgd",
)
SEARCH_OVERRIDES = (
    "hydra/sweeper=tpe",
    "hydra.sweeper.n_trials=18",
    "hydra.sweeper.round_size=6",
    "hydra.sweeper.keep=0.2",
    "trainer.max_epochs=5",
)


def test_search_prunes_and_resumes_to_the_same_trials():
    table = sweep(*SEARCH_OVERRIDES, *SEARCH_SPACE, "trainer.accelerator=cpu", "hydra.sweep.dir=search")
    assert set(table.status) == {"finished", "pruned"} and len(table) == 18

    runs = find_runs("search")
    for run in runs:
        model = run.config["model"]
        assert model["hidden"] == [model["width"]] * model["depth"]
        assert run.result["epochs"] in ((2, 4) if run.status == "pruned" else (5,))

    for run in runs[9:]:  # simulate a kill while the second round's directories are being written
        shutil.rmtree(run.dir)
    assert mlplab.resume("search").equals(table)

    study = optuna.load_study(study_name="mlplab", storage=JournalStorage(JournalFileBackend("search/study.log")))
    assert len(study.trials) == 18
    assert study.best_value == pytest.approx(table["val/acc"][table.status == "finished"].max())


def test_search_from_an_experiment_repeats_seeds_and_continues_after_divergence():
    experiment = Path("conf/experiment/custom_search.yaml")
    experiment.parent.mkdir(parents=True)
    experiment.write_text(
        "# @package _global_\n"
        "defaults: [override /hydra/sweeper: random]\n"
        "model: {dropout: 0.1}\n"
        "hydra:\n  mode: MULTIRUN\n  sweeper:\n    n_trials: 6\n    round_size: 3\n"
        "    params:\n      optimizer.lr: choice(1e-2,2e-2,3e-2,1e29,1e30)\n      seed: 0,1\n"
    )
    table = sweep("experiment=custom_search", "hydra/launcher=basic", "hydra.sweep.dir=search", config_dir="conf")
    assert list(table.seed) == [0, 1] * 5 and table["optimizer.lr"].nunique() == 5
    assert {"finished", "diverged"} <= set(table.status)

    shutil.rmtree(find_runs("search")[-1].dir)
    experiment.write_text(experiment.read_text().replace("0.1", "0.2"))
    with disable_workers():
        mlplab.resume("search")
    assert [run.config["model"]["dropout"] for run in find_runs("search")] == [0.1] * 10
    assert read_planned_trial_count(Path("search")) == 10


@settings(max_examples=10)
@given(st.sampled_from(["tpe", "random"]), st.integers(0, 1000), st.integers(1, 4), st.integers(1, 5))
def test_search_samples_no_point_twice(sampler, seed, depth_count, round_size):
    study = Study(
        [parse_override("model.activation=relu,gelu,tanh"), parse_override(f"model.depth=range({depth_count})")],
        sampler,
        seed,
    )
    run = SimpleNamespace(dir=Path("trial"), status="finished", score=0.5, result={"monitor": "val/acc"})
    points = []
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        for start in range(0, study.size, round_size):
            indices = range(start, min(start + round_size, study.size))
            points += [tuple(study.ask(index, None)) for index in indices]
            for index in indices:
                study.tell(index, [run])
    assert len(set(points)) == len(points) == 3 * depth_count


def test_study_saves_without_symlink_support():
    study = Study([parse_override("optimizer.lr=interval(0,1.)")], "random", 0)
    study.ask(0, None)
    study.tell(0, [SimpleNamespace(dir=Path("trial"), status="failed", score=None)])
    with patch("os.symlink", side_effect=OSError("not supported")):
        study.save(Path("study.log"))
    assert len(optuna.load_study(study_name="mlplab", storage=JournalStorage(JournalFileBackend("study.log"))).trials)
