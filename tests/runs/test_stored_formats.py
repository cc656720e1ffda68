"""Runs as the releases stored them, on synthetic data. Never regenerate them.

format_1/ is a sweep with one trial finished and one interrupted. Each archive has, for each case, a finished run with
its split and predictions, and the same run interrupted after two of its four epochs:

- format_N_kinds.tar.xz (0.1.0 and 0.2.0): each kind of data, and for format 2 a sweep that ended as its ensemble.
- format_N_heuristics.tar.xz (0.1.0 and 0.4.0): data whose rows, columns or labels those releases dropped or merged.
- format_2_joined.tar.xz (0.4.0): finished runs only, on concatenated exports whose headers differ.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import disable_workers

import mlplab
from mlplab.config.build import DataCache
from mlplab.config.python_arguments import PythonArguments
from mlplab.errors import RunError
from mlplab.inference.run_data import restore_data
from mlplab.reports.command import run_report_command
from mlplab.runs.checkpoints import read_checkpoint
from mlplab.runs.run import FORMAT_VERSION, Run, find_runs
from mlplab.runs.upgrade import upgrade_config


@pytest.fixture
def stored_runs(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*.yaml"):
        path.write_text(path.read_text().replace("/project", str(tmp_path)))
    return find_runs(Path("sweep"))


def test_stored_model_reproduces_its_predictions_and_metrics(stored_runs):
    model, expected = mlplab.load("sweep"), pd.read_csv("predictions.csv")
    predicted = model.predict("orders.csv")
    assert list(predicted.prediction) == list(expected.prediction)
    assert list(predicted.confidence) == pytest.approx(list(expected.confidence), abs=1e-5)
    assert model.evaluate().scores["test/loss"] == pytest.approx(stored_runs[0].metrics["test/loss"], abs=1e-5)


def test_a_stored_sweep_reports_and_resumes(stored_runs):
    assert "1 of 2 trials finished" in run_report_command([Path("sweep")])
    initial_history = stored_runs[1].result["history"]
    assert list(mlplab.resume("sweep").status) == ["finished"] * 2
    history = find_runs(Path("sweep"))[1].result["history"]
    assert (len(initial_history), len(history)) == (2, 4) and history[:2] == initial_history


def test_upgrade_adds_epoch_indices_and_default_settings(stored_runs):
    for history in (
        stored_runs[1].result["history"],
        read_checkpoint(stored_runs[1].checkpoint("last"))["mlplab"]["history"],
    ):
        assert [scores["epoch"] for scores in history] == [0, 1]
    assert (stored_runs[1].config["score_at"], stored_runs[1].config["diagnostics"]) == ("best", False)
    assert (stored_runs[1].config["model"]["residual"], stored_runs[1].config["data"]["label_noise"]) == (False, 0)


def test_only_an_old_cyclic_schedule_steps_by_epoch():
    def create_config(**settings):
        return {"scheduler": {"_target_": "torch.optim.lr_scheduler.CyclicLR"}, **settings}

    assert upgrade_config(create_config())["scheduler"]["interval"] == "epoch"
    assert upgrade_config(create_config(score_at="best")) == create_config(score_at="best")


def test_newer_format_is_rejected(stored_runs):
    stored_runs[0].write_result(stored_runs[0].result | {"format": FORMAT_VERSION + 1})
    with pytest.raises(RunError, match="newer mlplab"):
        mlplab.load("sweep")


SOURCES = {
    "table": "visits.csv",  # dates, units, ids, missing values and duplicate rows
    "groups": "visits.csv",  # one fold of a split by group
    "time": "visits.csv",  # a regression, split by time
    "typed": "typed.parquet",
    "text": "reviews.csv",
    "images": "shapes",  # transparent, in subdirectories, with duplicates
}
HEURISTIC_SOURCES = {
    "totals": "totals.csv",  # labeled subtotals and a grand total
    "unlabelled_total": "unlabelled_total.csv",  # and a target outlier; format 2 splits it by time
    "peaks": "peaks.csv",  # target outliers among rows with equal inputs
    "spellings": "spellings.csv",  # levels and classes that differ only in case
    "codes": "codes.csv",  # an id and a category that were inferred from their values
    "near_duplicates": "photos",  # brightened and mirrored test images in train/
}
FORMAT_1 = [f"1-{name}" for name in SOURCES | HEURISTIC_SOURCES if name != "near_duplicates"]
FORMAT_2 = [f"2-{name}" for name in ("table", "images", *HEURISTIC_SOURCES)]


@pytest.fixture(params=FORMAT_1 + FORMAT_2)
def case(request, tmp_path):
    number, name = request.param.split("-")
    collection = "kinds" if name in (*SOURCES, "blend") else "joined" if name == "joined" else "heuristics"
    with tarfile.open(Path(__file__).with_name(f"format_{number}_{collection}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")

    for path in (tmp_path / name).rglob("*.yaml"):
        path.write_text(path.read_text().replace("/project", str(tmp_path)))
    return name


def load_split(run):
    """Return each split's rows. For tables with skipped rows, these are indices into the file."""
    model = mlplab.load(run.dir)
    examples = restore_data(model.run).examples
    is_heuristic_table = (
        Path(run.config["data"]["path"]).name in HEURISTIC_SOURCES.values() and examples.kind == "table"
    )
    indices = np.array(examples.names) if is_heuristic_table else np.arange(len(examples.inputs))
    return {name: indices[rows].tolist() for name, rows in examples.rows.items()}


def read_expected_split(case):
    split = json.loads(Path(case, "split.json").read_bytes())
    if not Path(case, "source_rows.json").exists():
        return split

    indices = np.array(json.loads(Path(case, "source_rows.json").read_bytes()))
    return {name: indices[rows].tolist() for name, rows in split.items()}


def assert_predicts_as_before(model, source, case):
    model.predict(source).to_csv("predicted.csv", index=False)
    pd.testing.assert_frame_equal(pd.read_csv("predicted.csv"), pd.read_csv(f"{case}/predictions.csv"), atol=1e-5)


def test_stored_run_reproduces_its_predictions_split_and_metrics(case):
    run = Run(Path(case, "finished"))
    model = mlplab.load(run.dir)
    assert_predicts_as_before(model, (SOURCES | HEURISTIC_SOURCES)[case], case)
    assert load_split(run) == read_expected_split(case)
    test_metrics = {name: score for name, score in run.metrics.items() if name.startswith("test/")}
    scores = model.evaluate().scores
    assert {name: scores[name] for name in test_metrics} == pytest.approx(test_metrics, abs=1e-5)


def test_stored_run_resumes_on_its_split(case):
    finished, initial_history = Run(Path(case, "finished")), Run(Path(case, "interrupted")).result["history"]
    run = mlplab.resume(f"{case}/interrupted")
    assert run.status == "finished" and run.result["format"] == FORMAT_VERSION
    assert len(run.result["history"]) == 4 and run.result["history"][:2] == initial_history
    assert run.result["data"] == finished.result["data"] and load_split(run) == read_expected_split(case)
    assert run.result["history"][-1]["val/loss"] == pytest.approx(finished.result["history"][-1]["val/loss"], rel=0.05)


@pytest.mark.parametrize("case", ["2-images"], indirect=True)  # the table has dropout, which 0.2.0 drew differently
def test_a_run_of_format_2_resumes_as_if_never_interrupted(case):
    history = mlplab.resume(f"{case}/interrupted").history
    pd.testing.assert_frame_equal(history, Run(Path(case, "finished")).history, atol=1e-4)


@pytest.mark.parametrize("case", ["2-blend"], indirect=True)
def test_stored_and_rebuilt_ensembles_reproduce_the_predictions(case):
    assert_predicts_as_before(mlplab.load("blend/sweep"), "visits.csv", case)
    assert "Ensemble (4 of 4 trials)" in run_report_command([Path("blend/sweep")])
    assert_predicts_as_before(mlplab.ensemble("blend/sweep"), "visits.csv", case)


@pytest.mark.parametrize("case", ["2-blend"], indirect=True)
def test_extending_a_stored_sweep_reuses_its_configs(case):
    with disable_workers():
        mlplab.resume("blend/sweep", "seed=1")
    configs = [run.config for run in find_runs(Path("blend/sweep"))]
    assert configs[4:] == [config | {"seed": 1} for config in configs[:4]]


def test_a_trial_that_never_started_gets_the_split_of_its_sweep(stored_runs):
    shutil.rmtree(stored_runs[1].dir / "checkpoints")
    (stored_runs[1].dir / "result.json").unlink()
    data = DataCache(PythonArguments()).get_trial_data(Run(stored_runs[1].dir), None)
    assert data.fingerprint == stored_runs[0].result["data"]


def test_init_from_a_stored_run_does_not_evaluate_on_its_training_rows(case):
    overrides = {
        "images": ["data.split_by_folder=false"],  # it has trained on every subdirectory
        "unlabelled_total": ["data.split_by_time=null"],  # a new run uses the total, which has no date
    }.get(case, [])
    run = mlplab.train(
        f"init_from={case}/finished", "data.split_seed=7", "trainer.max_epochs=1", "threads=1", *overrides
    )
    new, old = load_split(run), read_expected_split(case)
    assert new["val"] and not set(old["train"]) & {*new["val"], *new["test"]}
    assert not set(old["val"]) & set(new["test"])


@pytest.mark.parametrize("case", ["2-table"], indirect=True)
def test_copied_format_2_checkpoint_prevents_leakage(case):
    shutil.copy(f"{case}/finished/checkpoints/best.ckpt", "copy.ckpt")
    data = "data=table", "data.path=visits.csv", "data.target=kind", "data.folds=3", "data.fold=2"
    new = load_split(mlplab.train("init_from=copy.ckpt", *data, "trainer.max_epochs=1", "threads=1", "figures=false"))
    assert not set(read_expected_split(case)["train"]) & {*new["val"], *new["test"]}


@pytest.mark.parametrize("case", ["2-year_header", "2-hidden_sheet"], indirect=True)
def test_a_run_keeps_the_rows_of_a_file_that_is_now_read_differently(case):
    finished = Run(Path(case, "finished"))
    model = mlplab.load(finished.dir)
    assert model.evaluate()["test/rmse"] == pytest.approx(finished.metrics["test/rmse"], rel=1e-5)

    resumed = mlplab.resume(f"{case}/interrupted")
    assert resumed.result["data"] == finished.result["data"]
    assert mlplab.load(resumed.dir).evaluate()["test/rmse"] == pytest.approx(resumed.metrics["test/rmse"], rel=1e-5)

    rows = (
        pd.read_csv("years.csv", header=None)
        if case == "year_header"
        else pd.read_excel("hidden.xlsx", engine="openpyxl")
    )
    expected = pd.read_csv(f"{case}/predictions.csv").prediction
    np.testing.assert_allclose(model.predict(rows).prediction, expected, rtol=1e-5)


@pytest.mark.parametrize("case", ["2-peaks"], indirect=True)
def test_resuming_moves_the_row_hashes_out_of_the_checkpoints(case):
    run = mlplab.resume(f"{case}/interrupted")
    assert run.rows_file.is_file()
    assert all("rows" not in read_checkpoint(run.checkpoint(name))["mlplab"] for name in ("best", "last"))


@pytest.mark.parametrize("case", ["2-peaks"], indirect=True)
def test_a_run_of_format_2_without_a_checkpoint_restarts_on_every_row(case):
    shutil.rmtree(f"{case}/interrupted/checkpoints")
    run = mlplab.resume(f"{case}/interrupted")
    assert sum(map(len, load_split(run).values())) == 240


@pytest.mark.parametrize("case", ["2-peaks_sweep"], indirect=True)
@pytest.mark.parametrize(("override", "fingerprint"), [("seed=2", "data"), ("data.split_seed=1", "targets")])
def test_a_trial_that_extends_a_stored_sweep_gets_its_rows(case, override, fingerprint):
    with disable_workers():
        mlplab.resume(f"{case}/sweep", override)
    stored_run, *_, added = find_runs(Path(case, "sweep"))
    assert mlplab.resume(added.dir).result[fingerprint] == stored_run.result[fingerprint]


@pytest.mark.parametrize("case", ["2-peaks_sweep"], indirect=True)
def test_a_stored_ensemble_keeps_its_rows_and_intervals_when_it_is_rebuilt(case):
    expected = pd.read_csv(f"{case}/predictions.csv")
    test_rmse = json.loads(Path(case, "sweep/ensemble/ensemble.json").read_bytes())["metrics"]["test/rmse"]

    for open_model in (lambda path: mlplab.load(f"{path}/ensemble"), mlplab.ensemble):
        model = open_model(f"{case}/sweep")
        predicted = model.predict("peaks.csv", interval=0.9)
        np.testing.assert_allclose(predicted[list(expected)], expected, atol=1e-4)
        assert model.evaluate().scores["test/rmse"] == pytest.approx(test_rmse, abs=1e-5)


@pytest.mark.parametrize("case", ["2-joined"], indirect=True)
def test_run_on_joined_exports_with_changed_headers_opens(case):
    run = Run(Path(case, "finished"))
    model = mlplab.load(run.dir)
    assert model.evaluate()["test/rmse"] == pytest.approx(run.metrics["test/rmse"], rel=1e-5)
    assert_predicts_as_before(model, "joined.csv", case)


@pytest.mark.parametrize("case", ["2-joined"], indirect=True)
def test_run_with_a_moved_datamodule_class_from_python_opens(case):
    run, data = Run(Path(case, "python")), mlplab.TableDataModule("joined.csv", "y")
    assert run.config["data"]["_target_"] == f"{type(data).__module__}.TableDataModule"
    assert mlplab.load(run.dir).evaluate(data)["test/rmse"] == pytest.approx(run.metrics["test/rmse"], rel=1e-5)
