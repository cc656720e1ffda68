"""The DataModule for tables, and its splits by row hash, by group and by time."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from mlplab.data.datamodule import TensorDataModule
from mlplab.data.examples import Examples
from mlplab.data.groups import group_duplicates, has_duplicates, hash_rows, merge_groups, mix_bits
from mlplab.data.splits import Rows, SplitSizes, resolve_row_count, subsample_rows, validate_splits
from mlplab.errors import ConfigError, DataError, validate_choice
from mlplab.readers.table import checks, encoding
from mlplab.readers.table.columns import (
    KINDS,
    ColumnRoles,
    InputColumns,
    TargetColumn,
    cast_classes,
    get_strata,
    infer_kind,
    is_distinct,
    list_categorical,
    parse_inputs,
    parse_saved_inputs,
    parse_targets,
    parse_weights,
    select_inputs,
    skip_unlabeled,
    stack_targets,
)
from mlplab.readers.table.encoding import Column
from mlplab.readers.table.io import (
    is_column_list,
    is_name,
    is_path,
    open_frame_with_values,
    open_table,
    to_frame,
    to_list,
    validate_reader_options,
)
from mlplab.readers.table.parsing import ParsingOptions, Values, fold_label
from mlplab.readers.table.rows import NO_TARGET, LoadedTable, Table, normalize_name
from mlplab.readers.table.values import MISSING_MARKERS
from mlplab.schema import NUMERIC_TASKS, TASK_NAMES

Name = str | int  # a column's name, or its index from 0

MIN_CONTINUOUS_VALUES = 50  # a numeric column with more distinct values is continuous


class TableDataModule(TensorDataModule):
    """`TableDataModule("sales.csv", target="y")`, `TableDataModule(frame, target="y")` or `TableDataModule(X, y)`.

    `target` may be several columns. `columns` overrides the inferred kinds, as in {"zip": "category"}. `missing` lists
    further markers of a missing value. `weight` is the column of row weights or, with a frame, their values.
    """

    def __init__(
        self,
        path: Any = None,
        target: Any = None,
        drop: Name | Sequence[Name] | None = None,
        missing: Any = None,
        columns: Mapping[Name, str] | None = None,
        split_by_time: Name | None = None,
        split_by_group: Name | None = None,
        reader: Mapping[str, Any] | None = None,
        weight: Any = None,
        **options: Any,
    ) -> None:
        options.setdefault("batch_size", "auto")
        super().__init__(**options)
        self.path, self.target, self.weight, self.missing = path, target, weight, missing
        self.drop: Any = drop
        self.columns: Any = columns
        self.reader: Any = reader
        self.split_by_time, self.split_by_group = split_by_time, split_by_group
        self.row_indices: np.ndarray | None = None  # the rows that a stored run used, if not the default ones
        self.normalize_options()

    @property
    def saved_reading(self) -> dict[str, Any] | None:
        """The "reading" of the inherited schema: the columns and formats of the model that training continues."""
        schema = self.inherited_schema
        return schema["reading"] if schema and schema["kind"] == "table" else None

    def normalize_options(self) -> None:
        """Validate the options, and expand them in place: `missing="NA"` becomes `["NA"]`."""
        validate_choice("data.task", self.task, [None, *TASK_NAMES])
        lacks_target = self.target is None or (isinstance(self.target, list) and not self.target)
        if self.path is None or (lacks_target and self.task != "reconstruction"):
            raise ConfigError("A table needs data.path, the file, and data.target, the column to predict.")
        if self.split_by_time is not None and self.split_by_group is not None:
            raise ConfigError("Set data.split_by_time or data.split_by_group, not both.")
        if not all(isinstance(setting or {}, Mapping) for setting in (self.columns, self.reader)):
            raise ConfigError("data.columns and data.reader are mappings, such as {zip: category} and {skip: 2}.")

        self.drop, self.missing = to_list(self.drop), to_list(self.missing)
        self.columns, self.reader = dict(self.columns or {}), dict(self.reader or {})
        validate_choice("data.reader.decimal_separator", self.reader.get("decimal_separator"), [None, ".", ","])
        validate_reader_options(self.path, self.reader)
        for name, kind in self.columns.items():
            validate_choice(f"data.columns.{name}", kind, KINDS)

    def load(self) -> Examples:
        """Parse the targets and the inputs, split the rows, and fit the encoding on the training rows."""
        loaded, roles, options, targets = self.read_labeled_rows()
        weights = None
        if roles.weight:
            weights = parse_weights(roles.weight, loaded[roles.weight], options, loaded.rows, fit=True)

        saved = self.saved_reading
        inputs = parse_saved_inputs(loaded, roles, options, saved) if saved else parse_inputs(loaded, roles, options)
        validate_inputs(loaded.table, inputs, options)

        splits, groups, split_messages = self.split_rows(loaded, roles, options, inputs, targets)
        validate_splits(splits)

        columns = saved["columns"] if saved else self.fit_columns(inputs, roles, targets, splits["train"])
        validate_inputs(loaded.table, inputs, options)  # again, without the constant columns
        names = [name for name, kind in inputs.kinds.items() if kind in ("category", "text")]
        if names and not roles.targets:
            raise DataError(f"A reconstruction takes numbers and dates only. Add {names[0]!r} to data.drop.")

        messages = self.describe_rows(loaded, roles, options, targets)
        messages += checks.describe_columns(columns, inputs, options)
        classes = [target.classes for target in targets if target.classes]
        hashed = inputs if options.legacy else omit_distinct_labels(inputs)
        return Examples(
            inputs=torch.from_numpy(encoding.encode_rows(columns, inputs.values, options.legacy)),
            targets=torch.tensor(stack_targets(targets)),
            classes=classes[0] if len(targets) == 1 and classes else classes,
            rows=splits,
            kind="table",
            reading=self.build_reading(loaded, roles, options, targets, columns),
            notes=messages + split_messages,
            names=loaded.rows.tolist(),
            target_names=roles.targets,
            weights=weights,
            keys=hash_table_rows(hashed.values),
            groups=groups,
            task=None if targets[0].classes else "regression",
        )

    def read_labeled_rows(self) -> tuple[LoadedTable, ColumnRoles, ParsingOptions, list[TargetColumn]]:
        """Read the table, parse its targets, and skip the rows that have none."""
        self.normalize_options()  # the attributes may have changed since __init__
        table, roles = self.open_source()
        options = self.build_parsing_options(table)
        loaded = LoadedTable(table, options.missing, self.row_indices)
        if not roles.targets:  # a reconstruction has a constant placeholder target
            return loaded, roles, options, [TargetColumn("", np.zeros(len(loaded.rows)))]

        cells = {name: loaded[name] for name in roles.targets}
        saved_targets = self.inherited_schema["targets"] if self.inherited_schema else []
        targets = parse_targets(cells, self.get_target_kinds(loaded, roles), saved_targets, options, loaded.rows)
        return loaded, roles, options, skip_unlabeled(loaded, targets)

    def open_source(self) -> tuple[Table, ColumnRoles]:
        """Open the table, and find the columns that the settings name."""
        saved = self.saved_reading
        targets, weight = [] if self.target is None else self.target, self.weight
        if is_path(self.path):
            if not is_name(targets) and not is_column_list(targets, None):
                raise ConfigError("For a file, data.target must be distinct column names, not values.")
            expected = [name for name in to_list(targets) if isinstance(name, str)]
            if not expected and saved and saved["header"]:
                expected = saved["names"]
            table = open_table(self.path, self.reader, expected, saved["encoding"] if saved else None)
        else:
            table, targets, weight = open_frame_with_values(to_frame(self.path), targets, weight)

        if table.has_ambiguous_header and not saved:
            raise DataError(
                f"The first line of {table.label} could be a header or data. Set data.reader={{header:true}} or"
                " data.reader={header:false}."
            )
        if len(table.names) == 1:
            hint = table.sheet_hint or "Set its separator, as in data.reader={delim:' '}."
            raise DataError(f"{table.label} has one column. {hint}")

        targets = [table.resolve_column("data.target", name) for name in to_list(targets)]
        if len(set(targets)) < len(targets):
            raise ConfigError(f"data.target names a column twice: {targets}.")

        def resolve_input(setting: str, name: Any) -> str | None:
            column = None if name is None else table.resolve_column(setting, name)
            if column in targets:
                raise ConfigError(f"{setting} cannot be the target.")
            return column

        drop = [name for name in self.drop if not saved or isinstance(name, int) or table.find_column(name)]
        if self.task == "reconstruction":  # a reconstruction has no target column, so `target` is dropped
            targets, drop = [], drop + targets
        return table, ColumnRoles(
            targets=targets,
            weight=resolve_input("data.weight", weight),
            time=resolve_input("data.split_by_time", self.split_by_time),
            group=resolve_input("data.split_by_group", self.split_by_group),
            drop=[table.resolve_column("data.drop", name) for name in drop],
            kinds={table.resolve_column("data.columns", name): kind for name, kind in self.columns.items()},
        )

    def build_parsing_options(self, table: Table) -> ParsingOptions:
        """Combine the inherited schema's options with the settings."""
        options = ParsingOptions(delimiter=table.delimiter)
        if self.saved_reading:
            options = ParsingOptions.from_reading(self.saved_reading, table.delimiter)

        options.missing += [marker for marker in self.missing if marker not in options.missing]
        options.decimal = self.reader.get("decimal_separator", options.decimal)
        if "dayfirst" in self.reader:
            options.dayfirst = dict.fromkeys(table.names, self.reader["dayfirst"])
        return options

    def get_target_kinds(self, loaded: LoadedTable, roles: ColumnRoles) -> dict[str, str]:
        """Return "number" or "category" for the columns that a dtype, the inherited schema or a setting decides."""
        kinds = dict.fromkeys(list_categorical(loaded), "category")
        kinds |= {name: kind for name, kind in roles.kinds.items() if kind in ("number", "category")}
        if self.inherited_schema and self.saved_reading:
            kind = "number" if self.inherited_schema["task"] in NUMERIC_TASKS else "category"
            kinds |= dict.fromkeys(to_list(self.saved_reading["target"]), kind)
        if self.task:
            kinds |= dict.fromkeys(roles.targets, "number" if self.task in NUMERIC_TASKS else "category")
        return kinds

    def split_rows(
        self,
        loaded: LoadedTable,
        roles: ColumnRoles,
        options: ParsingOptions,
        inputs: InputColumns,
        targets: list[TargetColumn],
    ) -> tuple[dict[str, Rows], np.ndarray | None, list[str]]:
        """Return the splits, the groups of rows that must share a split, and messages about leakage."""
        default_inputs = parse_default_inputs(loaded, roles, options, inputs, bool(self.saved_reading))
        keys = hash_table_rows(omit_distinct_labels(default_inputs).values)

        messages = checks.check_ids(inputs, not (roles.time or roles.group))
        messages += checks.check_leakage(targets[0], inputs, keys)

        if roles.time:
            times = parse_times(loaded, roles.time, options)
            return split_by_time(times, self.split_sizes), None, messages

        groups = group_duplicate_rows(omit_distinct_labels(inputs), targets)
        if groups is not None:
            messages.insert(0, f"Duplicate rows, kept in one split: {len(groups) - len(np.unique(groups)):,}.")
        if roles.group:
            keys = hash_groups(options.parse_labels(loaded[roles.group]), keys)
            groups = merge_groups(keys, groups)
        return self.split(np.arange(len(keys)), get_strata(targets), groups, keys=keys), groups, messages

    def fit_columns(
        self, inputs: InputColumns, roles: ColumnRoles, targets: list[TargetColumn], train_rows: Rows
    ) -> list[Column]:
        """Fit each input's encoding on the training rows that `train_size` keeps, and drop the constant inputs."""
        train_rows = subsample_rows(train_rows, get_strata(targets), self.train_size, self.split_seed)
        columns = []
        for name, kind in list(inputs.kinds.items()):
            if column := encoding.fit_column(name, kind, inputs.values[name][train_rows], ranked=bool(roles.targets)):
                columns.append(column)
            else:
                inputs.drop_column(name, "as constant")
        return columns

    def describe_rows(
        self, loaded: LoadedTable, roles: ColumnRoles, options: ParsingOptions, targets: list[TargetColumn]
    ) -> list[str]:
        table_messages = loaded.table.messages + loaded.describe_skipped(exclude=[NO_TARGET])
        if not roles.targets:
            return [f"Rows: {len(loaded.rows):,}, each its own target.", *table_messages]

        counts = f"Rows: {len(loaded.rows):,} with a target, {len(loaded.skipped.get(NO_TARGET, ())):,} without."
        messages = [f"{counts} {checks.describe_targets(targets)}"]
        for target in targets:
            messages += checks.check_target(target, loaded.rows)
        if len(targets) == 1 and targets[0].name not in self.get_target_kinds(loaded, roles):
            messages += checks.suggest_task(targets[0])
        return messages + table_messages

    def build_reading(
        self,
        loaded: LoadedTable,
        roles: ColumnRoles,
        options: ParsingOptions,
        targets: list[TargetColumn],
        columns: list[Column],
    ) -> dict[str, Any]:
        """Return the schema's "reading": everything needed to encode new rows, as plain values."""
        reading = copy.deepcopy(self.saved_reading) or {
            "names": loaded.table.names,
            "header": loaded.table.has_header,
            "subheader": loaded.table.has_subheader,
            "reader": self.reader,
            "encoding": loaded.table.encoding,
            "given": roles.kinds,
            "columns": columns,
            "layout": encoding.build_layout(columns),
        }
        if self.saved_reading:  # new targets replace the old ones in the column order
            old_names = [name for name in to_list(reading["target"]) if name not in roles.targets]
            renamed = dict(zip(old_names, (name for name in roles.targets if name not in reading["names"])))
            reading["names"] = [renamed.get(name, name) for name in reading["names"]]

        is_single = len(roles.targets) == 1
        reading["target"] = roles.targets[0] if is_single else roles.targets
        reading["weight"] = roles.weight
        reading["spelling"] = asdict(options)

        labels = [cast_classes(loaded.types[name], target.classes) for name, target in zip(roles.targets, targets)]
        reading.pop("labels", None)
        if any(labels):
            reading["labels"] = labels[0] if is_single else labels
        return reading


def parse_default_inputs(
    loaded: LoadedTable, roles: ColumnRoles, options: ParsingOptions, inputs: InputColumns, is_inherited: bool
) -> InputColumns:
    """Return the inputs that the table has without settings or an inherited model, which determine the split."""
    default_inputs = InputColumns()
    overridden = {*roles.drop, *roles.kinds, roles.weight, roles.group}
    for name in loaded.columns:
        if name in roles.targets:
            continue

        source = inputs
        if is_inherited or name in overridden:
            source = InputColumns()
            with suppress(DataError):  # the user may have overridden the column because of this error
                source = select_inputs(loaded, [name], {}, copy.deepcopy(options))
        if name in source.values and not is_constant(source.values[name]):
            default_inputs.values[name], default_inputs.kinds[name] = source.values[name], source.kinds[name]
    return default_inputs if default_inputs.values else inputs


def is_constant(values: Values) -> bool:
    codes = values.codes if isinstance(values, pd.Categorical) else values
    return bool((codes == codes[0]).all())


def parse_times(loaded: LoadedTable, name: str, options: ParsingOptions) -> np.ndarray:
    kind = "number" if infer_kind(name, loaded[name]) == "number" else "date"
    times = replace(options, placeholders={}).parse_column(name, kind, loaded[name], loaded.rows, fit=True)
    if len(missing_rows := loaded.rows[np.isnan(times)]):
        raise DataError(f"data.split_by_time needs every row's {name!r}, but row {missing_rows[0]} has none.")
    return times


def validate_inputs(table: Table, inputs: InputColumns, options: ParsingOptions) -> None:
    if not inputs.values:
        reasons = checks.describe_columns([], inputs, options)
        raise DataError("\n".join([f"{table.label} has no column to learn from.", *reasons]))


def omit_distinct_labels(inputs: InputColumns) -> InputColumns:
    """Return `inputs` without categories that are unique in nearly every row, which would hide duplicate rows."""
    kinds = {
        name: kind for name, kind in inputs.kinds.items() if kind != "category" or not is_distinct(inputs.values[name])
    }
    return InputColumns({name: inputs.values[name] for name in kinds}, kinds) if kinds else inputs


def hash_table_rows(columns: Mapping[str, Values]) -> np.ndarray:
    """Hash each row's values, independently of row order, column order and file format. Stored runs rely on it."""
    salts = pd.util.hash_array(np.array([normalize_name(name) for name in columns], object))
    keys = np.zeros(len(next(iter(columns.values()))), np.uint64)
    for salt, values in zip(salts, columns.values()):
        keys += mix_bits(hash_column(values) ^ salt)
    return keys


def hash_column(values: Values) -> np.ndarray:
    if isinstance(values, pd.Categorical):
        labels = ["" if label in MISSING_MARKERS else fold_label(label) for label in values.categories]
        return pd.util.hash_array(np.array(labels, object))[values.codes]
    if values.ndim > 1:
        return hash_rows(values)

    # The last digits depend on the writer and the dtype. Only large values, such as dates, need more than float32.
    rounded = values.clip(-(2**24), 2**24).astype(np.float32)
    values = np.where(np.abs(values) < 2**24, rounded, values)
    bits = np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)
    return (bits + np.uint64(2**15)) >> np.uint64(16)  # about 11 significant digits


def group_duplicate_rows(inputs: InputColumns, targets: Sequence[TargetColumn]) -> np.ndarray | None:
    """Return a group index for each row that its duplicates share, or None if there are no duplicates."""
    # Where equal inputs are frequent by chance, an equal regression target still identifies a duplicate.
    numbers = {target.name: target.values for target in targets if not target.classes}
    with_targets = InputColumns(inputs.values | numbers, inputs.kinds | dict.fromkeys(numbers, "number"))
    return merge_groups(group_equal_rows(inputs), group_equal_rows(with_targets) if numbers else None)


def group_equal_rows(inputs: InputColumns) -> np.ndarray | None:
    keys = hash_table_rows(inputs.values)
    if not has_duplicates(keys):
        return None

    # Texts and vectors never repeat by chance. For a single continuous column, chance cannot be estimated.
    kinds = list(inputs.kinds.values())
    if {"text", "vector"} & set(kinds) or (kinds == ["number"] and len(np.unique(keys)) > MIN_CONTINUOUS_VALUES):
        return group_duplicates(keys)
    numbers = [values.codes if isinstance(values, pd.Categorical) else values for values in inputs.values.values()]
    return group_duplicates(keys, np.stack(numbers, axis=1, dtype=np.float32))


def hash_groups(groups: pd.Categorical, keys: np.ndarray) -> np.ndarray:
    """Return the hash of each row's group. A row without a group keeps its own key."""
    hashes = pd.util.hash_array(np.array([fold_label(group) for group in groups.categories], object))
    return np.where(groups == "", keys, hashes[groups.codes])


def split_by_time(times: np.ndarray, sizes: SplitSizes) -> dict[str, Rows]:
    """Train on the earliest rows, validate on the next and test on the latest. Equal times share a split.

    With `folds`, the rows before the test split form `folds` + 1 periods, and fold i validates on period i + 1.
    """
    order = np.argsort(times, kind="stable")
    boundaries = 1 + np.flatnonzero(np.diff(times[order]))
    val_count, test_count = resolve_row_count(sizes.val, len(times)), resolve_row_count(sizes.test, len(times))
    folds, fold = sizes.folds, sizes.fold

    def find_boundary(index: float, end: int) -> int:
        """Return the boundary before `end` that is nearest to `index`, or 0 if there is none."""
        candidates = boundaries[boundaries < end]
        return int(candidates[np.abs(candidates - index).argmin()]) if len(candidates) else 0

    test_start = find_boundary(len(times) - test_count, len(times)) if test_count else len(times)
    val_end = test_start
    if folds and fold + 1 < folds:
        val_end = find_boundary(test_start * (fold + 2) / (folds + 1), test_start)
    val_start = find_boundary(test_start * (fold + 1) / (folds + 1) if folds else test_start - val_count, val_end)
    return {"train": order[:val_start], "val": order[val_start:val_end], "test": order[test_start:]}
