"""Metrics, confusion matrix, reliability table and permutation importance of a model on labeled examples."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mlplab.data.loader import cast_targets, to_float
from mlplab.errors import ConfigError, DataError
from mlplab.inference.confidence_intervals import Intervals, compute_intervals
from mlplab.inference.prediction import BATCH_ROWS, Predictor
from mlplab.model.metrics import PredictionAccumulator
from mlplab.schema import Schema, get_metric_sign

MAX_PRINTED_CLASSES, MAX_PRINTED_ROWS = 20, 100
RELIABILITY_BINS = 10
SHUFFLE_COUNT = 5
MIN_IMPORTANCE_ROWS, MAX_IMPORTANCE_ROWS = 500, 10_000
MAX_IMPORTANCE_CELLS = 200_000  # rows × columns, because each column takes its own passes over the rows

type Batches = Iterable[Sequence[Tensor]]  # of (inputs, targets) or (inputs, targets, weights)


@dataclass(repr=False)
class Evaluation:
    scores: dict[str, float]  # keyed as in result.json: test/loss, test/acc, ...
    intervals: Intervals  # the 95% sampling interval of each metric except the loss
    example_count: int
    classes: Sequence[str] = ()
    labels: pd.DataFrame | None = None  # the `actual` and `predicted` class index of each example
    messages: list[str] = field(default_factory=list)
    reliability: pd.DataFrame | None = None
    importance: pd.DataFrame | None = None

    @cached_property
    def confusion(self) -> pd.DataFrame | None:
        """Counts by actual class (rows) and predicted class (columns). Lazy, because its size is quadratic."""
        if self.labels is None:
            return None
        counts = np.zeros((len(self.classes), len(self.classes)), int)
        np.add.at(counts, (self.labels.actual, self.labels.predicted), 1)
        rows, columns = pd.Index(self.classes, name="actual"), pd.Index(self.classes, name="predicted")
        return pd.DataFrame(counts, rows, columns, copy=False)

    @cached_property
    def per_class(self) -> pd.DataFrame | None:
        """Precision, recall and example count. Precision is NaN for a class that is never predicted."""
        if self.labels is None:
            return None

        def count_classes(labels: pd.Series) -> pd.Series:
            return pd.Series(np.bincount(labels, minlength=len(self.classes)), list(self.classes))

        actual, predicted = count_classes(self.labels.actual), count_classes(self.labels.predicted)
        correct = count_classes(self.labels.actual[self.labels.actual == self.labels.predicted])
        return pd.DataFrame({"precision": correct / predicted, "recall": correct / actual, "examples": actual})

    def __getitem__(self, key: str) -> float:
        return self.scores[key]

    def __repr__(self) -> str:
        sections = ["\n".join([f"{self.example_count:,} examples", *self.messages, *self.format_metrics()])]
        if self.reliability is not None:
            sections.append(f"Expected calibration error: {self.reliability.attrs['error']:.3f}")
        if self.per_class is not None:
            table = self.per_class.to_string(float_format="{:.4f}".format, na_rep="-", max_rows=MAX_PRINTED_ROWS)
            sections += [table, self.format_confusion()]
        if self.importance is not None:
            heading = "Importance: the {change} in {metric} when a column is shuffled".format(**self.importance.attrs)
            table = self.importance.rename_axis(None).to_string(float_format=format_number, max_rows=MAX_PRINTED_ROWS)
            sections.append(f"{heading}\n{table}")
        return "\n\n".join(filter(None, sections))

    def format_metrics(self) -> Iterator[str]:
        width = max(10, *map(len, self.scores)) + 2
        for name, value in self.scores.items():
            text = "undefined on these rows" if math.isnan(value) else f"{value:<12.6g}"
            if name in self.intervals:
                text += "95% interval " + " to ".join(map(format_number, self.intervals[name]))
            yield f"{name:<{width}}{text}".rstrip()

    def format_confusion(self) -> str:
        """Return the confusion matrix or, if it is too large to print, the most frequent errors."""
        assert self.labels is not None
        if len(self.classes) > MAX_PRINTED_CLASSES:
            errors = self.labels[self.labels.actual != self.labels.predicted]
            counts = errors.value_counts().head(MAX_PRINTED_CLASSES).rename(lambda index: self.classes[index])
            return f"Most confused\n{counts.to_string()}" if len(counts) else ""

        assert self.confusion is not None
        matrix = self.confusion.rename_axis(index=None, columns=None)
        matrix = matrix.rename(columns=lambda name: name if len(name) <= 12 else f"{name[:11]}…")
        return f"Confusion matrix (rows are actual, columns predicted)\n{matrix.to_string()}"


def format_number(value: float) -> str:
    return f"{value:.0f}" if 1e3 < abs(value) < 1e12 else f"{value:.4g}"


def evaluate_batches(predictor: Predictor, batches: Batches) -> Evaluation:
    def generate_outputs() -> Iterator[Sequence[Tensor]]:
        for batch in batches:
            for start in range(0, len(batch[0]), BATCH_ROWS):
                inputs, *rest = predictor.task.squeeze_targets([tensor[start : start + BATCH_ROWS] for tensor in batch])
                yield predictor.compute_outputs(to_float(inputs)), *rest

    return evaluate_outputs(predictor, generate_outputs())


@torch.no_grad()
def evaluate_outputs(predictor: Predictor, batches: Batches) -> Evaluation:
    """Compute the module's loss and metrics from `batches` that have raw outputs in place of inputs."""
    task, link, accumulator = predictor.task, predictor.link, PredictionAccumulator()
    loss_sum, weight_sum, example_count = 0.0, 0.0, 0
    label_batches, confidence_batches = [], []
    for outputs, targets, *weights in batches:
        targets = cast_targets(targets)
        predictions = predictor.predict_uncalibrated(outputs)
        accumulator.add("test", task, predictions, targets, *weights)
        if (predicted_classes := task.predict_classes(predictions)) is not None:
            label_batches.append(torch.stack([targets, predicted_classes], 1))
        if link:
            confidences = link.get_confidences(predictions, predictor.predict_calibrated(outputs))
            correct = link.mark_correct(predictions, targets)
            row_weights = (weights[0] if weights else torch.ones(len(targets)))[:, None].expand_as(correct)
            confidence_batches.append((confidences.flatten(), correct.flatten(), row_weights.flatten()))

        batch_weight = float(weights[0].sum()) if weights else len(outputs)
        if batch_weight and predictor.loss:
            loss_sum += compute_loss(predictor, outputs, targets, *weights) * batch_weight
        weight_sum += batch_weight
        example_count += len(outputs)
    if not weight_sum:
        raise DataError("There are no labeled examples to evaluate. Specify a labeled directory or table.")

    metrics = {"test/loss": loss_sum / weight_sum} if predictor.loss else {}
    metrics |= {f"test/{name}": float(value) for name, value in accumulator.compute_metrics().items()}
    evaluation = Evaluation(metrics, compute_intervals(accumulator), example_count, task.classes)
    for name in task.find_undefined_metrics(accumulator.rows[1]) if accumulator.rows else []:
        evaluation.scores[f"test/{name}"] = math.nan
        evaluation.intervals.pop(f"test/{name}", None)

    if task.positive:
        evaluation.messages.append(f"The positive class for F1 is {task.positive!r}.")
    if label_batches:
        evaluation.labels = pd.DataFrame(torch.cat(label_batches).numpy(), columns=["actual", "predicted"])
    if confidence_batches:
        evaluation.reliability = compute_reliability(*map(torch.cat, zip(*confidence_batches)))
    return evaluation


def compute_loss(predictor: Predictor, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> float:
    if weights is None:
        return float(predictor.loss(outputs, targets))
    return float(predictor.loss(outputs, targets, (weights / weights.mean()).float()))


def compute_reliability(confidences: Tensor, correct: Tensor, weights: Tensor) -> pd.DataFrame | None:
    """Return the mean `confidence`, the `accuracy` and the number of `examples` in each non-empty confidence bin."""
    rows = pd.DataFrame({"confidence": confidences.numpy(), "accuracy": correct.numpy(), "weight": weights.numpy()})
    rows = rows[rows.weight > 0].astype(float).dropna()
    if rows.empty:
        return None
    edges = np.linspace(0.5 if rows.confidence.min() >= 0.5 else 0, 1, RELIABILITY_BINS + 1).round(2)
    bin_indices = (np.searchsorted(edges, rows.confidence) - 1).clip(0, RELIABILITY_BINS - 1)
    bins = pd.IntervalIndex.from_breaks(edges)[bin_indices]

    bin_weights = rows.weight.groupby(bins).sum()
    table = rows[["confidence", "accuracy"]].mul(rows.weight, axis=0).groupby(bins).sum().div(bin_weights, axis=0)
    table["examples"] = rows.groupby(bins).size()
    table.attrs["error"] = float(np.average((table.confidence - table.accuracy).abs(), weights=bin_weights))
    return table.rename_axis("bin")


def evaluate_with_importance(
    predictor: Predictor, batches: Batches, views: Sequence[Schema], monitor: str | None
) -> Evaluation:
    """Evaluate all `batches`, and compute permutation importance on a random sample drawn in the same pass."""
    column_names = get_column_names(views)
    max_rows = min(MAX_IMPORTANCE_ROWS, max(MIN_IMPORTANCE_ROWS, MAX_IMPORTANCE_CELLS // len(set(column_names))))
    generator = torch.Generator().manual_seed(0)
    reservoir: list[Tensor] = []  # a random key for each row, followed by the batch's tensors

    def sample_rows(batch: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = [torch.rand(len(batch[0]), generator=generator), *batch]
        if reservoir:
            tensors = [torch.cat(pair) for pair in zip(reservoir, tensors)]
        kept = tensors[0].argsort()[:max_rows]
        reservoir[:] = [tensor[kept] for tensor in tensors]
        return batch

    evaluation = evaluate_batches(predictor, map(sample_rows, batches))
    evaluation.importance = compute_importance(predictor, column_names, reservoir[1:], monitor, generator)
    return evaluation


def get_column_names(views: Sequence[Schema]) -> list[str]:
    """Return the source column of each input value. One column, such as a date, may be encoded as several values."""
    if views[0]["kind"] == "table":
        from mlplab.readers.table.encoding import get_source_names

        return [name for view in views for name in get_source_names(view["reading"]["columns"])]
    if views[0]["kind"] != "array" or len(views[0]["shape"]) > 1:
        raise ConfigError("importance is computed by column, so it requires table or one-dimensional array inputs.")
    return [f"input {index}" for index in range(views[0]["shape"][0])]


@torch.no_grad()
def compute_importance(
    predictor: Predictor, column_names: list[str], batch: list[Tensor], monitor: str | None, generator: torch.Generator
) -> pd.DataFrame:
    """Return the mean (`importance`) and `std` of the degradation in `monitor` per shuffled column, largest first."""
    task = predictor.task
    inputs, targets, *weights = task.squeeze_targets(batch)
    if len(inputs) < 2:
        raise DataError(f"importance requires at least 2 rows to shuffle, got {len(inputs)}.")
    inputs, targets = to_float(inputs).clone(), cast_targets(targets)
    metric = task.resolve_metric_name(monitor)
    if metric in task.find_undefined_metrics(targets):
        metric = "loss"

    def compute_signed_metric() -> float:
        outputs = torch.cat([predictor.compute_outputs(rows) for rows in inputs.split(BATCH_ROWS)])
        if metric not in task.metric_names:
            return -compute_loss(predictor, outputs, targets, *weights)
        accumulator = PredictionAccumulator()
        accumulator.add("test", task, predictor.predict_uncalibrated(outputs), targets, *weights)
        return get_metric_sign(metric) * float(accumulator.compute_metrics()[metric])

    baseline = compute_signed_metric()
    degradations: dict[object, list[float]] = {}
    permutations = [torch.randperm(len(inputs), generator=generator) for _ in range(SHUFFLE_COUNT)]
    for name, positions in pd.RangeIndex(len(column_names)).groupby(np.array(column_names, object)).items():
        indices = torch.tensor(list(positions))
        original = inputs[:, indices]
        degradations[name] = []
        for permutation in permutations:
            inputs[:, indices] = original[permutation]
            degradations[name].append(baseline - compute_signed_metric())
        inputs[:, indices] = original

    by_shuffle = pd.DataFrame(degradations)
    table = pd.DataFrame({"importance": by_shuffle.mean(), "std": by_shuffle.std()}).rename_axis("column")
    change = "decrease" if get_metric_sign(metric) > 0 else "increase"
    table.attrs = {"metric": metric, "rows": len(inputs), "change": change}
    return table.sort_values("importance", ascending=False, kind="stable")
