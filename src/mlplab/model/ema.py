"""`model.ema`: an exponential moving average of the weights, which is used for validation, checkpoints and testing."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

WARMUP_POWER = 4  # during warmup, the average spans about the last quarter of the steps


class ModelEma(Callback):
    """After each step, average ← decay · average + (1 − decay) · weights. Batch norm statistics are averaged too."""

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.weights: list[Tensor] = []
        self.averages: list[Tensor] = []
        self.update_count = torch.zeros(())

    def initialize(self, module: nn.Module) -> None:
        """Track the weights of `module`. The averages start from them, unless they were loaded from a checkpoint."""
        tensors = filter(torch.is_tensor, module.state_dict(keep_vars=True).values())
        self.weights = list(dict.fromkeys(tensor for tensor in tensors if tensor.is_floating_point()))

        device = self.weights[0].device
        self.averages = [tensor.detach().to(device, copy=True) for tensor in self.averages or self.weights]
        self.update_count = self.update_count.to(device, copy=True)

    @torch.no_grad()
    def update(self) -> None:
        self.update_count += 1
        fraction = (WARMUP_POWER / (self.update_count + WARMUP_POWER - 1)).clamp(min=1 - self.decay)
        for average, weight in zip(self.averages, self.weights):
            average.lerp_(weight, fraction)

    @torch.no_grad()
    def swap_weights(self) -> None:
        """Exchange the module's weights and their averages in place."""
        for average, weight in zip(self.averages, self.weights):
            previous = weight.clone()
            weight.copy_(average)
            average.copy_(previous)

    @property
    def state_key(self) -> str:
        return "WeightAverage"  # the key in stored checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self.averages, "count": self.update_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.averages, self.update_count = state_dict["averages"], state_dict["count"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.initialize(pl_module)
        self.last_updated_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step > self.last_updated_step:  # false during gradient accumulation
            self.last_updated_step = trainer.global_step
            self.update()

    def on_validation_epoch_start(self, *_: Any) -> None:
        self.swap_weights()

    def on_validation_end(self, *_: Any) -> None:
        self.swap_weights()

    def on_fit_end(self, *_: Any) -> None:
        self.swap_weights()
        self.weights = []  # later swaps do nothing, so the module keeps the averages
