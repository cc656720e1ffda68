"""Regression of a single target."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlplab.errors import DataError
from mlplab.model.metrics import mae, r2, rmse
from mlplab.model.task import MetricFunction, Task, weighted
from mlplab.schema import Schema

LOG_OFFSET = 0.05  # as a fraction of the target mean; above it, an interval's width is proportional to the prediction


class Regression(Task):
    """One output, trained on the standardized target with mean squared error."""

    packable = True
    metrics: Mapping[str, MetricFunction] = {"rmse": rmse, "mae": mae, "r2": r2}

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        target = schema["targets"][0]
        self.target_name, self.mean, self.std = target["name"], target["mean"], target["std"]

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        standardized = ((targets - self.mean) / self.std).float()
        return weighted(F.mse_loss(outputs[:, 0], standardized, reduction="none"), weights)

    def predict(self, outputs: Tensor) -> Tensor:
        return to_highest_precision(outputs[:, 0]) * self.std + self.mean

    def baseline(self, targets: Iterable[Tensor]) -> Tensor:
        return torch.tensor(self.mean, dtype=torch.float64)

    def figures(self, sample: Any) -> Iterator[tuple[str, Any]]:
        yield "predicted_vs_actual", sample.plot_predicted_vs_actual([self.target_name])

    def extra_repr(self) -> str:
        return self.target_name or "a number"


class SkewedRegression(Regression):
    """Regression with a log link, for prices and counts: prediction = mean · exp(output · log_std).

    The loss is the Poisson deviance, which the mean minimizes. Squared error of the logarithm would be biased low.
    """

    packable = True
    output_activation = "exp"

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        if self.mean <= 0:
            raise DataError(f"SkewedRegression needs a positive target, but {self.target_name!r} has mean {self.mean}.")

        self.log_std = math.sqrt(math.log1p((self.std / self.mean) ** 2))  # assumes a log-normal target
        self.max_log_ratio = math.log(schema["targets"][0].get("ceiling", 1000 * self.mean) / self.mean)

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        log_ratios = outputs[:, 0].float() * self.log_std
        actual = (targets / self.mean).float().clamp(min=0)
        clamped = log_ratios.clamp(max=self.max_log_ratio)
        predicted = clamped.exp() * (1 + log_ratios - clamped)  # linear above the limit, to avoid overflow

        deviances = 2 * (predicted - actual - actual * log_ratios + torch.xlogy(actual, actual))
        return weighted(deviances, weights) / self.log_std**2

    def predict(self, outputs: Tensor) -> Tensor:
        return (to_highest_precision(outputs[:, 0]) * self.log_std).clamp(max=self.max_log_ratio).exp() * self.mean

    def to_interval_scale(self, values: Tensor) -> Tensor:
        return (values.clamp(min=0) / self.mean + LOG_OFFSET).log()

    def from_interval_scale(self, values: Tensor) -> Tensor:
        return (values.exp() - LOG_OFFSET).clamp(min=0) * self.mean


def to_highest_precision(values: Tensor) -> Tensor:
    """Cast to float64, since float32 cannot represent a target such as 1e9 + 1. MPS devices only have float32."""
    return values.float() if values.device.type == "mps" else values.double()
