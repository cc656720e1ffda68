"""Tasks with multiple targets. A missing target (NaN) is excluded from the loss and the metrics."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlplab.model.metrics import accuracy, auroc, f1, mae, r2, rmse
from mlplab.model.options import ClassWeights
from mlplab.model.task import MetricFunction, Task, weighted
from mlplab.model.tasks.multiclass import compute_log_weights, resolve_class_weights
from mlplab.model.tasks.regression import to_highest_precision
from mlplab.schema import Schema


class MultiTargetTask(Task):
    """One output per target. Each metric is reported per target, such as price/r2, and averaged over the targets."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.target_names = [target["name"] for target in self.targets]
        self.metric_names += [f"{name}/{metric}" for name in self.target_names for metric in self.metrics]

    def select_target(self, index: int, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the arguments of a metric for target `index`. Missing values become arbitrary finite values."""
        return predictions[:, index], targets[:, index].nan_to_num()

    def average_metric(self, metric: str, values: Tensor) -> Tensor:
        return values.nanmean()

    def compute_metrics(self, predictions: Tensor, targets: Tensor, weights: Tensor) -> dict[str, Tensor]:
        per_target = {}
        for index, name in enumerate(self.target_names):
            arguments = self.select_target(index, predictions, targets)
            target_weights = weights * ~targets[:, index].isnan()
            has_rows = target_weights.any()
            for metric, function in self.metrics.items():
                per_target[f"{name}/{metric}"] = function(*arguments, target_weights).where(has_rows, torch.nan)

        averages = {}
        for metric in self.metrics:
            values = torch.stack([per_target[f"{name}/{metric}"] for name in self.target_names])
            averages[metric] = self.average_metric(metric, values)
        return averages | per_target

    def extra_repr(self) -> str:
        return ", ".join(self.target_names[:10]) + ", ..." * (len(self.target_names) > 10)


class Multiregression(MultiTargetTask):
    """Numeric targets, standardized separately, with mean squared error loss."""

    packable = True
    metrics: Mapping[str, MetricFunction] = {"r2": r2, "rmse": rmse, "mae": mae}
    mean_parts: Tensor
    std: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        mean = torch.tensor([target["mean"] for target in self.targets], dtype=torch.float64)
        # Each mean is stored as the sum of two float32 values, because MPS devices have no float64 buffers.
        self.register_buffer("mean_parts", torch.stack([mean, mean - mean.float()]).float(), persistent=False)
        self.register_buffer("std", torch.tensor([target["std"] for target in self.targets]), persistent=False)

    @property
    def mean(self) -> Tensor:
        return to_highest_precision(self.mean_parts).sum(0)

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        errors = outputs - ((targets - self.mean) / self.std).float()
        return weighted(errors.masked_fill(targets.isnan(), 0).square().mean(1), weights)

    def predict(self, outputs: Tensor) -> Tensor:
        return to_highest_precision(outputs) * self.std + self.mean

    def average_metric(self, metric: str, values: Tensor) -> Tensor:
        """Average RMSE and MAE in standard deviations, so that the target with the largest scale does not dominate."""
        return (values / self.std.to(values.device) if metric in ("rmse", "mae") else values).nanmean()

    def baseline(self, targets: Iterable[Tensor]) -> Tensor:
        return self.mean

    def columns(self, predictions: Tensor, inputs: Tensor) -> dict[str, Any]:
        return {f"prediction_{name}": column for name, column in zip(self.target_names, predictions.T.numpy())}

    def figures(self, sample: Any) -> Iterator[tuple[str, Any]]:
        yield "predicted_vs_actual", sample.plot_predicted_vs_actual(self.target_names)


class Multilabel(MultiTargetTask):
    """Binary targets, each with one logit for its positive class, and binary cross-entropy loss."""

    packable = True
    metrics: Mapping[str, MetricFunction] = {"auroc": auroc, "acc": accuracy, "f1": f1}
    output_activation = "sigmoid"
    guess = "each label's majority class"
    positive_indices: Tensor
    class_weights: Tensor | None  # [2, targets]: the negative classes, then the positive classes

    def __init__(self, schema: Schema, label_smoothing: float = 0.0, class_weights: ClassWeights = None) -> None:
        super().__init__(schema)
        self.probability_labels = self.target_names
        self.label_smoothing = label_smoothing
        self.class_pairs = [order_positive_last(target["classes"], target["positive"]) for target in self.targets]
        self.class_counts = [order_positive_last(target["counts"], target["positive"]) for target in self.targets]

        positive_indices = torch.tensor([target["positive"] for target in self.targets])
        weight_pairs: list[Any] = [resolve_class_weights(class_weights, counts) for counts in self.class_counts]
        stacked_weights = None if class_weights is None else torch.stack(weight_pairs, 1)
        self.register_buffer("positive_indices", positive_indices, persistent=False)
        self.register_buffer("class_weights", stacked_weights, persistent=False)

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        is_positive = targets == self.positive_indices
        smoothed = is_positive * (1 - self.label_smoothing) + self.label_smoothing / 2
        label_weights = None
        if self.class_weights is not None:
            label_weights = torch.where(is_positive, self.class_weights[1], self.class_weights[0])

        losses = F.binary_cross_entropy_with_logits(outputs, smoothed, label_weights, reduction="none")
        return weighted(losses.masked_fill(targets.isnan(), 0).mean(1), weights)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.float().sigmoid()

    def select_target(self, index: int, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        is_positive = targets[:, index] == self.targets[index]["positive"]
        return torch.stack([1 - predictions[:, index], predictions[:, index]], 1), is_positive.long()

    def find_undefined_metrics(self, targets: Tensor) -> list[str]:
        has_both_classes = (targets == 0).any(0) & (targets == 1).any(0)
        names = [f"{name}/auroc" for name, is_defined in zip(self.target_names, has_both_classes) if not is_defined]
        if not has_both_classes.any():
            names.append("auroc")
        return [name for name in names if name in self.metric_names]

    def get_logit_shift(self) -> Tensor | None:
        log_weights = compute_log_weights(self.class_weights)
        return None if log_weights is None else log_weights[1] - log_weights[0]

    def baseline(self, targets: Iterable[Tensor]) -> Tensor:
        return torch.tensor([counts[1] / sum(counts) for counts in self.class_counts])

    def columns(self, predictions: Tensor, inputs: Tensor) -> dict[str, Any]:
        columns = {}
        for name, classes, probability in zip(self.target_names, self.class_pairs, predictions.T):
            columns[f"prediction_{name}"] = np.array(classes, object)[(probability > 0.5).long().numpy()]
            columns[f"confidence_{name}"] = probability.maximum(1 - probability).numpy()
        return columns

    def figures(self, sample: Any) -> Iterator[tuple[str, Any]]:
        is_positive = (sample.targets == self.positive_indices).float().masked_fill(sample.targets.isnan(), torch.nan)
        yield "confusion", sample.plot_label_confusions(is_positive, self.target_names, self.class_pairs)


def order_positive_last(pair: Sequence[Any], positive_index: int) -> list[Any]:
    return [pair[1 - positive_index], pair[positive_index]]
