"""Open a file, a directory, a DataFrame or an array as a `Table`."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from mlplab.errors import DataError, suggest_choice
from mlplab.files import expand_path
from mlplab.readers.table.delimited import detect_dialect, detect_encoding, read_grid
from mlplab.readers.table.rows import GridTable, Table, create_unique_names, validate_size

BATCH_ROWS = 32_768
PARQUET_SUFFIXES = (".parquet", ".pq")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
COMMON_OPTIONS = ("header", "subheader", "sheet", "decimal_separator", "dayfirst")
# Set for upgraded runs. "legacy" ignores merged Excel cells, a Parquet RangeIndex and changed headers, and "realign"
# matches the columns below a changed header by name.
INTERNAL_OPTIONS = ("legacy", "realign")
TEXT_OPTIONS = {  # each with a pattern and a description of its values
    "encoding": (r".+", "a name, such as cp1252"),
    "skip": (r"\d+", "a count of lines"),
    "delim": (r'[^"\r\n]+', "a separator, such as ';'"),
    "quote": (r"[^\w\s,;|]?", "one punctuation mark, or ''"),
    "escape": (r"[^\w\s,;|]?", "one punctuation mark, or ''"),
    "comment": (r"\D*", "a prefix, such as '#'"),
}


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def validate_reader_options(source: Any, options: Mapping[str, Any]) -> None:
    is_text = is_path(source) and Path(source).suffix.lower() not in PARQUET_SUFFIXES + SPREADSHEET_SUFFIXES
    valid = [*COMMON_OPTIONS, *TEXT_OPTIONS] if is_text else COMMON_OPTIONS
    for name, value in options.items():
        if name not in (*valid, *INTERNAL_OPTIONS):
            hint = suggest_choice(name, valid)
            raise DataError(f"data.reader has no option {name!r} for this kind of table. {hint}")
        if name in TEXT_OPTIONS and not re.fullmatch(TEXT_OPTIONS[name][0], str(value)):
            raise DataError(f"data.reader.{name} must be {TEXT_OPTIONS[name][1]}, not {value!r}.")


def open_table(
    source: Any, options: Mapping[str, Any], expected: Sequence[str] = (), default_encoding: str | None = None
) -> Table:
    """Open `source` with the `data.reader` options. A line that has the `expected` names is the header."""
    if not is_path(source):
        return open_frame(to_frame(source))

    path = expand_path(source)
    if not path.exists():
        raise DataError(f"{path} does not exist. Pass the path of a CSV, TSV, Parquet or Excel file.")

    with translate_errors(path):
        if path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
            return open_parquet(path, options)
        if path.suffix.lower() in SPREADSHEET_SUFFIXES:
            return open_spreadsheet(path, options, expected)
        return open_delimited(path, options, expected, default_encoding)


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise DataError(
            f"{path} cannot be decoded: {error}. Name its encoding, as in data.reader={{encoding:cp1252}}, or save it"
            " as UTF-8."
        ) from error
    except (OSError, LookupError, csv.Error, pa.ArrowException, CalamineError) as error:
        raise DataError(f"{path} cannot be read: {' '.join(str(error).split())[:300]}") from error


def read_batches(path: Path, batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    with translate_errors(path):
        yield from batches


def open_delimited(
    path: Path, options: Mapping[str, Any], expected: Sequence[str], default_encoding: str | None
) -> Table:
    encoding = str(options.get("encoding") or detect_encoding(path, default_encoding))
    dialect = detect_dialect(path, encoding, options)
    table = GridTable(str(path), read_batches(path, read_grid(path, encoding, dialect, options)), options, expected)
    table.delimiter = dialect.delimiter

    if not encoding.lower().startswith("utf"):
        table.encoding = encoding
        if not options.get("encoding"):
            table.messages.append(f"The text is read as {encoding}. For another, set data.reader={{encoding:NAME}}.")
    return table


def open_spreadsheet(path: Path, options: Mapping[str, Any], expected: Sequence[str]) -> Table:
    """Open the sheet that `options` specify by name or position, or else the first visible worksheet."""
    with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as workbook:
        names = workbook.sheet_names
        worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        visible = [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
        choice = options.get("sheet", visible[0] if visible else 0)
        name = names[choice] if choice in range(len(names)) else str(choice)

        rows: list[list[Any]] = []
        if name in names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=path.suffix.lower() != ".ods")
            validate_size(path, sheet.height, sheet.width)
            rows = sheet.to_python() if options.get("legacy") else read_sheet(sheet)

    hint = f"Its sheets are {', '.join(map(repr, names))}: choose one with data.reader={{sheet:NAME}}."
    if not rows:
        raise DataError(f"{path} has no cells in a sheet {name!r}. {hint}")

    grid = pa.table({str(index): list(map(format_cell, cells)) for index, cells in enumerate(zip(*rows))})
    table = GridTable(str(path), iter([grid]), options, expected)
    table.sheet_hint = f"That is sheet {name!r}. {hint}" if len(names) > 1 else ""
    return table


def read_sheet(sheet: CalamineSheet) -> list[list[Any]]:
    """Return the rows, with a merged cell repeated in each row that it spans."""
    rows = sheet.to_python()
    first_row, first_column = sheet.start or (0, 0)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        if top >= first_row and 0 <= (column := left - first_column) < sheet.width:
            for row in rows[top - first_row : bottom - first_row + 1]:
                row[column] = rows[top - first_row][column]
    return rows


def format_cell(cell: object) -> str:
    """Format a cell unambiguously: the point of 1.234 could separate thousands, and 1:02:03 could be a time of day."""
    if isinstance(cell, timedelta) and cell.days == 0:
        return f"0 days, {cell}"
    if not isinstance(cell, float):
        return str(cell)
    text = str(cell).removesuffix(".0")
    return text + "0" if text[-4:-3] == "." and 1 <= abs(cell) < 1000 else text


def open_parquet(path: Path, options: Mapping[str, Any]) -> Table:
    """Open a file, or a directory of parts in numeric order. A subdirectory named key=value adds a column."""
    dataset = (
        pyarrow.dataset.dataset(find_parts(path), partitioning="hive", partition_base_dir=str(path))
        if path.is_dir()
        else pyarrow.dataset.dataset(path)
    )
    schemas = [dataset.schema, *(part.physical_schema for part in dataset.get_fragments())]
    schema = pa.unify_schemas(schemas, promote_options="permissive") if path.is_dir() else dataset.schema

    fields = [name for name in schema.names if not re.fullmatch(r"__index_level_\d+__|__null_dask_index__", name)]
    row_count = dataset.count_rows()
    index = {} if path.is_dir() or options.get("legacy") else read_range_index(schema, row_count)
    names = create_unique_names([*index, *fields])
    pandas_columns = (schema.pandas_metadata or {}).get("columns", [])
    categorical = {column["field_name"] for column in pandas_columns if column["pandas_type"] == "categorical"}

    def read_parts() -> Iterator[pa.Table]:
        offset = 0
        for part in dataset.get_fragments():
            for batch in part.to_batches(schema, columns=fields, batch_size=BATCH_ROWS, batch_readahead=1):
                columns = [
                    cells.dictionary_encode() if name in categorical and pa.types.is_integer(cells.type) else cells
                    for name, cells in zip(fields, batch.columns)
                ]
                yield pa.table([cells.slice(offset, len(batch)) for cells in index.values()] + columns, names=names)
                offset += len(batch)

    return Table(str(path), names, True, read_batches(path, read_parts()), row_count=row_count)


def read_range_index(schema: pa.Schema, row_count: int) -> dict[str, pa.Array]:
    """Return a named RangeIndex as a column. pandas stores it only in the metadata."""
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and index["name"] not in (None, *schema.names):
            values = np.arange(index["start"], index["stop"], index["step"])
            return {index["name"]: pa.array(values)} if len(values) == row_count else {}
    return {}


def find_parts(directory: Path) -> list[str]:
    relative_paths = [file.relative_to(directory) for file in directory.rglob("*") if file.is_file()]
    parts = [
        str(directory / file)
        for file in relative_paths
        if file.suffix.lower() in PARQUET_SUFFIXES and not any(name.startswith(("_", ".")) for name in file.parts)
    ]
    if not parts:
        raise DataError(f"{directory} is a directory without Parquet files. Pass the path of the table's file.")
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda digits: digits[0].zfill(20), part))


def to_frame(source: Any) -> pd.DataFrame:
    if (
        isinstance(source, Mapping)
        and not hasattr(source, "shape")
        and all(map(pd.api.types.is_scalar, source.values()))
    ):
        source = [source]  # one row
    elif not isinstance(source, pd.DataFrame | pd.Series) and hasattr(source, "toarray"):  # a SciPy sparse matrix
        validate_size("The sparse matrix, as a dense table,", source.shape[0], int(np.prod(source.shape[1:])))
        source = source.toarray()

    try:
        frame = pd.DataFrame(np.asarray(source) if hasattr(source, "detach") else source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"A table is a path, a DataFrame or an array of [rows, columns]: {error}") from error
    if not frame.shape[1]:
        raise DataError("The table is empty.")
    return frame


def open_frame(frame: pd.DataFrame) -> Table:
    """Open a DataFrame. An index that has a name becomes a column."""
    validate_size("The table", 0, frame.shape[1])
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame

    names = create_unique_names(frame.columns)
    batch = pa.table([to_cells(series) for _, series in frame.items()], names=names)
    unnamed = [name for name, original in zip(names, frame.columns) if original == ""]
    has_header = list(frame.columns) != list(range(frame.shape[1]))
    return Table("The table", names, has_header, iter([batch]), unnamed, row_count=len(frame))


def to_cells(series: pd.Series) -> pa.Array:
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if isinstance(getattr(series.dtype, "categories", series).dtype, pd.IntervalDtype | pd.PeriodDtype):
        series = series.astype("string")

    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # values of mixed types
        return pa.array(series.astype("string"))


def to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return [value] if np.isscalar(value) else list(value)


def is_name(value: Any) -> bool:
    return isinstance(value, str | int | np.integer)


def is_column_list(target: Any, frame: pd.DataFrame | None) -> bool:
    """Return whether `target` is a list of column names, rather than one value for each row."""
    if hasattr(target, "shape") or isinstance(target, Mapping) or not all(map(is_name, to_list(target))):
        return False
    is_unique = len(set(target)) == len(target)
    return is_unique and (frame is None or len(target) != len(frame) or set(target) < set(frame.columns))


def open_frame_with_values(frame: pd.DataFrame, target: Any, weight: Any) -> tuple[Table, Any, Any]:
    """Open a frame. If `target` or `weight` are values, add them as columns, and return those columns' names."""
    added: dict[str, Any] = {}
    messages: list[str] = []
    if not is_name(target) and not is_column_list(target, frame):
        added = align_values(frame, target, "target", messages)
        target = list(added)
    if weight is not None and not is_name(weight):
        added["row weight"], *extra_columns = align_values(frame, weight, "weight", messages).values()
        if extra_columns:
            raise DataError(f"weight has {1 + len(extra_columns)} columns. Pass one number per row.")
        weight = "row weight"

    table = open_table(frame.assign(**added), {})
    table.has_header = open_table(frame.iloc[:0], {}).has_header
    table.messages += messages
    return table, target, weight


def align_values(frame: pd.DataFrame, source: Any, role: str, messages: list[str]) -> dict[str, Any]:
    """Return the columns of `source` in the order of the frame's rows: by index, if both have the same one."""
    values = to_frame(source)
    if len(values) != len(frame):
        raise DataError(f"{len(frame):,} rows need as many {role}s, not {len(values):,}.")

    indexed = isinstance(source, pd.Series | pd.DataFrame) and values.index.is_unique and frame.index.is_unique
    if indexed and not values.index.equals(frame.index) and frame.index.isin(values.index).all():
        values = values.loc[frame.index]
        messages.append(f"The {role}s are matched to the rows by index. To match by position, pass them as an array.")

    def get_name(column: object) -> str:
        if isinstance(column, str):
            return column.strip()
        return role if values.shape[1] == 1 else f"{role}_{column}"

    return {get_name(column): series.array for column, series in values.items()}


def match_columns(table: Table, reading: Mapping[str, Any], targets: Sequence[str] = ()) -> dict[str, str]:
    """Return the table's name for each input of the model, and for `targets`. Without names, match by position."""
    inputs = [column["name"] for column in reading["columns"]]
    required = [*inputs, *targets]
    if table.has_header or (table.has_ambiguous_header and reading["header"] and len(table.names) > 1):
        found = {name: source_name for name in required if (source_name := table.find_column(name))}
        if len(found) == len(required):
            return found
        if reading["header"] or found.keys() & inputs:
            raise create_missing_columns_error(table, [name for name in required if name not in found], found)

    names = reading["names"]
    unweighted = [name for name in names if name != reading["weight"] or name in inputs]
    without_targets = [
        [name for name in order if name not in to_list(reading["target"])] for order in (names, unweighted)
    ]
    for order in [names, unweighted] if targets else [names, *without_targets]:
        if len(order) == len(table.names):
            return {name: table.names[order.index(name)] for name in required}
    raise DataError(
        f"{table.label} has {len(table.names)} columns, and none of the model's names. It needs the training table's"
        f" {len(names)} in their order"
        + ("." if targets else f", or the {len(without_targets[1])} besides the target.")
    )


def create_missing_columns_error(table: Table, absent: list[str], found: Mapping[str, str]) -> DataError:
    unused = set(table.names) - set(found.values())
    hint = suggest_choice(absent[0], unused) if unused else ""
    return DataError(
        f"{table.label} lacks the column{'s' * (len(absent) > 1)} {', '.join(map(repr, absent[:10]))}, which"
        f" the model was trained with. {hint if hint.startswith('Did') else ''}".strip()
    )
