import csv
import io
import json
import logging
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mlplab
from mlplab.cli import run_command
from mlplab.errors import DataError, RunError

QUICK_OVERRIDES = "model.hidden=[16]", "figures=false", "hydra.run.dir=run"
CLASS_COLORS = {"=1+1": (250, 0, 0), "10": (0, 250, 0), "007": (0, 0, 250)}


@pytest.fixture
def run_cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        assert run_command(list(arguments)) == 0
        return capsys.readouterr().out

    return call


@pytest.fixture
def image_run():
    for name, color in CLASS_COLORS.items():
        Path("photos", name).mkdir(parents=True)
        for shade in range(12):
            Image.new("RGB", (12, 9), tuple(value + shade for value in color)).save(f"photos/{name}/{shade}.png")
    settings = "data.image_size=4", "optimizer=adamw", "optimizer.lr=0.05", "trainer.max_epochs=5", "augment=none"
    return mlplab.train("data=image_folder", "data.path=photos", *settings, *QUICK_OVERRIDES)


@pytest.fixture
def table_run():
    ages = np.random.default_rng(0).normal(40, 10, 100)
    pd.DataFrame({"age": ages, "spend": 3 * ages}).to_csv("sales.csv", index=False)
    return mlplab.train(
        "data=table", "data.path=sales.csv", "data.target=spend", "trainer.max_epochs=2", *QUICK_OVERRIDES
    )


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_predict_lists_files_and_classes_and_escapes_formulas(image_run, run_cli):
    Path("photos/10/0.png").rename("@new.png")
    stdout = run_cli("predict", "run", "@new.png", "photos", "--top", "2")
    rows = parse_csv(stdout)
    assert list(rows[0]) == ["input", "prediction", "confidence", "prediction_2", "confidence_2"]
    assert (len(rows), rows[0]["input"], rows[0]["prediction"]) == (36, "'@new.png", "10")
    assert all(row["prediction"].lstrip("'") == Path(row["input"]).parent.name for row in rows[1:])
    assert {row["prediction"] for row in rows} == {"'=1+1", "10", "007"}

    run_cli("predict", "run", "@new.png", "photos", "--top", "2", "--output", "out/p.csv", "--picture", "out/p.png")
    assert Path("out/p.csv").read_text() == stdout

    run_cli("predict", "run", "@new.png", "photos", "--picture", "out/p.png")  # overwrites its own output
    with Image.open("out/p.png") as picture:
        assert {color for _, color in picture.convert("RGB").getcolors(10**6)} >= {(0, 250, 0), (0, 0, 250)}


def test_evaluate_prints_class_metrics_and_writes_test_metrics(image_run, run_cli):
    stdout = run_cli("evaluate", "run", "--output", "scores.json")
    assert all(word in stdout for word in ("test/loss", "test/acc", "precision", "recall", "Confusion", "007"))

    expected = {key: value for key, value in image_run.metrics.items() if key.startswith("test/")}
    assert json.loads(Path("scores.json").read_text()) == pytest.approx(expected, abs=1e-5)
    assert "36 examples" in run_cli("evaluate", "run", "photos")


def test_predict_preserves_row_order_and_prefixes_multiple_tables(table_run, run_cli):
    Path("new.csv").write_text("age\n20\n60\n")
    single_table = parse_csv(run_cli("predict", "run", "new.csv"))
    assert [(row["input"], row["confidence"]) for row in single_table] == [("0", ""), ("1", "")]
    assert [float(row["prediction"]) for row in single_table] == mlplab.load("run").predict(
        "new.csv"
    ).prediction.tolist()

    two_tables = parse_csv(run_cli("predict", "run", "new.csv", "sales.csv"))
    assert [row["input"] for row in two_tables[:3]] == ["new.csv:0", "new.csv:1", "sales.csv:0"]


def test_output_never_overwrites_an_input_or_a_run_file(table_run, run_cli):
    Path("new.csv").write_text("age\n20\n")
    Path("link.csv").symlink_to("new.csv")
    Path("picture.png").write_text("kept")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for arguments in (
        "predict run new.csv --output new.csv",
        "predict run link.csv --output new.csv",
        "predict run new.csv --output sales.csv",
        "predict run/checkpoints/best.ckpt new.csv --output sales.csv",
        "predict run . --picture picture.png",
        "predict run new.csv --output run/checkpoints/best.ckpt",
        "evaluate run --output run/result.json",
        "export run --output run/checkpoints/best.ckpt",
    ):
        with pytest.raises(RunError, match=r"another name|ends in"):
            run_cli(*arguments.split())
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_failed_prediction_preserves_the_previous_output(table_run, run_cli):
    run_cli("predict", "run", "sales.csv", "--output", "out.csv")
    previous_output = Path("out.csv").read_text()
    Path("wrong.csv").write_text("height,width\n20,1\n")
    with pytest.raises(DataError, match="age"):
        run_cli("predict", "run", "sales.csv", "wrong.csv", "--output", "out.csv")
    assert [path.read_text() for path in Path().glob("*out.csv")] == [previous_output]


def test_output_is_overwritten_only_if_unmodified(table_run, run_cli, monkeypatch):
    for machine in ("one", "other"):
        monkeypatch.setenv("MLPLAB_CACHE", machine)
        run_cli("predict", "run", "sales.csv", "--output", "out.csv")
        run_cli("evaluate", "run", "--output", "out.json")
    with Path("out.csv").open("a") as file:
        file.write("my own note\n")
    with pytest.raises(RunError, match="another name"):
        run_cli("predict", "run", "sales.csv", "--output", "out.csv")


@pytest.mark.parametrize(
    "line, expected",
    [
        ("mlplab tr", "train"),
        ("mlplab train optimizer=s", "optimizer=sgd"),
        ("mlplab train -m model.dr", "model.dropout="),
    ],
)
def test_tab_completion(line, expected, run_cli, monkeypatch):
    monkeypatch.setenv("COMP_LINE", line)
    assert run_cli("-sc", "query=bash").split() == [expected]


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("-sc install=bash", "complete -o"),
        ("train --hydra-help", "--multirun"),
        ("train --info defaults", "optimizer/adamw"),
        ("train -m optimizer=glob(s*) seed=3,4 --cfg job", "torch.optim.SGD"),
        ("train scheduler=cosine --cfg job --resolve -p scheduler", "epochs: 10"),
    ],
)
def test_hydra_flags_are_supported(arguments, expected, run_cli, monkeypatch, request):
    root = logging.getLogger()  # --info reconfigures it
    monkeypatch.setattr(root, "handlers", [])
    request.addfinalizer(partial(root.setLevel, root.level))
    assert expected in run_cli(*arguments.split())
