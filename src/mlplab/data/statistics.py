"""The schema of a data set, with the statistics of its training rows."""

import numpy as np
import torch
from torch import Tensor

from mlplab.data.examples import Examples
from mlplab.data.loader import to_float
from mlplab.data.targets import TargetValues, find_positive_class, list_targets
from mlplab.errors import DataError
from mlplab.schema import Schema, Target, get_output_signature, normalize_json

MAX_SAMPLED_VALUES = 2**22  # for the mean and standard deviation of the inputs
MIN_LOG_SKEWNESS = 1  # a target that is more skewed is log-transformed
CEILING_FACTOR = 10  # its predictions are limited to this multiple of the training maximum


def build_schema(examples: Examples, standardize: bool = True, inherited: Schema | None = None) -> Schema:
    """Describe a result of `resolve_task`. The scaling of a saved model's `inherited` schema is reused."""
    inputs = examples.inputs
    if inputs.is_floating_point() and not (inputs.sum().isfinite() or inputs.isfinite().all()):
        raise DataError("The inputs contain NaN or infinity. Impute or remove those values.")

    mean, std = [0.0], [1.0]
    if standardize and examples.kind != "table":  # the table reader scales its columns
        mean, std = compute_input_statistics(inputs, examples.rows["train"])

    targets = [describe_target(examples, target) for target in list_targets(examples)]
    has_pixels = inputs.dtype == torch.uint8 and (examples.kind == "array" or not targets)
    reading = normalize_json(examples.reading | ({"pixels": True} if has_pixels else {}))
    schema = Schema(
        kind=examples.kind,
        task=str(examples.task),
        shape=list(inputs.shape[1:]),
        input_mean=mean,
        input_std=std,
        targets=targets,
        classes=targets[0]["classes"] if len(targets) == 1 else [],
        weighted=examples.weights is not None,
        reading=reading,
    )
    if inherited and inherited["shape"] == schema["shape"]:
        copy_scaling(inherited, schema)
    return schema


def compute_input_statistics(inputs: Tensor, rows: np.ndarray) -> tuple[list[float], list[float]]:
    """Return the mean and standard deviation of each channel or feature. A constant one gets a deviation of 1."""
    sample = to_float(inputs[rows[:: max(1, len(rows) * inputs[0].numel() // MAX_SAMPLED_VALUES)]]).numpy()
    axes = (0, *range(2, sample.ndim))
    mean, std = sample.mean(axes, dtype=float), sample.std(axes, dtype=float)
    return mean.tolist(), np.where(std > 1e-7 * abs(mean), std, 1).tolist()


def describe_target(examples: Examples, column: TargetValues) -> Target:
    rows = examples.rows["train"]
    rows = rows[~np.isnan(column.values.numpy()[rows])]
    values = column.values.numpy()[rows]
    weights = None if examples.weights is None else examples.weights.numpy()[rows]
    if not len(rows) or (weights is not None and not weights.any()):
        raise DataError(f"The target {column.name!r} is missing, or has weight 0, in every training row. Remove it.")

    positive = find_positive_class(column, examples.positive)
    target = Target(name=column.name, classes=column.classes, counts=[], positive=positive, mean=0.0, std=1.0)
    if column.classes:
        counts: np.ndarray = np.bincount(values.astype(int), weights, minlength=len(column.classes))
        target["counts"] = counts.tolist()
        return target

    target["mean"] = float(np.average(values, weights=weights))
    target["std"] = float(np.sqrt(np.average((values - target["mean"]) ** 2, weights=weights))) or 1.0
    if values.min() >= 0:
        target["floor"] = 0.0
    if examples.kind == "table" and examples.task == "regression" and is_skewed(values, weights, target):
        target["ceiling"] = CEILING_FACTOR * float(values.max())
    return target


def is_skewed(values: np.ndarray, weights: np.ndarray | None, target: Target) -> bool:
    """Return whether `values` are like prices or counts: non-negative, widely dispersed and right-skewed."""
    skewness = np.average(((values - target["mean"]) / target["std"]) ** 3, weights=weights)
    return bool(values.min() >= 0 and target["std"] > target["mean"] / 4 and skewness > MIN_LOG_SKEWNESS)


def copy_scaling(source: Schema, destination: Schema) -> None:
    destination["input_mean"], destination["input_std"] = source["input_mean"], source["input_std"]
    if get_output_signature(source) == get_output_signature(destination):
        for source_target, target in zip(source["targets"], destination["targets"]):
            target["mean"], target["std"] = source_target["mean"], source_target["std"]
            target.pop("ceiling", None)
            if "ceiling" in source_target:
                target["ceiling"] = source_target["ceiling"]
