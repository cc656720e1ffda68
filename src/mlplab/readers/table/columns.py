"""The role and kind of each column: the inputs, the ids, the targets and the weights."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlplab.errors import ConfigError, DataError, suggest_choice
from mlplab.readers.table.io import match_columns
from mlplab.readers.table.parsing import ParsingOptions, Values, count_levels, fold_label, match_labels
from mlplab.readers.table.rows import NO_TARGET, LoadedTable
from mlplab.readers.table.values import (
    BOUND,
    DATE,
    MAX_UNIT_LABELS,
    MISSING_MARKERS,
    NUMBER,
    VECTOR,
    Cells,
    find_unit,
    format_list,
    is_duration,
    is_integral,
    is_list,
    is_number,
    is_text,
    mask_markers,
    match_pattern,
    parse_dates,
    parse_vectors,
    sample_cells,
    strip_symbols,
    strip_unit,
)

KINDS = ("number", "category", "date", "text", "vector")
MAX_SMALL_LEVELS = 20
MAX_MIXED_LEVELS = 32  # up to this many distinct numbers and words, as in 1, ..., 22, X, Y, are labels
MAX_LABEL_LEVELS = 100  # numbers with more distinct values are never read as labels
MIN_DISTINCT_FRACTION = 0.9
CJK = "\u3040-\u30ff\u3400-\u9fff"  # written without spaces, so each character counts as a word
ID_NAME = re.compile(r"(^|[\W_])(?i:id|uuid|guid)$|^(?i:id)[\W_]|[a-z](Id|ID)$|^(?i:user|item|movie|post)(?i:id)$")
ROW_NUMBER_NAME = re.compile(r"(?i)idx|index(_[xy])?|level_\d+|#|(?-i:[Nn][or])\.?|(row|serial)[\W_]?(n[a-z.]*)?")
INDEX_NAME = re.compile(  # the names under which pandas, R and Spark save an index
    r"(?i)(unnamed: ?0|_*index_level_\d+_*|\.\.\.1|_c0)([._]\d+|_[xy]| \(\d+\))*"
)
TIME_WORDS = {"date", "datetime", "timestamp", "time", "year", "month", "week", "day", "hour", "age", "dt"}
MAX_INTEGER_CLASSES = 20  # a target with more distinct integers is a regression, unless it has a class's name
MAX_CLASSES = 10_000
CLASS_NAME = re.compile(r"(?i)(^|(?<!per)[\W_])(class|category)$")


@dataclass
class ColumnRoles:
    """The columns that the options refer to, under the table's own names."""

    targets: list[str]
    weight: str | None
    time: str | None
    group: str | None
    drop: list[str]
    kinds: dict[str, str]  # the kinds that `data.columns` states


@dataclass
class InputColumns:
    values: dict[str, Values] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)  # the reason for each column that is not an input

    def drop_column(self, name: str, reason: str) -> None:
        self.dropped[name] = reason
        self.values.pop(name, None)
        self.kinds.pop(name, None)


def infer_kind(name: str, cells: Cells) -> str:
    """Return one of KINDS, or "empty". The dtype decides, unless the cells are text."""
    if cells.null_count == len(cells):
        return "empty"
    if is_list(cells):
        return "vector"
    if not is_text(cells):
        return "number"

    sample = sample_cells(cells)
    if not len(sample):  # only missing markers
        return "category"
    if is_duration(sample):
        return "number"
    if is_date(name, sample):
        return "date"
    if is_numeric(sample):
        return "number"
    if match_pattern(sample, VECTOR).all() and parse_vectors(cells) is not None:
        return "vector"

    level_count = len(sample.unique())
    word_count = pc.mean(pc.count_substring_regex(sample, rf"\s+|[{CJK}]")).as_py() + 1
    is_prose = (word_count >= 4 and level_count > 50) or (word_count >= 1.8 and level_count > len(sample) / 2)
    return "text" if is_prose else "category"


def is_date(name: str, sample: Cells) -> bool:
    """Return whether `sample` holds dates. Integers (20240131), versions (3.9.18) and a few ratios (1:10) do not."""
    if len(sample.unique()) <= MAX_UNIT_LABELS and match_pattern(sample, r"^\d+:\d+$").all():
        return False
    if match_pattern(sample, DATE).mean() <= 0.95 or match_pattern(sample, r"^(\d+|(\d\.\d+|\d+\.\d)\.\d\d)$").any():
        return False
    return bool(np.isnan(parse_dates(name, sample, dayfirst=True)[0]).mean() < 0.05)


def is_numeric(sample: Cells) -> bool:
    """Return whether `sample` holds numbers. A few words among many numbers pass, so that parsing reports them."""
    levels = pa.chunked_array([sample.unique()])
    if len(levels) <= MAX_LABEL_LEVELS and has_colliding_numbers(levels):
        return False

    unit = find_unit(sample) if len(levels) > MAX_UNIT_LABELS else None
    text = strip_symbols(strip_unit(levels, unit))
    is_valid = match_pattern(text, NUMBER["."]) | match_pattern(text, NUMBER[","])
    if len(levels) > MAX_SMALL_LEVELS:
        is_valid |= match_pattern(text, BOUND)
    return bool(is_valid.all() or (len(levels) > MAX_MIXED_LEVELS and is_valid.mean() > 0.9))


def has_colliding_numbers(levels: Cells) -> bool:
    """Return whether parsing would merge distinct labels: 3.1 and 3.10, 1,1 and 1,10, or 01 and 1."""
    if not match_pattern(levels, r"^\d+([.,](0|[1-9]\d*))?$").all():
        return False
    labels = {label.replace(",", ".").removesuffix(".0") for label in levels.to_pylist()}
    return len(set(map(float, labels))) < len(labels)


def count_distinct(values: Values) -> int:
    return len(pd.unique(drop_missing(values)))


def drop_missing(values: Values) -> np.ndarray:
    return values.codes[values != ""] if isinstance(values, pd.Categorical) else values[~np.isnan(values)]


def is_distinct(values: Values) -> bool:
    return count_distinct(values) > MIN_DISTINCT_FRACTION * len(drop_missing(values))


def is_id(name: str, values: Values, is_unnamed: bool) -> bool:
    """Return whether the column has an id-like `name` and distinct `values`. A saved index may have repeats."""
    if is_unnamed or INDEX_NAME.fullmatch(name):
        return is_distinct(values) or (isinstance(values, np.ndarray) and count_distinct(values) > MAX_SMALL_LEVELS)
    return bool(ID_NAME.search(name) or ROW_NUMBER_NAME.fullmatch(name)) and is_distinct(values)


def is_ambiguous_index(name: str, values: np.ndarray, row_numbers: np.ndarray) -> bool:
    """Return whether integers may be a row index or a quantity: they count up, or have a name from `reset_index`."""
    words = {word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
    if words & TIME_WORDS or count_distinct(values) <= MAX_SMALL_LEVELS:
        return False
    steps = np.diff(values)
    return name in ("index", "level_0") or bool(((steps == 1) | (steps == np.diff(row_numbers))).all())


def list_categorical(loaded: LoadedTable) -> set[str]:
    return {name for name, dtype in loaded.types.items() if pa.types.is_dictionary(dtype)}


def parse_inputs(loaded: LoadedTable, roles: ColumnRoles, options: ParsingOptions) -> InputColumns:
    """Parse every column that has no other role."""
    dropped = dict.fromkeys(roles.drop, "by data.drop")
    for name, reason in [(roles.group, "as the split's groups"), (roles.weight, "as the weights")]:
        if name and name not in roles.kinds:
            dropped[name] = reason

    names = [name for name in loaded.columns if name not in dropped and name not in roles.targets]
    if structs := [name for name in names if pa.types.is_struct(loaded.types[name]) and name not in roles.kinds]:
        raise DataError(f"Column {structs[0]!r} holds records. Make each field a column, or put it in data.drop.")

    exempt = names if len(loaded.columns) <= 2 else [roles.time]  # a table's only input, or the split's time
    inputs = select_inputs(loaded, names, roles.kinds, options, exempt)
    inputs.dropped = dropped | inputs.dropped
    return inputs


def select_inputs(
    loaded: LoadedTable, names: list[str], kinds: Mapping[str, str], options: ParsingOptions, exempt: Sequence[Any] = ()
) -> InputColumns:
    """Parse the columns `names`, and drop the ids and the empty ones. Those in `kinds` or `exempt` are never ids."""
    inputs, categorical = InputColumns(), list_categorical(loaded)
    unnamed = set(takewhile(lambda name: name in loaded.table.unnamed or "Unnamed: " in name, loaded.columns))
    for name in names:
        kind = kinds.get(name) or ("category" if name in categorical else infer_kind(name, loaded[name]))
        if kind == "empty":
            inputs.drop_column(name, "as empty")
            continue

        values = options.parse_column(name, kind, loaded[name], loaded.rows, fit=True)
        inputs.kinds[name], inputs.values[name] = kind, values
        if name in kinds or name in exempt:
            continue

        is_integer = kind == "number" and name not in options.durations and is_integral(values)
        if (is_integer or kind in ("category", "text")) and is_id(name, values, name in unnamed):
            inputs.drop_column(name, "as ids")
        elif is_integer and is_ambiguous_index(name, values, loaded.rows):
            key = name if name.isascii() and name.isidentifier() else loaded.table.names.index(name)
            raise DataError(
                f"Column {name!r} may be a row index, which would leak the order of the rows. Exclude it with"
                f" 'data.drop=[{key}]', or use it with 'data.columns={{{key}:number}}'."
            )
    return inputs


def parse_saved_inputs(
    loaded: LoadedTable, roles: ColumnRoles, options: ParsingOptions, saved: Mapping[str, Any]
) -> InputColumns:
    """Parse the inputs of an inherited model, whose first layer fixes their names and kinds."""
    table_names = match_columns(loaded.table, saved)
    kinds = {column["name"]: column["kind"] for column in saved["columns"]}
    saved_kinds = {table_names.get(name, name): kind for name, kind in (kinds | saved.get("given", {})).items()}

    conflicts = [name for name in (*roles.targets, *roles.drop) if name in table_names.values()]
    conflicts += [
        name for name, kind in roles.kinds.items() if name not in roles.targets and saved_kinds.get(name) != kind
    ]
    if conflicts:
        raise ConfigError(
            "init_from keeps the saved model's inputs, so data.drop, data.columns and data.target cannot change the"
            f" use of {conflicts[0]!r}. Undo that setting, or train without init_from."
        )

    values = options.parse({name: loaded[table_names[name]] for name in kinds}, kinds, loaded.rows, fit=True)
    used = {*table_names.values(), *roles.targets, roles.weight}
    dropped = {name: "as the saved model lacks them" for name in loaded.columns if name not in used}
    return InputColumns(values, kinds, dropped)


@dataclass
class TargetColumn:
    name: str
    values: np.ndarray  # float64 numbers, or indices into `classes`; NaN is a missing target
    classes: list[str] = field(default_factory=list)


def parse_targets(
    columns: Mapping[str, Cells],
    specified_kinds: Mapping[str, str],
    saved_targets: Sequence[Mapping[str, Any]],
    options: ParsingOptions,
    row_numbers: np.ndarray,
) -> list[TargetColumn]:
    """Parse all `columns` as numbers or all as classes. `saved_targets` are those of an inherited schema."""
    kinds = {name: specified_kinds.get(name) or infer_kind(name, cells) for name, cells in columns.items()}
    numeric_names = [name for name, kind in kinds.items() if kind == "number"]
    numbers = {name: parse_exact_numbers(name, columns[name], options, row_numbers, fit=True) for name in numeric_names}
    is_single = len(columns) == 1
    quantities = [name for name in numbers if name in specified_kinds or not is_label(name, numbers[name], is_single)]

    if not quantities:
        saved_classes = {target["name"]: target["classes"] for target in saved_targets}
        default_classes = saved_targets[0]["classes"] if saved_targets else []  # for a renamed target
        targets = [
            parse_classes(name, cells, saved_classes.get(name, default_classes), options, is_single)
            for name, cells in columns.items()
        ]
    elif labels := [name for name in columns if name not in numbers]:
        raise DataError(
            f"The target {labels[0]!r} holds classes, and {quantities[0]!r} numbers. Multiple targets must be all"
            " numbers or all binary labels, so train a model for each."
        )
    else:
        targets = [TargetColumn(name, values) for name, values in numbers.items()]

    for target in targets:
        if np.isnan(target.values).all():
            raise DataError(f"The target {target.name!r} is missing in every row. Check data.target.")
        if not is_single and len(target.classes) > 2:
            raise DataError(
                f"The target {target.name!r} has {len(target.classes)} classes ({format_list(target.classes, 5)})."
                " Multiple targets must be all numbers or all binary labels, so train a separate model for it."
            )
    return targets


def parse_exact_numbers(
    name: str, cells: Cells, options: ParsingOptions, row_numbers: np.ndarray, fit: bool = False
) -> np.ndarray:
    """Parse `cells` as numbers. Raise DataError for a bound such as >100, which has no exact value."""
    if is_text(cells) and not options.legacy and len(bounds := np.flatnonzero(match_pattern(cells, BOUND))):
        raise DataError(
            f"Column {name!r} has the bound {cells[bounds[0]].as_py()!r} in row {row_numbers[bounds[0]]}. Replace it"
            " with a number, or list it in data.missing."
        )
    return options.parse_column(name, "number", cells, row_numbers, fit)


def is_label(name: str, values: np.ndarray, is_single: bool) -> bool:
    """Return whether a numeric target holds classes: two values, or a few repeated integers."""
    values = values[~np.isnan(values)]
    level_count = len(pd.unique(values))
    if not is_single:
        return level_count <= 2
    max_levels = MAX_CLASSES if ID_NAME.search(name) or CLASS_NAME.search(name) else MAX_INTEGER_CLASSES
    return level_count == 2 or (level_count <= min(max_levels, len(values) / 3) and is_integral(values))


def parse_classes(
    name: str, cells: Cells, saved_classes: Sequence[str], options: ParsingOptions, is_single: bool
) -> TargetColumn:
    """Encode `cells`, reusing `saved_classes` if they suffice. NA is a class only among words in a single target."""
    words = mask_markers(cells).unique().drop_null().to_pylist() if is_text(cells) else []
    if len(words) > 1 and (not is_single or all(map(is_number, words))):
        cells = mask_markers(cells)

    labels = options.parse_labels(cells)
    present = labels[labels != ""]
    if not len(present):
        return TargetColumn(name, np.full(len(labels), np.nan))

    classes = list_classes(name, present)
    indices = match_labels(saved_classes, classes, options.legacy)
    if (indices >= 0).all() and (options.legacy or len(set(indices)) == len(classes)):
        classes = list(saved_classes)
    return TargetColumn(name, encode_classes(name, labels, classes, options.legacy), classes)


def list_classes(name: str, labels: pd.Categorical) -> list[str]:
    """Return the distinct labels: numbers in numeric order, then words alphabetically."""
    classes = list(count_levels(labels))
    if len(classes) < 2:
        raise DataError(f"The target {name!r} is {classes[0]!r} in every row: nothing to learn.")
    if len(classes) > min(MAX_CLASSES, max(MAX_INTEGER_CLASSES, len(labels) / 2)):
        raise DataError(
            f"The target {name!r} has {len(classes):,} different values in {len(labels):,} rows, too many classes."
            " Check data.target. If it should hold numbers, data.task=regression names the first that is not one."
        )

    keys = list(map(fold_label, classes))
    numeric_keys = pd.to_numeric(pd.Series(keys), errors="coerce").fillna(np.inf)
    return [label for *_, label in sorted(zip(numeric_keys, keys, classes))]


def encode_classes(name: str, labels: pd.Categorical, classes: Sequence[str], legacy: bool) -> np.ndarray:
    """Return each label's index in `classes`, or NaN if it is missing."""
    indices = np.where(labels == "", np.nan, match_labels(classes, labels.categories, legacy)[labels.codes])
    if (indices < 0).any():
        unknown = labels[int(np.nanargmin(indices))]
        raise DataError(f"The model has no class {unknown!r}, which {name!r} holds. {suggest_choice(unknown, classes)}")
    return indices


def parse_saved_target(
    name: str, cells: Cells, classes: list[str], options: ParsingOptions, row_numbers: np.ndarray
) -> TargetColumn:
    """Parse a trained model's target in new rows."""
    if not classes:
        return TargetColumn(name, parse_exact_numbers(name, cells, options, row_numbers))
    labels = options.parse_labels(mask_markers(cells) if MISSING_MARKERS.isdisjoint(classes) else cells)
    return TargetColumn(name, encode_classes(name, labels, classes, options.legacy), classes)


def parse_weights(
    name: str, cells: Cells, options: ParsingOptions, row_numbers: np.ndarray, fit: bool = False
) -> np.ndarray:
    weights = parse_exact_numbers(name, cells, options, row_numbers, fit)
    if len(invalid := np.flatnonzero(~(weights >= 0))):
        value = "none" if np.isnan(weights[invalid[0]]) else f"{weights[invalid[0]]:g}"
        raise DataError(
            f"The weight {name!r} must be a number of 0 or more, but row {row_numbers[invalid[0]]} has {value}."
        )
    return weights


def skip_unlabeled(loaded: LoadedTable, targets: Sequence[TargetColumn]) -> list[TargetColumn]:
    """Skip the rows of `loaded` in which every target is missing, and return `targets` without them."""
    is_unlabeled = np.all([np.isnan(target.values) for target in targets], axis=0)
    loaded.skip_rows(NO_TARGET, is_unlabeled)
    return [replace(target, values=target.values[~is_unlabeled]) for target in targets]


def stack_targets(targets: Sequence[TargetColumn]) -> np.ndarray:
    """Return [rows] for one target, and [rows, targets] for several."""
    if len(targets) > 1:
        return np.stack([target.values for target in targets], axis=1)
    return targets[0].values.astype(int) if targets[0].classes else targets[0].values


def get_strata(targets: Sequence[TargetColumn]) -> np.ndarray | None:
    """Return each row's class, for a single classification target."""
    return stack_targets(targets) if len(targets) == 1 and targets[0].classes else None


def cast_classes(dtype: pa.DataType, classes: Sequence[str]) -> list[Any] | None:
    """Return `classes` as booleans or numbers if the source column had such a `dtype`."""
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    keys = list(map(fold_label, classes))
    if pa.types.is_boolean(dtype) and all(is_number(key) or key in ("true", "false") for key in keys):
        return [key in ("true", "1") for key in keys] or None
    if not classes or not all(map(is_number, classes)):
        return None
    if pa.types.is_integer(dtype):
        return list(map(int, keys))
    return list(map(float, classes)) if pa.types.is_floating(dtype) else None
