"""Multiclass classification, and the class weights of all classification tasks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlplab.errors import ConfigError
from mlplab.model.metrics import accuracy, macro_auroc, macro_f1
from mlplab.model.options import ClassWeights
from mlplab.model.task import MetricFunction, Task, weighted
from mlplab.schema import Schema

MAX_AUROC_CLASSES = 1000  # AUROC sorts all rows once per class; with more classes it is computed only if monitored


class Multiclass(Task):
    """One logit per class, with cross-entropy loss."""

    packable = True
    metrics: Mapping[str, MetricFunction] = {"acc": accuracy, "f1": macro_f1, "auroc": macro_auroc}
    output_activation = "softmax"
    guess = "the majority class"
    class_weights: Tensor | None

    def __init__(self, schema: Schema, label_smoothing: float = 0.0, class_weights: ClassWeights = None) -> None:
        super().__init__(schema)
        if not schema["classes"]:
            raise ConfigError(
                f"{type(self).__name__} needs a single class target, but the data's task is {schema['task']}. Set"
                " data.task=multiclass, or subclass another task."
            )

        self.classes = self.probability_labels = schema["classes"]
        self.outputs = len(self.classes)
        self.label_smoothing = label_smoothing
        self.class_counts = schema["targets"][0]["counts"]
        self.register_buffer("class_weights", resolve_class_weights(class_weights, self.class_counts), persistent=False)

        if schema["kind"] != "table":
            self.metric_names = [name for name in self.metrics if name not in ("f1", "auroc")]
        elif self.outputs > MAX_AUROC_CLASSES:
            self.metric_names = [name for name in self.metrics if name != "auroc"]

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        weights = self.apply_class_weights(weights, targets)
        if weights is None:
            return F.cross_entropy(outputs, targets, label_smoothing=self.label_smoothing)

        losses = F.cross_entropy(outputs, targets, label_smoothing=self.label_smoothing, reduction="none")
        return weighted(losses, weights)

    def apply_class_weights(self, weights: Tensor | None, targets: Tensor) -> Tensor | None:
        if self.class_weights is None:
            return weights
        return self.class_weights[targets] if weights is None else self.class_weights[targets] * weights

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.float().softmax(1)

    def compute_train_metrics(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> dict[str, Tensor]:
        return {"acc": weighted((outputs.argmax(1) == targets).float(), weights)}

    def summarize_batch(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        needs_probabilities = not {"acc", "f1"}.issuperset(self.metric_names)
        return predictions if needs_probabilities else predictions.argmax(1), targets

    def find_undefined_metrics(self, targets: Tensor) -> list[str]:
        return ["auroc"] if "auroc" in self.metric_names and len(targets.unique()) < 2 else []

    def predict_classes(self, predictions: Tensor) -> Tensor:
        return predictions.argmax(1)

    def get_logit_shift(self) -> Tensor | None:
        return compute_log_weights(self.class_weights)

    def baseline(self, targets: Iterable[Tensor]) -> Tensor:
        return torch.tensor(self.class_counts) / sum(self.class_counts)

    def columns(self, predictions: Tensor, inputs: Tensor) -> dict[str, Any]:
        confidence, indices = predictions.max(1)  # ties select the first class, as in the metrics
        return {"prediction": np.array(self.classes, object)[indices.numpy()], "confidence": confidence.numpy()}

    def figures(self, sample: Any) -> Iterator[tuple[str, Any]]:
        yield "decision_boundary", sample.plot_decision_boundary()
        yield "confusion", sample.plot_confusion()
        yield "mistakes", sample.plot_mistakes()

    def extra_repr(self) -> str:
        return f"{len(self.classes):,} classes: {', '.join(self.classes[:10])}{', ...' * (len(self.classes) > 10)}"


def resolve_class_weights(class_weights: ClassWeights, class_counts: Sequence[float]) -> Tensor | None:
    """Return one weight per class. "balanced" gives every class the same total weight in the training rows."""
    if class_weights is None:
        return None
    if class_weights == "balanced":
        return sum(class_counts) / (len(class_counts) * torch.tensor([count or 1 for count in class_counts]))
    if isinstance(class_weights, str) or len(class_weights) != len(class_counts):
        raise ConfigError(
            f"model.class_weights must be 'balanced' or {len(class_counts)} numbers, not {class_weights!r}."
        )
    return torch.tensor(class_weights, dtype=torch.float32)


def compute_log_weights(class_weights: Tensor | None) -> Tensor | None:
    """Return the logit offsets that `class_weights` cause, or None if a zero weight makes them infinite."""
    return class_weights.log() if class_weights is not None and class_weights.all() else None
