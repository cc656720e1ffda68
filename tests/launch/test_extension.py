import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import assert_same_training, create_planned_runs, disable_workers, sweep, train

import mlplab
from mlplab.cli import run_command
from mlplab.launch.planner import SweepPlan
from mlplab.launch.progress import Progress
from mlplab.runs.ranking import rank_runs
from mlplab.runs.run import find_runs, read_planned_trial_count
from mlplab.settings import get_setting

OVERRIDES = "data=moons", "trainer.max_epochs=1", "hydra.sweep.dir=sweep"


def extend_sweep(*overrides, directory="sweep"):
    with disable_workers():
        mlplab.resume(directory, *overrides)
    return find_runs(directory)


def get_values(runs, *keys):
    return [tuple(get_setting(run.config, key) for key in keys) for run in runs]


def read_files(directory="sweep"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_extending_a_moved_sweep_twice_matches_the_full_grid(in_process, capsys):
    full_sweep = find_runs(sweep(*OVERRIDES, "optimizer.lr=0.01,0.1", "seed=0,1", "hydra.sweep.dir=full").attrs["dir"])
    sweep(*OVERRIDES, "optimizer.lr=0.01")
    Path("sweep").rename("moved")
    modified_ns = find_runs("moved")[0].checkpoint().stat().st_mtime_ns
    assert run_command(["resume", "moved", "seed=0,1"]) == 0

    table = mlplab.resume("moved", "optimizer.lr=1e-2,1e-1")
    assert list(zip(table["optimizer.lr"], table.seed)) == [(0.01, 0), (0.01, 1), (0.1, 0), (0.1, 1)]

    runs = find_runs("moved")
    for run, expected in zip(runs, full_sweep, strict=True):
        assert_same_training(run, expected)
    assert runs[0].checkpoint().stat().st_mtime_ns == modified_ns and runs[3].dir.name == "3_optimizer.lr=0.1,seed=1"
    assert len(Path("moved/results.csv").read_text().splitlines()) == 5 and "from 2 to 4" in capsys.readouterr().out


@pytest.mark.parametrize("override", ["optimizer.lr=1e-3", "model.width=16", "optimizer=adamw", "figures=false"])
def test_equivalent_overrides_add_no_trial(override):
    create_planned_runs(*OVERRIDES, "model.hidden=[16]", "seed=0,1")
    assert len(extend_sweep(override)) == 2


def test_override_applies_only_to_optimizers_with_that_key():
    create_planned_runs(
        *OVERRIDES,
        "optimizer=sgd",
        "optimizer.momentum=0,0.5",
        "+optimizer.dampening=0.1",
        "optimizer.weight_decay=1",
    )
    keys = "optimizer.lr", "optimizer.momentum", "optimizer.dampening", "optimizer.weight_decay"
    adamw_runs = extend_sweep("optimizer=adamw", "optimizer.lr=1,2")[2:]
    assert get_values(adamw_runs, *keys) == [
        (1, None, None, 1),
        (2, None, None, 1),
    ]

    sgd_runs = extend_sweep("optimizer.momentum=0.7", "optimizer.dampening=0.2")[4:]
    assert get_values(sgd_runs, *keys) == [(0.01, 0.7, 0.2, 1)]


def test_hidden_override_replaces_swept_width():
    create_planned_runs(*OVERRIDES, "model.width=8,16")
    assert get_values(extend_sweep("model.hidden=[4]")[2:], "model.hidden") == [([4],)]


def test_new_trials_ignore_edits_to_config_files():
    Path("conf/experiment").mkdir(parents=True)
    for name, dropout in [("a", 0.1), ("b", 0.2)]:
        Path(f"conf/experiment/{name}.yaml").write_text(f"# @package _global_\nmodel: {{dropout: {dropout}}}\n")
    create_planned_runs(*OVERRIDES, "experiment=a,b", "scheduler=cosine", config_dir="conf")
    Path("conf/experiment/a.yaml").write_text("# @package _global_\nmodel: {dropout: 0.7, norm: layer}\n")
    new = extend_sweep("trainer.max_epochs=1,5")[2:]
    assert get_values(new, "model.dropout", "model.norm", "scheduler.epochs") == [(0.1, None, 5), (0.2, None, 5)]


def test_changed_default_option_applies_only_when_overridden():
    experiment = Path("conf/experiment/custom.yaml")
    experiment.parent.mkdir(parents=True)
    experiment.write_text("# @package _global_\ndefaults: [override /optimizer: adam]\n")
    create_planned_runs(*OVERRIDES, "experiment=custom", config_dir="conf")
    experiment.write_text("# @package _global_\ndefaults: [override /optimizer: sgd]\n")
    extend_sweep("seed=1")
    expected = [(f"torch.optim.{name}", seed) for name in ("Adam", "SGD") for seed in (0, 1)]
    assert get_values(extend_sweep("optimizer=sgd"), "optimizer._target_", "seed") == expected


@pytest.mark.parametrize("written_count", [0, 1, 3])
def test_resume_completes_an_interrupted_extension(written_count):
    create_planned_runs(*OVERRIDES, "optimizer.lr=1,2")
    write_job = SweepPlan.write_job

    def write_or_interrupt(plan, *arguments):
        if len(plan.runs) == 2 + written_count:
            raise KeyboardInterrupt
        return write_job(plan, *arguments)

    with patch.object(SweepPlan, "write_job", write_or_interrupt), pytest.raises(KeyboardInterrupt):
        extend_sweep("seed=1,2")
    assert read_planned_trial_count(Path("sweep")) == 6

    runs = extend_sweep()
    assert get_values(runs, "seed", "optimizer.lr") == [(seed, lr) for seed in range(3) for lr in (1, 2)]
    assert [run.number for run in runs] == list(range(6)) and read_planned_trial_count(Path("sweep")) == 6


def test_rejected_extension_changes_no_file(in_process):
    sweep(*OVERRIDES, "seed=0,1")
    before = read_files()
    for overrides, message in [
        (["seed=5", "optimizer.lrr=1"], "Did you mean"),
        (["optimizer.lr=1,-1"], "must be a number"),
        (["+optimizer.speed=1"], "speed"),
        (["hydra.sweeper.n_trials=4"], "Only a search"),
        (["hydra/sweeper=tpe"], "cannot change"),
        (["seed=2", "hydra.launcher.workers=0"], "workers must"),
        ([["seed=2"]], "Unpack"),
    ]:
        with pytest.raises(mlplab.UserError, match=message):
            mlplab.resume("sweep", *overrides)
        assert read_files() == before and len(list(Path("sweep").glob("*_*"))) == 2


def test_search_extends_by_seeds_then_by_trials(in_process):
    search = "hydra/sweeper=random", "optimizer.lr=interval(0.001,0.01)"
    full_sweep = sweep(*OVERRIDES, *search, "hydra.sweeper.n_trials=3", "hydra.sweep.dir=full")
    sweep(*OVERRIDES, *search, "hydra.sweeper.n_trials=2")
    assert list(mlplab.resume("sweep", "seed=1").seed) == [0, 0, 1, 1]

    table = mlplab.resume("sweep", "hydra.sweeper.n_trials=3", "seed=1")
    assert [list(rows["optimizer.lr"]) for _, rows in table.groupby("seed")] == [list(full_sweep["optimizer.lr"])] * 2
    assert mlplab.resume("sweep").equals(table) and read_planned_trial_count(Path("sweep")) == 6


def test_format_1_sweep_extends_with_its_stored_split(in_process):
    shutil.copytree(Path(__file__).parents[1] / "runs" / "format_1", "old")
    for path in Path("old").rglob("*.yaml"):
        path.write_text(path.read_text().replace("/project", str(Path("old").absolute())))
    assert list(mlplab.resume("old/sweep", "seed=range(3)").status) == ["finished"] * 3

    (leaderboard,) = rank_runs(find_runs("old/sweep"))
    assert [len(group.finished_trials) for group in leaderboard.groups] == [3]

    old, _, new = find_runs("old/sweep")
    assert new.result["baseline"] == pytest.approx(old.result["baseline"]) and new.initial_format == 1


def test_python_arguments_are_accepted_only_as_keywords(in_process):
    class CustomModule(mlplab.MLPModule):
        def __init__(self, schema, custom_setting=0, **settings):
            super().__init__(schema, **settings)

    sweep(*OVERRIDES, "seed=0", module=CustomModule)
    assert list(mlplab.resume("sweep", "model.custom_setting=1", module=CustomModule).status) == ["finished"] * 2

    find_runs("sweep")[1].checkpoint().unlink()
    with pytest.raises(mlplab.UserError, match="string"):
        mlplab.resume("sweep", CustomModule)
    assert list(mlplab.resume("sweep", module=CustomModule).status) == ["finished"] * 2


def test_relative_paths_resolve_against_the_current_directory(tmp_path, monkeypatch):
    for directory in ("tiny", "other/tiny"):
        Path(directory).mkdir(parents=True)
    create_planned_runs("data=image_folder", "data.path=photos", "data.backbone=resnet18", "hydra.sweep.dir=sweep")
    monkeypatch.chdir("other")
    with disable_workers():
        mlplab.resume("../sweep", "data.path=photos", "data.backbone=tiny")
    old, new = (run.config["data"] for run in find_runs(tmp_path / "sweep"))
    assert (old["path"], old["backbone"]) == (str(tmp_path / "photos"), "resnet18")
    assert (new["path"], new["backbone"]) == (str(tmp_path / "other/photos"), str(tmp_path / "other/tiny"))


def test_extending_a_single_run_suggests_init_from():
    run = train("data=moons", "trainer.max_epochs=1")
    with pytest.raises(mlplab.UserError, match=r"single run.*init_from="):
        mlplab.resume(run, "seed=1,2")


def test_progress_bar_shows_completed_trials_and_best_metric(in_process, monkeypatch):
    sweep(*OVERRIDES, "seed=0,1")
    updates, update_bar = [], Progress.update_bar

    def record_update(progress, *arguments):
        update_bar(progress, *arguments)
        updates.append((progress.bar.n, progress.bar.postfix))

    monkeypatch.setattr(Progress, "update_bar", record_update)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    best = mlplab.resume("sweep", "seed=2", "optimizer.lr=1e-9")["val/acc"].max()
    assert updates[0][1].startswith("2/3 trials") and updates[-1] == (3, f"3/3 trials, best val/acc {best:.4g}")
