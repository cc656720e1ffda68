"""Reconstruction of the inputs, for autoencoders."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlplab.model.encoders import Standardize
from mlplab.model.metrics import rmse
from mlplab.model.task import MetricFunction, Task, weighted
from mlplab.schema import Schema


class Reconstruction(Task):
    """Pixels use logits and binary cross-entropy. Other inputs are standardized and use mean squared error."""

    packable = True
    metrics: Mapping[str, MetricFunction] = {"rmse": rmse}
    guess = "the mean input"

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.shape = schema["shape"]
        self.has_pixels = bool(schema["reading"].get("pixels"))
        self.standardize = Standardize(schema)
        self.outputs = self.standardize.width
        self.output_activation = "sigmoid" if self.has_pixels else "linear"

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        if self.has_pixels:
            losses = F.binary_cross_entropy_with_logits(outputs, targets.flatten(1), reduction="none")
        else:
            losses = F.mse_loss(outputs, self.standardize(targets), reduction="none")
        return weighted(losses.mean(1), weights)

    def predict(self, outputs: Tensor) -> Tensor:
        """Return reconstructions with the shape and units of the inputs."""
        outputs = outputs.float()
        values = outputs.sigmoid() if self.has_pixels else (outputs - self.standardize.shift) / self.standardize.scale
        return values.reshape(-1, *self.shape)

    def summarize_batch(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Keep only each row's error if RMSE is the only metric, because whole images use too much memory."""
        if self.metric_names != ["rmse"]:
            return predictions, targets

        errors = compute_row_rmse(predictions, targets)
        return errors, torch.zeros_like(errors)

    def columns(self, predictions: Tensor, inputs: Tensor) -> dict[str, Any]:
        return {"rmse": compute_row_rmse(predictions, inputs).numpy()}

    def figures(self, sample: Any) -> Iterator[tuple[str, Any]]:
        yield "reconstructions", sample.plot_reconstructions()

    def extra_repr(self) -> str:
        return "its own input"


def compute_row_rmse(predictions: Tensor, targets: Tensor) -> Tensor:
    return (predictions - targets).flatten(1).square().mean(1).sqrt()
