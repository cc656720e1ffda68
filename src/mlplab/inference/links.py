"""Link functions between a classifier's logits and probabilities, for calibration and ensembling."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlplab.model.task import Task
from mlplab.model.tasks import Binary, Multiclass, Multilabel

MIN_PROBABILITY = 1e-6  # the floor before a logarithm; ONNX runtimes are inaccurate below it


class Link(ABC):
    @abstractmethod
    def to_logits(self, probabilities: Tensor) -> Tensor:
        """Return the [rows, outputs] logits from which the task predicts `probabilities`."""

    @abstractmethod
    def get_likelihoods(self, probabilities: Tensor, targets: Tensor) -> Tensor:
        """Return the probability of each target, [rows, targets], with 1 for a missing target."""

    @abstractmethod
    def compute_log_losses(self, logits: Tensor, shift: Tensor | float, targets: Tensor) -> Tensor:
        """Return the label-smoothed log loss of `logits - shift`, from [..., rows, outputs] to [..., rows, factors]."""

    @abstractmethod
    def scale_logits(self, logits: Tensor, factors: Tensor) -> Tensor:
        """Multiply by `factors`, the inverse temperatures. The predicted classes do not change."""

    @abstractmethod
    def get_confidences(self, predictions: Tensor, probabilities: Tensor) -> Tensor:
        """Return the entry of `probabilities` for each class that `predictions` selects, [rows, targets]."""

    @abstractmethod
    def mark_correct(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Return [rows, targets] with 1 for a correct class, 0 for an incorrect one and NaN for a missing target."""


class Softmax(Link):
    """The link of mutually exclusive classes, with a single temperature."""

    def to_logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=MIN_PROBABILITY).log()

    def get_likelihoods(self, probabilities: Tensor, targets: Tensor) -> Tensor:
        return probabilities.gather(1, targets[:, None])

    def compute_log_losses(self, logits: Tensor, shift: Tensor | float, targets: Tensor) -> Tensor:
        log_probabilities = (logits - shift).mT.contiguous().log_softmax(-2)  # faster transposed, with few classes
        log_likelihoods = log_probabilities[..., targets, torch.arange(len(targets), device=targets.device)]
        return -log_likelihoods.lerp(log_probabilities.mean(-2), compute_label_smoothing(targets))[..., None]

    def scale_logits(self, logits: Tensor, factors: Tensor) -> Tensor:
        return logits * factors

    def get_confidences(self, predictions: Tensor, probabilities: Tensor) -> Tensor:
        return self.get_likelihoods(probabilities, predictions.argmax(1))

    def mark_correct(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (predictions.argmax(1) == targets).float()[:, None]


class Sigmoid(Link):
    """The link of binary targets. Output i is the logit of class `positive_indices[i]`.

    Negative and positive logits have separate temperatures, because class imbalance makes one side less reliable.
    """

    def __init__(self, positive_indices: Sequence[int]) -> None:
        self.positive_indices = list(positive_indices)

    def select_positive(self, probabilities: Tensor) -> Tensor:
        return probabilities[:, -len(self.positive_indices) :]  # a single target has a column for each class

    def get_target_masks(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the masks of positive targets and of non-missing targets."""
        targets = targets.reshape(len(targets), -1)
        return targets == targets.new_tensor(self.positive_indices), ~targets.isnan()

    def to_logits(self, probabilities: Tensor) -> Tensor:
        positive = self.select_positive(probabilities)
        return positive.clamp(min=MIN_PROBABILITY).log() - (1 - positive).clamp(min=MIN_PROBABILITY).log()

    def get_likelihoods(self, probabilities: Tensor, targets: Tensor) -> Tensor:
        positive = self.select_positive(probabilities)
        is_positive, is_present = self.get_target_masks(targets)
        return positive.where(is_positive, 1 - positive).where(is_present, 1)

    def compute_log_losses(self, logits: Tensor, shift: Tensor | float, targets: Tensor) -> Tensor:
        is_positive, is_present = self.get_target_masks(targets)
        margins = torch.where(is_positive, logits - shift, shift - logits)
        losses = (margins * compute_label_smoothing(targets) / 2 - F.logsigmoid(margins)) * is_present
        return torch.cat([losses * (logits <= 0), losses * (logits > 0)], -1)

    def scale_logits(self, logits: Tensor, factors: Tensor) -> Tensor:
        negative_factors, positive_factors = factors.view(2, -1)
        return logits * torch.where(logits > 0, positive_factors, negative_factors)

    def get_confidences(self, predictions: Tensor, probabilities: Tensor) -> Tensor:
        positive = self.select_positive(probabilities)
        return positive.where(self.select_positive(predictions) > 0.5, 1 - positive)

    def mark_correct(self, predictions: Tensor, targets: Tensor) -> Tensor:
        is_positive, is_present = self.get_target_masks(targets)
        return ((self.select_positive(predictions) > 0.5) == is_positive).float().where(is_present, torch.nan)


def get_link(task: Task) -> Link | None:
    """Return the link of a classification task, or None for any other task."""
    if isinstance(task, Binary):
        return Sigmoid([1])
    if isinstance(task, Multiclass):
        return Softmax()
    if isinstance(task, Multilabel):
        return Sigmoid([target["positive"] for target in task.targets])
    return None


def build_confidence_columns(task: Task, predictions: Tensor, probabilities: Tensor) -> dict[str, Any]:
    """Return the confidence columns of `task.columns`, taken from `probabilities` instead of `predictions`."""
    link = get_link(task)
    assert link
    names = [f"confidence_{name}" for name in task.target_names] if isinstance(task, Multilabel) else ["confidence"]
    return dict(zip(names, link.get_confidences(predictions, probabilities).T.numpy()))


def compute_label_smoothing(targets: Tensor) -> float:
    """Return the smoothing equivalent to one misclassified row, which keeps the temperature above 0 (Platt 1999)."""
    return 2 / (len(targets) + 2)
