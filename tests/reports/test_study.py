import csv
import re
from itertools import product
from pathlib import Path
from random import Random

import numpy as np
import pytest
from fake_trials import add_trial
from matplotlib.collections import PathCollection
from PIL import Image
from scipy import stats

from mlplab.errors import ConfigError, RunError
from mlplab.reports.command import report, run_report_command
from mlplab.reports.plots import StudyFigure, format_value_labels, is_geometric, render_figure


@pytest.mark.parametrize("seed", range(2))
def test_each_point_is_the_mean_of_the_best_group_on_validation(seed):
    rng = Random(seed)
    grid = list(product((8, 32, 128), (0.0, 0.5), (1, 2), range(3)))
    val, test = ({trial: rng.uniform(0.4, 0.6) for trial in grid} for _ in range(2))
    for trial in grid:
        overrides = map("{}={}".format, ("model.width", "model.dropout", "optimizer.lr", "seed"), trial)
        add_trial(0, *overrides, metrics={"val/acc": val[trial], "test/acc": test[trial]})

    figure, table = report("sweep", x="model.width", y="test/error", by="model.dropout")
    assert len(table) == 6
    for dropout, width, lr, _, mean, low, high, count in table.itertuples(index=False):
        assert lr == max((1, 2), key=lambda lr: sum(val[width, dropout, lr, seed] for seed in range(3)))
        errors = [1 - test[width, dropout, lr, seed] for seed in range(3)]
        expected = stats.ttest_1samp(errors, 0).confidence_interval()
        assert (mean, low, high, count) == pytest.approx((np.mean(errors), *expected, 3))
    assert "Each point uses the best optimizer.lr on validation (val/acc)." in table.attrs["notes"]
    (axes,) = figure.axes
    assert (axes.get_xscale(), axes.get_xlabel(), axes.get_ylabel()) == ("log", "Width", "Test error")
    assert [y for line in axes.containers for y in line[0].get_ydata()] == pytest.approx(list(table["mean"]))


def test_each_optimizer_uses_its_best_learning_rate():
    for name, lr, score in [("sgd", 0.1, 0.7), ("sgd", 1, 0.8), ("muon", 0.01, 0.9), ("muon", 0.02, 0.6)]:
        add_trial(score, f"optimizer={name}", f"optimizer.lr={lr}", edits=[f"optimizer._target_={name}"])
    table = report("sweep", x="optimizer").table
    assert table[["optimizer", "optimizer.lr", "mean"]].values.tolist() == [["muon", 0.01, 0.9], ["sgd", 1, 0.8]]
    assert table["low"].isna().all()


def test_best_learning_rate_is_circled_and_values_have_display_names():
    for name, lr, val in [("mup", 1, 0.7), ("mup", 2, 0.8), ("standard", 1, 0.6), ("standard", 2, 0.5)]:
        add_trial(
            0, f"model.parametrization={name}", f"optimizer.lr={lr}", metrics={"val/acc": val, "test/acc": 1 - val}
        )
    figure = report("sweep", x="optimizer.lr", y="test/acc", by="model.parametrization").figure
    circles = [
        artist.get_offsets()[0, 0] for artist in figure.axes[0].collections if isinstance(artist, PathCollection)
    ]
    assert circles == [2, 1]
    assert [text.get_text() for text in figure.legends[0].texts] == ["µP", "standard"]


def test_curves_cover_the_epochs_that_all_repeats_reached():
    for seed, epochs in enumerate([(9, 99, 999, 9999), (9, 99, 999)]):
        history = [{"epoch": epoch, "train/acc": 1.0, "val/acc": epoch / 1e4 + seed / 10} for epoch in epochs]
        add_trial(0.9, f"seed={seed}", history=history)
    figure, table = report("sweep", x="epoch", y="train/acc,val/acc")
    assert list(table["epoch"]) == [9, 99, 999] * 2
    assert list(table["mean"]) == pytest.approx([1, 1, 1, 0.0509, 0.0599, 0.1499])
    assert figure.axes[0].get_xscale() == "log"
    assert {text.get_text() for text in figure.legends[0].texts} == {"Training", "Validation"}


def test_parameter_count_is_an_axis_and_a_second_by_key_creates_panels():
    for width, norm, lr in product((8, 16), ("batch", "layer"), (1, 2)):
        add_trial(0.5, f"model.hidden=[{width}]", f"model.norm={norm}", f"optimizer.lr={lr}")
    figure, table = report("sweep", x="parameters", by=["optimizer.lr", "model.norm"])
    assert list(table["parameters"]) == [80, 160] * 4
    assert [axes.get_title() for axes in figure.axes] == ["Norm: batch", "Norm: layer"]
    assert not any("best" in sentence for sentence in table.attrs["notes"])


@pytest.mark.parametrize(
    ("values", "expected"),
    [([1e-4, 1e-3, 1e-2], True), ([0, 0.01, 0.1, 1], True), (range(1, 20), False), ([0, 0.1, 0.2, 0.4], False)],
)
def test_is_geometric(values, expected):
    assert is_geometric(values) == expected


def test_every_format_is_written_with_user_text_escaped():
    names = ["=1+1", r"[a]_b & 50% $\bad{$ #~", "x|<b>y</b>"]
    for name, seed in product(names, (0, 1)):
        add_trial(0.5 + seed / 100, f"model.norm='{name}'", f"seed={seed}")
    for suffix in ("pdf", "png", "tex", "md", "csv", "html") * 2:  # the second pass overwrites the first
        assert "95% confidence intervals over seeds" in run_report_command(
            [Path("sweep")], "model.norm", output=Path(f"a.{suffix}")
        )

    assert b"/Type3" not in Path("a.pdf").read_bytes()
    with Image.open("a.png") as image:
        assert image.info["dpi"][0] == pytest.approx(300, abs=0.1)
    tex = r"{[}a{]}\_b \& 50\% \$\textbackslash{}bad\{\$ \#\textasciitilde{} & 0.5050 $\pm$ 0.0635"
    assert tex in Path("a.tex").read_text(encoding="utf-8")
    rows = [line for line in Path("a.md").read_text(encoding="utf-8").splitlines() if line.startswith("|")]
    assert [len(re.findall(r"(?<!\\)\|", row)) for row in rows] == [4] * 5
    with Path("a.csv").open(encoding="utf-8", newline="") as file:
        assert {row["model.norm"] for row in csv.DictReader(file)} == {"'=1+1", *names[1:]}
    assert "<b>y" not in Path("a.html").read_text(encoding="utf-8") + "".join(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "lr"}, "'lr' was not swept. Choose from: optimizer.lr, epoch, parameters"),
        ({"by": "model.dropout"}, "not swept"),
        ({"x": "seed"}, "averaged over seed"),
        ({"y": "val/f2"}, "val/acc, test/acc, val/error, test/error"),
        ({"x": "epoch", "y": "test/acc"}, "for each epoch. Choose from: val/acc, val/error"),
        ({"x": "optimizer.lr", "by": "optimizer.lr"}, "other than that of --x"),
    ],
)
def test_invalid_options_list_the_valid_choices(options, message):
    for lr in (1, 2):
        add_trial(0.5, f"optimizer.lr={lr}")
    with pytest.raises(ConfigError, match=message):
        report("sweep", **options)


def test_different_datasets_are_never_merged():
    for noise, lr in product((0.1, 0.3), (1, 2)):
        add_trial(0.9 - noise, f"data.noise={noise}", f"optimizer.lr={lr}")
    assert len(report("sweep", x="optimizer.lr", by="data.noise").table) == 4
    with pytest.raises(RunError, match="not comparable"):
        report("sweep", x="optimizer.lr")


def test_caption_states_the_test_sampling_error():
    add_trial(0.9, intervals={"test/acc": [0.85, 0.95]})
    caption = report("sweep", x="parameters", y="test/error").table.attrs["notes"]
    assert "The test set sampling error of test/error is about ± 0.05 (95% CI)." in caption


def test_paths_are_labeled_by_their_distinguishing_suffixes():
    assert format_value_labels("data.path", ["/home/a/x.csv", "/home/b/y.csv"]) == ["x.csv", "y.csv"]
    assert format_value_labels("data.path", ["/home/a/x.csv", "/home/b/x.csv"]) == ["a/x.csv", "b/x.csv"]


def test_missing_glyphs_produce_one_warning():
    figure = StudyFigure()
    figure.suptitle("面积")
    with pytest.warns(UserWarning, match="drawn as boxes") as caught:
        render_figure(figure, "png", dpi=20)
    assert len(caught) == 1
