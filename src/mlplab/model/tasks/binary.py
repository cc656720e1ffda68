"""Binary classification."""

from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mlplab.model.metrics import accuracy, auroc, f1
from mlplab.model.options import ClassWeights
from mlplab.model.task import MetricFunction, weighted
from mlplab.model.tasks.multiclass import Multiclass, compute_log_weights
from mlplab.schema import Schema


class Binary(Multiclass):
    """One logit, for the second class, with binary cross-entropy loss."""

    packable = True
    metrics: Mapping[str, MetricFunction] = {"acc": accuracy, "f1": f1, "auroc": auroc}
    output_activation = "sigmoid"

    def __init__(self, schema: Schema, label_smoothing: float = 0.0, class_weights: ClassWeights = None) -> None:
        super().__init__(schema, label_smoothing, class_weights)
        positive_index = schema["targets"][0]["positive"]
        self.outputs = 1
        self.positive = self.classes[positive_index]

        self.metrics = {**self.metrics, "f1": partial(f1, positive=positive_index)}
        self.metric_names = list(self.metrics)
        if schema["kind"] == "table" and self.metric_names[:3] == ["acc", "f1", "auroc"]:
            self.metric_names[:3] = "auroc", "acc", "f1"  # tables are often imbalanced, so monitor AUROC

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        smoothed = targets * (1 - self.label_smoothing) + self.label_smoothing / 2
        return F.binary_cross_entropy_with_logits(outputs[:, 0], smoothed, self.apply_class_weights(weights, targets))

    def predict(self, outputs: Tensor) -> Tensor:
        return torch.cat([-outputs, outputs], 1).float().sigmoid()

    def compute_train_metrics(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> dict[str, Tensor]:
        return {"acc": weighted(((outputs[:, 0] > 0) == targets).float(), weights)}

    def get_logit_shift(self) -> Tensor | None:
        log_weights = compute_log_weights(self.class_weights)
        return None if log_weights is None else log_weights.diff()
