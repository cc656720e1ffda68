"""The base DataModule. A subclass implements `load`, and inherits the splits, the loaders and the schema."""

import hashlib
import math
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Protocol, Self

import numpy as np
import torch
from lightning import LightningDataModule
from torch import nn

from mlplab.data.examples import Examples
from mlplab.data.groups import group_duplicate_inputs
from mlplab.data.loader import BatchLoader, DeviceTensors, TrainingLoader
from mlplab.data.splits import (
    SPLITS,
    Rows,
    SplitSizes,
    draw_splits,
    keep_groups_together,
    subsample_rows,
    validate_splits,
)
from mlplab.data.statistics import build_schema
from mlplab.data.targets import add_label_noise, resolve_task
from mlplab.schema import Schema


class SavedSplit(Protocol):
    """The split that a run saved. `runs.split_record.SplitRecord` implements it."""

    def restore_split(self, examples: Examples) -> Examples: ...

    def prevent_leakage(self, examples: Examples, schema: Schema | None) -> Examples: ...


class TensorDataModule(LightningDataModule):
    """Keeps a data set as whole tensors on the device. docs/data.md describes the arguments."""

    init_arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        data = super().__new__(cls)
        data.init_arguments = args, kwargs  # to call `__init__` again with an override such as data.folds=5
        return data

    def __init__(
        self,
        batch_size: int | Literal["auto"] | None = 128,
        split_seed: int = 0,
        val_size: float = 0.15,
        test_size: float = 0.15,
        folds: int | None = None,
        fold: int = 0,
        task: str | None = None,
        standardize: bool = True,
        augment: nn.Module | None = None,
        positive: Any = None,
        train_size: float | None = None,
        label_noise: float = 0.0,
    ) -> None:
        super().__init__()
        self.batch_size, self.augment = batch_size, augment
        self.split_seed, self.val_size, self.test_size = split_seed, val_size, test_size
        self.folds, self.fold, self.train_size, self.label_noise = folds, fold, train_size, label_noise
        self.task, self.positive, self.standardize = task, positive, standardize
        self.device_tensors: dict[Any, DeviceTensors] = {}

        # Set when a trial is built.
        self.seed: int | None = None  # the shuffle seed; None uses the seed of `seed_everything`
        self.inherited_schema: Schema | None = None  # the schema of a saved model, whose preprocessing is reused
        self.stored_split: SavedSplit | None = None  # the split of the run that is resumed or evaluated
        self.source_split: SavedSplit | None = None  # the split of the `init_from` run
        self.split_record: Any = None  # the `SplitRecord` that this run saves

    def load(self) -> Examples:
        """Read the data set. This is called once."""
        raise NotImplementedError(f"{type(self).__name__} must implement load(), which returns Examples.")

    def split(
        self,
        rows: Rows,
        labels: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        val: Rows | None = None,
        test: Rows | None = None,
        keys: np.ndarray | None = None,
    ) -> dict[str, Rows]:
        """Split `rows` into "train", "val" and "test", stratified by `labels`. Each of `groups` stays in one split.

        A specified `val` or `test` is used unchanged. `keys` identify the rows, and determine their shuffled order.
        """
        return draw_splits(rows, self.split_sizes, self.split_seed, labels, groups, keys, val, test)

    @property
    def split_sizes(self) -> SplitSizes:
        return SplitSizes(self.val_size, self.test_size, self.folds, self.fold)

    @cached_property
    def clean_examples(self) -> Examples:
        """The result of `load` with its task and splits resolved, before label noise."""
        examples = resolve_task(self.load(), type(self).__name__, self.task, self.positive, self.inherited_schema)
        examples = self.assign_splits(examples)
        if self.stored_split:  # a stored split is already subsampled
            return examples

        train_rows = subsample_rows(examples.rows["train"], examples.strata, self.train_size, self.split_seed)
        return replace(examples, rows=examples.rows | {"train": train_rows})

    def assign_splits(self, examples: Examples) -> Examples:
        keys = examples.keys
        if keys is None:  # if `load` returns `keys`, it has already grouped the duplicates
            examples = group_duplicate_inputs(examples)

        all_rows = np.arange(len(examples.inputs))
        splits = examples.rows or self.split(all_rows, examples.strata, examples.groups, keys=keys)
        examples = replace(examples, rows={name: np.asarray(splits.get(name, ()), int) for name in SPLITS})

        if self.stored_split:
            examples = self.stored_split.restore_split(examples)
        elif keys is None:
            examples = keep_groups_together(examples)
        if self.source_split:
            examples = self.source_split.prevent_leakage(examples, self.inherited_schema)

        validate_splits(examples.rows)
        return examples

    @cached_property
    def examples(self) -> Examples:
        return add_label_noise(self.clean_examples, self.label_noise, self.split_seed)

    @cached_property
    def schema(self) -> Schema:
        return build_schema(self.examples, self.standardize, self.inherited_schema)

    def train_dataloader(self) -> BatchLoader:
        return self.batches("train")

    def val_dataloader(self) -> BatchLoader:
        return self.batches("val")

    def test_dataloader(self) -> BatchLoader:
        return self.batches("test")

    predict_dataloader = test_dataloader

    def batches(self, split: str, device: torch.device | None = None) -> BatchLoader:
        """Return the loader of `split`. Data that does not fit on `device` stays on the CPU, and is copied by batch."""
        device = device or (self.trainer.strategy.root_device if self.trainer else torch.device("cpu"))
        storage_device = device if self.fits_on_device(device) else torch.device("cpu")
        if storage_device not in self.device_tensors:
            self.device_tensors[storage_device] = DeviceTensors(self.examples, storage_device)
        if split != "train":
            return BatchLoader(self.device_tensors[storage_device], split, device)

        tensors, augment = self.get_training_source(storage_device)
        return TrainingLoader(tensors, device, self.rows_per_batch, augment, self.seed, self.trainer)

    def get_training_source(self, storage_device: torch.device) -> tuple[DeviceTensors, nn.Module | None]:
        """Return the tensors that training batches are gathered from, and the augmentation of each batch."""
        return self.device_tensors[storage_device], self.augment

    def fits_on_device(self, device: torch.device) -> bool:
        if device.type != "cuda":
            return device.type == "cpu"
        return self.examples.inputs.nbytes < torch.cuda.get_device_properties(device).total_memory / 2

    @property
    def rows_per_batch(self) -> int | None:
        """`batch_size`, with "auto" resolved to 3 * sqrt(training row count). None is the full batch."""
        if self.batch_size == "auto":
            return round(3 * math.sqrt(len(self.examples.rows["train"])))
        return self.batch_size

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the inputs, the targets and the splits, which `resume` verifies."""
        examples = self.examples
        inputs = [] if examples.fingerprint else [examples.inputs]
        return compute_digest(examples.fingerprint + digest_targets(examples), *inputs, *examples.rows.values())

    @cached_property
    def targets_fingerprint(self) -> str:
        """A digest of the targets before label noise, so that all noise levels are on one leaderboard."""
        return digest_targets(self.clean_examples)

    @cached_property
    def val_fingerprint(self) -> str:
        rows = self.examples.rows["val"]
        return compute_digest("", rows, self.examples.targets[rows])


def digest_targets(examples: Examples) -> str:
    description = "reconstruction" if examples.is_reconstruction else repr(list(examples.classes))
    weights = [] if examples.weights is None else [examples.weights]
    return compute_digest(description, examples.targets, *weights)


def compute_digest(text: str, *arrays: Any) -> str:
    digest = hashlib.sha256(text.encode())
    for values in arrays:
        digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest()[:16]
