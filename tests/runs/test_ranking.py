from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlplab.runs.ranking import find_best_runs, rank_runs
from mlplab.runs.run import Run


def create_trial(
    score, lr=0.1, seed=0, status="finished", directory="sweep", monitor="val/acc", rows="a", test=0.5, **data
):
    """Return an in-memory run whose only overrides are optimizer.lr and seed."""
    run = Run(Path(directory) / f"{lr}_{seed}_{'_'.join(map(str, data.values()))}")
    run.config = {"seed": seed, "monitor": None, "optimizer": {"lr": lr}, "data": {"path": "a.csv", **data}}
    run.overrides = [f"optimizer.lr={lr}", f"seed={seed}"]
    run.result = {"status": status, "monitor": monitor, "metrics": {monitor: score, "test/acc": test}, "data": rows}
    if status is None:
        run.result = {}
    return run


def create_sweep(name="sweep", sweeper="{}"):
    Path(name).mkdir()
    Path(name, "multirun.yaml").write_text(f"hydra: {{sweeper: {sweeper}}}")


def test_best_run_is_the_best_trial_of_the_best_group():
    runs = [create_trial(0.99, 1, 0), create_trial(0.5, 1, 1), create_trial(0.8, 2, 0), create_trial(0.9, 2, 1)]
    assert find_best_runs(runs) == [runs[3]]


def test_error_metrics_are_minimized():
    runs = [
        create_trial(3.0, 1, monitor="val/rmse"),
        *(create_trial(2.0 - seed, 2, seed, monitor="val/rmse") for seed in (0, 1)),
    ]
    assert find_best_runs(runs) == [runs[2]]


def test_test_metrics_are_ignored_and_ties_go_to_the_earliest_trial():
    runs = [create_trial(0.9, 1, test=0.1), create_trial(0.9, 2, test=1.0)]
    assert find_best_runs(runs) == [runs[0]]


@pytest.mark.parametrize("status", ["diverged", "failed", "pruned", "interrupted", None])
def test_group_with_a_missing_repeat_ranks_below_complete_groups(status):
    runs = [create_trial(0.99, 1, 0), create_trial(1.0, 1, 1, status), create_trial(0.8, 2, 0), create_trial(0.7, 2, 1)]
    assert find_best_runs(runs) == [runs[2]]
    assert find_best_runs(runs[:2]) == [runs[0]]
    assert find_best_runs([runs[1]]) == []


def test_grid_group_with_uncreated_repeats_ranks_below_complete_groups():
    create_sweep()
    runs = [create_trial(0.8, 1, 0), create_trial(0.7, 1, 1), create_trial(0.99, 2, 0)]
    assert find_best_runs(runs) == [runs[0]]


def test_search_groups_may_have_different_repeat_counts():
    create_sweep(sweeper="{n_trials: 3}")
    runs = [create_trial(0.8, 1, 0), create_trial(0.7, 1, 1), create_trial(0.99, 2, 0)]
    assert find_best_runs(runs) == [runs[2]]


def test_finished_trial_without_a_metric_is_not_ranked():
    runs = [create_trial(None, 1), create_trial(0.1, 2)]
    assert find_best_runs(runs) == [runs[1]]


@pytest.mark.parametrize("key", ["fold", "split_seed"])
def test_folds_and_split_seeds_are_repeats(key):
    (leaderboard,) = rank_runs([create_trial(0.5 + n / 10, rows=str(n), **{key: n}) for n in range(3)])
    assert [group.mean for group in leaderboard.groups] == [pytest.approx(0.6)]


@pytest.mark.parametrize("key", ["path", "target", "task", "split_by_time", "split_by_group", "pattern", "_target_"])
def test_different_datasets_are_ranked_separately(key):
    runs = [create_trial(0.9, **{key: "x"}), create_trial(0.5, **{key: "y"})]
    assert find_best_runs(runs) == runs


@pytest.mark.parametrize("key", ["batch_size", "image_size", "drop", "standardize"])
def test_preprocessing_keys_distinguish_groups_without_overrides(key):
    rows = "a" if key == "batch_size" else "b"
    (leaderboard,) = rank_runs([create_trial(0.5, **{key: 1}), create_trial(0.9, rows=rows, **{key: 2})])
    assert [group.values for group in leaderboard.groups] == [{f"data.{key}": 2}, {f"data.{key}": 1}]


def test_different_monitors_are_ranked_separately():
    runs = [create_trial(0.9, 1), create_trial(0.5, 2, monitor="val/f1")]
    assert find_best_runs(runs) == runs


def test_changed_data_file_is_ranked_separately():
    runs = [create_trial(0.9, 1, directory="monday", rows="old"), create_trial(0.5, 2, directory="friday", rows="new")]
    assert find_best_runs(runs) == runs


def test_changed_targets_are_ranked_separately():
    runs = [create_trial(0.9, directory="monday"), create_trial(0.5, directory="friday", drop="c")]
    runs[0].result["targets"], runs[1].result["targets"] = "old", "new"
    assert find_best_runs(runs) == runs


def test_rerun_is_not_an_additional_repeat():
    (leaderboard,) = rank_runs(
        [
            create_trial(0.9, directory="a"),
            create_trial(0.9, directory="b"),
            create_trial(0.3, status="interrupted", directory="c"),
        ]
    )
    assert [
        (group.mean, group.planned_count, (group.unsuccessful_fraction, group.missing_fraction))
        for group in leaderboard.groups
    ] == [(0.9, 1, (0, 0))]


def test_reproduced_best_trial_joins_its_original_group():
    rerun = create_trial(0.9, 1, 1, directory="rerun")
    rerun.overrides = ["experiment=winner"]
    (leaderboard,) = rank_runs(
        [create_trial(0.7, 1, 0), create_trial(0.9, 1, 1), create_trial(0.5, 2, 0), create_trial(0.5, 2, 1), rerun]
    )
    assert [(group.values["optimizer.lr"], len(group.scores)) for group in leaderboard.groups] == [(1, 2), (2, 2)]
    assert list(leaderboard.groups[0].values) == ["optimizer.lr"]


def test_reruns_with_different_results_are_grouped_by_directory():
    create_sweep("before"), create_sweep("after")
    (leaderboard,) = rank_runs([create_trial(0.5, directory="before"), create_trial(0.9, directory="after")])
    assert [group.values for group in leaderboard.groups] == [{"folder": "after"}, {"folder": "before"}]


OUTCOMES = st.tuples(st.integers(0, 20), st.sampled_from(["finished"] * 3 + ["diverged", "pruned", "interrupted"]))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.tuples(OUTCOMES, OUTCOMES), min_size=1, max_size=5))
def test_best_run_belongs_to_the_best_complete_group(grid):
    runs = [
        create_trial(score, lr, seed, status)
        for lr, pair in enumerate(grid)
        for seed, (score, status) in enumerate(pair)
    ]
    totals = {lr: a[0] + b[0] for lr, (a, b) in enumerate(grid) if a[1] == b[1] == "finished"}
    best_runs = find_best_runs(runs)
    assert [run.status for run in best_runs] == ["finished"] * any(run.status == "finished" for run in runs)
    if totals:
        assert totals[best_runs[0].config["optimizer"]["lr"]] == max(totals.values())
