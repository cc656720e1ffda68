"""Loaders that gather each batch from whole tensors with one indexing operation."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mlplab.data.examples import Examples
from mlplab.errors import ConfigError, DataError
from mlplab.seeding import derive_seed

Batch = tuple[Tensor, ...]  # (inputs, targets) or (inputs, targets, weights)

MAX_EVALUATION_ROWS = 8192
MAX_EVALUATION_VALUES = 2**24


def to_float(inputs: Tensor) -> Tensor:
    """Convert to float32. uint8 pixels are scaled to [0, 1]."""
    return inputs.float().div_(255) if inputs.dtype == torch.uint8 else inputs.float()


def cast_targets(targets: Tensor) -> Tensor:
    return targets if targets.is_floating_point() else targets.long()


class DeviceTensors:
    """The tensors of `examples` on one device, shared by all trials. A reconstruction has no `targets`."""

    def __init__(self, examples: Examples, device: torch.device) -> None:
        self.inputs = examples.inputs.to(device)
        self.targets = None if examples.is_reconstruction else examples.targets.to(device)
        self.weights = None if examples.weights is None else normalize_weights(examples).to(device)
        self.rows = {split: torch.as_tensor(rows, device=device).long() for split, rows in examples.rows.items()}
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # other streams read these tensors


def normalize_weights(examples: Examples) -> Tensor:
    """Scale the weights to a mean of 1 in each split, so that mean(weight * loss) is the weighted mean loss."""
    weights = examples.weights.clone()
    for split, rows in examples.rows.items():
        if len(rows) and not weights[rows].any():
            raise DataError(f"Every row of the {split} split has a weight of 0. Remove the rows with weight 0.")
        weights[rows] = examples.weights[rows] / examples.weights[rows].mean()
    return weights.float()


class BatchLoader:
    """Yields the rows of `split` in order, as batches on `device`."""

    def __init__(self, tensors: DeviceTensors, split: str, device: torch.device) -> None:
        self.inputs, self.targets, self.weights = tensors.inputs, tensors.targets, tensors.weights
        self.rows, self.device = tensors.rows[split], device
        self.batch_size = max(1, min(MAX_EVALUATION_ROWS, MAX_EVALUATION_VALUES // self.inputs[0].numel()))
        if device.type == "mps" and self.targets is not None and self.targets.is_floating_point():
            self.targets = self.targets.float()  # MPS has no float64

    def __len__(self) -> int:
        return len(self.get_batch_sizes())

    def __iter__(self) -> Iterator[Batch]:
        return map(self.gather, self.rows.split(self.get_batch_sizes()))

    def get_batch_sizes(self) -> list[int]:
        full_count, remainder = divmod(len(self.rows), self.batch_size)
        if remainder == 1 and full_count:  # BatchNorm cannot train on one row, so the previous batch takes it
            return [self.batch_size] * (full_count - 1) + [self.batch_size + 1]
        return [self.batch_size] * full_count + [remainder] * bool(remainder)

    def gather(self, rows: Tensor) -> Batch:
        inputs = to_float(self.inputs.index_select(0, rows).to(self.device))
        targets = inputs if self.targets is None else self.targets.index_select(0, rows).to(self.device)
        if self.weights is None:
            return inputs, targets
        return inputs, targets, self.weights.index_select(0, rows).to(self.device)


class TrainingLoader(BatchLoader):
    """Yields training batches that are shuffled each epoch, sharded across the ranks of `trainer`, and augmented."""

    def __init__(
        self,
        tensors: DeviceTensors,
        device: torch.device,
        batch_size: int | None,
        augment: nn.Module | None = None,
        seed: int | None = None,
        trainer: Any = None,
    ) -> None:
        super().__init__(tensors, "train", device)
        if augment and not isinstance(augment, nn.Module):
            raise ConfigError(
                f"augment must be an nn.Module, such as mlplab.data.augment.Warp(rotation=10), got {augment!r}."
                " To select one by name, use an override such as 'augment=affine'."
            )

        self.batch_size = batch_size or len(self.rows)
        self.augment = (augment or nn.Identity()).to(device)
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.trainer, self.epoch_count = trainer, 0
        self.rank: int = trainer.global_rank if trainer else 0
        self.world_size: int = trainer.world_size if trainer else 1
        self.all_rows = self.rows
        self.rows = self.shard_rows(self.all_rows)

    def __iter__(self) -> Iterator[Batch]:
        self.rows = self.shuffle_rows(self.trainer.current_epoch if self.trainer else self.epoch_count)
        self.epoch_count += 1
        yield from map(self.augment_batch, super().__iter__())

    def augment_batch(self, batch: Batch) -> Batch:
        inputs = self.augment(batch[0])
        return inputs, inputs if self.targets is None else batch[1], *batch[2:]

    def shuffle_rows(self, epoch: int) -> Tensor:
        """Return this rank's rows for `epoch`."""
        device = self.all_rows.device
        generator = torch.Generator(device).manual_seed(derive_seed("order", self.seed, epoch))
        permutation = torch.randperm(len(self.all_rows), generator=generator, device=device)
        return self.shard_rows(self.all_rows.index_select(0, permutation))

    def shard_rows(self, rows: Tensor) -> Tensor:
        """Drop the remainder, because ranks with unequal batch counts would deadlock."""
        return rows[self.rank : len(rows) - len(rows) % self.world_size : self.world_size]
