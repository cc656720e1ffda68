"""Plotting functions for one trained model. Each takes tensors or a DataFrame and returns a Figure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from torch import Tensor

from mlplab.inference.confidence_intervals import compute_wilson_interval
from mlplab.inference.prediction import Predictor
from mlplab.plot_style import BLUE, GRAY, ORANGE, truncate_label, use_plot_style
from mlplab.runs.checkpoints import count_parameters
from mlplab.runs.formatting import format_metric_name
from mlplab.schema import Schema

DPI = 110
TITLE_CHAR_INCHES, LABEL_CHAR_INCHES = 0.088, 0.075  # average character widths
IMAGE_GAP_PIXELS, CAPTION_LINE_PIXELS = 8, 15
MAX_CLASSES, MAX_TARGETS, MAX_COLUMNS, MAX_UNITS = 20, 12, 25, 10


def create_figure(title: str, width: float, height: float) -> Figure:
    figure = Figure((width, height), dpi=DPI)
    figure.text(0.5, 1 - 0.25 / height, title, size=11, ha="center", va="center")
    return figure


def create_axes(
    title: str, width: float, height: float, left: float = 0.15, bottom: float = 0.15, right: float = 0.15
) -> tuple[Figure, Axes]:
    """Return a figure with one Axes. Sizes and margins are in inches: an automatic layout would render twice."""
    padding = max(0, TITLE_CHAR_INCHES * len(title) - left - width - right) / 2
    total_width, total_height = left + width + right + 2 * padding, bottom + height + 0.5
    figure = create_figure(title, total_width, total_height)
    bounds = (left + padding) / total_width, bottom / total_height, width / total_width, height / total_height
    return figure, figure.add_axes(bounds)


def create_panels(title: str, count: int, size: float, left: float = 0.85) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` square Axes of `size` inches, in rows of up to three."""
    column_count = 2 if count == 4 else min(count, 3)
    cell_width, cell_height = left + size + 0.2, size + 0.95
    width = max(column_count * cell_width, TITLE_CHAR_INCHES * len(title))
    height = math.ceil(count / column_count) * cell_height + 0.45
    padding = (width - column_count * cell_width) / 2

    figure = create_figure(title, width, height)
    for index in range(count):
        row, column = divmod(index, column_count)
        x, y = padding + column * cell_width + left, height - (row + 1) * cell_height + 0.15
        figure.add_axes((x / width, y / height, size / width, size / height))
    return figure, figure.axes


@dataclass
class DiagramLayer:
    unit_count: int  # 0 marks omitted layers
    labels: list[str]
    skip_length: int = 0  # the number of linear layers in the residual block that ends here


def plot_network(title: str, layers: list[DiagramLayer]) -> Figure:
    figure, axes = create_axes(title, max(4, 1.15 * len(layers)), 4)
    colors = [GRAY, *[BLUE] * (len(layers) - 2), ORANGE]
    points = []
    for x, (layer, color) in enumerate(zip(layers, colors)):
        ys = np.arange(layer.unit_count) - (layer.unit_count - 1) / 2
        if layer.unit_count > MAX_UNITS:
            ys = np.array([-4.5, -3.5, -2.5, -1.5, 1.5, 2.5, 3.5, 4.5])
        points.append([(x, y) for y in ys])

        axes.scatter([x] * len(ys), ys, 150, color, edgecolors="white", zorder=2)
        if not 0 < layer.unit_count <= MAX_UNITS:
            axes.text(x, 0, "⋮" if layer.unit_count else "⋯", size=16, ha="center", va="center")
        if layer.unit_count:
            axes.text(x, -5.8, f"{layer.unit_count:,}", size=11, weight="bold", ha="center")
        caption = "\n".join(truncate_label(label, 20) for label in layer.labels)
        axes.text(x, -6.1, caption, c=GRAY, ha="center", va="top")

        if layer.skip_length:
            angles = np.linspace(np.pi, 0, 40)
            arc_x = x + layer.skip_length * (0.47 * np.cos(angles) - 0.5)
            axes.plot(arc_x, 5.3 + 1.3 * np.sin(angles), "v-", c=BLUE, linewidth=1.2, markersize=5, markevery=[-1])

    edges = [edge for sources, destinations in pairwise(points) for edge in product(sources, destinations)]
    axes.add_collection(LineCollection(edges, colors="#b8c2cc", linewidths=0.6, zorder=1))
    top = 6.8 if any(layer.skip_length for layer in layers) else 5
    axes.set(xlim=(-0.55, len(layers) - 0.45), ylim=(-7.8, top))
    axes.set_axis_off()
    return figure


def plot_image_grid(
    title: str, images: Tensor, column_count: int = 8, captions: Sequence[Sequence[str]] = (), size: int = 104
) -> Figure:
    """Tile `images` [count, channels, height, width] at `size` pixels each. `captions` is indexed [line][image]."""
    low, high = images.aminmax()
    if low < 0 or high > 1:  # not pixel values, such as a spectrogram
        images = (images - low) / (high - low)
    if images.shape[1] != 3:
        images = images.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    scale = size / max(images.shape[2:])
    height, width = (max(1, round(length * scale)) for length in images.shape[2:])
    images = F.interpolate(images.float(), (height, width), mode="nearest-exact" if scale >= 1 else "area")

    # One bitmap on one Axes renders much faster than an Axes per image.
    column_count = min(column_count, len(images))
    cell_width, cell_height = size + IMAGE_GAP_PIXELS, height + IMAGE_GAP_PIXELS + CAPTION_LINE_PIXELS * len(captions)
    bitmap = np.full((math.ceil(len(images) / column_count) * cell_height, column_count * cell_width, 3), 255, np.uint8)
    figure, axes = create_axes(title, bitmap.shape[1] / DPI, bitmap.shape[0] / DPI)
    for index, image in enumerate((images.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).numpy()):
        row, column = divmod(index, column_count)
        top, left = row * cell_height, column * cell_width + (cell_width - width) // 2
        bitmap[top : top + height, left : left + width] = image
        for line, texts in enumerate(captions):
            y = top + height + 12 + line * CAPTION_LINE_PIXELS
            axes.text(left + width / 2, y, texts[index], size=8, c=GRAY if line else "black", ha="center")
    axes.imshow(bitmap, interpolation="nearest", aspect="auto")
    axes.set_axis_off()
    return figure


def plot_image_predictions(
    title: str, images: Tensor, predictions: list[str], confidences: list[float], captions: list[list[str]]
) -> Figure:
    """Caption each image with its prediction, its confidence unless NaN, and one line from each list in `captions`."""
    first_line = [
        truncate_label(name, 15) if math.isnan(confidence) else f"{truncate_label(name, 10)}: {confidence:.0%}"
        for name, confidence in zip(predictions, confidences)
    ]
    other_lines = [[truncate_label(text, 15) for text in line] for line in captions]
    return plot_image_grid(title, images, captions=[first_line, *other_lines])


def plot_weights(weight: Tensor, schema: Schema, is_output_layer: bool) -> Figure:
    """Plot the rows of the first layer's `weight` with the largest norms as images."""
    classes = schema["classes"] if is_output_layer and len(weight) == len(schema["classes"]) else []
    units = weight.norm(dim=1).argsort(descending=True, stable=True)[: 40 if classes else 60].sort().values
    images = weight[units].detach().float().view(-1, *schema["shape"])
    limits = 3 * images.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-12)
    images = (0.5 + images / limits / 2).clamp(0, 1)

    title = "First-layer weights"
    if len(units) < len(weight):
        title += f": the {len(units)} of {len(weight):,} units with the largest norm"
    if images.shape[1] != 3:
        images = torch.from_numpy(colormaps["RdBu_r"](images.mean(1).numpy())[..., :3]).permute(0, 3, 1, 2)
        title += " (red is positive)"
    captions = [[truncate_label(classes[unit], 12) for unit in units]] if classes else []
    return plot_image_grid(title, images, 10, captions, size=84)


def plot_decision_boundary(predictor: Predictor, inputs: Tensor, labels: Tensor, schema: Schema) -> Figure:
    low, high = inputs.aminmax(dim=0)
    margin = torch.where(high > low, 0.15 * (high - low), 1)
    resolution = 400 if count_parameters(predictor) < 2000 else 120
    xs, ys = (torch.linspace(start, stop, resolution) for start, stop in zip(low - margin, high + margin))
    grid = torch.cartesian_prod(ys, xs).flip(1)
    probabilities = predictor.predict_in_batches(grid).view(resolution, resolution, -1).numpy()

    classes = schema["classes"]
    palette = [to_rgb(BLUE), to_rgb(ORANGE), *(colormaps["tab10"](index)[:3] for index in range(2, 10))]
    colors = np.array(palette)[np.arange(len(classes)) % len(palette)]
    opacity = 0.08 + 0.25 * probabilities.max(2, keepdims=True) ** 2
    background = 1 - opacity * (1 - colors[probabilities.argmax(2)])

    figure, axes = create_axes("Decision boundary and validation examples", 4.4, 4.4, left=0.75, bottom=0.55, right=1.5)
    extent = float(xs[0]), float(xs[-1]), float(ys[0]), float(ys[-1])
    axes.imshow(background, extent=extent, origin="lower", aspect="auto", interpolation="bilinear")
    if len(classes) == 2 and probabilities[..., 1].min() < 0.5 < probabilities[..., 1].max():
        axes.contour(xs, ys, probabilities[..., 1], [0.5], colors=GRAY, linewidths=1)
    x, y = inputs[:2000].numpy().T
    axes.scatter(x, y, s=22, c=colors[labels[:2000].numpy()], edgecolors="white", linewidths=0.5)
    if len(classes) <= len(palette):
        handles = [axes.plot([], [], "o", c=color)[0] for color in colors]
        names = [f" {truncate_label(name, 14)}" for name in classes]  # a leading underscore would hide the entry
        axes.legend(handles, names, loc=(1.02, 0), frameon=False, title="class")
    suffix = " (scaled)" if schema["kind"] == "table" else ""
    axes.set(xlabel=f"input 0{suffix}", ylabel=f"input 1{suffix}")
    return figure


def plot_confusion(predicted: Tensor, actual: Tensor, classes: list[str]) -> Figure:
    """Plot the confusion matrix, restricted to the MAX_CLASSES classes in the most frequent errors."""
    title, shown = f"Confusion matrix of {len(actual):,} validation examples", torch.arange(len(classes))
    if len(classes) > MAX_CLASSES:
        pairs, counts = torch.stack([actual, predicted], 1)[predicted != actual].unique(dim=0, return_counts=True)
        order = [*pairs[counts.argsort(descending=True, stable=True)].flatten().tolist(), *range(len(classes))]
        shown = torch.tensor(sorted(list(dict.fromkeys(order))[:MAX_CLASSES]))
        title += f": the {MAX_CLASSES} most confused of {len(classes):,} classes"
    one_hot = (actual[:, None] == shown).float()
    matrix = (one_hot.T @ (predicted[:, None] == shown).float()).long().numpy()

    names = [truncate_label(classes[label]) for label in shown]
    size, label_width = max(2.6, min(0.48 * len(names), 6.5)), 0.085 * max(map(len, names))
    rotate = label_width > size / len(names)
    bottom = 0.65 + (label_width if rotate else 0)
    figure, axes = create_axes(title, size, size, left=0.6 + label_width, bottom=bottom, right=0.3)
    draw_matrix(axes, matrix, one_hot.sum(0).numpy(), names, rotate)
    return figure


def draw_matrix(axes: Axes, matrix: np.ndarray, row_totals: np.ndarray, names: list[str], rotate: bool = False) -> None:
    fractions = matrix / row_totals.clip(1)[:, None]
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="nearest", aspect="auto")
    for row, column in zip(*matrix.nonzero()):
        color = "white" if fractions[row, column] > 0.55 else "black"
        axes.text(column, row, str(matrix[row, column]), c=color, ha="center", va="center")
    axes.set_xticks(range(len(names)), names, rotation=90 if rotate else 0)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="predicted", ylabel="actual")


def plot_label_confusions(predicted: Tensor, actual: Tensor, names: list[str], class_pairs: list[list[str]]) -> Figure:
    """Plot a 2×2 matrix per label. Both tensors are [rows, labels], with 1 for positive; `actual` may contain NaN."""
    title = f"Confusion matrices of {len(actual):,} validation examples{describe_target_limit(names)}"
    figure, panels = create_panels(title, min(len(names), MAX_TARGETS), 1.7, left=1.15)
    for index, axes in enumerate(panels):
        cells = 2 * actual[:, index] + predicted[:, index]
        matrix = cells[~cells.isnan()].long().bincount(minlength=4).view(2, 2).numpy()
        draw_matrix(axes, matrix, matrix.sum(1), [truncate_label(name, 10) for name in class_pairs[index]])
        axes.set_title(truncate_label(names[index], 26), size=10)
    return figure


def describe_target_limit(names: list[str]) -> str:
    return f": the first {MAX_TARGETS} of {len(names):,} targets" if len(names) > MAX_TARGETS else ""


def plot_error_confidences(title: str, labels: list[str], confidences: list[float]) -> Figure:
    left = 0.3 + LABEL_CHAR_INCHES * max(map(len, labels))
    figure, axes = create_axes(title, 3, 0.3 * len(labels) + 0.2, left, bottom=0.55, right=0.3)
    axes.barh(range(len(labels)), confidences, color=ORANGE, tick_label=labels)
    axes.set(xlim=(0, 1), ylim=(len(labels) - 0.4, -0.6), xlabel="confidence in the predicted class")
    return figure


def plot_predicted_vs_actual(predictions: Tensor, targets: Tensor, names: list[str]) -> Figure:
    """Plot one panel per column of the [rows, targets] tensors."""
    title = f"Predicted vs. actual for {len(targets):,} validation examples{describe_target_limit(names)}"
    figure, panels = create_panels(title, min(len(names), MAX_TARGETS), 4.4 if len(names) == 1 else 2.15, left=1)
    alpha = max(0.15, min(0.8, 500 / len(targets)))
    for axes, name, predicted, actual in zip(panels, names, predictions.T, targets.T):
        axes.plot(actual, predicted, "o", c=BLUE, markersize=4, markeredgewidth=0, alpha=alpha)
        (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
        limits = min(left, bottom), max(right, top)
        axes.plot(limits, limits, c=GRAY, linewidth=1)
        axes.locator_params(nbins=6 if len(names) == 1 else 4)
        label = truncate_label(name, 30)
        axes.set(xlim=limits, ylim=limits, xlabel=f"actual {label}", ylabel=f"predicted {label}")
    return figure


def plot_reconstructed_rows(inputs: Tensor, reconstructions: Tensor) -> Figure:
    figure, panels = create_panels("Validation inputs (gray) and their reconstructions (orange)", len(inputs), 2.2)
    for axes, row, reconstruction in zip(panels, inputs.flatten(1), reconstructions.flatten(1)):
        marker = "o" if len(row) <= 40 else ""
        axes.plot(row, c=GRAY, marker=marker, markersize=5, linewidth=2)
        axes.plot(reconstruction, c=ORANGE, marker=marker, markersize=3, linewidth=1)
        axes.locator_params(axis="x", integer=True)
        axes.set(xlabel="input index", ylabel="value")
    return figure


@use_plot_style()
def plot_reliability(table: pd.DataFrame) -> Figure:
    """Plot the accuracy of each confidence bin above a histogram of the confidences."""
    bins = pd.IntervalIndex(table.index)
    start = 0.5 if bins[0].length < 0.075 else bins[0].left
    bounds = np.array([*map(compute_wilson_interval, table.accuracy, table.examples)]).T
    errors = np.abs(bounds - table.accuracy.to_numpy())

    title = f"Reliability diagram of {table.examples.sum():,} predictions"
    figure, axes = create_axes(title, 4, 4, left=0.85, bottom=1.5, right=0.3)
    axes.plot([start, 1], [start, 1], c=GRAY, linewidth=1, linestyle="--", label="perfect calibration")
    label = "model, with 95% intervals"
    axes.errorbar(
        table.confidence, table.accuracy, errors, fmt="o-", c=BLUE, elinewidth=0.8, label=label, clip_on=False
    )
    axes.set(xlim=(start, 1), ylim=(min(start, bounds.min()), 1), ylabel="accuracy")
    axes.tick_params(labelbottom=False)
    axes.legend(loc="lower right", frameon=False)

    position, inch = axes.get_position(), 1 / figure.get_figheight()
    histogram = figure.add_axes((position.x0, 0.55 * inch, position.width, 0.75 * inch), sharex=axes)
    bars = histogram.bar(bins.mid, table.examples, 0.9 * bins.length, color=GRAY)
    histogram.bar_label(bars, fmt="{:,.0f}", size=7)
    histogram.set(xlabel="confidence", ylabel="count", yticks=[], ylim=(0, 1.25 * table.examples.max()))
    return figure


@use_plot_style()
def plot_importance(table: pd.DataFrame) -> Figure:
    shown = table.head(MAX_COLUMNS)
    names = [truncate_label(name, 32) for name in shown.index]
    title = f"Permutation importance on {table.attrs['rows']:,} rows"
    if len(shown) < len(table):
        title += f": the top {len(shown)} of {len(table):,} columns"

    left = 0.3 + LABEL_CHAR_INCHES * max(map(len, names))
    figure, axes = create_axes(title, 4.2, 0.24 * len(names) + 0.3, left, bottom=0.6, right=0.4)
    axes.barh(range(len(names)), shown.importance, xerr=shown["std"], color=BLUE, ecolor=GRAY, tick_label=names)
    axes.axvline(0, c=GRAY, linewidth=0.8)
    axes.locator_params(axis="x", nbins=6)
    label = f"{format_metric_name(table.attrs['metric'])} {table.attrs['change']} after shuffling (mean ± std)"
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel=label)
    return figure
