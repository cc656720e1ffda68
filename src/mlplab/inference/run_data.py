"""Rebuild a run's DataModule, and read a validation or test split as whole tensors."""

import copy
import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor

from mlplab.config.build import build_data, build_stored_data, has_data_changed
from mlplab.config.instantiate import resolve_target
from mlplab.config.python_arguments import requires_python_arguments
from mlplab.data.datamodule import TensorDataModule
from mlplab.data.loader import cast_targets, to_float
from mlplab.errors import ConfigError, RunError
from mlplab.runs.checkpoints import Checkpoint, read_run_checkpoint
from mlplab.runs.run import Run
from mlplab.seeding import preserve_rng_state, seed_setup_hook

CPU = torch.device("cpu")
MAX_LOADER_VALUES = 2**26  # input values kept from a DataLoader, whose split may not fit in memory


def restore_data(
    run: Run, data: LightningDataModule | None = None, checkpoint: Checkpoint | None = None
) -> LightningDataModule:
    """Return the run's DataModule with its stored split, built from its config or from `data`.

    `checkpoint` is required for an ensemble member, which has no run directory.
    """
    section = run.config["data"]
    try:
        is_buildable = not requires_python_arguments(section) and bool(resolve_target("data", section["_target_"]))
    except ConfigError:
        is_buildable = False
    if data is None and not is_buildable:
        raise RunError(
            f"Cannot build {section['_target_']}, the DataModule of {run.dir}. Specify labeled data, or pass the"
            " DataModule: mlplab.load(DIR).evaluate(data)."
        )

    create_data = partial(build_data, section if data is None or not is_buildable else {}, data)
    with preserve_rng_state():
        restored = create_data()
        if not isinstance(restored, TensorDataModule):
            return restored
        restored = build_stored_data(run, checkpoint or read_run_checkpoint(run), create_data)
        if has_data_changed(restored, run):
            raise RunError(
                f"The data has changed since {run.dir} was trained, so its test split could contain training"
                " examples. Restore the data, or specify labeled data: mlplab evaluate DIR DATA."
            )
    return restored


def setup_datamodule(data: Any, stage: str) -> Any:
    """Return a copy of `data` after `setup(stage)`, seeded as in training. A TensorDataModule needs no setup."""
    if isinstance(data, TensorDataModule):
        return data

    data = copy.copy(data)
    seed_setup_hook(data)
    with preserve_rng_state():
        data.prepare_data()
    data.setup(stage)
    return data


@dataclass
class SplitTensors:
    rows: Tensor  # row indices in the data set
    inputs: Tensor  # in their stored dtype
    targets: Tensor
    weights: Tensor  # not normalized; all 1 for unweighted data

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> "SplitTensors":
        return SplitTensors(self.rows[index], self.inputs[index], self.targets[index], self.weights[index])

    def select_rows(self, rows: Tensor) -> "SplitTensors":
        return self[torch.isin(self.rows, rows)]


def load_split(data: Any, name: str, max_rows: int | None = None, device: torch.device = CPU) -> SplitTensors:
    """Return the "val" or "test" split, evenly subsampled to `max_rows`."""
    if not isinstance(data, TensorDataModule):
        split = read_dataloader(data, name, MAX_LOADER_VALUES if max_rows else math.inf)
        split = split[subsample_evenly(len(split), max_rows)]
        return SplitTensors(split.rows, split.inputs.to(device), split.targets.to(device), split.weights.to(device))

    loader = data.batches(name, device)
    rows = loader.rows[subsample_evenly(len(loader.rows), max_rows)]
    inputs = loader.inputs.index_select(0, rows).to(device)
    targets = to_float(inputs) if loader.targets is None else loader.targets.index_select(0, rows).to(device)
    weights = torch.ones(len(rows)) if data.examples.weights is None else data.examples.weights[rows.cpu()].float()
    return SplitTensors(rows, inputs, targets, weights.to(device))


def read_dataloader(data: Any, name: str, max_values: float) -> SplitTensors:
    """Concatenate a DataLoader's batches. Every second row is dropped whenever the inputs exceed `max_values`."""
    loader_name = f"{type(data).__name__}.{name}_dataloader()"
    parts: list[SplitTensors] = []
    row_count, value_count, stride = 0, 0, 1
    with preserve_rng_state():
        for batch in getattr(data, f"{name}_dataloader")():
            if not (isinstance(batch, list | tuple) and torch.is_tensor(batch[0])):
                raise RunError(f"{loader_name} must yield (inputs, targets) batches.")
            targets = cast_targets(batch[1].cpu())
            if targets.ndim > 1:
                targets = targets.squeeze(-1)

            rows = torch.arange(row_count, row_count + len(targets))
            parts.append(SplitTensors(rows, batch[0].cpu(), targets, torch.ones(len(rows)))[rows % stride == 0])
            row_count += len(rows)
            value_count += parts[-1].inputs.numel()
            if value_count > max_values:
                stride, value_count = 2 * stride, value_count // 2
                parts = [part[part.rows % stride == 0] for part in parts]
    if not parts:
        raise RunError(f"{loader_name} yields no batches.")
    return SplitTensors(**{field: torch.cat([getattr(part, field) for part in parts]) for field in vars(parts[0])})


def subsample_evenly(count: int, max_count: int | None) -> Any:
    """Return an index that selects at most `max_count` evenly spaced items out of `count`."""
    return slice(None) if max_count is None or count <= max_count else torch.arange(max_count) * count // max_count


def intersect_rows(row_sets: list[Tensor]) -> Tensor:
    """Return the row indices that are in all `row_sets`, in the order of the first."""
    return reduce(lambda common, rows: common[torch.isin(common, rows)], row_sets)


def is_split_by_time(data: Any) -> bool:
    return getattr(data, "split_by_time", None) is not None
