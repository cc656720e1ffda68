"""Read new inputs for a model that was trained on arrays, from an array, a .npy file or a table of numbers."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlplab.errors import DataError, suggest_choice
from mlplab.files import expand_path
from mlplab.readers.chunks import Chunk
from mlplab.schema import Schema

CHUNK_VALUES = 2**18


def read_inputs(source: Any, schema: Schema) -> Iterator[Chunk]:
    """Yield chunks of inputs from `source`, which has shape [rows, ...] or is a single input."""
    if not isinstance(source, str | os.PathLike) and to_array(source).shape == tuple(schema["shape"]):
        source = to_array(source)[None]
    for start, block in read_blocks(source, schema):
        yield create_chunk(start, block, schema)


def read_labeled(source: Any, schema: Schema) -> Iterator[Chunk]:
    """Read (inputs, targets), (inputs, targets, weights), or rows whose last columns are the targets.

    A classification target is a class name or index.
    """
    count, weights = len(schema["targets"]), None
    if isinstance(source, tuple) and len(source) in (2, 3):
        inputs, targets = map(to_array, source[:2])
        if targets.shape[:1] != inputs.shape[:1] or math.prod(targets.shape[1:]) != count:
            expected = "one target" if count == 1 else f"{count} targets"
            raise DataError(f"Expected {expected} for each input, got {list(targets.shape)} for {list(inputs.shape)}.")

        weights = to_weights(source[2], len(inputs)) if len(source) == 3 else None
        targets = targets.reshape(len(inputs), count)
        parts = ((start, block, targets[start : start + len(block)]) for start, block in read_blocks(inputs, schema))
    else:
        parts = ((start, *split_targets(block, schema)) for start, block in read_blocks(source, schema))

    for start, block, labels in parts:
        chunk = create_chunk(start, block, schema)
        if count == 1:
            chunk.targets = encode_target(start, labels[:, 0], schema["classes"])
        else:
            chunk.targets = encode_multiple_targets(labels, schema)
        chunk.weights = None if weights is None else weights[start : start + len(block)]
        yield chunk


def to_array(values: Any) -> np.ndarray:
    try:
        return np.atleast_1d(values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values))
    except ValueError as error:
        raise DataError("The rows differ in length. Every row must have the same number of values.") from error


def read_blocks(source: Any, schema: Schema) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (index of the first row, block of rows)."""
    if isinstance(source, str | os.PathLike):
        if Path(source).suffix != ".npy":
            yield from read_table_blocks(source)
            return
        try:
            source = np.load(expand_path(source), mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise DataError(f"{source} cannot be read as an array of numbers: {error}") from error

    values, size = to_array(source), max(1, CHUNK_VALUES // math.prod(schema["shape"]))
    for start in range(0, len(values), size):
        yield start, values[start : start + size]


def read_table_blocks(path: str | os.PathLike[str]) -> Iterator[tuple[int, np.ndarray]]:
    from mlplab.readers.table.io import open_table

    start = 0
    for batch in open_table(path, {}).batches:
        cells = batch.to_pandas().replace("", None).dropna(how="all").to_numpy(object)
        if len(cells):
            yield start, cells
        start += len(cells)


def split_targets(block: np.ndarray, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    width, count = math.prod(schema["shape"]), len(schema["targets"])
    if block.shape[1:] != (width + count,):
        suffix = "the target" if count == 1 else f"the {count} targets"
        raise DataError(f"Labeled rows need {width} values and then {suffix}, got {list(block.shape[1:])} values.")
    return block[:, :width], block[:, width:]


def create_chunk(start: int, block: np.ndarray, schema: Schema) -> Chunk:
    shape = schema["shape"]
    is_flat = block.ndim <= 2 and block[0:1].size == math.prod(shape)
    if not is_flat and list(block.shape[1:]) != shape:
        raise DataError(f"This model takes inputs of shape {shape}, one for each row, got {list(block.shape[1:])}.")

    values = to_numbers(start, block, np.float32)
    if schema["reading"].get("pixels") and block.dtype.kind != "f":
        values /= 255  # the uint8 training inputs were scaled to [0, 1] too
    return Chunk(range(start, start + len(block)), torch.from_numpy(values).reshape(-1, *shape))


def to_numbers(start: int, block: np.ndarray, dtype: type) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            values: np.ndarray = np.array(block, dtype)
    except (TypeError, ValueError) as error:
        raise DataError(f"This model takes numbers only: {error}.") from error

    is_finite = np.isfinite(values).reshape(len(values), -1).all(1)
    if not is_finite.all():
        raise DataError(
            f"Row {start + is_finite.argmin()} (from 0) has a missing or infinite value. Impute or remove it."
        )
    return values


def encode_target(start: int, labels: np.ndarray, classes: list[str]) -> torch.Tensor:
    """Return numbers, or indices into `classes`. An index is accepted as a label unless a class name is an integer."""
    if not classes:
        return torch.from_numpy(to_numbers(start, labels, np.float64))

    indices = {} if any(map(str.isdigit, classes)) else {str(index): index for index in range(len(classes))}
    indices |= {name: index for index, name in enumerate(classes)}
    labels = labels.astype(int) if labels.dtype == bool and "True" not in indices else labels

    distinct, inverse = np.unique(labels.astype(str), return_inverse=True)
    names = [name if name in indices else name.strip().removesuffix(".0") for name in distinct.tolist()]
    for name in names:
        if name not in indices:
            raise DataError(f"The model has no class {name!r}. {suggest_choice(name, classes)}")
    return torch.tensor([indices[name] for name in names])[inverse]


def encode_multiple_targets(labels: np.ndarray, schema: Schema) -> torch.Tensor:
    """Encode `labels` as float64 [rows, targets], with NaN for a missing value."""
    import pandas as pd

    values = torch.full(labels.shape, torch.nan, dtype=torch.float64)
    for index, target in enumerate(schema["targets"]):
        if len(rows := np.flatnonzero(~pd.isna(labels[:, index]))):
            values[rows.tolist(), index] = encode_target(0, labels[rows, index], target["classes"]).double()
    return values


def to_weights(source: Any, row_count: int) -> torch.Tensor:
    weights = to_numbers(0, to_array(source), np.float64)
    if weights.shape != (row_count,) or (weights < 0).any():
        raise DataError("Row weights must be one non-negative number for each row.")
    return torch.from_numpy(weights)
