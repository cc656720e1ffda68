"""report.html: a self-contained page, with its charts embedded as SVG."""

import io
from base64 import b64encode
from contextlib import suppress
from shlex import quote
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mlplab.config.python_arguments import requires_python_arguments
from mlplab.plot_style import use_plot_style
from mlplab.reports.best_trial import format_experiment, save_experiment
from mlplab.reports.ensemble import find_ensemble_summaries
from mlplab.reports.leaderboard import (
    TIE_DESCRIPTION,
    describe_repeats,
    find_factors,
    format_best_metrics,
    format_repeat_count,
    format_subtitle,
    get_best_label,
    get_ranking_messages,
    get_result_messages,
    get_titles,
    group_unfinished_trials,
    has_repeats,
)
from mlplab.reports.plots import CHART_STYLE, escape_mathtext, plot_study, render_figure, set_log_scale, set_value_axis
from mlplab.reports.statistics import compute_confidence_interval, find_ties
from mlplab.reports.study import Study
from mlplab.reports.tables import format_study_rows
from mlplab.runs.comparison import group_by
from mlplab.runs.config_values import format_override, is_number
from mlplab.runs.formatting import format_interval, format_metric, format_names, format_path, format_value
from mlplab.runs.ranking import Leaderboard, TrialGroup
from mlplab.runs.run import Run

HTML_SIGNATURE = " · mlplab</title>"
MAX_VISIBLE_ROWS = 20
MAX_EFFECT_CHARTS = 12
MAX_CATEGORIES = 12  # on one axis
BEST_COLOR, TIED_COLOR, OTHER_COLOR, BEST_LINE_COLOR = "#d9480f", "#1c6dd0", "#98a2b3", "#344054"
CURVE_COLORS = (BEST_COLOR, TIED_COLOR, "#2b8a3e", "#862e9c", "#667085")
PAGE_STYLE = CHART_STYLE | {
    "font.size": 10,
    "axes.edgecolor": OTHER_COLOR,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}

type Colors = dict[TrialGroup, str]


def render_report(name: str, leaderboards: list[Leaderboard], study: Study | None = None) -> str:
    sections = []
    for leaderboard, title in zip(leaderboards, get_titles(leaderboards)):
        section = build_result_context(leaderboard) if leaderboard.groups else {"rows": []}
        unfinished = group_unfinished_trials(leaderboard)
        sections.append(section | {"title": title, "subtitle": format_subtitle(leaderboard), "unfinished": unfinished})

    study_context = study and {
        "image": to_data_uri("svg+xml", render_figure(plot_study(study), "svg", metadata={"Date": None})),
        "caption": " ".join(study.caption),
        "table": format_study_rows(study),
    }

    loader = PackageLoader("mlplab.reports", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals |= {"max_rows": MAX_VISIBLE_ROWS, "tie_description": TIE_DESCRIPTION}
    environment.filters |= {"format_value": format_value, "format_path": format_path}
    return environment.get_template("report.html.jinja").render(name=name, sections=sections, study=study_context)


def build_result_context(leaderboard: Leaderboard) -> dict[str, Any]:
    """Return the template variables of a leaderboard that has a finished trial."""
    best_run, reference = leaderboard.best_trial.run, leaderboard.best_group.mean
    ties = find_ties(leaderboard)
    intervals = [compute_confidence_interval(group, leaderboard.monitor) for group in leaderboard.groups]
    figure_paths = sorted((best_run.dir / "figures").glob("[!.]*.png"))

    rows = [
        {
            "group": group,
            "mean": format_metric(group.mean, reference),
            "interval": format_interval(interval, reference),
            "repeat_count": format_repeat_count(group),
            "is_tied": is_tied,
        }
        for group, is_tied, interval in zip(leaderboard.groups, ties, intervals)
    ]
    return {
        "leaderboard": leaderboard,
        "rows": rows,
        "best_label": get_best_label(leaderboard),
        "metrics": format_best_metrics(leaderboard),
        "repeats": has_repeats(leaderboard) and describe_repeats(leaderboard),
        "tie_count": ties.count(True),
        "baseline": leaderboard.baseline is not None and format_metric(leaderboard.baseline, reference),
        "baseline_prediction": best_run.result.get("baseline_guess") or "a constant",
        "messages": get_result_messages(leaderboard) + get_ranking_messages(leaderboard, ties),
        "ensembles": find_ensemble_summaries(leaderboard),
        "charts": render_charts(leaderboard, ties, intervals),
        "figures": {path.stem.replace("_", " "): to_data_uri("png", path.read_bytes()) for path in figure_paths},
        **save_reproduction(best_run),
    }


def save_reproduction(run: Run) -> dict[str, Any]:
    """Save the experiment file in the run's own directory, so that the command stays valid if the sweep is extended."""
    experiment, command = format_experiment(run), None
    with suppress(OSError):  # in a read-only directory, the page still contains the file's text
        if save_experiment(run.dir / "experiment" / "winner.yaml", experiment):
            command = f"mlplab train --config-dir {quote(format_path(run.dir))} experiment=winner"
    return {"experiment": experiment, "command": command, "requires_python": requires_python_arguments(run.config)}


def render_charts(leaderboard: Leaderboard, ties: list[bool | None], intervals: list[Any]) -> dict[str, dict[str, str]]:
    """Return the data URIs of the charts, by page section and caption."""
    groups = leaderboard.groups
    colors = {group: TIED_COLOR if is_tied else OTHER_COLOR for group, is_tied in zip(groups, ties)}
    colors[leaderboard.best_group] = BEST_COLOR
    parameter_counts = {group.parameter_count for group in groups}

    curves, ranking, effects = {}, {}, {}
    with use_plot_style(PAGE_STYLE):
        for metric in dict.fromkeys([leaderboard.monitor, "val/loss", "train/loss"]):
            if leaderboard.best_trial.get_curve(metric):
                curves[metric] = to_svg_uri(plot_curves(leaderboard, metric))

        if len(groups) > 1 and any(intervals):
            ranking["Means with 95% confidence intervals"] = to_svg_uri(plot_ranking(leaderboard, colors, intervals))
        if all(parameter_counts) and len(parameter_counts) > 1:
            ranking["Best configuration per model size"] = to_svg_uri(plot_model_sizes(leaderboard, colors))

        for factor in find_factors(leaderboard)[:MAX_EFFECT_CHARTS]:
            if leaderboard.is_search or (len(groups) > 2 and find_slices(leaderboard, factor)):
                effects[format_names(factor)] = to_svg_uri(plot_effect(leaderboard, factor, colors))
    return {"curves": curves, "ranking": ranking, "effects": effects}


def plot_ranking(leaderboard: Leaderboard, colors: Colors, intervals: list[Any]) -> Axes:
    axes = create_axes("rank", leaderboard.monitor)
    groups = leaderboard.groups[:MAX_VISIBLE_ROWS]
    for rank, (group, interval) in enumerate(zip(groups, intervals), 1):
        if interval:
            axes.plot([rank, rank], interval, color=colors[group], alpha=0.6)
        axes.plot(rank, group.mean, "o", color=colors[group], markersize=5)

    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlim(0.5, len(groups) + 0.5)
    return axes


def plot_curves(leaderboard: Leaderboard, metric: str) -> Axes:
    """Plot the mean and the range of the repeats for the top groups."""
    axes = create_axes("epoch", metric)
    for rank, (group, color) in enumerate(zip(leaderboard.groups, CURVE_COLORS), 1):
        curves = [trial.get_curve(metric) for trial in group.finished_trials]
        epochs = sorted(set().union(*curves))
        values = np.array([[curve.get(epoch, np.nan) for epoch in epochs] for curve in curves])
        marker = "o" if len(epochs) == 1 else ""
        axes.plot(epochs, np.nanmean(values, 0), color=color, marker=marker, label=f"#{rank}", zorder=10 - rank)
        axes.fill_between(epochs, np.nanmin(values, 0), np.nanmax(values, 0), color=color, alpha=0.12, linewidth=0)

    low, high = axes.dataLim.intervaly
    if (metric != leaderboard.monitor or leaderboard.sign < 0) and low > 0 and high > 10 * low:
        set_log_scale(axes, axes.yaxis, [low, high])
    if len(leaderboard.groups) > 1:
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.98), ncols=5, handlelength=0.8, columnspacing=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return axes


def plot_effect(leaderboard: Leaderboard, factor: list[str], colors: Colors) -> Axes:
    """Plot the monitored metric against `factor`. In a grid, lines connect groups that are otherwise identical."""
    key = factor[0]
    slices = [] if leaderboard.is_search else find_slices(leaderboard, factor)
    values = {group: group.values.get(key) for members in slices or [leaderboard.groups] for group in members}
    if not all(map(is_number, values.values())):
        categories = list(dict.fromkeys(map(format_override, values.values())))[:MAX_CATEGORIES]
        values = {group: value for group, value in values.items() if format_override(value) in categories}

    axes = create_axes(key if len(factor) > 1 else "", leaderboard.monitor)
    positions = set_value_axis(axes, list(values.values()))
    xs = {group: positions[format_override(value)] for group, value in values.items()}
    for members in slices[:MAX_VISIBLE_ROWS]:
        line = sorted((group for group in members if group in xs), key=lambda group: xs[group])
        has_best = leaderboard.best_group in members
        style: Any = {"color": BEST_LINE_COLOR, "zorder": 1.5} if has_best else {"color": OTHER_COLOR, "linewidth": 0.6}
        axes.plot([xs[group] for group in line], [group.mean for group in line], **style)

    plot_means(axes, xs, colors, leaderboard.sign)
    return axes


def find_slices(leaderboard: Leaderboard, factor: list[str]) -> list[list[TrialGroup]]:
    """Return the sets of two or more groups that differ only in the keys of `factor`."""
    fixed_keys = [key for key in leaderboard.keys if key not in factor]
    slices = group_by(leaderboard.groups, lambda group: format_override([group.values.get(key) for key in fixed_keys]))
    return [members for members in slices if len(members) > 1]


def plot_model_sizes(leaderboard: Leaderboard, colors: Colors) -> Axes:
    axes = create_axes("parameters", leaderboard.monitor)
    best_by_size = {group.parameter_count: group for group in reversed(leaderboard.groups)}
    positions = set_value_axis(axes, list(best_by_size))
    xs = {group: positions[format_override(size)] for size, group in best_by_size.items()}
    plot_means(axes, xs, colors, leaderboard.sign)
    return axes


def plot_means(axes: Axes, xs: dict[TrialGroup, float], colors: Colors, sign: int) -> None:
    """Plot each group's mean at its position in `xs`. Outliers are clipped and drawn as triangles."""
    values = {group: sign * group.mean for group in xs}  # higher is better
    best, quartile = max(values.values()), np.quantile(list(values.values()), 0.25, method="higher")
    limit = quartile - 3 * (best - quartile) if best > quartile and len(values) > 4 else -np.inf

    default_size = 5 if len(xs) < 100 else 3
    for color, size in [(OTHER_COLOR, default_size), (TIED_COLOR, default_size), (BEST_COLOR, 7)]:
        for marker, is_outlier in [("o", False), ("v" if sign > 0 else "^", True)]:
            groups = [group for group in xs if colors[group] == color and (values[group] < limit) == is_outlier]
            ys = [sign * max(values[group], limit) for group in groups]
            axes.plot([xs[group] for group in groups], ys, marker, color=color, markersize=size, markeredgewidth=0)

    if min(values.values()) < limit:  # otherwise the lines to the outliers would extend the axis
        padding = 0.05 * (best - limit)
        axes.set_ylim(*sorted([sign * (limit - padding), sign * (best + padding)]))


def create_axes(x_label: str, y_label: str) -> Axes:
    figure = Figure(figsize=(4.2, 3))
    return figure.add_axes((0.19, 0.16, 0.77, 0.74), xlabel=escape_mathtext(x_label), ylabel=escape_mathtext(y_label))


def to_svg_uri(axes: Axes) -> str:
    figure: Any = axes.figure
    if any(label.get_rotation() for label in axes.get_xticklabels()):  # rotated labels need a larger bottom margin
        figure.set_size_inches(4.2, 4)
        axes.set_position((0.19, 0.37, 0.77, 0.555))

    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return to_data_uri("svg+xml", file.getvalue())


def to_data_uri(image_type: str, content: bytes) -> str:
    return f"data:image/{image_type};base64,{b64encode(content).decode()}"
