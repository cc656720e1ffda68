"""The summary and the warnings that are printed before training. Nothing here changes the data."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from mlplab.readers.table.columns import MAX_SMALL_LEVELS, InputColumns, TargetColumn, count_distinct, is_distinct
from mlplab.readers.table.encoding import Column
from mlplab.readers.table.parsing import ParsingOptions
from mlplab.readers.table.values import MISSING_MARKERS, format_list, is_integral, is_number

SAMPLE_SIZE = 10_000
OUTLIER_FACTOR = 10
MAX_UNEXPLAINED_VARIANCE = 0.03  # the fraction below which one input nearly determines the target
GROUP_NAME = re.compile(
    r"(^|[\W_])(?i:id|patient|subject|participant|person|user|customer|speaker|session|device)([\W_]?(?i:id|no|nr))?$"
    r"|[a-z](Id|ID)$"
)


def describe_targets(targets: Sequence[TargetColumn]) -> str:
    first = targets[0]
    if len(targets) > 1:
        names = format_list([repr(target.name) for target in targets], 10)
        return f"The targets {names} are {'binary labels' if first.classes else 'numbers'}."
    task = f"{len(first.classes):,} classes ({format_list(first.classes, 10)})" if first.classes else "a regression"
    return f"The target {first.name!r} is {task}."


def describe_columns(columns: Sequence[Column], inputs: InputColumns, options: ParsingOptions) -> list[str]:
    """Return summary lines that list `columns` by kind and `inputs.dropped` by reason."""
    groups = defaultdict(list)
    for column in columns:
        name, kind = column["name"], column["kind"]
        detail = f"{len(column['levels']):,}" if kind == "category" else options.units.get(name)
        if options.separators.get(name) == "," and options.delimiter != ";":  # 1,2 may be a list of choices
            kind = "number with a decimal comma"
        groups[kind].append(f"{format_name(name)} ({detail})" if detail else format_name(name))
    for name, reason in inputs.dropped.items():
        groups[f"dropped {reason}"].append(format_name(name))

    lines = [f"  {title}: {format_list(names)}" for title, names in groups.items()]
    return [textwrap.fill(line, 116, subsequent_indent="    ", break_on_hyphens=False) for line in lines]


def format_name(name: str) -> str:
    return f"column {name}" if name.isdigit() else name


def check_target(target: TargetColumn, row_numbers: np.ndarray) -> list[str]:
    """Return a warning if a class of `target` is a missing-value marker, or if its values have outliers."""
    if markers := [label for label in target.classes if label in MISSING_MARKERS]:
        return [f"{markers[0]!r} is one of the classes. If it is a missing value, list it in data.missing."]

    distances = np.abs(target.values - np.nanmedian(target.values))
    limit = OUTLIER_FACTOR * np.nanpercentile(distances, 99, method="lower")
    if target.classes or not limit or not len(outliers := np.flatnonzero(distances > limit)):
        return []

    outliers = outliers[np.argsort(-distances[outliers])]
    examples = format_list([f"{target.values[index]:,.12g} in row {row_numbers[index]}" for index in outliers], 5)
    return [
        f"Warning: the target {target.name!r} has outliers, which are kept: {examples}. If they are errors, correct"
        " them or list them in data.missing."
    ]


def suggest_task(target: TargetColumn) -> list[str]:
    """Return a message that suggests the other task if `target` has integers, which may be classes or quantities."""
    if len(target.classes) > 2 and all(map(is_number, target.classes)):
        return ["To predict it as a quantity instead, set data.task=regression."]
    if target.classes or not is_integral(target.values):
        return []

    levels = np.unique(target.values)
    if len(levels) == np.ptp(levels) + 1 and 5 * len(levels) <= len(target.values):
        return [f"If its {len(levels):,} consecutive integers are classes, set data.task=multiclass."]
    return []


def check_ids(columns: InputColumns, is_random_split: bool) -> list[str]:
    """Return warnings for id columns with repeated values, and for categories that are unique in nearly every row."""
    messages = []
    for name, kind in columns.kinds.items():
        values = columns.values[name]
        if kind == "category" and is_distinct(values):
            messages.append(f"{name!r} has a different label in nearly every row. Check its format, or drop it.")
        if kind not in ("category", "number") or not GROUP_NAME.search(name) or is_distinct(values):
            continue
        if is_random_split and count_distinct(values) > MAX_SMALL_LEVELS:
            messages.append(f"{name!r} repeats. To evaluate on unseen groups, set data.split_by_group={name}.")
        if kind == "number":
            messages.append(f"{name!r} is read as a quantity. If it is a label, set data.columns={{{name}:category}}.")
    return messages


def check_leakage(target: TargetColumn, inputs: InputColumns, keys: np.ndarray) -> list[str]:
    """Return a warning if sorting the rows by one input gives adjacent rows nearly equal `target` values."""
    rows = np.unique(keys, return_index=True)[1]  # without duplicates, and in a random order
    rows = rows[~np.isnan(target.values[rows])][:SAMPLE_SIZE]
    if len(rows) < 50 or len(inputs.values) < 2:
        return []

    names, targets = [], target.values[rows]
    for name, values in inputs.values.items():
        numbers = values.codes if isinstance(values, pd.Categorical) else values
        if numbers.ndim == 1 and inputs.kinds[name] != "text":
            differences = np.diff(targets[np.argsort(numbers[rows], kind="stable")])
            if (differences**2).mean() / 2 < MAX_UNEXPLAINED_VARIANCE * targets.var():
                names.append(repr(name))

    message = f"Possible target leakage: {format_list(names, 5)} alone nearly determines {target.name!r}."
    return [f"{message} Unless it is known before the target, add it to data.drop."] if names else []
