"""Validation of the targets that `load` returns, inference of their task, and label noise."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlplab.data.examples import Examples
from mlplab.errors import ConfigError, DataError, suggest_choice, validate_choice
from mlplab.schema import NUMERIC_TASKS, TASK_NAMES, Schema
from mlplab.seeding import derive_seed

MAX_SPARSE_CLASSES = 10  # more distinct integers than this, with gaps between them, may be a quantity
BOOLEAN_LABELS = ({"yes", "true", "1", "1.0", "positive"}, {"no", "false", "0", "0.0", "negative"})


class TargetValues(NamedTuple):
    name: str
    classes: list[str]  # empty for a numeric target
    values: Tensor


def resolve_task(
    examples: Examples, class_name: str, task: str | None = None, positive: Any = None, saved: Schema | None = None
) -> Examples:
    """Return a copy of `examples` with tensors, a task, class names and target names.

    `class_name` names the DataModule in errors. `saved` is the schema of a model that is trained further.
    """
    positive = examples.positive if positive is None else positive
    examples = replace(convert_to_tensors(examples, class_name), task=task or examples.task, positive=positive)
    validate_choice("data.task", examples.task, (None, *TASK_NAMES))

    if examples.is_reconstruction:
        examples = resolve_reconstruction(examples)
    elif examples.targets is None:
        raise DataError(f"{class_name}.load returned no targets. Add them, or set data.task=reconstruction.")
    elif examples.targets.ndim == 1:
        examples = resolve_single_target(examples, saved["classes"] if saved else [])
    else:
        examples = resolve_multiple_targets(examples)

    validate_positive(examples)
    return replace(examples, notes=[*examples.notes, *describe_positive_classes(examples)])


def convert_to_tensors(examples: Examples, class_name: str) -> Examples:
    names = [str(name) for name in list(examples.target_names) or getattr(examples.targets, "columns", [])]
    try:
        inputs, targets, weights = map(to_tensor, (examples.inputs, examples.targets, examples.weights))
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        message = f"{class_name}.load must return Examples of numbers, with any class names in `classes`: {error}"
        raise DataError(message) from error

    shape = list(inputs.shape[:1] if targets is None else targets.shape)
    if inputs.ndim < 2 or len(shape) not in (1, 2) or shape[0] != len(inputs) or 0 in shape:
        raise DataError(
            f"{class_name}.load must return inputs of shape [rows, ...] and targets of shape [rows] or"
            f" [rows, targets], got {list(inputs.shape)} and {shape}."
        )
    if shape[1:] == [1]:
        targets = targets[:, 0]

    if weights is not None:
        weights = weights.double()
        if weights.shape != inputs.shape[:1] or not (weights.isfinite() & (weights >= 0)).all() or not weights.any():
            raise DataError("Row weights must be one finite, non-negative number for each row, and not all 0.")
    return replace(examples, inputs=inputs, targets=targets, weights=weights, target_names=names)


def to_tensor(values: Any) -> Any:
    if hasattr(values, "to_numpy"):  # a Series, or a DataFrame whose columns may differ in dtype
        array = values.to_numpy()
        values = (values.astype(float).to_numpy() if array.dtype == object else array).copy()
    return None if values is None else torch.as_tensor(values)


def resolve_reconstruction(examples: Examples) -> Examples:
    """Keep any classes, so that the split equals that of a classifier on the same data."""
    targets = torch.zeros(len(examples.inputs)) if examples.targets is None else examples.targets
    classes = examples.classes
    if targets.ndim == 1:
        is_unnamed = not len(classes) and not targets.is_floating_point()
        classes = [str(name) for name in (range(int(targets.max()) + 1) if is_unnamed else classes)]
    return replace(examples, targets=targets, classes=classes, target_names=[])


def resolve_single_target(examples: Examples, saved_classes: list[str]) -> Examples:
    """Floats are a regression target, unless `task` or `classes` is specified."""
    targets, task, messages = examples.targets, examples.task, list(examples.notes)
    if not targets.isfinite().all():
        raise DataError("The targets contain NaN or infinity. Remove those rows.")

    is_numeric = task in NUMERIC_TASKS if task else targets.is_floating_point() and not len(examples.classes)
    if is_numeric:
        targets, classes = targets.double(), list[str]()
    else:
        if not task and not len(examples.classes):
            messages += suggest_regression(targets)
        targets, classes = encode_classes(targets, [str(name) for name in examples.classes], saved_classes)

    task = task or {0: "regression", 2: "binary"}.get(len(classes), "multiclass")
    task = {"multilabel": "binary", "multiregression": "regression"}.get(task, task)
    if task != "regression" and (len(classes) < 2 or (task == "binary" and len(classes) > 2)):
        raise DataError(f"A {task} task cannot have {len(classes)} classes. Check the targets, or set data.task.")

    names = list(examples.target_names[:1]) or [str(examples.reading.get("target", ""))]
    return replace(examples, task=task, classes=classes, targets=targets, target_names=names, notes=messages)


def encode_classes(labels: Tensor, classes: list[str], saved_classes: list[str]) -> tuple[Tensor, list[str]]:
    """Return the class indices and the class names. Without `classes`, labels that start at 0 are indices already."""
    if labels.is_floating_point() and len(fractions := labels[labels % 1 != 0]):
        raise DataError(
            f"Class targets must be integers, got {fractions[0]:g}. Round soft labels, or set data.task=regression."
        )

    labels = labels.long()
    if classes and not 0 <= labels.min() <= labels.max() < len(classes):
        raise DataError(f"Targets must be class indices from 0 to {len(classes) - 1}, one for each name in `classes`.")
    if classes or labels.min() == 0:
        return labels, classes or [str(index) for index in range(int(labels.max()) + 1)]

    distinct, inverse = labels.unique(return_inverse=True)
    names = [str(label) for label in distinct.tolist()]
    saved_indices = {name: index for index, name in enumerate(saved_classes)}
    if saved_indices.keys() >= set(names):
        return torch.tensor([saved_indices[name] for name in names])[inverse], saved_classes
    return inverse, names


def suggest_regression(labels: Tensor) -> list[str]:
    """Return a message if `labels` have many values that are not consecutive from 0 or 1."""
    count, low, high = len(labels.unique()), int(labels.min()), int(labels.max())
    if count <= MAX_SPARSE_CLASSES or (low in (0, 1) and count == high - low + 1):
        return []
    return [f"The targets, from {low:,} to {high:,}, are read as classes. For a quantity, set data.task=regression."]


def resolve_multiple_targets(examples: Examples) -> Examples:
    """The task is multilabel if every column has only 0 and 1, and otherwise multiregression."""
    targets, count = examples.targets.double(), examples.targets.shape[1]
    names = list(examples.target_names) or [str(column) for column in range(count)]
    if len(set(names)) != count or len(names) != count:
        raise DataError(f"{count} targets need {count} different names, got {names}.")
    for name, column in zip(names, targets.T):
        if column.isinf().any() or column.isnan().all():
            raise DataError(f"The target {name!r} contains infinity, or is missing in every row. Correct or remove it.")

    is_binary = ((targets == 0) | (targets == 1) | targets.isnan()).all(0).tolist()
    is_numeric = examples.task in NUMERIC_TASKS if examples.task else not (len(examples.classes) or all(is_binary))
    if is_numeric:
        return replace(examples, task="multiregression", classes=[], targets=targets, target_names=names)
    if not all(is_binary):
        raise DataError(
            f"The target {names[is_binary.index(False)]!r} has values other than 0 and 1. Multiple targets must be"
            " all binary labels, or all numbers (data.task=regression)."
        )

    pairs = list(examples.classes) or ["0", "1"]
    if np.ndim(pairs[0]) == 0:
        pairs = [pairs] * count
    if len(pairs) != count or any(len(pair) != 2 for pair in pairs):
        raise DataError("For multiple labels, `classes` must be one pair such as ['no', 'yes'], or a pair for each.")
    classes = [[str(name) for name in pair] for pair in pairs]
    return replace(examples, task="multilabel", classes=classes, targets=targets, target_names=names)


def list_targets(examples: Examples) -> list[TargetValues]:
    """Return the target columns of a result of `resolve_task`."""
    if examples.targets.ndim == 1:
        return [TargetValues(name, list(examples.classes), examples.targets) for name in examples.target_names]
    classes = examples.classes or [[]] * len(examples.target_names)
    return list(map(TargetValues, examples.target_names, classes, examples.targets.T))


def find_positive_class(target: TargetValues, positive: Any) -> int:
    """Return the index of `positive`, or else of yes, true or 1, or else of the minority class."""
    if len(target.classes) != 2:
        return 1

    for label in (positive.get(target.name) if isinstance(positive, Mapping) else positive, "yes"):
        if (index := find_class_index(label, target.classes)) is not None:
            return index
    return 0 if (target.values == 0).sum() < (target.values == 1).sum() else 1


def find_class_index(label: Any, classes: list[str]) -> int | None:
    """Also match synonyms, because YAML parses yes as True and 1.0 as a float."""
    if label is None:
        return None
    if str(label) in classes:
        return classes.index(str(label))

    word = str(label).casefold()
    synonyms = next((words for words in BOOLEAN_LABELS if word in words), {word, word.removesuffix(".0")})
    return next((index for index, name in enumerate(classes) if name.casefold() in synonyms), None)


def get_positive_labels(examples: Examples) -> dict[str, str]:
    """Return the name of the positive class of each binary target."""
    targets = [target for target in list_targets(examples) if len(target.classes) == 2]
    return {target.name: target.classes[find_positive_class(target, examples.positive)] for target in targets}


def validate_positive(examples: Examples) -> None:
    positive = examples.positive
    if positive is None:
        return

    targets = [target for target in list_targets(examples) if len(target.classes) == 2]
    for name, label in positive.items() if isinstance(positive, Mapping) else [(None, positive)]:
        pairs = [target.classes for target in targets if name is None or target.name == str(name)]
        if not pairs:
            raise ConfigError(f"data.positive={positive} requires a two-class target, but matches none.")
        if all(find_class_index(label, pair) is None for pair in pairs):
            raise ConfigError(f"data.positive cannot be {label!r}. {suggest_choice(label, pairs[0])}")


def describe_positive_classes(examples: Examples) -> list[str]:
    positive_labels = get_positive_labels(examples)
    labels = [repr(label) for label in dict.fromkeys(positive_labels.values())]
    if len(labels) > 1:
        labels = [f"{label!r} for {name}" for name, label in positive_labels.items()]

    listing = ", ".join(labels[:10]) + ", ..." * (len(labels) > 10)
    return [f"The positive class for F1 is {listing} (data.positive)."] if labels else []


def add_label_noise(examples: Examples, probability: Any, seed: int) -> Examples:
    """Resample each training target with `probability`: a class uniformly, and a number from the training targets."""
    is_number = isinstance(probability, Real) and not isinstance(probability, bool)
    if probability is not None and not (is_number and 0 <= probability <= 1):
        raise ConfigError(f"data.label_noise must be a number from 0 to 1, got {probability!r}.")
    if not probability:
        return examples
    if examples.is_reconstruction:
        raise ConfigError("data.label_noise needs labels, but data.task=reconstruction has none.")

    train_rows = np.setdiff1d(examples.rows["train"], np.concatenate([examples.rows["val"], examples.rows["test"]]))
    columns = []
    for target in list_targets(examples):
        values = target.values.numpy().copy()
        rows = train_rows[~np.isnan(values[train_rows])]
        choices = np.arange(len(target.classes)) if target.classes else values[rows]

        # Every row gets its own draws, so that its noisy class is the same at every `train_size`.
        generator = np.random.default_rng(derive_seed("label_noise", seed, target.name))
        row_draws, choice_draws = generator.random((2, len(values)))
        noisy_rows = rows[row_draws[rows] < probability]
        values[noisy_rows] = choices[(choice_draws[noisy_rows] * len(choices)).astype(int)]
        columns.append(values)

    targets = torch.from_numpy(np.stack(columns, 1)).reshape(examples.targets.shape)
    return replace(examples, targets=targets, positive=get_positive_labels(examples))  # noise must not change it
