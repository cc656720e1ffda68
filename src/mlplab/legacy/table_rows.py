"""Which rows of a table a run of format 1 or 2 used, and how format 1 split them. No result here may change."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlplab.data.examples import Examples
from mlplab.data.groups import mix_bits
from mlplab.data.splits import Rows, resolve_row_count
from mlplab.readers.table.io import SPREADSHEET_SUFFIXES, is_path
from mlplab.readers.table.rows import LoadedTable
from mlplab.readers.table.values import (
    DATE,
    NUMBER,
    Cells,
    find_unit,
    is_text,
    mask_markers,
    match_pattern,
    parse_dates,
    sample_cells,
    strip_symbols,
    strip_unit,
    to_text,
)
from mlplab.runs.split_record import SplitRecord, compute_row_ids, compute_targets_id, truncate_keys
from mlplab.schema import Schema

HASH_MULTIPLIER = np.uint64(1_000_003)


def restore_reader_defaults(data: Any, realign: bool = True) -> None:
    """Set the format 1 and 2 defaults in `data.reader`: the first sheet even if hidden, and a year header as data.

    `realign` is False for format 1, which ignored a changed header among the rows.
    """
    if not is_path(data.path):
        return

    reading = data.saved_reading or {}
    defaults: dict[str, Any] = {"legacy": True, "realign": reading.get("reader", {}).get("realign", realign)}
    if str(data.path).lower().endswith(SPREADSHEET_SUFFIXES):
        defaults["sheet"] = 0
    if reading.get("header") is False:
        defaults["header"] = False
    data.reader = defaults | data.reader


def read_cells(data: Any) -> dict[str, Cells]:
    """Return every row of a TableDataModule's table, including those that are not data."""
    columns = LoadedTable(data.open_source()[0], data.missing).columns
    return {name: cells if has_numeric_dtype(cells) else to_text(cells) for name, cells in columns.items()}


def has_numeric_dtype(cells: Cells) -> bool:
    """Return whether `cells` are integers or floats. Format 1 read durations and lists as text."""
    return bool(pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type))


def select_recorded_rows(create_data: Callable[[], Any], schema: Schema, record: SplitRecord) -> Rows | None:
    """Return the rows that `record` has hashes of, or None if the table no longer contains them."""
    data = create_data()
    data.inherited_schema = schema
    restore_reader_defaults(data)
    if "format_1" in schema["reading"]:
        return select_format_1_rows(data)

    # Total rows may not parse, so the rows that the reader skips are searched only if necessary.
    for include_skipped in (False, True):
        data.row_indices = np.arange(len(next(iter(read_cells(data).values())))) if include_skipped else None
        data.split_by_time = data.split_by_group = data.weight = None  # an unlabeled total may lack these
        examples = data.load()

        rows = match_row_ids(examples.keys, examples.targets.numpy(), record.row_ids)
        if len(rows) and compute_targets_id(examples.targets[rows]) == record.targets_id:
            return np.array(examples.names)[rows]
    return None


def realign_row_ids(data: Any, record: SplitRecord) -> None:
    """Update `record.row_ids` to the ids in `data`, where a formerly skipped row can change the ranks."""
    examples = data.load()
    rows = match_row_ids(examples.keys, examples.targets.numpy(), record.row_ids)
    if len(rows) and compute_targets_id(examples.targets[rows]) == record.targets_id:
        record.row_ids[: len(rows)] = compute_row_ids(examples)[rows]


def match_row_ids(keys: np.ndarray, targets: np.ndarray, row_ids: np.ndarray) -> Rows:
    """Return the indices of the `keys` that `row_ids` contains.

    If only some of the rows with one key were recorded, the others were outliers: those farthest from the median.
    """
    targets = targets.reshape(len(keys), -1)
    distances = np.nan_to_num(np.abs(targets - np.nanmedian(targets, axis=0))).max(axis=1)
    order = np.lexsort((distances, keys))
    starts = keys[order].searchsorted(keys[order])
    ranks = np.arange(len(keys)) - starts

    # These are all the ids that `disambiguate_keys` can give to the rows with one key.
    candidate_ids = truncate_keys(keys[order] + mix_bits(ranks.astype(np.uint64)))
    recorded_ids = np.sort(row_ids)
    counts = recorded_ids.searchsorted(candidate_ids, "right") - recorded_ids.searchsorted(candidate_ids, "left")
    return np.sort(order[ranks < np.bincount(starts, counts)[starts]])


def select_format_1_rows(data: Any) -> Rows:
    """Return the row indices, without empty rows, repeated headers and a last row uniquely labeled as a total."""
    columns = read_cells(data)
    is_data = np.any([cells.is_valid().to_numpy() for cells in columns.values()], axis=0)
    if all(map(is_text, columns.values())):
        names = {*data.open_source()[1].targets, *list(columns)[:3]}
        is_data &= sum(pc.equal(columns[name], name).fill_null(False).to_numpy() for name in names) < 2

    rows = np.flatnonzero(is_data)
    for cells in filter(is_text, columns.values()):
        label = str(cells[int(rows[-1])].as_py())
        is_total = label.casefold().rstrip(":") in ("total", "totals", "grand total", "sum")
        if is_total and pc.sum(pc.equal(cells, label)).as_py() == 1:
            return rows[:-1]
    return rows


def draw_table_split(data: Any, examples: Examples) -> dict[str, Rows]:
    """Return format 1's split of the `examples` of a TableDataModule."""
    reading = data.saved_reading or {}
    cells = {name: column.take(examples.names) for name, column in read_cells(data).items()}
    options = reading.get("format_1") or infer_reading(cells, examples.target_names[0])
    if data.split_by_time is not None:
        column = find_column(cells, data.split_by_time)
        kind = "number" if infer_kind(cells[column]) == "number" else "date"
        return split_by_time(parse_values(column, kind, cells[column], options), data)

    targets = examples.targets.numpy()
    keys = compute_row_keys({name: cells[name] for name in options["hashed"] if name in cells}, len(targets), options)
    groups: Any
    if data.split_by_group is not None:
        groups = hash_groups(cells[find_column(cells, data.split_by_group)], data.missing)
        groups = keys = np.where(groups == 0, keys, groups)  # a row with no group keeps its own key
    else:
        groups = group_duplicates({name: cells[name] for name in options["kinds"] if name in cells}, targets, options)
    return data.split(np.arange(len(targets)), examples.strata, groups, keys=keys)


def infer_reading(cells: Mapping[str, Cells], target: str) -> dict[str, Any]:
    """Return the split options that format 1 would have inferred, for a trial that never started."""
    names = [name for name, column in cells.items() if name != target and column.null_count < len(column)]
    kinds = {name: infer_kind(cells[name]) for name in names}
    return {"hashed": names[:: max(1, -(-len(names) // 8))], "kinds": kinds, "dayfirst": {}, "decimal": None}


def find_column(cells: Mapping[str, Cells], name: str | int) -> str:
    """Find a column by its name, ignoring case and punctuation, or by its index."""
    if str(name) in cells:
        return str(name)
    if isinstance(name, int):
        return list(cells)[name]
    return {re.sub(r"[\W_]", "", column).casefold(): column for column in cells}[re.sub(r"[\W_]", "", name).casefold()]


def infer_kind(cells: Cells) -> str:
    """Return the kind that format 1 inferred for `cells`: "date", "number" or "words"."""
    if not len(sample := sample_cells(cells)):
        return "words"

    text = to_text(sample)
    if match_pattern(text, DATE).mean() > 0.95 and np.isnan(parse_dates("", text, dayfirst=True)[0]).mean() < 0.05:
        return "date"
    if not is_text(cells):
        return "number"

    level_count = len(text.unique())
    stripped = strip_symbols(strip_unit(text, find_unit(sample_cells(text)) if level_count > 10 else None))
    is_valid = match_pattern(stripped, NUMBER["."]) | match_pattern(stripped, NUMBER[","])
    is_mostly_valid = level_count > 20 and (is_valid.mean() > 0.95 or len(text.filter(~is_valid).unique()) <= 2)
    return "number" if is_valid.all() or is_mostly_valid else "words"


def infer_decimal_separator(sample: Cells, default: str) -> str:
    text = strip_symbols(sample)
    has_point, has_comma = match_pattern(text, NUMBER["."]), match_pattern(text, NUMBER[","])
    if has_point.sum() != has_comma.sum():
        return "." if has_point.sum() > has_comma.sum() else ","

    has_thousands = (match_pattern(text, ",") & (has_point | has_comma)).any()
    return "." if has_thousands and match_pattern(sample, "[$£¥₹]").any() else default


def parse_numbers(cells: Cells, default_decimal: str) -> np.ndarray:
    """Return float64, with NaN for each cell that is not a finite number."""
    if is_text(cells):
        cells = strip_unit(cells, find_unit(sample_cells(cells)))
        decimal, cells = infer_decimal_separator(sample_cells(cells), default_decimal), mask_markers(cells)
        if decimal == "." or not pc.any(pc.match_substring(cells, ".")).as_py():
            with suppress(pa.ArrowInvalid):
                cells = (cells if decimal == "." else pc.replace_substring(cells, ",", ".")).cast(pa.float64())

    if is_text(cells):
        cells = strip_symbols(cells)
        cells = pc.if_else(pc.match_substring_regex(cells, NUMBER[decimal]), cells, None)
        cells = pc.replace_substring(pc.replace_substring_regex(cells, rf"[^-+0-9eE{decimal}]", ""), ",", ".")
    values = cells.cast(pa.float64(), safe=False).to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def parse_values(name: str, kind: str, cells: Cells, options: Mapping[str, Any]) -> np.ndarray:
    if kind == "date":
        return parse_dates(name, cells, options["dayfirst"].get(name) is not False)[0]
    if kind == "number":
        return parse_numbers(cells, options["decimal"] or ".")
    return pd.factorize(cells.to_pandas())[0]


def compute_row_keys(cells: Mapping[str, Cells], count: int, options: Mapping[str, Any]) -> np.ndarray:
    hashes = np.zeros(count, np.uint64)
    for name, column in cells.items():
        kind = infer_kind(column)
        values: Any = parse_values(name, kind, column, options)
        if kind == "number":
            if is_row_counter(values):
                continue
            values = np.nan_to_num(values.clip(-1e38, 1e38)).astype(np.float32) + 0
        elif kind != "date":
            words = mask_markers(to_text(column))
            values = pd.Categorical(pc.utf8_lower(words).to_pandas())
        hashes = hashes * HASH_MULTIPLIER ^ pd.util.hash_array(values)
    return hashes + pd.Series(hashes).groupby(hashes).cumcount().to_numpy(np.uint64)


def is_row_counter(values: np.ndarray) -> bool:
    present = values[~np.isnan(values)]
    level_count = len(pd.unique(present))
    return bool(
        level_count > max(20, 0.99 * len(values)) and (present % 1 == 0).all() and np.ptp(present) < 2 * level_count
    )


def hash_groups(cells: Cells, missing: list[Any]) -> np.ndarray:
    """Return a hash of each row's group, or 0 for none."""
    codes, values = pd.factorize(cells.to_pandas())
    labels, markers = [normalize_group_label(value) for value in values], set(map(normalize_group_label, missing))
    hashes = np.where(
        [label in markers for label in labels], np.uint64(0), pd.util.hash_array(np.array(labels, object))
    )
    return np.append(hashes, np.uint64(0))[codes]


def normalize_group_label(value: object) -> str:
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split())
    text = re.sub(r"(?<=..)\.$|^([-+]?\d+)\.0$", r"\1", text)
    if re.fullmatch(r"[+-]?[0-9]{1,25}([.,][0-9]{1,2}|\.[0-9]+)?", text):
        return f"{Decimal(text.replace(',', '.')).normalize():f}"
    return text.casefold() if len(text) > 1 else text


def group_duplicates(cells: Mapping[str, Cells], targets: np.ndarray, options: Mapping[str, Any]) -> np.ndarray | None:
    hashes = pd.util.hash_array(targets)
    log_combinations = np.inf if "text" in options["kinds"].values() else np.log(len(pd.unique(targets[:10_000])))
    for name, column in cells.items():
        values = parse_values(name, options["kinds"][name], column, options)
        hashes = hashes * HASH_MULTIPLIER ^ pd.util.hash_array(values)
        log_combinations += np.log(len(pd.unique(values[:10_000])))
    _, first, group, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    if len(first) == len(targets) or log_combinations < np.log(20 * len(first)) or len(first) < 20:
        return None
    return np.where(sizes[group] > max(20, len(targets) / 50), np.arange(len(targets)), first[group])


def split_by_time(times: np.ndarray, data: Any) -> dict[str, Rows]:
    order, folds, fold = np.argsort(times, kind="stable"), data.folds, data.fold
    boundaries = 1 + np.flatnonzero(times[order][1:] != times[order][:-1])
    val_count, test_count = resolve_row_count(data.val_size, len(times)), resolve_row_count(data.test_size, len(times))

    def find_boundary(position: float, before: int) -> int:
        candidates = boundaries[boundaries < before]
        return int(candidates[np.abs(candidates - position).argmin()]) if len(candidates) else 0

    test = find_boundary(len(times) - test_count, len(times)) if test_count else len(times)
    end = find_boundary(test * (fold + 2) / (folds + 1), test) if folds and fold + 1 < folds else test
    start = find_boundary(test * (fold + 1) / (folds + 1) if folds else test - val_count, end)
    return {"train": order[:start], "val": order[start:end], "test": order[test:]}
