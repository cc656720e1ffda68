"""Two-dimensional binary classification data, for visualizing what a model learns."""

from typing import Any

import numpy as np
import torch

from mlplab.data.datamodule import TensorDataModule
from mlplab.data.examples import Examples
from mlplab.errors import ConfigError, validate_choice

PATTERNS = ("blobs", "xor", "moons", "spirals")


class ToyDataModule(TensorDataModule):
    """`samples` points of `pattern`, each displaced by at most `noise`. `split_seed` also seeds the points."""

    def __init__(self, pattern: str = "moons", samples: int = 1000, noise: float = 0.25, **options: Any) -> None:
        super().__init__(**options)
        validate_choice("data.pattern", pattern, PATTERNS)
        if not isinstance(samples, int) or not 20 <= samples <= 10**7:
            raise ConfigError(f"data.samples must be an integer from 20 to 10,000,000, got {samples!r}.")
        self.pattern, self.samples, self.noise = pattern, samples, noise

    def load(self) -> Examples:
        # Points are complex numbers: exp(i·angle) lies on the unit circle, and negation rotates by 180 degrees.
        rows = np.arange(self.samples - self.samples % 4 if self.pattern == "xor" else self.samples)
        generator = np.random.default_rng([self.split_seed, 1])  # independent of the split's random stream
        position, distance, direction = generator.random((3, len(rows)))
        jitter = self.noise * distance**0.5 * np.exp(2j * np.pi * direction)
        labels, groups = rows % 2, None
        sign = 2 * labels - 1

        match self.pattern:
            case "blobs":
                points = sign * (1 + 1j) + jitter
            case "moons":
                points = sign * (0.5 + 0.25j - np.exp(1j * np.pi * position)) + jitter
            case "spirals":
                radius = 0.15 + 1.85 * position**0.5
                points = sign * radius * np.exp(2j * np.pi * radius) + jitter
            case "xor":
                # The four corners of a square have the same jitter and split. No linear classifier fits all four,
                # so its accuracy is at most 75% on every split.
                first, second, groups = rows % 2, rows // 2 % 2, rows // 4
                points, labels = first + 1j * second + jitter[groups], first ^ second

        inputs = torch.view_as_real(torch.from_numpy(points)).float()
        splits = self.split(rows, labels if groups is None else None, groups)
        return Examples(inputs, torch.from_numpy(labels), ("0", "1"), splits)
