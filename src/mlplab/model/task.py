"""The Task base class: the output width, loss, metrics and predictions. The built-in tasks are in tasks/."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlplab.schema import Schema

MetricFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # (predictions, targets, weights) of a whole split


class Task(nn.Module):
    """A subclass implements `loss`. By default, a task has one output per target and monitors the validation loss."""

    metrics: Mapping[str, MetricFunction] = {}
    classes: Sequence[str] = ()  # class names, if each row has exactly one class
    positive: str | None = None  # the positive class of F1
    probability_labels: Sequence[str] = ()  # column names, if the predictions are probabilities
    output_activation = "linear"  # the label in the network diagram
    guess = "the mean"  # the description of `baseline` in reports

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.targets = schema["targets"]
        self.has_targets = bool(self.targets)  # false for reconstruction
        self.outputs = len(self.targets)  # the width of the output layer
        self.metric_names = list(self.metrics)  # the metrics to compute in validation and testing

    @property
    def monitor(self) -> str:
        return f"val/{self.metric_names[0]}" if self.metric_names else "val/loss"

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the mean loss of raw `outputs`, [batch, outputs], given unscaled `targets` and row `weights`."""
        raise NotImplementedError(f"{type(self).__name__} must implement loss(outputs, targets, weights=None).")

    def predict(self, outputs: Tensor) -> Tensor:
        """Return probabilities, or values in the units of the targets."""
        return outputs.squeeze(1)

    def squeeze_targets(self, batch: Sequence[Tensor]) -> Sequence[Tensor]:
        """Reshape a single target from [batch, 1], which would broadcast in the loss, to [batch]."""
        if len(self.targets) == 1 and batch[1].ndim == 2:
            return batch[0], batch[1][:, 0], *batch[2:]
        return batch

    def compute_train_metrics(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return metrics of a training batch, which are averaged over the epoch."""
        return {}

    def summarize_batch(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tensors to accumulate for `compute_metrics`. A subclass can reduce them to save memory."""
        return predictions, targets

    def compute_metrics(self, predictions: Tensor, targets: Tensor, weights: Tensor) -> dict[str, Tensor]:
        return {name: self.metrics[name](predictions, targets, weights) for name in self.metric_names}

    # The remaining methods are for inference and reports.

    def resolve_metric_name(self, monitor: str | None) -> str:
        """Return the name of the metric that `monitor` refers to, or of the task's default monitor."""
        name = (monitor or "").removeprefix("val/")
        return name if name in self.metric_names else self.monitor.removeprefix("val/")

    def find_undefined_metrics(self, targets: Tensor) -> list[str]:
        """Return the metrics that are undefined for `targets`, such as AUROC with a single class."""
        return []

    def predict_classes(self, predictions: Tensor) -> Tensor | None:
        """Return each row's index into `classes`, if the task has classes."""
        return None

    def get_logit_shift(self) -> Tensor | None:
        """Return the offset that class weights add to each logit. Calibration subtracts it."""
        return None

    def to_interval_scale(self, values: Tensor) -> Tensor:
        """Apply a monotonic transform that makes the error variance constant, for prediction intervals."""
        return values

    def from_interval_scale(self, values: Tensor) -> Tensor:
        return values

    def baseline(self, targets: Iterable[Tensor]) -> Tensor:
        """Return the best constant prediction, given the batches of training targets."""
        totals, counts = zip(*((batch.nansum(0), (~batch.isnan()).sum(0)) for batch in targets))
        return torch.stack(totals).sum(0) / torch.stack(counts).sum(0)

    def columns(self, predictions: Tensor, inputs: Tensor) -> dict[str, Any]:
        """Return the columns of `mlplab predict` as arrays."""
        if predictions.ndim == 1:
            return {"prediction": predictions.numpy(), "confidence": torch.full_like(predictions, torch.nan).numpy()}
        return {f"prediction_{index}": column for index, column in enumerate(predictions.flatten(1).T.numpy())}

    def figures(self, sample: Any) -> Iterator[tuple[str, Any]]:
        """Yield (name, figure) pairs for a finished run. `sample` is a `ValidationSample`, which has plot methods."""
        yield from ()


def weighted(losses: Tensor, weights: Tensor | None) -> Tensor:
    """Return the weighted mean of per-row `losses`. The loader scales `weights` to a mean of 1."""
    return losses.mean() if weights is None else (losses * weights).mean()
