"""Grouping of trials by configuration, and ranking of the groups on validation. Test metrics are never used."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from mlplab.runs.comparison import (
    TrialRecord,
    find_swept_values,
    group_by,
    group_comparable_trials,
    read_trials,
)
from mlplab.runs.config_values import format_override, has_variation, has_variation_within
from mlplab.runs.run import REPEAT_KEYS, Run, find_runs, read_planned_trial_count, read_sweep_config
from mlplab.schema import get_metric_sign
from mlplab.settings import affects_results

type SweptValues = dict[str, Any]
type Partition = list[tuple[SweptValues, list[TrialRecord]]]


@dataclass(eq=False)
class TrialGroup:
    """The repeats of one configuration: trials that differ only in seed, fold or split seed."""

    values: SweptValues
    trials: list[TrialRecord]
    planned_count: int  # includes repeats that have no directory yet

    @cached_property
    def finished_trials(self) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.is_finished]

    @cached_property
    def scores(self) -> dict[tuple[Any, ...], float]:
        """The monitored metric of each finished trial, by `repeat_id`."""
        return {trial.repeat_id: trial.run.metrics[trial.run.result["monitor"]] for trial in self.finished_trials}

    @cached_property
    def mean(self) -> float:
        return fmean(self.scores.values())

    @property
    def unsuccessful_fraction(self) -> float:
        return sum(trial.is_unsuccessful for trial in self.trials) / self.planned_count

    @property
    def missing_fraction(self) -> float:
        """The fraction of planned repeats that are unsuccessful or pending."""
        return 1 - len(self.finished_trials) / self.planned_count

    @property
    def parameter_count(self) -> int | None:
        return self.finished_trials[0].run.result.get("parameters")


@dataclass
class Leaderboard:
    """A ranking of the trials that have the same dataset and monitored metric."""

    monitor: str
    trials: list[TrialRecord]
    swept_values: list[SweptValues]  # for each trial, including REPEAT_KEYS
    groups: list[TrialGroup]  # those with a finished trial, best first
    uncreated_count: int = 0  # planned trials that have no directory yet

    @property
    def sign(self) -> int:
        """1 if the monitored metric is maximized, and -1 if it is minimized."""
        return get_metric_sign(self.monitor)

    @property
    def best_group(self) -> TrialGroup:
        return self.groups[0]

    @property
    def best_trial(self) -> TrialRecord:
        """The trial of `best_group` with the best validation metric."""
        scores = self.best_group.scores
        return max(self.best_group.finished_trials, key=lambda trial: self.sign * scores[trial.repeat_id])

    @cached_property
    def keys(self) -> list[str]:
        """The config keys that distinguish the groups."""
        return list(dict.fromkeys(key for group in self.groups for key in group.values))

    @cached_property
    def is_search(self) -> bool:
        return read_search_size(self.best_trial.sweep_directory) > 0

    @property
    def is_complete(self) -> bool:
        return not self.uncreated_count and all(trial.run.status != "interrupted" for trial in self.trials)

    @property
    def baseline(self) -> float | None:
        """The monitored metric of a constant predictor on the best group's validation rows, if it was recorded."""
        baselines = [trial.run.result.get("baseline") or {} for trial in self.best_group.finished_trials]
        values = [metrics[self.monitor] for metrics in baselines if metrics.get(self.monitor) is not None]
        return fmean(values) if len(values) == len(baselines) else None

    @property
    def beats_baseline(self) -> bool:
        return self.baseline is None or self.sign * (self.best_group.mean - self.baseline) > 1e-6


def rank_runs(runs: list[Run]) -> list[Leaderboard]:
    """Return a leaderboard for each dataset and monitored metric."""
    return [build_leaderboard(trials) for trials in group_comparable_trials(read_trials(runs))]


def find_best_runs(runs: list[Run]) -> list[Run]:
    """Return the best trial of each leaderboard that has a finished trial."""
    return [leaderboard.best_trial.run for leaderboard in rank_runs(runs) if leaderboard.groups]


def build_leaderboard(trials: list[TrialRecord]) -> Leaderboard:
    monitor = next(filter(None, (trial.run.result.get("monitor") for trial in trials)), "")
    swept_values = find_swept_values(trials)
    groups = [group for group in group_repeats(trials, swept_values) if group.finished_trials]

    # Completeness ranks before the mean, because a mean over only the successful repeats has survivorship bias.
    groups.sort(
        key=lambda group: (group.unsuccessful_fraction, group.missing_fraction, -get_metric_sign(monitor) * group.mean)
    )

    sweeps = group_by(trials, lambda trial: trial.sweep_directory)
    return Leaderboard(monitor, trials, swept_values, groups, sum(map(count_uncreated_trials, sweeps)))


def read_search_size(sweep_directory: Path) -> int:
    """Return the number of configurations that a search samples, or 0 if the directory is not a search."""
    return read_sweep_config(sweep_directory).get("sweeper", {}).get("n_trials") or 0


def count_uncreated_trials(sweep_trials: list[TrialRecord]) -> int:
    directory = sweep_trials[0].sweep_directory
    repeat_count = len({trial.repeat_id for trial in sweep_trials})
    planned_count = read_planned_trial_count(directory) or read_search_size(directory) * repeat_count
    return max(0, planned_count - len(find_runs(directory))) if planned_count else 0


def group_repeats(trials: list[TrialRecord], swept_values: list[SweptValues]) -> list[TrialGroup]:
    partition = partition_by_config(trials, swept_values)
    partition = [part for values, members in partition for part in split_if_code_changed(values, members)]
    expected_counts = count_expected_repeats(partition)

    groups = []
    for values, members in partition:
        repeats: dict[Any, TrialRecord] = {}  # a rerun with the same seed is not an additional repeat
        for trial in sorted(members, key=lambda trial: not trial.is_finished):
            repeats.setdefault(trial.repeat_id, trial)

        planned_count = max(len(repeats), *(expected_counts.get(trial.sweep_directory, 0) for trial in members))
        groups.append(TrialGroup(values, list(repeats.values()), planned_count))
    return groups


def partition_by_config(trials: list[TrialRecord], swept_values: list[SweptValues]) -> Partition:
    """Group by config rather than by overrides, because an experiment file can produce the same config."""
    parts: dict[frozenset[Any], tuple[SweptValues, list[TrialRecord]]] = {}
    for trial, values in zip(trials, swept_values):
        config = frozenset(
            (key, format_override(value))
            for key, value in trial.config.items()
            if value is not None and key not in REPEAT_KEYS and (key in values or affects_results(key))
        )
        parts.setdefault(config, (values, []))[1].append(trial)

    keys = [key for key in swept_values[0] if key not in REPEAT_KEYS]
    keys = [key for key in keys if has_variation(values[key] for values, _ in parts.values())]
    return [({key: values[key] for key in keys}, members) for values, members in parts.values()]


def split_if_code_changed(values: SweptValues, trials: list[TrialRecord]) -> Partition:
    """Split `trials` by sweep if the same config and seed gave different results in two sweeps."""
    scores: dict[tuple[Any, Path], float | None] = {}
    for trial in trials:
        if trial.is_finished:
            scores.setdefault((trial.repeat_id, trial.sweep_directory), trial.run.score)
    if not has_variation_within(scores.values(), [repeat_id for repeat_id, _ in scores]):
        return [(values, trials)]

    sweeps = group_by(trials, lambda trial: trial.sweep_directory)
    return [(values | {"folder": members[0].sweep_directory.name}, members) for members in sweeps]


def count_expected_repeats(partition: Partition) -> dict[Path, int]:
    """Return, for each grid that may have uncreated trials, the largest repeat count among its configurations.

    A complete grid is omitted: it may have been extended with more repeats of only some configurations.
    """
    counts: Counter[Path] = Counter()
    for _, trials in partition:
        counts |= Counter(directory for directory, _ in {(trial.sweep_directory, trial.repeat_id) for trial in trials})
    return {directory: count for directory, count in counts.items() if count > 1 and is_partial_grid(directory)}


def is_partial_grid(directory: Path) -> bool:
    """Return whether `directory` is a grid sweep whose trials are not known to have all been created."""
    planned_count = read_planned_trial_count(directory)
    return not read_search_size(directory) and (planned_count is None or planned_count > len(find_runs(directory)))
