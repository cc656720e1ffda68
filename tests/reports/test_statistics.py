from types import SimpleNamespace

import numpy as np
import pytest
from fake_trials import add_trial
from scipy import stats

from mlplab.reports.statistics import compute_confidence_interval, compute_p_values, find_ties
from mlplab.runs.ranking import Leaderboard, TrialGroup, rank_runs


def get_margin(group):
    return group.mean - compute_confidence_interval(group, "val/acc")[0]


def build_leaderboard(*groups, repeat="seed", extra=()):
    runs = [
        add_trial(score, f"optimizer.lr={lr}", f"{repeat}={index}", *extra, directory=f"sweep{lr}")
        for lr, scores in enumerate(groups)
        for index, score in (scores.items() if isinstance(scores, dict) else enumerate(scores))
    ]
    return rank_runs(runs)[0]


def test_groups_with_equal_seeds_use_a_paired_test():
    first, second = [0.90, 0.80, 0.70, 0.95], [0.89, 0.788, 0.691, 0.939]
    leaderboard = build_leaderboard(first, second)
    assert compute_p_values(leaderboard.groups)[0] == pytest.approx(stats.ttest_rel(first, second).pvalue)
    assert find_ties(leaderboard) == [None, False]
    low, high = stats.ttest_1samp(first, 0).confidence_interval()
    assert get_margin(leaderboard.groups[0]) == pytest.approx((high - low) / 2)


def test_accuracy_interval_is_clipped_to_one():
    assert compute_confidence_interval(build_leaderboard([0.98, 1.0]).groups[0], "val/acc") == (
        pytest.approx(0.8629, abs=1e-4),
        1,
    )


def test_groups_with_different_seeds_use_welch_test():
    first, second = [0.90, 0.80, 0.85], {7: 0.81, 8: 0.83}
    leaderboard = build_leaderboard(first, second)
    expected = stats.ttest_ind(first, list(second.values()), equal_var=False).pvalue
    assert compute_p_values(leaderboard.groups)[0] == pytest.approx(expected)
    assert find_ties(leaderboard) == [None, True]


def test_folds_use_the_nadeau_bengio_correction():
    scores = [0.9, 0.8, 0.85, 0.7, 0.75]
    (group,) = build_leaderboard(scores, repeat="data.fold", extra=["data.folds=5"]).groups
    assert get_margin(group) == pytest.approx(stats.t.ppf(0.975, 4) * np.std(scores, ddof=1) * (1 / 5 + 1 / 4) ** 0.5)


def test_more_seeds_on_the_same_folds_do_not_narrow_the_interval():
    runs = [
        add_trial(score, "data.folds=3", f"data.fold={fold}", f"seed={seed}")
        for seed in range(3)
        for fold, score in enumerate([0.7, 0.8, 0.9])
    ]
    assert get_margin(rank_runs(runs)[0].groups[0]) == pytest.approx(get_margin(rank_runs(runs[:3])[0].groups[0]))


def test_constant_one_row_difference_is_not_significant():
    assert find_ties(build_leaderboard([265 / 270, 262 / 270], [264 / 270, 261 / 270])) == [None, True]


def test_zero_variance_is_never_significant():
    assert find_ties(build_leaderboard([1.0, 1.0], [1.0, 1.0], [0.5, 0.5])) == [None, True, None]


def test_single_repeats_are_not_tested():
    leaderboard = build_leaderboard([0.9], [0.1])
    assert find_ties(leaderboard) == [None, None]
    assert compute_confidence_interval(leaderboard.groups[0], "val/acc") is None


def test_equal_groups_are_mostly_tied_and_a_worse_group_is_not():
    scores = np.random.default_rng(0).normal(0.9, 0.01, (21, 5))
    scores[-1] -= 0.2
    tied = find_ties(build_leaderboard(*scores.tolist()))
    assert tied[1:-1].count(True) >= 17
    assert tied[-1] is False


def test_p_value_matches_a_blocked_anova():
    scores = np.random.default_rng(1).normal([[0.9], [0.88], [0.86], [0.84]], 0.01, (4, 3))
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    t = (scores[0].mean() - scores[3].mean()) / np.sqrt(2 * (residuals**2).sum() / 6 / 3)
    assert compute_p_values(build_leaderboard(*scores.tolist()).groups)[-1] == pytest.approx(2 * stats.t.sf(t, 6))


def test_high_variance_group_does_not_inflate_the_pooled_variance():
    leaderboard = build_leaderboard([0.990, 0.992, 0.991], [0.951, 0.950, 0.952], [0.94, 0.941, 0.943], [0.2, 0.8, 0.5])
    assert find_ties(leaderboard) == [None, False, False, False]


def test_group_with_a_diverged_repeat_is_not_tied():
    runs = [add_trial(0.9 + seed / 100, f"optimizer.lr={lr}", f"seed={seed}") for lr in (1, 2) for seed in range(3)]
    runs[-1].result["status"] = "diverged"
    assert find_ties(rank_runs(runs)[0]) == [None, False]


def test_identical_repeats_have_no_interval():
    assert compute_confidence_interval(build_leaderboard([0.7, 0.7, 0.7]).groups[0], "val/acc") is None


def simulate_leaderboard(scores):
    """Return an in-memory leaderboard for a [groups, seeds] array."""
    groups = []
    for row in scores.tolist():
        runs = [SimpleNamespace(metrics={"acc": score}, result={"monitor": "acc"}) for score in row]
        trials = [
            SimpleNamespace(run=run, repeat_id=(0, 0, seed), is_finished=True, is_unsuccessful=False)
            for seed, run in enumerate(runs)
        ]
        groups.append(TrialGroup({}, trials, len(row)))
    return Leaderboard("acc", [], [], sorted(groups, key=lambda group: -group.mean))


@pytest.mark.parametrize(
    ("equal_count", "worse_count", "sweep_count"), [(4, 0, 600), (12, 0, 300), (12, 3, 300), (64, 0, 100)]
)
def test_familywise_error_rate_is_at_most_alpha(equal_count, worse_count, sweep_count):
    rng, false_positives = np.random.default_rng(0), 0
    for _ in range(sweep_count):
        scores = rng.normal(0.9, 0.01, (equal_count + worse_count, 3))
        scores[equal_count:] -= 0.2
        tied = find_ties(simulate_leaderboard(scores))
        false_positives += False in tied[:equal_count]
        assert tied[equal_count:] == [False] * worse_count
    assert false_positives <= stats.binom.ppf(0.95, sweep_count, 0.05)
