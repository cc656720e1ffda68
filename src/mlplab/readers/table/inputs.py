"""Read new rows for a trained model, with the formats and encodings of its training table."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from mlplab.errors import DataError
from mlplab.readers.chunks import Chunk
from mlplab.readers.table.columns import parse_saved_target, parse_weights, skip_unlabeled, stack_targets
from mlplab.readers.table.encoding import Column, encode_labels, encode_rows
from mlplab.readers.table.io import (
    BATCH_ROWS,
    INTERNAL_OPTIONS,
    align_values,
    is_path,
    match_columns,
    open_table,
    to_cells,
    to_frame,
    to_list,
)
from mlplab.readers.table.parsing import ParsingOptions
from mlplab.readers.table.rows import LoadedTable, Table
from mlplab.readers.table.values import Cells, normalize_cells
from mlplab.schema import Schema

Reading = Mapping[str, Any]


def read_inputs(source: Any, schema: Schema) -> Iterator[Chunk]:
    """Yield every row of a file, a DataFrame or an array, in order and a batch at a time."""
    chunks = encode_chunks(source, schema)
    with ThreadPoolExecutor(1) as executor:  # reads the next chunk while the model runs
        future = executor.submit(next, chunks, None)
        while (chunk := future.result()) is not None:
            future = executor.submit(next, chunks, None)
            yield chunk


def encode_chunks(source: Any, schema: Schema) -> Iterator[Chunk]:
    reading = schema["reading"]
    table, source_names = open_matching(source, reading)
    options = ParsingOptions.from_reading(reading, table.delimiter)
    encoder = BatchEncoder(reading, options)

    data_rows = None
    for rows, batch in read_data_batches(table, source_names):
        cells = {name: normalize_cells(column, options.missing) for name, column in batch.items()}
        try:
            inputs = encoder.encode(cells, rows)
        except DataError:  # the cause may be the label of a total, which only the whole table identifies
            if data_rows is None:
                data_rows = LoadedTable(open_matching(source, reading)[0], options.missing).rows
            indices = pa.array(np.arange(len(rows)), mask=~np.isin(rows, data_rows))
            inputs = encoder.encode({name: column.take(indices) for name, column in cells.items()}, rows)
        yield Chunk(rows.tolist(), torch.from_numpy(inputs))

    if not encoder.row_count:
        raise DataError(f"{table.label} has no rows.")
    encoder.warn_unseen()


def read_data_batches(table: Table, source_names: Mapping[str, str]) -> Iterator[tuple[np.ndarray, dict[str, Cells]]]:
    """Yield the indices of the rows other than repeated headers, and their cells under the model's names."""
    start = 0
    for source_batch in table.batches:
        for first in range(0, len(source_batch), BATCH_ROWS):
            batch = source_batch.slice(first, BATCH_ROWS)
            rows = np.flatnonzero(~np.isin(start + np.arange(len(batch)), table.repeated_headers))
            if len(rows):
                by_name = dict(zip(table.names, (batch if len(rows) == len(batch) else batch.take(rows)).columns))
                yield start + rows, {name: by_name[source_name] for name, source_name in source_names.items()}
            start += len(batch)


def read_labeled(source: Any, schema: Schema) -> Iterator[Chunk]:
    """Yield the rows that training would use, with their targets. The first chunk lists the skipped rows."""
    reading = schema["reading"]
    names = to_list(reading["target"])
    table, source_names = (
        open_pair(source, reading) if isinstance(source, tuple) else open_matching(source, reading, names)
    )
    options = ParsingOptions.from_reading(reading, table.delimiter)
    loaded = LoadedTable(table, options.missing)

    targets = [
        parse_saved_target(name, loaded[source_names[name]], target["classes"], options, loaded.rows)
        for name, target in zip(names, schema["targets"])
    ]
    values = torch.tensor(stack_targets(skip_unlabeled(loaded, targets)))
    if not len(loaded.rows):
        raise DataError(f"{table.label} has no rows with a {names[0]!r}.")

    messages, weights = table.messages + loaded.describe_skipped(), None
    if weight := reading["weight"] and table.find_column(reading["weight"]):
        weights = torch.tensor(parse_weights(reading["weight"], loaded[weight], options, loaded.rows))
    elif reading["weight"]:
        messages.append(f"There is no column {reading['weight']!r} of weights, so all rows have weight 1.")

    encoder = BatchEncoder(reading, options)
    for start in range(0, len(loaded.rows), BATCH_ROWS):
        batch = slice(start, start + BATCH_ROWS)
        rows = loaded.rows[batch]
        inputs = encoder.encode({name: loaded.columns[source_names[name]].take(rows) for name in encoder.kinds}, rows)
        batch_weights = None if weights is None else weights[batch]
        yield Chunk(rows.tolist(), torch.from_numpy(inputs), values[batch], batch_weights, [] if start else messages)
    encoder.warn_unseen()


def open_pair(source: tuple[Any, ...], reading: Reading) -> tuple[Table, dict[str, str]]:
    """Open (X, y) or (X, y, weights) as one table, in which y and the weights have their training names."""
    if len(source) not in (2, 3) or is_path(source[0]):
        raise DataError("Expected a table with the target column, or (X, y) or (X, y, weights) as frames or arrays.")

    frame, messages = to_frame(source[0]), list[str]()
    table, matched = open_matching(frame, reading)
    (inputs,) = table.batches
    columns = {name: inputs[source_name] for name, source_name in matched.items()}

    roles = [("target", to_list(reading["target"])), ("weight", to_list(reading["weight"]))]
    for (role, names), argument in zip(roles, source[1:]):
        values = align_values(frame, argument, role, messages)
        if len(values) != len(names):
            raise DataError(f"The {role}s have {len(values)} columns, and the model takes {len(names)}.")
        keys = names if set(names) == set(values) else list(values)  # by name, or else by position
        columns |= {name: to_cells(pd.Series(values[source_name])) for name, source_name in zip(names, keys)}

    table = Table("The table", list(columns), True, iter([pa.table(columns)]), messages=messages)
    return table, {name: name for name in columns}


def open_matching(source: Any, reading: Reading, targets: Sequence[str] = ()) -> tuple[Table, dict[str, str]]:
    """Return `source` as a Table, and a mapping from the model's column names to the table's."""
    source = wrap_single_row(source, reading["columns"])
    expected = reading["names"] if reading["header"] else []
    fixed_options = {name: reading["reader"].get(name) for name in INTERNAL_OPTIONS}
    fixed_options["subheader"] = reading["subheader"]

    def open_with(options: Mapping[str, Any]) -> tuple[Table, dict[str, str]]:
        table = open_table(source, {**options, **fixed_options}, expected, reading["encoding"])
        return table, match_columns(table, reading, targets)

    # The file of a model with one input may be one column, with spaces and commas in its cells.
    if len(reading["columns"]) == 1 and is_path(source):
        is_lines = reading["columns"][0]["kind"] == "text" and str(source).lower().endswith(".txt")
        with suppress(DataError):
            table, names = open_with({"delim": "\t", "quote": ""} if is_lines else {"delim": "\t"})
            if is_lines or (expected and table.has_header):
                return table, names

    # A new file need not have the training file's preamble, sheet or dialect.
    portable = {key: value for key, value in reading["reader"].items() if key not in ("skip", "encoding", "header")}
    for options in (portable, {}):
        with suppress(DataError):
            return open_with(options)
    return open_with(reading["reader"])


def wrap_single_row(source: Any, columns: list[Column]) -> Any:
    """Convert a single row, which is a list, a Series or a dict, to a table."""
    if isinstance(source, Mapping) and not hasattr(source, "shape"):  # a sparse DOK matrix is a mapping too
        flat = [source.get(column["name"], []) for column in columns if column["kind"] != "vector"]
        return [source] if flat and all(map(np.isscalar, flat)) else source
    if np.ndim(source) == 1 and len(columns) > 1 and not isinstance(next(iter(source), None), Mapping):
        return source.to_frame().T if hasattr(source, "to_frame") else [list(source)]
    return source


class BatchEncoder:
    """Encodes batches of new rows for a trained model, and counts the labels that training did not see."""

    def __init__(self, reading: Mapping[str, Any], options: ParsingOptions) -> None:
        self.columns: list[Column] = reading["columns"]
        self.kinds = {column["name"]: column["kind"] for column in self.columns}
        self.options = options
        self.unseen_counts: Counter[str] = Counter()
        self.row_count = 0

    def encode(self, cells: Mapping[str, Cells], row_numbers: np.ndarray) -> np.ndarray:
        parsed = self.options.parse(cells, self.kinds, row_numbers)
        self.row_count += len(row_numbers)
        for column in self.columns:
            if "levels" in column:
                labels = parsed[column["name"]]
                codes = encode_labels(column["levels"], labels, self.options.legacy)
                self.unseen_counts[column["name"]] += int(((codes == 0) & (labels != "")).sum())
        return encode_rows(self.columns, parsed, self.options.legacy)

    def warn_unseen(self) -> None:
        """Warn if most of a column is unseen, allowing for its fraction of rare labels in training."""
        for column in self.columns:
            name, count = column["name"], self.unseen_counts[column["name"]]
            if count > max(10, self.row_count * (1 + column.get("rare", 0)) / 2):
                warnings.warn(
                    f"In {count:,} of {self.row_count:,} rows, {name!r} has a value that training saw rarely or never."
                    " Check that it is written as in the training table.",
                    stacklevel=1,
                )
