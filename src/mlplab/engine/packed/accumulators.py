"""`self.log` for a module without a Trainer. Sums follow the Trainer's order, so both engines log equal values."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from mlplab.engine.packed.guards import raise_unsupported


class MetricAccumulator:
    """Accumulates the values logged in validation or test steps, which are never captured in a graph."""

    default_on_epoch = True

    def __init__(self, module_name: str, device: torch.device) -> None:
        self.module_name, self.device = module_name, device
        self.batch_size = 0  # row count of the current batch
        # The first step, which always runs eagerly, creates these tensors. Later steps update them in place.
        self.sums: dict[str, Tensor] = {}
        self.last_values: dict[str, Tensor] = {}
        self.weights: Counter[str] = Counter()
        self.metric_objects: dict[str, Metric] = {}

    def __call__(
        self,
        name: str,
        value: Any,
        *_: Any,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        batch_size: int | None = None,
        **__: Any,
    ) -> None:
        if reduce_fx not in ("mean", torch.mean):
            raise_unsupported(self.module_name, f"logs {name} with a custom reduce_fx")
        if isinstance(value, Metric):
            self.add_metric_object(name, value)
            return

        value = self.to_scalar(value)
        on_epoch = self.default_on_epoch if on_epoch is None else on_epoch
        store = self.sums if on_epoch else self.last_values
        if name not in store:
            store[name] = torch.zeros_like(value)

        if on_epoch:
            weight = self.batch_size if batch_size is None else batch_size
            store[name].add_(value * weight)
            self.add_weight(name, weight)
        else:
            store[name].copy_(value)

    def to_scalar(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            value = torch.full((), value, device=self.device)
        if value.ndim or value.dtype not in (torch.float32, torch.float64):
            value = value.reshape(()).float()
        return value.detach().to(self.device)

    def add_metric_object(self, name: str, metric: Metric) -> None:
        self.metric_objects[name] = metric

    def add_weight(self, name: str, weight: int) -> None:
        self.weights[name] += weight

    def get_total_weight(self, name: str) -> int | Tensor:
        return self.weights[name]

    def compute_metrics(self) -> dict[str, Tensor]:
        """Return the epoch's metrics as tensors on the device, and reset the torchmetrics objects."""
        metrics = {name: total / self.get_total_weight(name) for name, total in self.sums.items()}
        metrics |= self.last_values
        for name, metric in self.metric_objects.items():
            metrics[name] = self.to_scalar(metric.compute())
        for metric in self.metric_objects.values():
            metric.reset()
        return metrics


class TrainingAccumulator(MetricAccumulator):
    """Accumulates the values logged in training steps, where graph replay skips all Python counters.

    A metric's total weight is the epoch's row count, plus a correction for steps that logged another `batch_size`.
    """

    default_on_epoch = False

    def __init__(self, module_name: str, device: torch.device) -> None:
        super().__init__(module_name, device)
        self.weight_corrections: dict[str, Tensor] = {}

    def start_epoch(self, row_count: int) -> None:
        self.row_count = row_count
        for total in (*self.sums.values(), *self.weight_corrections.values()):
            total.zero_()

    def add_metric_object(self, name: str, metric: Metric) -> None:
        raise_unsupported(self.module_name, f"logs {name} as a torchmetrics object in training_step")

    def add_weight(self, name: str, weight: int) -> None:
        if name not in self.weight_corrections:
            self.weight_corrections[name] = torch.zeros((), dtype=torch.long, device=self.device)
        if weight != self.batch_size:
            self.weight_corrections[name].add_(weight - self.batch_size)

    def get_total_weight(self, name: str) -> int | Tensor:
        return self.weight_corrections[name] + self.row_count
