"""Metrics of a whole split, as functions of (predictions, targets, weights). torchmetrics takes no row weights.

Class predictions are [rows, classes] probabilities. Accuracy and F1 also accept [rows] class indices.
"""

import torch
from torch import Tensor
from torchmetrics import Metric

from mlplab.model.task import Task


def accuracy(predictions: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return compute_mean(to_class_indices(predictions) == targets, weights)


def f1(predictions: Tensor, targets: Tensor, weights: Tensor, positive: int = 1) -> Tensor:
    predicted = weights * (to_class_indices(predictions) == positive)
    actual = weights * (targets == positive)
    return divide_safely(2 * (predicted * (targets == positive)).sum(), predicted.sum() + actual.sum())


def macro_f1(predictions: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the mean F1 over the classes that occur in `targets` or `predictions`."""
    predicted = to_class_indices(predictions)
    class_count = predictions.shape[1] if predictions.ndim == 2 else int(predicted.maximum(targets).max()) + 1
    zeros = weights.new_zeros(class_count)

    true_positives = zeros.index_add(0, targets, weights * (predicted == targets))
    totals = zeros.index_add(0, predicted, weights).index_add(0, targets, weights)
    return (divide_safely(2 * true_positives, totals) / (totals > 0).sum()).sum()


def auroc(predictions: Tensor, targets: Tensor, weights: Tensor, label: int = 1) -> Tensor:
    """Return the area under the ROC curve of class `label` against the rest, or 0.5 if either has no rows."""
    probabilities, order = predictions[:, label].sort(descending=True)
    tie_ends = probabilities.unique_consecutive(return_counts=True)[1].cumsum(0) - 1
    is_positive = targets == label

    counts = torch.stack([weights * is_positive, weights * ~is_positive])[:, order].cumsum(1)[:, tie_ends]
    true_positive_rate, false_positive_rate = torch.nn.functional.pad(divide_safely(counts, counts[:, -1:]), (1, 0))
    return torch.trapezoid(true_positive_rate, false_positive_rate).where(counts[:, -1].all(), 0.5)


def macro_auroc(predictions: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the mean one-vs-rest AUROC over the classes that occur in `targets`."""
    labels = targets[weights > 0].unique().tolist()
    return torch.stack([auroc(predictions, targets, weights, label) for label in labels]).mean()


def rmse(predictions: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    # Cast last: in float32, the square of an error overflows above 1e19 and underflows below 1e-19.
    return compute_mean((predictions - targets).square(), weights).sqrt().float()


def mae(predictions: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return divide_safely(((predictions - targets).abs() * weights).sum().float(), weights.sum())


def r2(predictions: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the coefficient of determination, or 0 if `targets` is constant."""
    weights = weights.to(targets.dtype)
    shifted = targets - targets.gather(0, weights.argmax(0, keepdim=True))  # avoids cancellation under a large mean
    variance = compute_mean((shifted - compute_mean(shifted, weights)).square(), weights)
    unexplained = compute_mean((predictions - targets).square(), weights) / variance.where(variance > 0, 1)
    return (1 - unexplained).where(variance > 0, 0).float()


def compute_mean(values: Tensor, weights: Tensor) -> Tensor:
    return divide_safely((values * weights).sum(), weights.sum())


def divide_safely(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, with 0 / 0 = 0."""
    return numerator / denominator.clamp(min=1e-12)


def to_class_indices(predictions: Tensor) -> Tensor:
    return predictions if predictions.ndim == 1 else predictions.argmax(1)


class PredictionAccumulator:
    """Collects a split's predictions batch by batch, so that the task's metrics are computed once over all rows."""

    def __init__(self) -> None:
        self.batches: list[tuple[Tensor, ...]] = []
        self.split: str | None = None
        self.rows: tuple[Tensor, Tensor, Tensor] | None = None  # predictions, targets and weights of `values`
        self.values: dict[str, Tensor] | None = None
        self.metrics: dict[str, AccumulatedMetric] = {}

    def add(self, split: str, task: Task, predictions: Tensor, targets: Tensor, *weights: Tensor) -> None:
        self.split, self.task, self.values = split, task, None
        self.batches.append((*task.summarize_batch(predictions, targets), *weights))

    def compute_metrics(self) -> dict[str, Tensor]:
        if self.values is None:
            columns = self.batches[0] if len(self.batches) == 1 else map(torch.cat, zip(*self.batches))
            predictions, targets, *optional_weights = columns
            if optional_weights:
                weights = (optional_weights[0] / optional_weights[0].mean()).float()
            else:
                weights = torch.ones(len(targets), device=targets.device)

            self.rows = predictions, targets, weights
            self.values = self.task.compute_metrics(*self.rows)
        return self.values

    def get_metric(self, name: str) -> Metric:
        """Return the Metric to pass to `LightningModule.log`, which computes it at the end of the split."""
        if name not in self.metrics:
            self.metrics[name] = AccumulatedMetric(self, name)
        self.metrics[name].update()
        return self.metrics[name]


class AccumulatedMetric(Metric):
    """A stateless Metric that reads one value from a PredictionAccumulator."""

    def __init__(self, accumulator: PredictionAccumulator, name: str) -> None:
        super().__init__(sync_on_compute=False, compute_with_cache=False)  # every rank evaluates the whole split
        self.accumulator, self.name = accumulator, name

    def update(self) -> None:
        """Do nothing. torchmetrics warns if `compute` is called without an `update`."""

    def compute(self) -> Tensor:
        return self.accumulator.compute_metrics()[self.name]

    def reset(self) -> None:
        self.accumulator.batches.clear()
