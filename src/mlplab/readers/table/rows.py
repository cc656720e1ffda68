"""The rows of a table: the titles and the header of a grid of strings, and which rows below them are data.

Every row of typed input is data. A text or Excel file may also contain empty rows, repeated headers, footnotes and
totals.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlplab.errors import DataError, suggest_choice
from mlplab.readers.table.values import (
    MISSING_MARKERS,
    format_list,
    is_number,
    match_pattern,
    normalize_cells,
    parse_quantities,
)

MAX_CELLS = 500_000_000
MAX_COLUMNS = 50_000
MAX_TITLE_LINES = 30
SAMPLE_LINES = 200

# The reasons for skipping a row
EMPTY = "empty"
HEADER = "repeated header"
FOOTNOTE = "footnote"
TOTAL = "total or mean of other rows"
EXCLUDED = "not used by the stored run"
NO_TARGET = "no target"

TOTAL_WORDS = (
    "(grand |sub[- ]?)?total(s|e|es|en|t)?|sum|all|overall|average|avg|mean|(gesamt|zwischen)?summe|(ins)?gesamt"
    "|(gesamt)?ergebnis|mittelwert|durchschnitt|somme|moyenne|suma|soma|summa|promedio|totaal|razem|toplam|итого|всего"
    "|σ|合計|合计|总计|総計|小計|小计|平均|합계|총계|소계|평균"
)
TOTAL_LABEL = rf"(?i)(^|\PL)({TOTAL_WORDS})(\PL|$)"
LABEL_COLUMN_COUNT = 5  # the leading columns that are searched for the label of a total
MAX_CHECKED_COLUMNS = 20
SUM_TOLERANCE = 0.002  # relative, because the terms may have been rounded
MEAN_TOLERANCE = 0.01  # in standard deviations of the column

Lines = list[list[str]]


@dataclass
class Table:
    label: str  # for messages
    names: list[str]  # without a header, the positions: "0", "1", ...
    has_header: bool
    batches: Iterator[pa.Table]
    unnamed: list[str] = field(default_factory=list)  # the columns whose header cell is empty
    typed: bool = True  # False for text and Excel files, whose cells are all strings
    has_ambiguous_header: bool = False  # the first row could also be a header
    has_subheader: bool = False  # a line such as units was skipped below the header
    row_count: int = 0  # 0 if unknown before reading
    delimiter: str | None = None
    encoding: str | None = None  # set only for a text file that is not Unicode
    sheet_hint: str = ""  # for messages, if the workbook has other sheets
    # `messages` and `repeated_headers` are appended to as `batches` is consumed.
    messages: list[str] = field(default_factory=list)
    repeated_headers: list[int] = field(default_factory=list)

    def find_column(self, name: object) -> str | None:
        """Return the column of this name, ignoring case, spaces and underscores if the match is unique."""
        if str(name) in self.names:
            return str(name)
        matches = [column for column in self.names if normalize_name(column) == normalize_name(name)]
        return matches[0] if len(matches) == 1 else None

    def resolve_column(self, setting: str, name: object) -> str:
        """Return the column that `setting` specifies by name or by position."""
        if column := self.find_column(name):
            return column
        if re.fullmatch(r"-?\d+", str(name)) and -len(self.names) <= int(str(name)) < len(self.names):
            return self.names[int(str(name))]

        hint = suggest_choice(name, self.names)
        if not self.has_header:
            hint = (
                f"No header was found, so use an index from 0 to {len(self.names) - 1}, or -1 for the last. If the"
                " first line is a header, set data.reader={header:true}."
            )
        raise DataError(f"{self.label} has no column {name!r} for {setting}. {self.sheet_hint or hint}")

    def read_within_limits(self) -> Iterator[pa.Table]:
        """Yield the batches to a caller that keeps them all in memory."""
        validate_size(self.label, self.row_count, len(self.names))
        row_count = 0
        for batch in self.batches:
            row_count += len(batch)
            validate_size(self.label, row_count, len(self.names))
            yield batch

        if not row_count:
            raise DataError(f"{self.label} has a header but no rows.")


def validate_size(label: object, row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise DataError(f"{label} has {column_count:,} columns, over the limit of {MAX_COLUMNS:,}.")
    if row_count * column_count > MAX_CELLS:
        raise DataError(f"{label} is over the limit of {MAX_CELLS:,} cells.")


class GridTable(Table):
    """A table in a grid of strings. Its header is found from the first batch and the `data.reader` options."""

    def __init__(
        self, label: str, grid: Iterator[pa.Table], options: Mapping[str, Any], expected: Sequence[str]
    ) -> None:
        if (first_batch := next(grid, None)) is None:
            raise DataError(f"{label} is empty.")
        validate_size(label, 0, first_batch.num_columns)

        lines = sample_lines(first_batch)
        top = count_title_lines(lines)
        header = options.get("header")
        header_index = find_header(lines, top, expected, header)

        start = top if header_index is None else header_index + 1
        while header_index is not None and options.get("subheader", True) and is_subheader(lines[start:]):
            start += 1

        cells = list(map(str, range(len(lines[0])))) if header_index is None else get_cells(first_batch, header_index)
        if has_row_names(cells, lines[start:]):
            cells = ["", *cells]

        batches = self.align_batches(chain([first_batch.slice(start)], grid))
        super().__init__(label, create_unique_names(cells), header_index is not None, batches, typed=False)
        self.unnamed = [name for name, cell in zip(self.names, cells) if not cell]
        self.has_ambiguous_header = header is None and not self.has_header and not any(map(is_number, lines[top]))
        self.has_subheader = header_index is not None and start > header_index + 1
        self.options = options
        self.number_columns = find_number_columns(lines[start:])
        self.part_names = self.names  # the header of the current part of a joined file

        titles = [" ".join(lines[index]).strip() for index in range(start) if index != header_index]
        if example := next(filter(None, titles), None):
            self.messages.append(f"Skipped lines above the data: {len(titles)}, such as {example[:60]!r}.")

    def align_batches(self, batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yield the data under `names`, and fill in `repeated_headers` and `messages`."""
        offset, short_rows = 0, []
        for batch in batches:
            if self.has_header and self.options.get("realign"):
                batch = self.realign_parts(batch, offset)
            elif self.has_header and len(self.names) > 1:
                self.repeated_headers += [offset + row for row in self.find_repeated_headers(batch, offset)]
            short_rows += self.check_field_counts(batch, offset)
            offset += len(batch)

            padding = [pa.nulls(len(batch), pa.string())] * (len(self.names) - batch.num_columns)
            yield pa.table(batch.columns[: len(self.names)] + padding, names=self.names)

        if short_rows:
            self.messages.append(
                f"Rows with too few fields, padded with missing values: {len(short_rows):,}, from row {short_rows[0]}."
            )

    def realign_parts(self, batch: pa.Table, offset: int) -> pa.Table:
        """Treat each row with most of `names` as a header, and match the columns below it to `names`."""
        headers = find_rows_with_names(batch, self.names)
        self.repeated_headers += [offset + row for row in headers]
        if not headers and self.part_names == self.names:
            return batch

        parts = []
        for start, end in pairwise([0, *headers, len(batch)]):
            if start < end and start in headers:
                self.part_names = create_unique_names(get_cells(batch, start))
            columns = dict(zip(map(normalize_name, self.part_names), batch[start:end].columns))
            nulls = pa.nulls(end - start, pa.string())
            parts.append(pa.table({name: columns.get(normalize_name(name), nulls) for name in self.names}))
        return pa.concat_tables(parts)

    def find_repeated_headers(self, batch: pa.Table, offset: int) -> list[int]:
        """Return the row indices of exact copies of the header. Raise DataError for a header that differs."""
        is_copy = np.ones(len(batch), bool)
        name_counts = []
        for name, cells in zip(self.names, batch.columns):
            if name not in self.unnamed and is_copy.any():
                is_name = pc.is_in(cells, pa.array([name, f" {name}"])).to_numpy()
                name_counts.append(is_name.sum())
                is_copy &= is_name

        words = [name for name in self.names if not is_number(name)]
        if self.number_columns and batch.num_columns >= len(self.names) and not self.options.get("legacy"):
            has_name = pc.is_in(batch.column(self.number_columns[0]), pa.array(words, pa.string())).to_numpy()
            for row in np.flatnonzero(has_name & ~is_copy):
                if 2 * len(set(get_cells(batch, int(row))) & set(self.names)) > len(self.names):
                    raise DataError(
                        f"{self.label} has a different header in row {offset + row}. Use the same columns in the same"
                        " order in every part of the file, or combine the parts with pandas.concat."
                    )

        # If every column also has its name in other rows, the copies are data.
        return np.flatnonzero(is_copy).tolist() if words and is_copy.sum() in name_counts else []

    def check_field_counts(self, batch: pa.Table, offset: int) -> list[int]:
        """Raise if a row has more fields than `names`. Return the rows that have fewer, but more than one."""
        width = len(self.names)
        for column in batch.columns[width:]:
            if (row := pc.index(pc.not_equal(pc.utf8_trim_whitespace(column), ""), True).as_py()) >= 0:
                cells = get_cells(batch, row)
                raise DataError(
                    f"{self.label} has {width} fields a line, but {len(cells)} in row {offset + row}:"
                    f" {', '.join(cells)[:80]!r}. Put quotes around a cell that contains the separator, or set the"
                    " separator, as in data.reader={delim:';'}."
                )

        if min(width, batch.num_columns) < 2:
            return []
        is_short = batch.column(width - 1).is_null().to_numpy() if width <= batch.num_columns else True
        return (offset + np.flatnonzero(is_short & batch.column(1).is_valid().to_numpy())).tolist()


def normalize_name(name: object) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", str(name)).casefold())


def create_unique_names(names: Iterable[object]) -> list[str]:
    """Return `names` with each empty name replaced by its index, and repeats suffixed with (2), (3), ..."""
    counts: Counter[str] = Counter()
    unique_names = []
    for position, original in enumerate(names):
        name = str(original).strip() or str(position)
        counts[name] += 1
        unique_names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return unique_names


def get_cells(batch: pa.Table, row: int) -> list[str]:
    cells = (column[row].as_py() for column in batch.columns)
    return [cell.strip() for cell in cells if cell is not None]


def sample_lines(batch: pa.Table) -> Lines:
    """Return the first lines, padded or truncated to the most common field count, preferring a count above 1."""
    lines = list(zip(*(column[:SAMPLE_LINES].to_pylist() for column in batch.columns)))
    counts = Counter(len(line) - line.count(None) for line in lines)
    width = max(counts, key=lambda count: (count > 1 and 10 * counts[count] > len(lines), counts[count]))
    return [[(cell or "").strip() for cell in line[:width]] for line in lines]


def find_header(lines: Lines, top: int, expected: Sequence[str], header: bool | None) -> int | None:
    """Return the index of the header, if there is one. `top` is the first line below the titles."""
    if header is False:
        return None
    if (index := find_line_with_names(lines, expected)) is not None:
        return index
    if header or has_words_above_numbers(lines[top:], min_columns=1):
        return top
    if is_subheader(lines[top + 1 :]):
        return top + 1
    return top if is_numeric_header(lines[top:]) else None


def is_mostly_filled(line: list[str]) -> bool:
    return 2 * sum(map(bool, line)) > len(line)


def count_title_lines(lines: Lines) -> int:
    """Return the number of leading title lines, which fill at most half of the columns and fewer than data lines."""
    counts = [sum(map(bool, line)) for line in lines]
    min_count = min((count for count in counts[len(lines) // 2 : -3] if count > 1), default=len(lines[0]))
    indices = range(min(len(lines), MAX_TITLE_LINES))
    return next((index for index in indices if is_mostly_filled(lines[index]) or counts[index] >= min_count), 0)


def find_line_with_names(lines: Lines, expected: Sequence[str]) -> int | None:
    """Return the first line that has most of the `expected` names. A filled line takes precedence over a title."""
    keys = set(map(normalize_name, expected))
    limit = MAX_TITLE_LINES if len(lines[0]) > 1 else 1  # in a single column, the lines above could be data
    counts = [len(keys.intersection(map(normalize_name, line))) for line in lines[:limit]]
    if not any(counts):
        return None
    return max(range(len(counts)), key=lambda index: (2 * counts[index] > max(counts), is_mostly_filled(lines[index])))


def find_rows_with_names(batch: pa.Table, names: Sequence[str]) -> list[int]:
    """Return the rows that contain most of `names` in any order, two of them in the first four columns."""
    words = [name.lower() for name in names if not is_number(name)]
    columns = (pc.utf8_lower(pc.utf8_trim_whitespace(column)) for column in batch.columns[:4])
    counts = np.sum([pc.is_in(column, pa.array(words, pa.string())).to_numpy() for column in columns], axis=0)
    rows = np.flatnonzero(counts >= 2).tolist()
    if len(words) < 2 or len(rows) > max(2, len(batch) / 3):  # such as grades in columns named A, B and C
        return []

    keys = set(map(normalize_name, words))
    return [row for row in rows if 2 * len(keys.intersection(map(normalize_name, get_cells(batch, row)))) > len(keys)]


def find_number_columns(lines: Lines) -> list[int]:
    return [index for index, cells in enumerate(zip(*lines[:20])) if 2 * sum(map(is_number, cells)) > len(cells)]


def has_words_above_numbers(lines: Lines, min_columns: int) -> bool:
    cells = [lines[0][index] for index in find_number_columns(lines[1:])]
    present = [cell for cell in cells if cell not in MISSING_MARKERS]
    return len(cells) >= min_columns and 2 * sum(map(is_number, present)) < len(present)


def is_numeric_header(lines: Lines) -> bool:
    """Return whether the first line is the positions 0, 1, 2, ..., or evenly spaced years above values that are not."""
    positions = list(map(str, range(len(lines[0]))))
    if len(positions) > 2 and lines[0] in (positions, ["", *positions[:-1]]):
        return True

    columns = [cells for cells in zip(*lines[:20]) if is_number(cells[0])]
    is_year = np.array([[bool(re.fullmatch(r"(19|20)\d\d", cell)) for cell in cells] for cells in columns])
    if len(columns) < 2 or len(lines) < 2 or not is_year[:, 0].all() or is_year[:, 1:].mean() > 0.5:
        return False
    steps = np.diff([int(cells[0]) for cells in columns])
    return bool((steps == steps[0]).all() and 0 < abs(steps[0]) <= 10)


def is_subheader(lines: Lines) -> bool:
    """Return whether the first line is one such as units: words above the numbers, and no cell that could be data."""
    is_data = (
        is_number(cell.lstrip("<>≤≥=")) or (cell not in MISSING_MARKERS and cell in rest) for cell, *rest in zip(*lines)
    )
    return has_words_above_numbers(lines, min_columns=2) and not any(is_data)


def has_row_names(header: list[str], lines: Lines) -> bool:
    """Return whether each line starts with a unique name for which `header` has no field, as R writes tables."""
    names = [line[0] for line in lines]
    is_wider = all(len(line) == len(header) + 1 for line in lines) and any(line[-1] for line in lines)
    return is_wider and len(set(names)) == len(names) and not any(is_number(name) and "." in name for name in names)


class LoadedTable:
    """`loaded[name]` is a column's cells in `rows`. Every other row is in `skipped`, under one reason.

    `row_indices`, such as the rows of a stored run, replaces the rules for footnotes and totals.
    """

    def __init__(self, table: Table, missing: Sequence[Any] = (), row_indices: np.ndarray | None = None) -> None:
        chunks: dict[str, list[pa.Array]] = {name: [] for name in table.names}
        for batch in table.read_within_limits():
            for name, column in zip(table.names, batch.columns):
                chunks[name] += normalize_cells(column, missing).chunks

        self.table = table
        self.types = dict(zip(table.names, batch.schema.types))
        self.columns = {name: pa.chunked_array(parts) for name, parts in chunks.items()}
        self.rows = np.arange(len(self.columns[table.names[0]]))
        self.skipped: dict[str, np.ndarray] = {}

        if row_indices is not None:
            self.skip_rows(EXCLUDED, ~np.isin(self.rows, row_indices))
        if not table.typed:
            self.skip_non_data_rows(find_summaries=row_indices is None)

    def __getitem__(self, name: str) -> pa.ChunkedArray:
        cells = self.columns[name]
        return cells if len(cells) == len(self.rows) else cells.take(self.rows)

    def skip_rows(self, reason: str, mask: np.ndarray) -> None:
        """Move `self.rows[mask]` to `skipped[reason]`."""
        if len(rows := self.rows[mask]):
            self.skipped[reason] = np.union1d(self.skipped.get(reason, rows), rows)
            self.rows = self.rows[~mask]

    def skip_non_data_rows(self, find_summaries: bool) -> None:
        cell_counts = np.asarray(sum(cells.is_valid().to_numpy().astype(np.int32) for cells in self.columns.values()))
        self.skip_rows(HEADER, np.isin(self.rows, self.table.repeated_headers))
        self.skip_rows(EMPTY, cell_counts[self.rows] == 0)
        if len(self.columns) == 1 or not find_summaries:
            return

        self.skip_rows(FOOTNOTE, find_footnotes(self[self.table.names[0]], cell_counts[self.rows]))
        self.skip_totals()

    def skip_totals(self) -> None:
        """Skip rows that have a TOTAL_LABEL and equal a sum or mean of other rows. Equal labels are tested together."""
        groups = find_labeled_rows([self[name] for name in self.table.names[:LABEL_COLUMN_COUNT]])
        if not groups:
            return

        is_labeled = np.isin(np.arange(len(self.rows)), np.concatenate(groups))
        names = [name for name in self.columns if match_pattern(self[name].filter(is_labeled), r"\d").any()]
        number_counts, match_counts = np.zeros((2, len(self.rows)), int)
        has_new_value = np.zeros(len(self.rows), bool)
        for name in names[:MAX_CHECKED_COLUMNS]:
            values = parse_quantities(self[name])
            matches = match_aggregates(values, is_labeled)
            number_counts += ~np.isnan(values)
            match_counts += matches
            has_new_value |= matches & ~np.isin(values, values[~is_labeled])

        # Small integers can match by chance, so some match must be a value that no unlabeled row has.
        is_total = np.zeros(len(self.rows), bool)
        for group in groups:
            is_total[group] |= (2 * match_counts[group] >= number_counts[group]).all() and has_new_value[group].any()

        if is_labeled[-1] and not is_total[-1]:
            self.table.messages.append(
                f"Row {self.rows[-1]} is labeled like a total, but is not the sum or mean of other rows, so it is"
                " used as data. Delete it if it is a summary."
            )
        self.skip_rows(TOTAL, is_total)

    def describe_skipped(self, exclude: Collection[str] = ()) -> list[str]:
        messages = []
        for reason, rows in self.skipped.items():
            if reason not in exclude:
                noun = "rows" if len(rows) > 1 else "row"
                messages.append(f"Skipped {len(rows):,} {noun} ({reason}): {noun} {format_list(rows.tolist(), 5)}.")
        return messages


def find_footnotes(first_column: pa.ChunkedArray, cell_counts: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose only cell is text in the first column that no fuller row has there."""
    is_alone = (cell_counts == 1) & first_column.is_valid().to_numpy()
    if not is_alone.any():
        return is_alone

    is_data_value = pc.is_in(first_column, first_column.filter(~is_alone).unique()).to_numpy()
    return is_alone & ~is_data_value & match_pattern(first_column, r"\pL\pL|^\D+$")


def find_labeled_rows(columns: list[pa.ChunkedArray]) -> list[np.ndarray]:
    """Return groups of row indices: one for each total word, and one for a column's labels such as "East total"."""
    groups = []
    for cells in columns:
        rows = np.flatnonzero(match_pattern(cells, TOTAL_LABEL))
        labels = cells.take(rows)
        keys = pc.if_else(match_pattern(labels, rf"(?i)^\PL*({TOTAL_WORDS})\PL*$"), labels, "")
        groups += [rows[indices] for indices in keys.to_pandas().to_frame("key").groupby("key").indices.values()]
    return groups


def match_aggregates(values: np.ndarray, is_labeled: np.ndarray) -> np.ndarray:
    """Return whether each value is the sum or mean of all rows above it, all unlabeled rows, or an adjacent block."""
    terms = pd.Series(values).mask(is_labeled)
    blocks = terms.groupby(is_labeled.cumsum())  # a labeled row starts a block
    above = pd.Series(values).shift().expanding()

    matches = np.zeros(len(values), bool)
    for function in ("sum", "mean"):
        below = blocks.transform(function)
        tolerance = SUM_TOLERANCE * np.abs(values) if function == "sum" else MEAN_TOLERANCE * terms.std()
        for aggregate in (above.agg(function), terms.agg(function), below, below.shift()):
            matches |= np.abs(values - np.asarray(aggregate)) <= tolerance
    return matches
