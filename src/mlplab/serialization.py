"""Conversion to the types that `torch.load(weights_only=True)` accepts."""

import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from omegaconf import ListConfig

SCALAR_TYPES = {type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device}


def split_serializable(entries: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the serializable entries, converted, and the names of the other entries."""
    converted, skipped_names = {}, []
    for name, value in entries.items():
        try:
            converted[name] = to_serializable(value)
        except TypeError:
            skipped_names.append(name)
    return converted, skipped_names


def to_serializable(value: Any) -> Any:
    """Convert `value` to built-in types and CPU tensors, or raise TypeError."""
    if type(value) in SCALAR_TYPES:
        return value
    if isinstance(value, torch.Tensor):
        return value.cpu()
    if isinstance(value, Mapping):
        return {to_serializable(key): to_serializable(item) for key, item in value.items()}
    for container, source_type in ((list, list | ListConfig), (tuple, tuple), (set, set)):
        if isinstance(value, source_type):
            return container(map(to_serializable, value))
    if isinstance(value, np.generic):
        return to_serializable(value.item())
    if isinstance(value, np.ndarray):
        return torch.tensor(value.copy())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Enum) and isinstance(value, str | int):
        return value.value
    raise TypeError(f"Cannot store a {type(value).__name__} in a checkpoint.")
