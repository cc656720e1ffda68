import json

import pytest
from fake_trials import add_trial

from mlplab.reports.leaderboard import summarize_runs
from mlplab.runs.formatting import format_metric
from mlplab.runs.lock import lock_directory
from mlplab.runs.ranking import rank_runs
from mlplab.runs.run import PLAN_FILE


def test_leaderboard_shows_swept_keys_means_and_only_the_best_test_metric():
    scores = {"[8]": [0.50, 0.52, 0.51], "[16,8]": [0.90, 0.92, 0.94], "[4]": [0.93, 0.90, 0.90]}
    runs = [
        add_trial(score, f"model.hidden={hidden}", "model.dropout=0.5", f"seed={seed}")
        for hidden in scores
        for seed, score in enumerate(scores[hidden])
    ]
    text = summarize_runs(runs)
    assert [line.split() for line in text.splitlines()[2:6]] == [
        ["#", "model.hidden", "val/acc", "n"],
        ["1", "[16,8]", "0.9200", "±", "0.0200", "3"],
        ["2", "=", "[4]", "0.9100", "±", "0.0173", "3"],
        ["3", "[8]", "0.5100", "±", "0.0100", "3"],
    ]
    assert text.count("test/acc") == 1
    assert "test/acc  0.9077 ± 0.0200" in text
    assert "dropout" not in text


@pytest.mark.parametrize("argument", ["edits", "overrides"])
def test_trials_with_different_resolved_precisions_are_not_pooled(argument):
    arguments = {argument: ["trainer.precision=auto"]}
    runs = [
        add_trial(
            score, f"seed={seed}", *arguments.get("overrides", ()), edits=arguments.get("edits", ()), precision=value
        )
        for seed, (score, value) in enumerate([(0.9, "32-true"), (0.7, "bf16-mixed"), (0.8, "32-true")])
    ]

    [leaderboard] = rank_runs(runs)

    means = {group.values["trainer.precision"]: group.mean for group in leaderboard.groups}
    assert means == pytest.approx({"32-true": 0.85, "bf16-mixed": 0.7})


def test_single_repeats_prompt_for_more_seeds():
    assert "seed=0,1,2" in summarize_runs([add_trial(0.9, "optimizer.lr=1"), add_trial(0.8, "optimizer.lr=2")])


def test_single_group_has_no_ranking_table():
    runs = [add_trial(0.9, "seed=0"), add_trial(0.8, "seed=1")]
    assert "val/acc   0.9000\n" in summarize_runs(runs[:1])
    assert "val/acc   0.8500 ± 0.0707" in summarize_runs(runs)
    assert "#" not in summarize_runs(runs[:1]) + summarize_runs(runs)


def test_large_sweep_output_is_truncated():
    runs = [add_trial(n / 100, f"optimizer.lr={n}") for n in range(40)]
    runs += [add_trial(1.0, f"optimizer.lr={n}", status="failed", error=f"Error {n}\n" * 99) for n in range(40, 60)]
    text = summarize_runs(runs)
    assert len(text.splitlines()) < 36
    assert all(part in text for part in ["28 more", "20 failed", "optimizer.lr=40: Error 40", "15 other reasons"])


def test_unfinished_trials_are_counted_by_reason():
    runs = [
        add_trial(1.0, f"optimizer.lr={n}", status=status, error=error)
        for n, (status, error) in enumerate([("diverged", "Loss is NaN."), ("pruned", None), ("interrupted", None)])
    ]
    text = summarize_runs(runs)
    assert all(part in text for part in ["0 of 3 trials", "optimizer.lr=0: Loss is NaN.", "1 pruned", "mlplab resume"])
    assert "Best configuration" not in text
    with lock_directory(runs[0].dir.parent):
        assert "1 unfinished: running or queued" in summarize_runs(runs)


def test_each_dataset_has_a_unique_title():
    text = summarize_runs([add_trial(0.9, f"data.target={target}") for target in ("age", "plan")])
    assert "data.target=age: 1 trial" in text
    assert "data.target=plan: 1 trial" in text


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1.0, "1.0000"),
        (0.0, "0.0000"),
        (0.98765, "0.9877"),
        (0.0012345, "0.001234"),
        (51234.6, "51235"),
        (1e30, "1e+30"),
    ],
)
def test_format_metric_adapts_to_the_magnitude(value, text):
    assert format_metric(value, value) == text


def test_test_metric_includes_its_sampling_interval():
    runs = [add_trial(0.9, f"seed={seed}", intervals={"test/acc": [0.8 + seed / 50, 0.94]}) for seed in (0, 1)]
    assert "0.8877 ± 0.0000  (95% CI from test set sampling: 0.8100 to 0.9400)" in summarize_runs(runs)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        (["trainer.max_epochs=5000"], True),
        (["trainer.max_epochs=101"], False),
        (["trainer.max_epochs=5000", "trainer.max_steps=700"], False),
        (["trainer.max_epochs=-1", "trainer.max_steps=9000"], True),
    ],
)
def test_early_stopping_is_reported(limits, expected):
    assert (
        "stopped early, after 101 epochs" in summarize_runs([add_trial(0.9, *limits, epochs=101, steps=700)])
    ) == expected


def test_unfinished_sweep_reports_the_planned_count():
    runs = [add_trial(0.9, "optimizer.lr=1"), add_trial(0.8, "optimizer.lr=2")]
    assert "Best configuration: " in summarize_runs(runs)
    (runs[0].dir.parent / PLAN_FILE).write_text('{"trials": 64}')
    assert "2 of 64 trials finished" in summarize_runs(runs)
    assert "Best configuration so far: " in summarize_runs(runs)


def test_confounded_keys_are_reported():
    edits = {"before": ["model.dropout=0.1", "optimizer.lr=0.001"], "after": ["model.dropout=0.3", "optimizer.lr=0.03"]}
    runs = [
        add_trial(len(directory) / 10, "seed=0", directory=directory, edits=edits[directory]) for directory in edits
    ]
    text = summarize_runs(runs)
    assert "Best configuration: model.dropout=0.1 optimizer.lr=0.001" in text
    assert "model.dropout and optimizer.lr changed together" in text


def test_custom_data_keys_appear_in_titles_and_warnings():
    runs = [add_trial(0.9, f"data.site={site}", edits=["data._target_=my.Sites"], targets=site) for site in "ab"]
    assert "Sites, data.site=a: 1 trial" in summarize_runs(runs)
    for run in runs:
        run.result |= {"targets": "same", "data": run.dir.name}
    assert "If data.site can make the validation data easier" in summarize_runs(runs)


@pytest.mark.parametrize(
    ("available", "expected"),
    [
        (["val/loss", "val/acc", "test/loss", "test/acc"], ["test/acc"]),
        (["val/loss", "test/loss"], ["val/loss", "test/loss"]),
    ],
)
def test_ensemble_loss_is_shown_only_without_other_metrics(available, expected):
    metrics = {"val/loss": 0.4, "test/loss": 0.5}
    runs = [add_trial(0.9, f"seed={seed}", monitor="val/loss", metrics=metrics) for seed in (0, 1)]
    trials, directory = [run.dir.name for run in runs], runs[0].dir.with_name("ensemble")
    summary = {
        "metrics": dict.fromkeys(available, 0.3),
        "intervals": {},
        "trials": trials,
        "members": [{"trial": trials[0]}],
    }
    directory.mkdir()
    (directory / "ensemble.json").write_text(json.dumps(summary))

    text = summarize_runs(runs).partition("Ensemble (")[2]
    assert [word for word in text.split() if word in available] == expected
    assert ("optimistic" in text) == ("val/loss" in expected)
