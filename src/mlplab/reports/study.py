"""A study: metrics as a function of one swept key, averaged over repeats. Figures and tables are built from it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlplab.errors import ConfigError, RunError
from mlplab.reports.leaderboard import describe_repeats, get_titles
from mlplab.reports.statistics import clip_interval, compute_margin, get_sampling_interval
from mlplab.runs.comparison import find_swept_values, get_column, get_group_choices, get_metric, group_by
from mlplab.runs.config_values import format_override, get_sort_key, has_variation
from mlplab.runs.formatting import format_count, format_names
from mlplab.runs.ranking import Leaderboard, SweptValues, TrialGroup
from mlplab.runs.run import REPEAT_KEYS

type Names = str | Sequence[str] | None  # a comma-separated string or a sequence


@dataclass
class PlotSpec:
    x: str
    metrics: list[str]
    by: list[str]  # the first key selects the line, and the second the panel

    @property
    def keys(self) -> list[str]:
        return [*self.by, self.x]


@dataclass
class Point:
    by: tuple[Any, ...]
    x: Any
    other_values: SweptValues  # of `Study.other_keys`
    metric: str
    mean: float
    margin: float  # the half-width of the 95% confidence interval, or NaN
    repeat_count: int
    is_best_lr: bool  # x is the learning rate with the best validation metric on this line

    @property
    def interval(self) -> tuple[float, float]:
        return clip_interval(self.mean, self.margin, self.metric)


@dataclass
class Study:
    spec: PlotSpec
    points: list[Point]
    other_keys: list[str]  # swept, but not plotted
    caption: list[str]


@dataclass(eq=False)
class Cell:
    """The trial groups that have the same `by` and `x` values, best first."""

    by: tuple[Any, ...]
    x: Any
    leaderboard: Leaderboard
    groups: list[TrialGroup]


def build_study(leaderboards: list[Leaderboard], x: str | None, y: Names, by: Names) -> Study:
    spec = resolve_plot_spec(leaderboards, x, y, by)
    cells = build_cells(leaderboards, spec)
    swept_keys = dict.fromkeys(key for leaderboard in leaderboards for key in leaderboard.keys)
    other_keys = [key for key in swept_keys if key not in spec.keys]
    best_lr_cells = find_best_cells(cells) if spec.x.endswith((".lr", "_lr")) else []

    points = []
    for cell in cells:
        best = cell.groups[0]
        other_values = {key: best.values.get(key) for key in other_keys}
        for metric in spec.metrics:
            summaries = summarize_curve(best, metric) if spec.x == "epoch" else summarize_metric(best, metric, cell.x)
            for x_value, mean, margin, count in summaries:
                points.append(Point(cell.by, x_value, other_values, metric, mean, margin, count, cell in best_lr_cells))

    validate_metrics(spec, cells, points)
    caption = build_caption(leaderboards, cells, other_keys, points) + describe_sampling_error(cells, spec.metrics)
    return Study(spec, points, other_keys, caption)


def resolve_plot_spec(leaderboards: list[Leaderboard], x: str | None, y: Names, by: Names) -> PlotSpec:
    """Validate the options. The default is the monitored metric against the first swept key, or else the epoch."""
    monitors = [leaderboard.monitor for leaderboard in leaderboards if leaderboard.groups]
    if not monitors:
        raise RunError("No trial has finished with a result, so there is nothing to plot. See: mlplab report DIR")

    trials = [trial for leaderboard in leaderboards for trial in leaderboard.trials]
    swept_keys = [key for key in find_swept_values(trials)[0] if key not in REPEAT_KEYS]
    swept_keys += [key for leaderboard in leaderboards for key in leaderboard.keys]

    by_keys = parse_names(by)
    x = x or next((key for key in swept_keys if key not in by_keys), "epoch")
    if len(by_keys) > 2 or x in by_keys or "epoch" in by_keys:
        raise ConfigError("--by takes one or two swept keys, other than that of --x.")

    valid_keys = dict.fromkeys([*swept_keys, "epoch", "parameters"])
    for key in [*by_keys, x]:
        if key in REPEAT_KEYS:
            raise ConfigError(f"Metrics are averaged over {key}. Choose from: {', '.join(valid_keys)}.")
        is_overridden = any(key in trial.overrides for trial in trials)
        if not (key in valid_keys or is_overridden or has_variation(get_column(trials, key))):
            raise ConfigError(f"{key!r} was not swept. Choose from: {', '.join(valid_keys)}.")
    return PlotSpec(x, parse_names(y) or monitors[:1], by_keys)


def parse_names(names: Names) -> list[str]:
    parts = names.split(",") if isinstance(names, str) else names or ()
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def build_cells(leaderboards: list[Leaderboard], spec: PlotSpec) -> list[Cell]:
    cells: dict[tuple[str, ...], Cell] = {}
    for leaderboard in leaderboards:
        for group in leaderboard.groups:
            *by, x = (get_group_value(group, key) for key in spec.keys)
            cell = cells.setdefault(tuple(map(format_override, [*by, x])), Cell(tuple(by), x, leaderboard, []))
            if cell.leaderboard is not leaderboard:
                first, second = get_titles([cell.leaderboard, leaderboard])
                raise RunError(
                    f"Metrics on '{first}' and on '{second}' are not comparable. Specify the directory of one of them,"
                    " or separate them with --by."
                )
            cell.groups.append(group)

    return sorted(cells.values(), key=lambda cell: [get_sort_key(value) for value in (*cell.by, cell.x)])


def get_group_value(group: TrialGroup, key: str) -> Any:
    if key == "epoch":
        return None  # one group provides all epochs
    if key == "parameters":
        return group.parameter_count
    if key in group.values:
        return group.values[key]

    trial = group.finished_trials[0]
    return trial.config[key] if key in trial.config else get_group_choices([trial], key)[0]


def find_best_cells(cells: list[Cell]) -> list[Cell]:
    """Return the highest-ranked cell of each line that has more than one."""
    lines = group_by(cells, lambda cell: (*map(format_override, cell.by), id(cell.leaderboard)))
    return [min(line, key=lambda cell: cell.leaderboard.groups.index(cell.groups[0])) for line in lines if line[1:]]


def summarize_metric(group: TrialGroup, metric: str, x: Any) -> list[tuple[Any, float, float, int]]:
    """Return (x, mean, margin, repeat count) for the saved models, or no entry if none has `metric`."""
    values = {trial.repeat_id: get_metric(trial.run.metrics, metric) for trial in group.finished_trials}
    samples = {repeat_id: value for repeat_id, value in values.items() if value is not None}
    if not samples:
        return []
    return [(x, sum(samples.values()) / len(samples), float(compute_margin(samples, group)), len(samples))]


def summarize_curve(group: TrialGroup, metric: str) -> list[tuple[Any, float, float, int]]:
    """Return (epoch, mean, margin, repeat count) for each epoch that all repeats reached."""
    curves = {trial.repeat_id: trial.get_curve(metric) for trial in group.finished_trials}
    epochs = sorted(set.intersection(*map(set, curves.values())))
    samples = {repeat_id: np.array([curve[epoch] for epoch in epochs]) for repeat_id, curve in curves.items()}

    means, margins = np.mean(list(samples.values()), axis=0).tolist(), compute_margin(samples, group).tolist()
    return [(epoch, mean, margin, len(samples)) for epoch, mean, margin in zip(epochs, means, margins)]


def validate_metrics(spec: PlotSpec, cells: list[Cell], points: list[Point]) -> None:
    """Raise ConfigError if a requested metric has no point."""
    missing = [metric for metric in spec.metrics if all(point.metric != metric for point in points)]
    if not missing:
        return

    trials = [cell.groups[0].finished_trials[0] for cell in cells]
    names = list(dict.fromkeys(name for trial in trials for name in trial.run.metrics))
    names += [name.removesuffix("acc") + "error" for name in names if name.endswith("/acc")]
    if spec.x == "epoch":
        names = [name for name in names if any(trial.get_curve(name) for trial in trials)]
    scope = " for each epoch" if spec.x == "epoch" else ""
    raise ConfigError(f"There is no metric {missing[0]!r}{scope}. Choose from: {', '.join(names)}.")


def build_caption(
    leaderboards: list[Leaderboard], cells: list[Cell], other_keys: list[str], points: list[Point]
) -> list[str]:
    counts = sorted({point.repeat_count for point in points})
    if counts == [1]:
        sentences = ["Each value is from one trial. Add seed=0,1,2 for confidence intervals."]
    else:
        count = counts[0] if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        repeats = describe_repeats(cells[0].leaderboard)
        sentences = [f"Means with 95% confidence intervals over {repeats} (n = {count})."]

    tuned_keys = defaultdict(list)
    for cell in cells:
        for key in other_keys:
            if has_variation(group.values.get(key) for group in cell.groups):
                tuned_keys[cell.leaderboard.monitor].append(key)
    for monitor, keys in tuned_keys.items():
        sentences.append(f"Each point uses the best {format_names(dict.fromkeys(keys))} on validation ({monitor}).")

    if any(point.is_best_lr for point in points):
        sentences.append("In the figure, a circle marks each line's best learning rate on validation.")
    if excluded := sum(trial.is_unsuccessful for leaderboard in leaderboards for trial in leaderboard.trials):
        sentences.append(f"Excluded: {format_count(excluded, 'diverged, failed or pruned trial')}.")
    if stopped := sum(trial.stopped_early for cell in cells for trial in cell.groups[0].finished_trials):
        sentences.append(f"Among those shown, {format_count(stopped, 'trial')} stopped early.")
    if not all(leaderboard.is_complete for leaderboard in leaderboards):
        sentences.append("The sweep is unfinished, so these results are partial.")
    return sentences


def describe_sampling_error(cells: list[Cell], metrics: list[str]) -> list[str]:
    """Describe the test set's sampling error, which the intervals omit because all repeats use the same test rows."""
    sentences = []
    for metric in metrics:
        names = metric, metric.removesuffix("error") + "acc"
        intervals = [get_sampling_interval(cell.groups[0], name) for cell in cells for name in names]
        if margins := [(high - low) / 2 for low, high in filter(None, intervals)]:
            margin = np.format_float_positional(np.median(margins), 2, fractional=False, trim="-")
            sentences.append(f"The test set sampling error of {metric} is about ± {margin} (95% CI).")
    return sentences
