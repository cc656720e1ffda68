"""Modular addition, the task on which grokking was discovered (Power et al., 2022)."""

from typing import Any

import torch

from mlplab.data.datamodule import TensorDataModule
from mlplab.data.examples import Examples
from mlplab.errors import ConfigError

MAX_MODULUS = 500  # the inputs then take 1 GB


class ModularDataModule(TensorDataModule):
    """Every pair (a, b) as two concatenated one-hot vectors, with (a + b) mod `modulus` as its class."""

    def __init__(self, modulus: int = 47, **options: Any) -> None:
        defaults: dict[str, Any] = {"batch_size": None, "val_size": 0.2, "test_size": 0.2, "standardize": False}
        super().__init__(**defaults | options)
        if type(modulus) is not int or not 3 <= modulus <= MAX_MODULUS:
            raise ConfigError(f"data.modulus must be an integer from 3 to {MAX_MODULUS}, got {modulus!r}.")
        self.modulus = modulus

    def load(self) -> Examples:
        numbers = torch.arange(self.modulus)
        pairs = torch.cartesian_prod(numbers, numbers)  # [modulus², 2]
        inputs = torch.eye(self.modulus)[pairs].flatten(1)  # [modulus², 2 × modulus]
        return Examples(inputs, pairs.sum(1) % self.modulus)
