"""A study's figure, and the axis scaling that it shares with the charts of the HTML report."""

import io
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator

from mlplab.errors import ConfigError
from mlplab.plot_style import truncate_label, use_plot_style
from mlplab.reports.study import Point, Study
from mlplab.runs.comparison import group_by
from mlplab.runs.config_values import format_override, get_sort_key, is_number
from mlplab.runs.formatting import capitalize_first, format_metric_name, format_value

PANEL_WIDTH, PANEL_HEIGHT = 3.3, 2.5  # inches: one column of a two-column paper
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # the Okabe-Ito palette
MARKERS = "osD^vP<X>"
LINESTYLES = ("-", "--", ":", "-.")
MAX_BY_VALUES = 20
MAX_TICKS = 9
MAX_LABEL_LENGTH = 24
MIN_LOG_EPOCHS = 500
CHART_STYLE = {
    "text.parse_math": True,  # for exponents in tick labels; user text goes through escape_mathtext
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eaecf0",
    "legend.frameon": False,
}
PAPER_STYLE = CHART_STYLE | {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
}
KEY_LABELS = {
    "epoch": "Epochs",
    "optimizer.lr": "Learning rate",
    "model.hidden": "Hidden layers",
    "data.train_size": "Training set size",
}
VALUE_LABELS = {
    "optimizer": {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop", "muon": "Muon"},
    "model.parametrization": {"mup": "µP"},
}

type LineStyle = dict[str, Any]  # keyword arguments of Line2D


class StudyFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Display the figure in a notebook, even if pyplot was never imported."""
        return render_figure(self, "png", dpi=150)


def render_figure(figure: Figure, file_format: str, dpi: int = 300, metadata: dict[str, Any] | None = None) -> bytes:
    file = io.BytesIO()
    with use_plot_style(PAPER_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        figure.savefig(file, format=file_format, dpi=dpi, metadata=metadata)

    if any(str(warning.message).startswith("Glyph") for warning in caught):
        warnings.warn(
            "The figure's font lacks some characters of its labels, so they are drawn as boxes. Write it as .html, or"
            " set the labels' font on the figure that mlplab.report returns.",
            stacklevel=1,
        )
    return file.getvalue()


def plot_study(study: Study) -> Figure:
    """Draw a row of panels for each metric type, such as train/acc and val/acc, and a column per second --by value."""
    spec = study.spec
    metric_rows = group_by(spec.metrics, get_metric_type)
    column_values = get_by_values(study, 1)
    has_legend = bool(spec.by) or len(spec.metrics) > len(metric_rows)
    width = PANEL_WIDTH * len(column_values) ** 0.8 + (0.9 if has_legend else 0)

    with use_plot_style(PAPER_STYLE):
        figure = StudyFigure(figsize=(width, PANEL_HEIGHT * len(metric_rows)), layout="constrained")
        grid = figure.subplots(len(metric_rows), len(column_values), sharex=True, sharey="row", squeeze=False)
        xs = [point.x for point in study.points]
        positions = set_epoch_axis(grid[0, 0], xs) if spec.x == "epoch" else set_value_axis(grid[0, 0], xs, spec.x)

        for metrics, row in zip(metric_rows, grid):
            points = [point for point in study.points if point.metric in metrics]
            for value, axes in zip(column_values, row):
                panel_points = [point for point in points if get_by_id(point, 1) == format_override(value)]
                plot_panel(axes, study, panel_points, positions)
            scale_metric_axis(row[0], points)
            name = metrics[0] if len(metrics) == 1 else get_metric_type(metrics[0])
            row[0].set_ylabel(escape_mathtext(format_metric_name(name)))

        for axes in grid[-1]:
            axes.set_xlabel(format_key_label(spec.x))
        for key in spec.by[1:]:
            for axes, label in zip(grid[0], format_value_labels(key, column_values)):
                axes.set_title(f"{format_key_label(key)}: {label}")
        if has_legend:
            add_legend(figure, study)
    return figure


def plot_panel(axes: Axes, study: Study, points: list[Point], positions: dict[str, float]) -> None:
    styles = get_line_styles(study)
    points = sorted(points, key=lambda point: positions[format_override(point.x)])

    for line in group_by(points, lambda point: (get_by_id(point, 0), point.metric)):
        line_id = get_by_id(line[0], 0), line[0].metric
        style, color = styles[line_id], styles[line_id]["color"]
        xs = np.array([positions[format_override(point.x)] for point in line], float)
        means = np.array([point.mean for point in line])
        lows, highs = np.transpose([point.interval for point in line])

        if study.spec.x == "epoch" and len(xs) > 1:
            axes.plot(xs, means, color=color, linestyle=style["linestyle"])
            axes.fill_between(xs, np.fmin(lows, means), np.fmax(highs, means), color=color, alpha=0.13, linewidth=0)
            continue

        if is_categorical(study):  # offset the series horizontally, and do not connect their points
            xs += (list(styles).index(line_id) - (len(styles) - 1) / 2) * min(0.15, 0.6 / len(styles))
            style = style | {"linestyle": "", "markersize": 4.5}
        errors = np.abs([means - lows, highs - means])
        axes.errorbar(xs, means, errors, ecolor=(color, 0.55), capsize=1.5, elinewidth=0.7, capthick=0.7, **style)

        for x, point in zip(xs, line):
            if point.is_best_lr:
                axes.scatter(x, point.mean, 70, "none", edgecolors=[color], linewidths=0.9, zorder=3)


def add_legend(figure: Figure, study: Study) -> None:
    spec = study.spec
    overrides: LineStyle = {"marker": ""} if spec.x == "epoch" else {}
    if is_categorical(study):
        overrides["linestyle"] = ""

    handles = []
    if spec.by:
        labels = format_value_labels(spec.by[0], get_by_values(study, 0))
        for label, style in zip(labels, get_by_styles(study).values()):
            handles.append(Line2D([], [], label=label, **style | overrides))

    split_styles = {get_split(metric): style for (_, metric), style in get_line_styles(study).items()}
    if len(split_styles) > 1:
        if spec.by:
            handles.append(Line2D([], [], linestyle="", label=" "))  # a spacer
            overrides = {"color": "#444444", "marker": "o"} | overrides
        for split, style in split_styles.items():
            handles.append(Line2D([], [], label=escape_mathtext(format_metric_name(split)), **style | overrides))

    title = format_key_label(spec.by[0]) if spec.by else None
    figure.legend(handles=handles, title=title, loc="outside right upper", alignment="left")


def get_line_styles(study: Study) -> dict[tuple[str, str], LineStyle]:
    """Map (first --by value, metric) to a style. The split selects the dashes, and the color if there is no --by."""
    splits = sorted(dict.fromkeys(map(get_split, study.spec.metrics)), key=lambda split: split == "train")
    styles = {}
    for by_id, by_style in get_by_styles(study).items():
        for metric in study.spec.metrics:
            index = splits.index(get_split(metric))
            style = {"linestyle": LINESTYLES[index % len(LINESTYLES)], "fillstyle": "none" if index else "full"}
            color = {} if study.spec.by else {"color": COLORS[index % len(COLORS)]}
            styles[by_id, metric] = by_style | style | color
    return styles


def get_by_styles(study: Study) -> dict[str, LineStyle]:
    values = get_by_values(study, 0)
    use_colormap = len(values) > len(COLORS) or (len(values) > 2 and all(map(is_number, values)))
    colors = colormaps["viridis"](np.linspace(0, 0.85, len(values))) if use_colormap else COLORS
    return {
        format_override(value): {"color": colors[index], "marker": MARKERS[index % len(MARKERS)]}
        for index, value in enumerate(values)
    }


def get_by_values(study: Study, index: int) -> list[Any]:
    """Return the sorted values of the --by key at `index`, or [None] if there is no such key."""
    if index >= len(study.spec.by):
        return [None]

    values = sorted({get_by_id(point, index): point.by[index] for point in study.points}.values(), key=get_sort_key)
    if len(values) > MAX_BY_VALUES:
        key = study.spec.by[index]
        raise ConfigError(f"{key} has {len(values)} values, but --by supports at most {MAX_BY_VALUES}. Use --x {key}.")
    return values


def get_by_id(point: Point, index: int) -> str:
    return format_override(point.by[index] if index < len(point.by) else None)


def get_split(metric: str) -> str:
    return metric.partition("/")[0]


def get_metric_type(metric: str) -> str:
    return metric.partition("/")[2] or metric


def is_categorical(study: Study) -> bool:
    return not any(is_number(point.x) or isinstance(point.x, list) for point in study.points)


def scale_metric_axis(axes: Axes, points: list[Point]) -> None:
    """Use a log scale for a loss or error that spans a factor of 10, or of 2 if the x axis is logarithmic."""
    means = [point.mean for point in points]
    is_error = points[0].metric.endswith(("loss", "error", "rmse", "mae", "mse"))
    if is_error and min(means) > 0 and max(means) / min(means) > (2 if axes.get_xscale() == "log" else 10):
        set_log_scale(axes, axes.yaxis, means)
        lowest = min(np.fmin(point.interval[0], point.mean) for point in points)
        axes.set_ylim(bottom=max(lowest, min(means) / 1.3) / 1.1)


def set_epoch_axis(axes: Axes, epochs: list[int]) -> dict[str, float]:
    """Configure the x axis, and return each epoch's position. That is its index + 1, because a log axis has no 0."""
    if max(epochs) + 1 >= MIN_LOG_EPOCHS:
        set_log_scale(axes, axes.xaxis, [min(epochs) + 1, max(epochs) + 1])
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return {format_override(epoch): epoch + 1 for epoch in set(epochs)}


def set_value_axis(axes: Axes, values: list[Any], key: str = "") -> dict[str, float]:
    """Configure the x axis for the values of a config key. Return their positions, keyed by `format_override`."""
    unique_values = {format_override(value): value for value in values}.values()
    levels = sorted(unique_values, key=lambda value: (value is None, get_sort_key(value)))
    if not all(is_number(level) and math.isfinite(level) for level in levels):
        set_tick_labels(axes, range(len(levels)), format_value_labels(key, levels))
        axes.set_xlim(-0.5, len(levels) - 0.5)
        return {format_override(level): index for index, level in enumerate(levels)}

    use_log = is_geometric(levels)
    if use_log and levels[0] == 0:
        axes.set_xscale("symlog", linthresh=levels[1], linscale=math.log10(levels[2] / levels[1]))
    elif use_log:
        set_log_scale(axes, axes.xaxis, levels)
    else:
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_tick(value)))

    are_separated = len(levels) <= 2 or np.diff(levels).min() > (levels[-1] - levels[0]) / 12
    if len(levels) <= MAX_TICKS and (use_log or are_separated):
        set_value_ticks(axes, levels)
    return {format_override(level): level for level in levels}


def is_geometric(values: list[float]) -> bool:
    """Return whether `values` span a factor of 8 and are spaced more evenly on a log axis than on a linear one."""
    positive = sorted({value for value in values if value > 0})
    if min(values) < 0 or len(set(values)) < 3 or positive[-1] < 8 * positive[0]:
        return False
    if len(positive) == 2:  # such as 0, 0.1 and 1
        return True

    steps, log_steps = np.diff(positive), np.diff(np.log(positive))
    return bool(log_steps.max() / log_steps.sum() < steps.max() / steps.sum())


def set_value_ticks(axes: Axes, levels: list[float]) -> None:
    labels = [format_tick(level, levels[-1]) for level in levels]
    if levels[0] < 1 / 16 and all(level > 0 and math.log2(level).is_integer() for level in levels):
        axes.set_xticks(levels, [f"$2^{{{math.log2(level):.0f}}}$" for level in levels])
    elif max(map(len, labels)) * len(labels) > 36 and axes.get_xscale() == "log":  # the labels would overlap
        axes.set_xticks(levels, ["" if index % 2 else label for index, label in enumerate(labels)])
    else:
        set_tick_labels(axes, levels, labels)
    axes.xaxis.set_minor_locator(NullLocator())


def set_tick_labels(axes: Axes, positions: Any, labels: list[str]) -> None:
    rotation: Any = {"rotation": 30, "ha": "right"} if max(map(len, labels)) * len(labels) > 42 else {}
    axes.set_xticks(positions, labels, **rotation)


def set_log_scale(axes: Axes, axis: Axis, values: list[float]) -> None:
    """Make `axis` logarithmic. If `values` span less than a factor of 1000, label it with decimal numbers."""
    set_scale = axes.set_xscale if axis is axes.xaxis else axes.set_yscale
    set_scale("log")
    axis.set_minor_formatter(NullFormatter())

    ratio = max(values) / min(values)
    if ratio < 1000:
        multiples = (1, 2, 5) if ratio < 30 else (1, 3) if ratio < 200 else (1,)
        axis.set_major_locator(LogLocator(subs=multiples, numticks=12))
        axis.set_major_formatter(FuncFormatter(lambda value, _: format_tick(value, max(values))))


def format_tick(value: float, axis_maximum: float = 0) -> str:
    if value >= 1e6:
        return f"{value / 1e6:.3g}M"
    if value >= 1e4 or (value >= 1e3 and axis_maximum >= 1e4):
        return f"{value / 1e3:.3g}k"
    return f"{value:.4g}"


def format_key_label(key: str) -> str:
    """Return an axis label, such as "Weight decay" for optimizer.weight_decay."""
    return escape_mathtext(KEY_LABELS.get(key) or capitalize_first(key.rpartition(".")[2].replace("_", " ").strip()))


def format_value_labels(key: str, values: list[Any]) -> list[str]:
    """Return tick or legend labels, such as "AdamW" for optimizer=adamw."""
    labels = [VALUE_LABELS.get(key, {}).get(text, text) for text in map(format_value, values)]
    if key.endswith(("path", "init_from")):
        labels = shorten_paths(labels)
    return [escape_mathtext(truncate_label(label, MAX_LABEL_LENGTH)) for label in labels]


def shorten_paths(paths: list[str]) -> list[str]:
    """Return the shortest suffixes that distinguish `paths`."""
    components = [Path(path).parts for path in paths]
    for length in range(1, max(map(len, components), default=0)):
        suffixes = ["/".join(parts[-length:]) for parts in components]
        if len(set(suffixes)) == len(set(paths)):
            return suffixes
    return paths


def escape_mathtext(text: str) -> str:
    return text.replace("$", r"\$")
