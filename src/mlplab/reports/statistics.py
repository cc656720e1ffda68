"""Confidence intervals and significance tests over repeated trials."""

from collections import defaultdict
from collections.abc import Mapping
from math import comb, inf, sqrt
from statistics import fmean
from typing import Any

import numpy as np

from mlplab.runs.ranking import Leaderboard, TrialGroup

ALPHA = 0.05
METRIC_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("acc", "f1", "auroc"), (0, 1)),
    **dict.fromkeys(("rmse", "mae", "error"), (0, inf)),
    "r2": (-inf, 1),
}

type Samples = Mapping[tuple[Any, ...], Any]  # (split seed, fold, seed) -> a metric value, or an array of values


def compute_variance(values: list[Any]) -> Any:
    """Return the sample variance of floats, or elementwise of arrays."""
    mean = sum(values) / len(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1)


def compute_standard_error(samples: Samples, group: TrialGroup) -> tuple[Any, int]:
    """Return the standard error of the mean of at least two `samples`, and its degrees of freedom.

    Seeds on the same split are correlated, so with several splits each split's mean is one observation. Splits
    overlap in their training rows, which Nadeau and Bengio (2003) correct by adding n_val / n_train to 1 / n.
    """
    splits = defaultdict(list)
    for (*split, _), value in samples.items():
        splits[*split].append(value)

    if len(splits) == 1:
        observations, correction = list(samples.values()), 0.0
    else:
        observations = [sum(values) / len(values) for values in splits.values()]
        correction = get_validation_ratio(group.trials[0].config)
    return (compute_variance(observations) * (1 / len(observations) + correction)) ** 0.5, len(observations) - 1


def get_validation_ratio(config: dict[str, Any]) -> float:
    """Return n_val / n_train. If the split sizes are row counts instead of fractions, assume 0.2."""
    if fold_count := config.get("data.folds"):
        return 1 / (fold_count - 1)
    val_size, test_size = config.get("data.val_size") or 1, config.get("data.test_size") or 0
    return val_size / (1 - val_size - test_size) if val_size + test_size < 1 else 0.2


def compute_margin(samples: Samples, group: TrialGroup) -> Any:
    """Return the half-width of the 95% confidence interval of the mean: NaN for one sample or for identical ones."""
    if len(samples) < 2:
        return np.nan * next(iter(samples.values()))

    from scipy.special import stdtrit

    error, degrees_of_freedom = compute_standard_error(samples, group)
    margin = error * stdtrit(degrees_of_freedom, 1 - ALPHA / 2)
    return np.where(np.ptp(list(samples.values()), axis=0) > 0, margin, np.nan)


def clip_interval(mean: float, margin: float, metric: str) -> tuple[float, float]:
    """Return `mean` ± `margin`, clipped to the valid range of `metric`."""
    minimum, maximum = METRIC_RANGES.get(metric.rpartition("/")[2], (-inf, inf))
    return float(np.maximum(mean - margin, minimum)), float(np.minimum(mean + margin, maximum))


def compute_confidence_interval(group: TrialGroup, monitor: str) -> tuple[float, float] | None:
    """Return the 95% confidence interval of `group.mean`, or None if the repeats do not determine it."""
    low, high = clip_interval(group.mean, compute_margin(group.scores, group), monitor)
    return None if np.isnan(low) else (low, high)


def get_sampling_interval(group: TrialGroup, metric: str) -> tuple[float, float] | None:
    """Return the mean of the trials' 95% intervals for a test metric, which reflect the size of the test set."""
    recorded = [(trial.run.result.get("intervals") or {}).get(metric) for trial in group.finished_trials]
    intervals = [interval for interval in recorded if interval and None not in interval]
    if len(intervals) < len(recorded):
        return None
    return fmean(low for low, _ in intervals), fmean(high for _, high in intervals)


def find_ties(leaderboard: Leaderboard) -> list[bool | None]:
    """Return, for each group, whether it is not significantly worse than the best; None if it is not tested.

    The best group is selected after the fact, so Holm's step-down correction covers all pairs of the groups that
    are not yet rejected. A group with more unsuccessful repeats than the best group is never tied.
    """
    best_fraction = leaderboard.best_group.unsuccessful_fraction
    candidates = [group for group in leaderboard.groups if group.unsuccessful_fraction == best_fraction]
    p_values = compute_p_values(candidates)

    retained = sorted(p_value for p_value in p_values if p_value is not None)
    while retained and retained[0] <= ALPHA / comb(len(retained) + 1, 2):
        del retained[0]

    threshold = retained[0] if retained else inf
    ties = [None if p_value is None else p_value >= threshold for p_value in p_values]
    return [None, *ties, *[False] * (len(leaderboard.groups) - len(candidates))]


def compute_p_values(groups: list[TrialGroup]) -> list[float | None]:
    """Return the p-value of a two-sided t-test of the first group against each other group; None for one repeat.

    Groups with the same repeats are paired, and their variance is pooled over the groups ranked up to the tested
    one. Lower-ranked groups are excluded from the pool, because their variance is often much larger.
    """
    from scipy.special import stdtr

    best, *others = groups
    anova = BlockedAnova(best)
    p_values: list[float | None] = []
    for group in others:
        if min(len(best.scores), len(group.scores)) < 2:
            p_values.append(None)
            continue

        difference = abs(best.mean - group.mean)
        error, degrees_of_freedom = anova.add_group(group) if group.scores.keys() == best.scores.keys() else (0.0, 0.0)
        if error <= 1e-4 * difference:  # unpaired, or constant paired differences, as is common for a discrete metric
            error, degrees_of_freedom = compute_welch_error(best, group)

        if error:
            p_values.append(2 * float(stdtr(degrees_of_freedom, -difference / error)))
        else:
            p_values.append(None if difference else 1.0)
    return p_values


class BlockedAnova:
    """An incremental analysis of variance with the repeats as blocks."""

    def __init__(self, first: TrialGroup) -> None:
        self.block_sums = dict(first.scores)
        self.group_count = 1
        self.residual = 0.0

    def add_group(self, group: TrialGroup) -> tuple[float, float]:
        """Return the updated standard error of a difference between two groups, and its degrees of freedom."""
        previous_count = self.group_count
        contrast = {block: score - self.block_sums[block] / previous_count for block, score in group.scores.items()}
        error, degrees_of_freedom = compute_standard_error(contrast, group)

        self.residual += error**2 * previous_count / (previous_count + 1)
        self.block_sums = {block: total + group.scores[block] for block, total in self.block_sums.items()}
        self.group_count += 1
        return sqrt(2 * self.residual / previous_count), degrees_of_freedom * previous_count


def compute_welch_error(first: TrialGroup, second: TrialGroup) -> tuple[float, float]:
    """Return the standard error of the difference of two means, and the Welch-Satterthwaite degrees of freedom."""
    errors = [compute_standard_error(group.scores, group) for group in (first, second)]
    variance = sum(error**2 for error, _ in errors)
    if not variance:
        return 0.0, 0.0
    return sqrt(variance), 1 / sum((error**2 / variance) ** 2 / degrees for error, degrees in errors)
