"""Parsers for the cells of one column: numbers, durations, dates and vectors."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlplab.errors import DataError

type Cells = pa.ChunkedArray  # one column of numbers, durations, lists or text; null is a missing value
SAMPLE_SIZE = 2000
MAX_UNIT_LABELS = 10  # up to this many distinct values with a suffix, such as 3G, 4G and 5G, are labels
# Missing values in a column of numbers or dates. In other columns they are labels: NA may be North America.
MARKERS = "NA N/A NaN NaT <NA> Null None Nil ? - -- — . \\N #N/A #DIV/0! #VALUE! #REF! #NUM! #NAME? Inf -Inf Infinity"
MISSING_MARKERS = {"", *MARKERS.split(), *MARKERS.lower().split(), *MARKERS.upper().split()}
CURRENCY_SYMBOLS = "$€£¥₹₩₽"
CURRENCY_CODES = "USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|INR|BRL|MXN|SEK|NOK|DKK|PLN|KRW|SGD|HKD|ZAR"
SYMBOL = f"[{CURRENCY_SYMBOLS}%]"
NUMBER = {  # by decimal separator
    decimal: rf"^[+-]?(([0-9]+|[1-9][0-9]{{0,2}}(,[0-9]{{2}})*([{thousands} '’][0-9]{{3}})+)([{decimal}][0-9]*)?"
    rf"|[{decimal}][0-9]+)([eE][+-]?[0-9]+)?$"
    for decimal, thousands in [(".", ","), (",", ".")]
}
BOUND = r"^(?:[<>≤≥]=? ?)([-+]?[\d.,]+)$|^([\d.,]+)\+$"  # <1, ≥ 20 or 20+
DURATION = (
    r"^-?\d+ days?(,? \+?\d+:\d\d:\d\d(\.\d+)?)?$|^-?(\d+:)?\d+:[0-5]\d(\.\d+)?$|^P(\d+D)?T[\d.HMS]+$"
    r"|^(\d+(\.\d+)? ?(d|days?|h|hr|hours?|m|min|minutes?|s|sec|seconds?) ?)+$"
)
VECTOR = r"^\[[-+\d.e,\s]*\d\.?[,\s]+[-+\d.e,\s]*\d\.?\s*\]$"
TIME = r"(?i)[T ,]*\b(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)?$"
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = (
    rf"(?i)^(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{{4}})\b|\d{{4}}-\d\d$|\d\d?:\d\d"
    rf"|(19|20)\d\d(0[1-9]|1[012])[0-3]\d$|(\d\d?[- ])?{MONTH}[-., ]+\d)"
)
DAY_FORMATS = ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%Y %m %d", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %Y")
POSIX_LAST_YEAR = 2068
FIRST_AMBIGUOUS_YEAR = 2050


def is_text(cells: Cells) -> bool:
    return cells.type == pa.large_string()


def is_list(cells: Cells) -> bool:
    """Return whether the column's dtype is a list of numbers."""
    is_nested = cells.type.num_fields == 1 and hasattr(cells.type, "value_type")
    item_type = cells.type.value_type if is_nested else pa.null()
    return bool(pa.types.is_floating(item_type) or pa.types.is_integer(item_type))


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+−(]?[\d.,'’\s]*\d[.,]?([eE][+-]?\d+)?\)?", re.sub(SYMBOL, "", cell).strip()))


def is_integral(values: np.ndarray) -> bool:
    return bool((np.isnan(values) | (values == np.floor(values))).all())


def format_list(items: Sequence[object], limit: int = 100) -> str:
    return ", ".join(map(str, items[:limit])) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")


def to_text(cells: Cells) -> Cells:
    try:
        return cells.cast(pa.large_string())
    except pa.ArrowException:  # lists, structs and binary data
        strings = [None if cell is None else str(cell) for cell in cells.to_pylist()]
        return pa.chunked_array([strings], pa.large_string())


def normalize_cells(cells: Cells, missing: Sequence[object] = ()) -> Cells:
    """Keep numbers, durations and lists, and convert the rest to trimmed text. "" and `missing` become null."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_integer(cells.type) or pa.types.is_duration(cells.type) or is_list(cells):
        return cells
    if pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.float64())
        return pc.if_else(pc.is_finite(cells), cells, None)

    if pa.types.is_boolean(cells.type):
        cells = pc.if_else(cells, "True", "False")
    return mask_markers(pc.utf8_trim_whitespace(to_text(cells)), ["", *map(str, missing)])


def mask_markers(cells: Cells, markers: Collection[str] = MISSING_MARKERS) -> Cells:
    """Replace `markers` with null in a text column."""
    if not is_text(cells):
        return cells
    is_marker = pc.is_in(cells, pa.array(markers, cells.type))
    return pc.if_else(is_marker, None, cells) if pc.any(is_marker).as_py() else cells


def sample_cells(cells: Cells) -> Cells:
    """Return a deterministic sample of the cells that are not missing."""
    indices = np.flatnonzero(cells.is_valid())
    if len(indices) > SAMPLE_SIZE:
        indices = np.sort(np.random.default_rng(0).choice(indices, SAMPLE_SIZE, replace=False))
    return mask_markers(cells.take(indices)).drop_null()


def match_pattern(text: Cells, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy()


def find_unparsed(cells: Cells, values: np.ndarray) -> np.ndarray:
    """Return the indices of the text cells that are NaN in `values` and are not missing markers."""
    indices = np.flatnonzero(np.isnan(values) & cells.is_valid().to_numpy())
    if not is_text(cells) or not len(indices):
        return indices[:0]
    return indices[mask_markers(cells.take(indices)).is_valid().to_numpy()]


def strip_symbols(text: Cells) -> Cells:
    """Remove currency and percent symbols. (5) becomes -5, and $2M becomes 2e6."""
    text = pc.utf8_normalize(text, "NFKC")
    if match_pattern(text, r"\d ?[kKMB]\)?$").any():
        for suffix, exponent in [("[kK]", 3), ("M", 6), ("B", 9)]:
            text = pc.replace_substring_regex(text, rf"({SYMBOL}.*\d) ?{suffix}(\)?)$", rf"\1e{exponent}\2")

    text = pc.replace_substring_regex(text, rf" ?{SYMBOL} ?", "")
    return pc.replace_substring_regex(text, r"^(?:\((.*)\)$|−)", r"-\1")


def find_currencies(text: Cells) -> str:
    """Return the currency symbols that occur in the column."""
    amounts = pc.utf8_normalize(text.filter(match_pattern(text, r"\p{Sc}")), "NFKC")
    return "".join(symbol for symbol in CURRENCY_SYMBOLS if pc.any(pc.match_substring(amounts, symbol)).as_py())


def find_unit(sample: Cells) -> str:
    """Return the unit or currency code of over 90% of the cells, as in 76.7 kg or EUR 3.20, or else ""."""
    if not len(sample):
        return ""
    number = r" ?[-+−]?\d([\d.,]*\d)?([eE][-+]?\d+)? ?"
    templates = pc.replace_substring_regex(sample, number, "#", max_replacements=1)
    ((template, count),) = Counter(templates.to_pylist()).most_common(1)
    is_unit = count > 0.9 * len(sample) and re.fullmatch(rf"({CURRENCY_CODES})#|#[\w°][\w/]*", template)
    return template.strip("#") if is_unit else ""


def strip_unit(text: Cells, unit: str | None) -> Cells:
    return pc.replace_substring_regex(text, rf"^{unit} ?|(\d) ?{unit}$", r"\1") if unit else text


def find_decimal_separator(sample: Cells) -> str | None:
    """Return the decimal separator under which more cells are valid numbers, or None for a tie."""
    text = strip_symbols(sample)
    point_count, comma_count = (match_pattern(text, NUMBER[decimal]).sum() for decimal in ".,")
    if point_count == comma_count:
        return None
    return "." if point_count > comma_count else ","


def cast_numbers(cells: Cells) -> np.ndarray | None:
    """Return float64 if Arrow can cast every cell that is not missing, and None otherwise."""
    try:
        mask_markers(cells[:100]).cast(pa.float64(), safe=False)  # a failing cast is slow, so fail on a prefix
        values = mask_markers(cells).cast(pa.float64(), safe=False).to_numpy()
    except pa.ArrowException:
        return None
    return np.where(np.isfinite(values), values, np.nan)


def parse_numbers(text: Cells, decimal: str = ".", percent: float = 0.01) -> np.ndarray:
    """Return float64, with NaN for each cell that is not a finite number. `percent` is the value of 1%."""
    if decimal == "." and (values := cast_numbers(text)) is not None:
        return values

    stripped = strip_symbols(text)
    digits = pc.if_else(pc.match_substring_regex(stripped, NUMBER[decimal]), stripped, None)
    digits = pc.replace_substring(pc.replace_substring_regex(digits, rf"[^-+0-9eE{decimal}]", ""), ",", ".")
    values = digits.cast(pa.float64()).to_numpy().copy()

    if len(indices := np.flatnonzero(match_pattern(stripped, BOUND))):
        values[indices] = parse_bounds(stripped.take(indices), decimal)
    values = np.where(match_pattern(text, "[%％]"), values / (1 / percent), values)
    return np.where(np.isfinite(values), values, np.nan)


def parse_bounds(text: Cells, decimal: str) -> np.ndarray:
    """Parse ≥20 and 20+ as 20. A strict bound is offset by half a unit of its last digit: >20 is 20.5."""
    digits = pc.replace_substring_regex(text, BOUND, r"\1\2")
    precision = pc.utf8_length(pc.replace_substring_regex(digits, rf"^[^{decimal}]*[{decimal}]?", "")).to_numpy()
    direction = 1.0 * match_pattern(text, "^>[^=]") - match_pattern(text, "^<[^=]")
    return parse_numbers(digits, decimal) + direction * 0.5 / 10.0**precision


def parse_quantities(cells: Cells) -> np.ndarray:
    """Parse a column as numbers without a fitted format. Never raises: a cell that is not a number is NaN."""
    if is_text(cells):
        text = strip_unit(cells, find_unit(sample_cells(cells)))
        return parse_numbers(text, find_decimal_separator(sample_cells(text)) or ".")
    values = cast_numbers(cells)
    return parse_durations(cells) if values is None else values


def is_duration(sample: Cells) -> bool:
    """Return whether the cells are durations. Times of day and numbers with one unit, such as 5 m, are not."""
    if not is_text(sample):
        return bool(pa.types.is_duration(sample.type))
    durations = sample.filter(match_pattern(sample, DURATION))
    if len(durations) <= 0.95 * len(sample):
        return False

    units = pc.replace_substring_regex(durations, r"[\d. ]|(day|hour|minute|second)s", r"\1").unique().to_pylist()
    is_compound = match_pattern(durations, r"[:P]|[a-z] ?\d").any()
    if not is_compound and (len(units) == 1 or len(durations.unique()) <= MAX_UNIT_LABELS):
        return False
    clock_patterns = [rf"^(([01]?\d|2[0-3]):\d\d{seconds}|24:00.*)$" for seconds in ("", r":\d\d(\.\d+)?")]
    return not any(match_pattern(durations, pattern).all() for pattern in clock_patterns)


def parse_durations(cells: Cells) -> np.ndarray:
    """Return the seconds of 77:10:09, 45:30 (minutes and seconds), 3 days 04:00:00, 2h 50m or PT1H5M, or NaN."""
    if pa.types.is_duration(cells.type):
        return cells.to_numpy() / np.timedelta64(1, "s")

    seconds = np.full(len(cells), np.nan)
    if is_text(cells) and len(indices := np.flatnonzero(match_pattern(cells, DURATION))):
        text = pc.replace_substring_regex(cells.take(indices), r"^(-?)(\d+):([\d.]+)$", r"\1\2min \3s")
        text = pc.replace_substring_regex(text, r"d\b|d(\d)", r"D \1")  # pandas deprecates the unit "d"
        seconds[indices] = pd.to_timedelta(text.to_pandas(), errors="coerce").dt.total_seconds()
    return seconds


def parse_vectors(cells: Cells, size: int | None = None) -> np.ndarray | None:
    """Return [rows, size] from lists or from text such as [0.1, 2], or None if a cell is not such a vector."""
    try:
        if is_text(cells):
            items = pc.utf8_trim(pc.replace_substring(mask_markers(cells), ",", " "), "[] \n")
            cells = pc.utf8_split_whitespace(items)
        flat = pc.list_flatten(cells).cast(pa.float64()).to_numpy()
    except pa.ArrowException:
        return np.full((len(cells), size), np.nan) if size and cells.null_count == len(cells) else None

    sizes = set(pc.list_value_length(cells).drop_null().unique().to_pylist()) | ({size} if size else set())
    if len(sizes) != 1 or 0 in sizes:
        return None

    values = np.full((len(cells), sizes.pop()), np.nan)
    values[cells.is_valid().to_numpy()] = np.where(np.isfinite(flat), flat, np.nan).reshape(-1, values.shape[1])
    return values


def parse_dates(
    name: str, cells: Cells, dayfirst: bool | None, last_year: int | None = POSIX_LAST_YEAR
) -> tuple[np.ndarray, bool | None]:
    """Return seconds since 1970 (since midnight for a time of day), and whether the day precedes the month.

    A two-digit year is in the century that ends with `last_year`. With None, it is from 1969 to 2049, or an error.
    """
    if pa.types.is_duration(cells.type):
        return parse_durations(cells), dayfirst

    codes, distinct = pd.factorize(to_text(cells).to_pandas())
    text = pd.Series(distinct, dtype="string").str.normalize("NFKC")
    text = text.str.replace(r"^0 days,? ", "", regex=True)  # a duration under one day, in a column of times
    text = text.where(match_pattern(pa.chunked_array([text], pa.large_string()), DATE))
    seconds = to_seconds(to_timestamps(text, "ISO8601"))

    if len(remaining := text[text.notna() & seconds.isna()]):
        days = remaining.str.replace(TIME, "", regex=True).str.lower().str.replace(MONTH, r"\1", regex=True)
        days = days.str.replace(r"[-/., ]+", " ", regex=True)
        day_format, dayfirst = infer_day_format(name, remaining, days, dayfirst)
        timestamps = to_timestamps(days, day_format)
        if "%y" in day_format and last_year:
            timestamps = shift_century(timestamps, last_year)
        elif "%y" in day_format and len(ambiguous := remaining[timestamps.dt.year >= FIRST_AMBIGUOUS_YEAR]):
            raise DataError(
                f"In column {name!r}, the century of {ambiguous.iloc[0]!r} is ambiguous. Use 4-digit years."
            )
        seconds = seconds.fillna(to_seconds(timestamps).mask(days == "", 0.0) + parse_time_of_day(remaining))
    return np.append(seconds.to_numpy(float), np.nan)[codes], dayfirst


def infer_day_format(name: str, text: pd.Series, days: pd.Series, dayfirst: bool | None) -> tuple[str, bool | None]:
    """Return the format that parses the most `days`, and the updated `dayfirst`."""
    parsed = {pattern: to_seconds(to_timestamps(days, pattern)).mask(days == "", 0.0) for pattern in DAY_FORMATS}
    max_count = max(seconds.count() for seconds in parsed.values())
    best, *tied = (pattern for pattern, seconds in parsed.items() if seconds.count() == max_count)
    if not tied:
        return best, best.startswith("%d") if best in DAY_FORMATS[:4] else dayfirst
    if parsed[best].equals(parsed[tied[0]]):
        return best, dayfirst

    if dayfirst is None and not re.match(r"\d+\.\d+\.", text.iloc[0]):  # a date with dots starts with the day
        example = text[parsed[best] != parsed[tied[0]]].iloc[0]
        raise DataError(
            f"In column {name!r}, {example!r} could start with the day or the month. Write dates as 2024-12-31, or"
            " train with data.reader={dayfirst:true} or data.reader={dayfirst:false}."
        )
    return tied[0] if dayfirst is False else best, dayfirst


def parse_time_of_day(text: pd.Series) -> pd.Series:
    fields = text.str.extract(TIME)
    hour, minute, second = (fields[index].astype("Float64").fillna(0).astype(float) for index in range(3))
    meridiem = fields[3].fillna("").str.lower()
    hour = hour.where(meridiem == "", hour % 12 + 12 * (meridiem == "pm").astype(int))
    return 3600 * hour + 60 * minute + second


def shift_century(timestamps: pd.Series, last_year: int) -> pd.Series:
    years = timestamps.dt.year
    shifts = last_year - (last_year - years) % 100 - years
    for shift in set(shifts.dropna()) - {0}:
        timestamps = timestamps.mask(shifts == shift, timestamps + pd.DateOffset(years=int(shift)))
    return timestamps


def to_timestamps(text: pd.Series, pattern: str) -> pd.Series:
    return pd.to_datetime(text, format=pattern, errors="coerce", utc=True).dt.tz_localize(None).dt.as_unit("us")


def to_seconds(timestamps: pd.Series) -> pd.Series:
    return (timestamps - np.datetime64(0, "us")) / np.timedelta64(1, "s")
