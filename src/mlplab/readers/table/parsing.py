"""The formats of a table's columns, and the matching of labels. Training fits the formats, and new rows reuse them."""

import copy
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from mlplab.errors import DataError
from mlplab.readers.table import values as parsers
from mlplab.readers.table.values import MISSING_MARKERS, Cells, match_pattern

Values = Any  # float64 for numbers, dates and vectors; pd.Categorical for categories and text
SECONDS = {"days": 86400, "day": 86400, "d": 86400, "hours": 3600, "h": 3600, "minutes": 60, "min": 60, "ms": 0.001}
TIME_UNITS = {*SECONDS, "s", "sec", "seconds"}
BOOLEAN_SYNONYMS = ({"true", "1", "yes"}, {"false", "0", "no"})


@dataclass
class ParsingOptions:
    """Stored in the schema as reading["spelling"], so every field is a plain value. Dicts are keyed by column."""

    missing: list[Any] = field(default_factory=list)
    delimiter: str | None = None  # of the text file
    decimal: str | None = None  # data.reader.decimal_separator
    separators: dict[str, str] = field(default_factory=dict)  # the first character is the decimal separator
    units: dict[str, str] = field(default_factory=dict)
    currencies: dict[str, str] = field(default_factory=dict)
    durations: list[str] = field(default_factory=list)  # columns of durations
    dayfirst: dict[str, bool | None] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # vector lengths

    # Only an upgraded schema sets the remaining fields.
    legacy: bool = False  # merges spellings of labels, and accepts ambiguous numbers and dates
    percent: float = 0.01  # the value of 1%
    ticks: bool = False  # whether a typed duration counts in its dtype's unit instead of seconds
    placeholders: dict[str, list[float]] = field(default_factory=dict)  # dates that are missing values
    blanks: dict[str, list[str]] = field(default_factory=dict)  # words that are missing values among numbers or dates
    last_years: dict[str, int] = field(default_factory=dict)  # the latest year that two digits can mean

    @classmethod
    def from_reading(cls, reading: Mapping[str, Any], delimiter: str | None = None) -> Self:
        """Restore a schema's options for a table that has `delimiter`."""
        options = cls(**copy.deepcopy(reading["spelling"]))
        if delimiter and options.delimiter not in (None, delimiter):  # the number format may differ too
            options.separators, options.decimal = {}, None
        options.delimiter = delimiter
        return options

    def parse(
        self, columns: Mapping[str, Cells], kinds: Mapping[str, str], row_numbers: np.ndarray, fit: bool = False
    ) -> dict[str, Values]:
        """Parse the columns in `kinds`. `fit` first records their formats. `row_numbers` is for error messages."""
        return {name: self.parse_column(name, kind, columns[name], row_numbers, fit) for name, kind in kinds.items()}

    def parse_column(self, name: str, kind: str, cells: Cells, row_numbers: np.ndarray, fit: bool = False) -> Values:
        if kind == "category":
            return self.parse_labels(cells)
        if kind == "text":
            return pd.Categorical.from_codes(*parsers.to_text(cells).fill_null("").to_pandas().factorize())
        if kind == "vector":
            return self.parse_vectors(name, cells)

        values = self.parse_numbers(name, cells, fit) if kind == "number" else self.parse_dates(name, cells)
        self.resolve_unparsed(name, kind, cells, values, row_numbers, fit)
        if kind == "number" and self.missing:
            markers = pa.chunked_array([list(map(str, self.missing))], pa.large_string())
            values[np.isin(values, parsers.parse_numbers(markers))] = np.nan
        return np.where(np.isin(values, self.placeholders.get(name, [])), np.nan, values)

    def parse_labels(self, cells: Cells) -> pd.Categorical:
        """Return each cell as a string, with "" for null and for the values in `missing`."""
        cells = parsers.to_text(cells) if parsers.is_list(cells) else cells
        encoded = cells.combine_chunks().dictionary_encode(null_encoding="encode")
        normalize = fold_label if self.legacy else canonicalize_label
        markers = {normalize(str(marker)) for marker in self.missing}

        labels = []
        for value in encoded.dictionary.to_pylist():
            label = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
            label = label.removeprefix("0 days, ")  # an Excel duration has the label of a typed one
            is_missing = value is None or (markers and normalize(label) in markers)
            labels.append("" if is_missing else label)
        return pd.Categorical(labels).take(encoded.indices.to_numpy())

    def parse_numbers(self, name: str, cells: Cells, fit: bool) -> np.ndarray:
        is_fitted = self.legacy or name in self.durations or name in self.units
        if fit and not is_fitted and parsers.is_duration(parsers.sample_cells(cells)):
            self.durations.append(name)
        if name in self.durations or pa.types.is_duration(cells.type):
            return self.parse_durations(name, cells)

        if not parsers.is_text(cells):
            return parsers.parse_quantities(cells)
        if not fit and self.get_decimal(name) == "." and (values := parsers.cast_numbers(cells)) is not None:
            return values

        sample = parsers.sample_cells(cells)
        if fit and name not in self.units and (unit := parsers.find_unit(sample)):
            self.units[name] = unit
        self.validate_currency(name, cells, fit)

        text, sample = (parsers.strip_unit(column, self.units.get(name)) for column in (cells, sample))
        decimal = self.resolve_decimal(name, sample)
        if fit and match_pattern(sample, "[.,]").any():
            self.separators.setdefault(name, decimal)
        values = parsers.parse_numbers(text, decimal, self.percent)
        return np.fmin(values, parsers.parse_durations(text)) if self.legacy else values

    def parse_durations(self, name: str, cells: Cells) -> np.ndarray:
        """Return seconds, or the column's time unit. Raise if only one of training and `cells` has durations."""
        if self.ticks:
            return parsers.parse_quantities(cells.cast(pa.int64()))

        seconds = parsers.parse_durations(cells)
        if name in self.durations:
            if (np.isnan(seconds) & ~np.isnan(parsers.parse_quantities(cells))).any():
                raise DataError(
                    f"Column {name!r} holds durations, but this table has numbers without a time unit in it"
                    " (DataFrame.to_excel writes days). Write them as 2:50:00 or 2h 50m."
                )
        elif not self.legacy and self.units.get(name) not in TIME_UNITS:
            raise DataError(f"Column {name!r} has durations, but training had numbers. Convert them to that unit.")
        return seconds / SECONDS.get(self.units.get(name, ""), 1)

    def validate_currency(self, name: str, text: Cells, fit: bool) -> None:
        if self.legacy:
            return
        symbols = sorted({*parsers.find_currencies(text), *self.currencies.get(name, "")})
        if len(symbols) > 1:
            raise DataError(
                f"Column {name!r} mixes the currencies {' and '.join(symbols)}. Convert the amounts to one currency, or"
                " train with the currency in a separate column."
            )
        if fit and symbols:
            self.currencies[name] = symbols[0]

    def get_decimal(self, name: str) -> str | None:
        """Return the decimal separator that training, the settings or a comma delimiter imply."""
        default = "." if self.delimiter == "," or self.legacy else None
        return self.separators.get(name, "")[:1] or self.decimal or default

    def resolve_decimal(self, name: str, sample: Cells) -> str:
        """Return the column's decimal separator, from its own cells and the file's delimiter."""
        expected = self.get_decimal(name)
        found = parsers.find_decimal_separator(sample)
        stripped = parsers.strip_symbols(sample)
        ambiguous = stripped.filter(match_pattern(stripped, r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"))
        if not len(ambiguous):
            return found or expected or "."

        example = ambiguous[0].as_py()
        if found and name in self.separators and found != expected and example[-4] == expected:
            raise DataError(
                f"Column {name!r} has the decimal separator {found!r}, but training had {expected!r}, so {example!r}"
                " can be read in two ways. Write the numbers as in training."
            )
        if decimal := found or expected:
            return decimal
        if example[-4] == "," and match_pattern(sample, "[$£¥₹]").any():
            return "."

        if example[-4] == ("," if self.delimiter == ";" else "."):
            return example[-4]
        raise DataError(
            f"In column {name!r}, the separator in {example!r} could mark thousands or decimals. Train with"
            " data.reader={decimal_separator:'.'} or data.reader={decimal_separator:','}, or rewrite the numbers."
        )

    def parse_dates(self, name: str, cells: Cells) -> np.ndarray:
        expected = self.dayfirst.get(name)
        last_year = self.last_years.get(name, parsers.POSIX_LAST_YEAR) if self.legacy else None
        seconds, dayfirst = parsers.parse_dates(name, cells, expected, last_year)
        if expected not in (None, dayfirst):
            first, other = ("day", "month") if expected else ("month", "day")
            raise DataError(
                f"Dates in column {name!r} should start with the {first}, but some start with the {other}."
                " Write them as 2024-12-31."
            )

        self.dayfirst[name] = dayfirst
        return seconds

    def parse_vectors(self, name: str, cells: Cells) -> np.ndarray:
        values = parsers.parse_vectors(cells, self.sizes.get(name))
        if values is None:
            raise DataError(
                f"Each cell of column {name!r} must be a list of {self.sizes.get(name, 'equally many')} numbers, or"
                " empty. Pad the lists, or train with the column in data.drop."
            )
        self.sizes[name] = values.shape[1]
        return values

    def resolve_unparsed(
        self, name: str, kind: str, cells: Cells, values: np.ndarray, row_numbers: np.ndarray, fit: bool
    ) -> None:
        """Set true and false to 1 and 0 in `values`. Raise for any other unparsed cell, unless it is in `blanks`."""
        indices = parsers.find_unparsed(cells, values)
        for index, word in zip(indices, cells.take(indices).to_pylist()):
            if word in self.blanks.get(name, ()):
                continue
            if kind == "number" and word.lower() in ("true", "false"):
                values[index] = word.lower() == "true"
                continue
            fix = f"list it in data.missing, or set data.columns={{{name}:category}}" if fit else "empty it"
            raise DataError(
                f"Column {name!r} holds {kind}s, but row {row_numbers[index]} has {word[:60]!r}. Correct it, or {fix}."
            )


def canonicalize_label(label: str) -> str:
    """Return the comparison key of `label`: its NFC form, with an integer such as 7.0 written as 7."""
    return re.sub(r"^([-+]?\d+)\.0$", r"\1", unicodedata.normalize("NFC", label))


def normalize_label(label: object) -> str:
    """Return `label` in NFKC form, with collapsed whitespace and without a trailing period or an integer's ".0"."""
    text = " ".join(unicodedata.normalize("NFKC", str(label)).split())
    return re.sub(r"(?<=..)\.$|^([-+]?\d+)\.0$", r"\1", text)


def fold_label(label: object) -> str:
    """Return `normalize_label(label)` with case and number format unified. Stored row hashes depend on the result."""
    text = normalize_label(label)
    if re.fullmatch(r"[+-]?[0-9]{1,25}([.,][0-9]{1,2}|\.[0-9]+)?", text):
        return f"{Decimal(text.replace(',', '.')).normalize():f}"
    return text.casefold() if len(text) > 1 else text


def count_levels(labels: pd.Categorical) -> dict[str, int]:
    """Return the row count of each distinct label, most frequent first."""
    spellings: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for label, count in sorted(labels.value_counts().items(), key=lambda item: (-item[1], item[0])):
        if count:
            counts[spellings.setdefault(canonicalize_label(label), label)] += count
    return dict(counts.most_common())


def match_labels(levels: Sequence[str], labels: Iterable[str], legacy: bool = False) -> np.ndarray:
    """Return each label's index in `levels`, or -1. `legacy` also merges different spellings."""
    exact, aliases = index_levels(tuple(levels), legacy)
    indices = []
    for label in labels:
        keys = (normalize_label(label), fold_label(label)) if legacy else (canonicalize_label(label).lower(),)
        fallback = next((aliases[key] for key in keys if key in aliases), -1)
        indices.append(exact.get(canonicalize_label(label), fallback))
    return np.array(indices, int)


@lru_cache(maxsize=64)  # prediction matches every batch against the same levels
def index_levels(levels: tuple[str, ...], legacy: bool) -> tuple[dict[str, int], dict[str, int]]:
    """Return the index of each level, and of its other spellings."""
    exact, normalized, folded = (
        {normalize(level): index for index, level in reversed(list(enumerate(levels)))}
        for normalize in (canonicalize_label, normalize_label, fold_label)
    )

    aliases = {}
    keys = folded.keys() - MISSING_MARKERS
    if keys <= set().union(*BOOLEAN_SYNONYMS):
        aliases = {word: folded[key] for words in BOOLEAN_SYNONYMS for key in sorted(words & keys) for word in words}
    return exact, (aliases | folded | normalized) if legacy else aliases
