import ast
from pathlib import Path

import pytest
from helpers import create_planned_runs, sweep, train

import mlplab
from mlplab.config.compose import Composer
from mlplab.config.python_arguments import PythonArguments
from mlplab.launch import preflight
from mlplab.launch.planner import SweepPlan
from mlplab.runs.run import find_runs


def test_glob_sweeps_the_matching_options():
    runs = create_planned_runs("optimizer=glob(adam*,exclude=*table)")
    assert [run.config["optimizer"]["_target_"] for run in runs] == ["torch.optim.Adam", "torch.optim.AdamW"]


def test_directory_interpolations_resolve_per_sweep_and_per_trial(tmp_path):
    logs = "+trainer.default_root_dir=${hydra:runtime.output_dir}/logs"
    runs = create_planned_runs("seed=0,1", "optimizer.lr=0.5", "hydra.sweep.dir=lr${optimizer.lr}", logs)
    assert [run.dir.parent for run in runs] == [tmp_path / "lr0.5"] * 2
    for run in [*runs, train(logs, "trainer.max_epochs=1")]:
        assert run.config["trainer"]["default_root_dir"] == f"{run.dir}/logs"


def test_started_sweep_ignores_edits_to_config_files():
    experiment = Path("conf/experiment/custom.yaml")
    experiment.parent.mkdir(parents=True)
    experiment.write_text("# @package _global_\nmodel: {dropout: 0.1}\n")
    overrides = ["experiment=custom", "optimizer=adam,sgd", "hydra.sweep.dir=sweep"]
    plan = SweepPlan.create(Composer(["conf"]), overrides, PythonArguments())
    plan.save_config()
    experiment.write_text("# @package _global_\nmodel: {dropout: 0.7}\noptimizer: {eps: 1}\nseed: 9\n")
    resumed = SweepPlan.load(plan.directory, Composer(), PythonArguments())
    for candidate in (plan, resumed):
        config = candidate.create_job(0, ["experiment=custom", "seed=2"]).config
        assert (config["model"]["dropout"], config["seed"], "eps" in config["optimizer"]) == (0.1, 2, False)


def test_init_from_can_differ_per_trial(tmp_path):
    folds = "data.folds=2", "data.fold=0,1", "hydra/launcher=basic"
    sweep(*folds, "data=moons", "optimizer.lr=0.02", "hydra.sweep.dir=base", "hydra.sweep.subdir=${data.fold}")
    table = mlplab.sweep(*folds, "init_from=base/${data.fold}", "trainer.max_epochs=1")
    for fold, run in enumerate(find_runs(table.attrs["dir"])):
        assert run.config["init_from"] == str(tmp_path / f"base/{fold}/checkpoints/best.ckpt")
        assert (run.status, run.dir.name, run.config["optimizer"]["lr"]) == (
            "finished",
            f"{fold}_data.fold={fold}",
            0.02,
        )


def test_special_characters_in_paths_are_literal(tmp_path, monkeypatch):
    (directory := tmp_path / "a${x}b").mkdir()
    monkeypatch.chdir(directory)
    Path("~data").mkdir()
    Path("~data/x.csv").write_text("size,price\n" + "".join(f"{row / 7},{row * 2.5}\n" for row in range(60)))
    table = "data=table", "data.path=~data/x.csv", "data.target=price", "trainer.max_epochs=1"
    run = train(*table)
    assert run.status == "finished" and run.config["data"]["path"] == str(directory / "~data" / "x.csv")
    assert list(sweep(*table, "seed=0,1", "hydra/launcher=basic", "hydra.sweep.dir=s").status) == ["finished"] * 2
    assert len(mlplab.resume("s")) == 2


def test_model_larger_than_memory_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "get_total_memory", lambda: 2**20)
    for hidden in ("[1000,1000]", "[2000]"):
        with pytest.raises(mlplab.UserError, match="of memory"):
            train(f"model.hidden={hidden}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "override, disabling_override, enabling_value",
    [
        ("data.val_size=0.3", "data.folds=3", ",null"),
        ("model.dropout=0.3", "model.hidden=[]", ",[8]"),
        ("model.base_width=8", "model.parametrization=standard", ",mup"),
        ("trainer.gradient_clip_algorithm=value", "trainer.gradient_clip_val=null", ",1"),
    ],
)
def test_override_is_rejected_unless_it_affects_a_trial(override, disabling_override, enabling_value):
    for start in (train, create_planned_runs):
        with pytest.raises(mlplab.UserError, match="has no effect"):
            start(override, disabling_override)
    assert len(create_planned_runs(override, disabling_override + enabling_value)) == 2


def test_planning_execution_and_results_modules_are_independent():
    module_groups = [
        {"planner", "extension"},
        {"launchers", "slurm", "pool", "worker", "preflight"},
        {"results"},
    ]
    for group in module_groups:
        others = set().union(*module_groups) - group | {"sweepers", "search", "session"}
        for name in group:
            tree = ast.parse(Path(preflight.__file__).with_name(f"{name}.py").read_text("utf-8"))
            imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
            assert not imported & {f"mlplab.launch.{other}" for other in others}, name
