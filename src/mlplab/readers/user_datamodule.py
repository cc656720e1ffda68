"""Support for a DataModule instance that is passed from Python: config overrides, and schema inference."""

import copy
import inspect
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor

from mlplab.data.datamodule import TensorDataModule
from mlplab.data.examples import Examples
from mlplab.data.statistics import build_schema
from mlplab.data.targets import resolve_task
from mlplab.errors import ConfigError, DataError, suggest_choice
from mlplab.schema import Schema

INTERNAL_ATTRIBUTES = (
    "device_tensors",
    "inherited_schema",
    "init_arguments",
    "row_indices",
    "source_split",
    "split_record",
    "stored_split",
)


def copy_with_overrides(data: LightningDataModule, overrides: dict[str, Any], parameters: Collection[str]) -> Any:
    """Return a copy of `data` with `overrides` applied and nothing cached. `parameters` are those of its `__init__`."""
    if not hasattr(data, "trainer"):
        raise ConfigError(f"{type(data).__name__} must be a LightningDataModule that calls super().__init__().")

    valid_names = {*parameters, *data.hparams, *(name for name in dir(data) if is_overridable(data, name))}
    for name in overrides:
        if name not in valid_names:
            raise ConfigError(f"There is no setting data.{name}. {suggest_choice(name, sorted(valid_names))}")

    init_overrides = {name: value for name, value in overrides.items() if name in parameters}
    if init_overrides and (arguments := get_init_arguments(data)) is not None:
        data = reconstruct_datamodule(data, arguments | init_overrides, set(parameters) - init_overrides.keys())
        overrides = {name: value for name, value in overrides.items() if name not in init_overrides}
    else:
        data = copy.copy(data)
    for name, value in overrides.items():
        set_parameter(data, name, value)

    data.trainer = None
    if isinstance(data, TensorDataModule):
        clear_caches(data)
    return data


def is_overridable(data: LightningDataModule, name: str) -> bool:
    """Return whether `name` is a writable public attribute that is not internal to Lightning or mlplab."""
    if name.startswith("_") or name in INTERNAL_ATTRIBUTES or hasattr(LightningDataModule(), name):
        return False

    class_attribute = getattr(type(data), name, None)
    if isinstance(class_attribute, property):
        return class_attribute.fset is not None
    return not (inspect.isfunction(class_attribute) or isinstance(class_attribute, cached_property))


def clear_caches(data: TensorDataModule) -> None:
    """Remove the cached properties and tensors, because the source files or DataFrame may have changed."""
    for name in list(vars(data)):
        if isinstance(getattr(type(data), name, None), cached_property):
            del vars(data)[name]
    data.device_tensors = {}


def set_parameter(data: LightningDataModule, name: str, value: Any) -> None:
    """Set the attribute and the `hparams` entry. `hparams` is copied first, because shallow copies share it."""
    if name in (hparams := data.hparams):
        new_hparams = copy.copy(hparams)
        new_hparams[name] = value
        vars(data).update({key: new_hparams for key, attribute in vars(data).items() if attribute is hparams})
    if not isinstance(getattr(type(data), name, None), property) or name not in hparams:
        setattr(data, name, value)


def get_init_arguments(data: LightningDataModule) -> dict[str, Any] | None:
    """Return the keyword arguments that construct `data`, or None if they cannot be determined."""
    parameters = inspect.signature(type(data).__init__).parameters
    names = [name for name, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][1:]
    if isinstance(data, TensorDataModule):
        args, kwargs = data.init_arguments
        return dict(zip(names, args)) | kwargs if len(args) <= len(names) else None

    attributes = vars(data) | dict(data.hparams)
    arguments = {name: attributes[name] for name in parameters if name in attributes}
    return arguments if attributes.keys() >= set(names) else None


def reconstruct_datamodule(data: Any, arguments: dict[str, Any], unchanged_names: Collection[str]) -> Any:
    """Call `__init__` with `arguments`, and copy the attributes in `unchanged_names` and any that it does not set."""
    new_data = type(data)(**arguments)
    for name, value in vars(data).items():
        if name in unchanged_names or name not in vars(new_data):
            vars(new_data)[name] = value
    return new_data


def infer_schema(data: LightningDataModule) -> Schema | None:
    """Return the schema of (inputs, targets) batches without standardization, or None for any other batches."""
    target_batches: list[Tensor] = []
    for batch in data.train_dataloader():
        if not is_input_target_pair(batch):
            return None
        if target_batches and batch[1].shape[1:] != target_batches[0].shape[1:]:  # as with sequences
            return None
        target_batches.append(batch[1].cpu())
    if not target_batches:
        raise DataError(f"{type(data).__name__}.train_dataloader() yields no batches.")

    targets = torch.cat(target_batches)
    inputs = batch[0][:1].expand(len(targets), *batch[0].shape[1:])  # only the shape is used
    has_class_indices = targets[0].numel() == 1 and not targets.is_floating_point()
    classes = range(max(0, int(targets.max())) + 1) if has_class_indices else ()  # labels are used as indices
    examples = Examples(inputs, targets, classes, {"train": np.arange(len(targets))})
    try:
        return build_schema(resolve_task(examples, type(data).__name__), standardize=False)
    except (DataError, ValueError):  # such as -1 for an unlabeled row, which a custom module may accept
        return None


def is_input_target_pair(batch: Any) -> bool:
    if not isinstance(batch, list | tuple) or len(batch) != 2 or not all(isinstance(part, Tensor) for part in batch):
        return False
    inputs, targets = batch
    return inputs.ndim > 1 and targets.ndim in (1, 2) and len(targets) == len(inputs)
