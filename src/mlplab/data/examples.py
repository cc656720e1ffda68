"""The return type of `TensorDataModule.load`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from mlplab.schema import InputKind


@dataclass
class Examples:
    """A whole data set. Only `inputs` is required. mlplab fills in the defaults in a copy (`data.examples`)."""

    inputs: Tensor  # [rows, ...] floats, or uint8 pixels
    targets: Any = None  # [rows] class indices or numbers, or [rows, targets] with NaN for a missing value
    classes: Sequence[Any] = ()  # class names; for multiple labels, a pair of names for each
    rows: dict[str, np.ndarray] = field(default_factory=dict)  # indices of "train", "val" and "test"; default: random
    kind: InputKind = "array"

    # Targets
    target_names: Sequence[str] = ()
    weights: Any = None  # [rows] weights in the loss and the metrics
    task: str | None = None  # the default of `data.task`
    positive: Any = None  # the default of `data.positive`

    # Splitting
    groups: np.ndarray | None = None  # [rows] integers, equal for rows that must be in the same split
    keys: np.ndarray | None = None  # [rows] uint64 identifiers; default: a hash of each input

    # Output
    notes: list[str] = field(default_factory=list)  # messages printed before training
    names: Sequence[object] = ()  # row names in figures; default: the indices

    # Set by the file readers
    reading: dict[str, Any] = field(default_factory=dict)  # preprocessing options, stored in the schema
    fingerprint: str = ""  # a digest of the source files, used instead of hashing `inputs`
    images: Tensor | None = None  # the pixels, if `inputs` are a backbone's features

    @property
    def is_reconstruction(self) -> bool:
        """Whether each input is its own target. `targets` then only stratify the split."""
        return self.task == "reconstruction"

    @property
    def strata(self) -> np.ndarray | None:
        """The class index of each row, if there is a single classification target."""
        return self.targets.numpy() if len(self.classes) and self.targets.ndim == 1 else None
