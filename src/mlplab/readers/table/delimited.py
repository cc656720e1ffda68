"""From a text file to a grid of strings. chardet finds the encoding, and DuckDB the dialect."""

import csv
import io
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, Any

import chardet
import duckdb
import pyarrow as pa
import pyarrow.csv

from mlplab.errors import DataError

SAMPLE_SIZE = 2**16  # bytes or characters from which the encoding and the dialect are detected
BLOCK_SIZE = 2**22  # characters parsed at a time
MIN_ENCODING_CONFIDENCE = 0.1
WHITESPACE = " +"  # as a delimiter: any run of spaces and tabs
UNIT_SEPARATOR = "\x1f"  # replaces a delimiter of several characters, which the parsers do not accept


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str = '"'  # "" if quotes are ordinary text
    escape: str = ""  # "" if a quote is escaped by doubling it

    def parse_lines(self, lines: Iterable[str], strict: bool = False) -> Any:
        """Return a `csv.reader` over `lines`."""
        delimiter = self.delimiter
        if delimiter == WHITESPACE:
            delimiter, lines = " ", (line.replace("\t", " ").strip() + "\n" for line in lines)
        elif len(delimiter) > 1:
            delimiter, lines = UNIT_SEPARATOR, (line.replace(self.delimiter, UNIT_SEPARATOR) for line in lines)

        csv.field_size_limit(2**31 - 1)
        return csv.reader(
            lines,
            delimiter=delimiter,
            quotechar=self.quote or None,
            escapechar=self.escape or None,
            skipinitialspace=self.delimiter != " ",
            strict=strict,
        )


def detect_encoding(path: Path, default: str | None) -> str:
    """Return the encoding of the first non-ASCII block. `default` takes precedence unless that is Unicode."""
    with pa.input_stream(path) as stream:
        first = stream.read(SAMPLE_SIZE)
        blocks = chain([first], iter(lambda: stream.read(SAMPLE_SIZE), b""))
        sample = next((block for block in blocks if not block.isascii()), first)

    era = chardet.EncodingEra.MODERN_WEB
    result = chardet.detect(sample, encoding_era=era, compat_names=False, prefer_superset=not sample.isascii())
    encoding = result["encoding"]
    if encoding in (None, "ascii"):
        return "utf-8"
    if encoding.startswith("utf"):
        return encoding
    if not default and result["confidence"] < MIN_ENCODING_CONFIDENCE:
        raise DataError(
            f"{path} is not UTF-8, and its encoding cannot be detected reliably. Save it as UTF-8, or train with"
            " data.reader={encoding:NAME}. Excel on Western Windows writes cp1252."
        )
    return default or encoding


def open_text(path: Path, encoding: str, options: Mapping[str, Any]) -> IO[str]:
    stream = io.TextIOWrapper(pa.input_stream(path), encoding)
    for _ in islice(stream, int(options.get("skip", 0))):
        pass
    return stream


def read_block(stream: IO[str], size: int, comment: str | None) -> str:
    """Return whole lines, without comments and without the byte order mark that each joined export may have."""
    text = stream.read(size) + stream.readline()
    if text and not text.endswith("\n"):
        text += "\n"
    text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    return re.sub(rf'(?m)^{re.escape(comment)}.*|{re.escape(comment)}[^"\n]*$', "", text) if comment else text


def detect_dialect(path: Path, encoding: str, options: Mapping[str, Any]) -> Dialect:
    """Return the dialect that `options` specify, with the rest detected from the start of the file."""
    with open_text(path, encoding, options) as stream:
        sample = read_block(stream, SAMPLE_SIZE, options.get("comment")) + "".join(islice(stream, 10))
        if sample.count('"') % 2:  # the sample may end inside a quoted cell
            sample += "".join(re.findall(r'^(?:[^"]|"")*+".*\n', stream.read(BLOCK_SIZE)))

    delimiter = str(options.get("delim", "")).replace("\\t", "\t")
    lines = list(filter(str.strip, re.sub(r'"[^"]*"', '""', sample).split("\n")))
    dialect = sniff_dialect(sample, delimiter or find_comma_override(lines), is_csv=".csv" in path.name.lower())

    quote = options.get("quote", dialect.quote)
    escape = options.get("escape", dialect.escape if quote == dialect.quote else "")
    dialect = Dialect(delimiter or dialect.delimiter, quote, "" if escape == quote else escape)
    return dialect if delimiter else choose_whitespace(dialect, lines)


def find_comma_override(lines: list[str]) -> str:
    """Return a tab or semicolon that is on every line with a comma, or between decimal commas on most, or else "".

    The sniffer prefers more columns, and so would split 1,5;2,5 at its commas.
    """
    lines = [line for line in lines if "," in line] or lines
    for delimiter in "\t;":
        delimited = [line for line in lines if delimiter in line]
        decimal_count = sum(not re.search(rf"\D,|,\D|,[^{delimiter}]*,", line) for line in delimited)
        if delimited and (len(delimited) == len(lines) or decimal_count > 0.8 * len(lines)):
            return delimiter
    return ""


def sniff_dialect(sample: str, delimiter: str, is_csv: bool) -> Dialect:
    # The sniffer's time is quadratic in the column count, so it gets 200 fields of each line.
    sample = re.sub(r'(?m)^((?:(?:"[^"]*"|[^",;|\t\n])*+[,;|\t]){200}).*', r"\1", sample)
    with tempfile.TemporaryDirectory() as directory, duckdb.connect() as database:
        path = Path(directory, "sample.csv")
        path.write_text(sample, encoding="utf-8", newline="")
        arguments = ", delim = ?" if delimiter else ""
        query = f"from sniff_csv(?, all_varchar = true, null_padding = true, comment = ''{arguments})"
        try:
            (row,) = database.execute(query, [str(path), *filter(None, [delimiter])]).fetchall()
        except duckdb.Error:  # the parser reports the malformed line later
            return Dialect(delimiter or ",")

    delimiter, quote, escape = (value.replace("(empty)", "") for value in row[:3])
    lines = sample.strip("\n").split("\n")
    if (
        delimiter == "\t"
        and len({line.count("\t") for line in lines}) == 1
        and any(line.count('"') % 2 for line in lines)
    ):
        return Dialect(delimiter, quote="")  # every line is a full record, so its unpaired quote is text

    is_sniffed = quote and not (quote == "'" and is_csv)
    return Dialect(delimiter, quote, escape) if is_sniffed else Dialect(delimiter)


def choose_whitespace(dialect: Dialect, lines: list[str]) -> Dialect:
    """Return a whitespace dialect if most `lines` lack the delimiter, or if they are aligned with spaces and tabs."""
    has_delimiter = 2 * sum(dialect.delimiter in line for line in lines) > len(lines)
    is_aligned = dialect.delimiter == "\t" and all(re.search(r"\S  +\S", line) for line in lines)
    if not lines or (has_delimiter and not is_aligned):
        return dialect

    def count_consistent_lines(candidate: Dialect) -> tuple[int, int]:
        ((width, count),) = Counter(map(len, candidate.parse_lines(lines))).most_common(1)
        return count * (width > 1), -width

    delimiters = [WHITESPACE] if any("\t" in line for line in lines) else [" ", WHITESPACE]
    candidates = [replace(dialect, delimiter=delimiter, quote=dialect.quote or '"') for delimiter in delimiters]
    best = max(candidates, key=count_consistent_lines)
    return best if count_consistent_lines(best)[0] >= min(0.8 * len(lines), len(lines) - 1 or 1) else dialect


def read_grid(path: Path, encoding: str, dialect: Dialect, options: Mapping[str, Any]) -> Iterator[pa.Table]:
    """Yield every non-blank line, the header too. A field that its line lacks is null, and an empty one is ""."""
    with open_text(path, encoding, options) as stream:
        while text := read_block(stream, BLOCK_SIZE, options.get("comment")):
            if dialect.delimiter in (" ", WHITESPACE):
                text = text.removeprefix("# ")  # numpy.savetxt writes this before the header
            grid = parse_rectangular_block(text, dialect)
            if grid is None:
                records = parse_records(text, stream, dialect, path, trust_quotes="quote" in options)
                columns = [pa.array(cells, pa.string()) for cells in zip_longest(*records)]
                grid = pa.table(columns, names=list(map(str, range(len(columns)))))
            if len(grid):
                yield grid


def parse_rectangular_block(text: str, dialect: Dialect) -> pa.Table | None:
    """Parse `text` with Arrow, which is faster than `csv`. Return None unless each line is one full record."""
    has_padded_quote = dialect.quote and dialect.quote in text and f"{dialect.delimiter} {dialect.quote}" in text
    width = len(next(dialect.parse_lines([text[: text.find("\n")]])))
    if width < 2 or len(dialect.delimiter.encode()) > 1 or dialect.escape or has_padded_quote:
        return None

    names, data = list(map(str, range(width))), text.encode()
    try:
        grid = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter, quote_char=dialect.quote or False, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return grid if len(grid) == data.count(b"\n") and "\n" not in grid.column(width - 1)[-1].as_py() else None


def parse_records(text: str, rest: IO[str], dialect: Dialect, path: Path, trust_quotes: bool) -> Iterator[list[str]]:
    """Yield the records of `text`. The last one continues in `rest` if a quoted cell is still open."""
    lines = io.StringIO(text).readlines()
    line_count = len(lines)

    def read_lines() -> Iterator[str]:
        yield from lines[:line_count]
        for line in rest:
            lines.append(line)
            yield line

    reader = dialect.parse_lines(read_lines())
    while (start := reader.line_num) < line_count:
        record = next(reader)
        has_open_quote = reader.line_num > start + 1 or (record and "\n" in record[-1])
        if has_open_quote and not is_multiline_record(lines[start : reader.line_num], dialect, trust_quotes):
            raise DataError(
                f"{path} has an unclosed quote in the line {lines[start].strip()[:80]!r}. Close it, or set"
                " data.reader={quote:''} if quotes are ordinary text, or to {quote:'\"'} for a multiline cell."
                " If the separator is misdetected, set delim."
            )

        if len(dialect.delimiter) > 1:
            record = [cell.replace(UNIT_SEPARATOR, dialect.delimiter) for cell in record]
        if len(record) > 1 or lines[start].strip():
            yield record


def is_multiline_record(lines: list[str], dialect: Dialect, trust_quotes: bool) -> bool:
    """Return whether `lines` form one record: all quotes close and, unless `trust_quotes`, some line is partial."""
    try:
        (record,) = dialect.parse_lines(lines, strict=True)
    except csv.Error:
        return False

    if trust_quotes or len(record) < 2:
        return True
    return any(line.count(dialect.delimiter) != len(record) - 1 for line in lines)
