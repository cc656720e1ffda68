"""95% confidence intervals of test metrics, by the infinitesimal jackknife.

The influence of a row is the gradient of the metric with respect to the row's weight, and the metric's variance is the
sum of the squared influences. One backward pass therefore covers any weighted metric, including a custom one.
"""

import copy
import math

import torch
from torch import Tensor, nn

from mlplab.model.metrics import PredictionAccumulator
from mlplab.model.module import MLPModule
from mlplab.model.task import Task

Z = 1.96
MAX_PREDICTION_VALUES = 2**23  # the backward pass of AUROC needs about 50 bytes per value
PROPORTION_METRICS = ("acc", "f1", "auroc")
ERROR_METRICS = ("rmse", "mae")

Intervals = dict[str, list[float]]  # [low, high] by metric name


def compute_test_intervals(module: nn.Module) -> Intervals:
    """Return the intervals of the test loop that `module` has just run, if it is an MLPModule."""
    if isinstance(module, MLPModule) and module.prediction_accumulator.split == "test":
        return compute_intervals(module.prediction_accumulator)
    return {}


@torch.inference_mode(False)
@torch.enable_grad()
def compute_intervals(accumulator: PredictionAccumulator) -> Intervals:
    if accumulator.rows is None or len(accumulator.rows[1]) < 2:
        return {}

    predictions, targets, weights = (tensor.detach().to("cpu", copy=True) for tensor in accumulator.rows)
    weighted_targets = targets[weights > 0]
    metrics = accumulator.compute_metrics()
    task = copy.deepcopy(accumulator.task).cpu()  # a metric may read the task's buffers

    intervals = {}
    for name, variance in estimate_variances(task, predictions, targets, weights).items():
        if math.isfinite(value := metrics[name].item()):
            intervals[f"test/{name}"] = compute_interval(name.rpartition("/")[2], value, variance, weighted_targets)
    return intervals


def estimate_variances(task: Task, predictions: Tensor, targets: Tensor, weights: Tensor) -> dict[str, float]:
    fraction = min(1.0, MAX_PREDICTION_VALUES / predictions.numel())
    if fraction < 1:  # the variance is inversely proportional to the row count, so a subsample suffices
        rows = torch.rand(len(targets), generator=torch.Generator().manual_seed(0)) < fraction
        predictions, targets, weights = predictions[rows], targets[rows], weights[rows]

    variances = {}
    for name, value in task.compute_metrics(predictions, targets, weights.requires_grad_()).items():
        if value.requires_grad and value.isfinite():  # a metric that ignores the weights has no gradient
            (gradient,) = torch.autograd.grad(value, weights, retain_graph=True)
            variances[name] = fraction * (gradient * weights.detach()).nan_to_num().double().square().sum().item()
    return variances


def compute_interval(metric: str, value: float, variance: float, targets: Tensor) -> list[float]:
    """Return a Wilson interval for a proportion, a log-normal interval for an error, and otherwise a normal one."""
    margin = Z * math.sqrt(variance)
    if metric in PROPORTION_METRICS:
        value = min(1.0, max(0.0, value))
        row_variance = value * (1 - value)
        if row_variance > 1e-6 and variance > 0:
            return compute_wilson_interval(value, row_variance / variance)
        return compute_wilson_interval(value, count_effective_rows(metric, targets))
    if metric in ERROR_METRICS and value > 0:
        return [value / math.exp(margin / value), value * math.exp(margin / value)]
    if metric == "r2" and value < 1:
        return [1 - error for error in reversed(compute_interval("rmse", 1 - value, variance, targets))]
    return [value - margin, value + margin]


def compute_wilson_interval(proportion: float, count: float) -> list[float]:
    center = (proportion + Z**2 / (2 * count)) / (1 + Z**2 / count)
    margin = Z * math.sqrt(proportion * (1 - proportion) / count + (Z / (2 * count)) ** 2) / (1 + Z**2 / count)
    return [max(0.0, min(proportion, center - margin)), min(1.0, max(proportion, center + margin))]


def count_effective_rows(metric: str, targets: Tensor) -> int:
    """Return the sample size to use if all influences are zero: all rows for accuracy, else the rarest class."""
    columns = [column[~column.isnan()] for column in targets.reshape(len(targets), -1).T]
    class_counts = [column.unique(return_counts=True)[1] for column in columns if len(column)]
    return min(int(counts.sum() if metric == "acc" else counts.min()) for counts in class_counts)
