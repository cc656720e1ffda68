"""Encode parsed columns as float32 rows. Each column's encoding is a dict that is fitted on the training rows.

Checkpoints store these dicts, so their keys are fixed. "levels" are a category's labels, "shares" their frequencies,
and "rare" the fraction of rows with any other label. "slots" is the number of tokens per text. "blanks" is whether a
column has a missing-value indicator. "centre" and "spread" are its location and scale, and "flag" means binary.
"""

import re
import unicodedata
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from mlplab.readers.table.columns import CJK
from mlplab.readers.table.parsing import Values, count_levels, match_labels
from mlplab.readers.table.values import MISSING_MARKERS
from mlplab.schema import RANK_LIMIT

MAX_ONE_HOT_LEVELS = 32  # a category with more levels gets an embedding
MAX_LEVELS = 200_000
MAX_TOKENS = 256  # per text
MAX_BUCKETS = 2**16
SAMPLE_SIZE = 100_000
QUANTILE_COUNT = 65  # a number's rank is interpolated between its quantiles
BLOCKS = ("numbers", "ranks", "flags", "shares", "levels", "texts")  # the order in a row that the model expects
TOKEN = re.compile(rf"[{CJK}]|[^\W{CJK}]+(?:'\w+)?|[^\w\s.,\"']")
Column = dict[str, Any]  # one entry of the schema's reading["columns"]


def fit_column(name: str, kind: str, values: Values, ranked: bool = True) -> Column | None:
    """Return the column's encoding, or None if `values` is constant."""
    if kind == "category":
        fitted = fit_category(values)
    elif kind == "text":
        fitted = fit_text(values)
    else:
        fitted = fit_numeric(kind, values, ranked and kind != "vector")
    return {"name": name, "kind": kind, **fitted} if fitted else None


def fit_category(labels: pd.Categorical) -> Column | None:
    counts = count_levels(labels)
    if len(counts) == 1:
        return None
    if len(counts) <= MAX_ONE_HOT_LEVELS:
        return {"levels": list(counts), "shares": [count / len(labels) for count in counts.values()]}

    # Labels that occur once share code 0, which trains the embedding of unseen labels.
    levels = [level for level, count in counts.items() if count > 1][:MAX_LEVELS]
    return {"levels": levels, "rare": 1 - sum(counts[level] for level in levels) / len(labels)}


def fit_text(values: pd.Categorical) -> Column | None:
    texts = [hash_tokens(text) for text in values[:: len(values) // SAMPLE_SIZE + 1].unique()]
    slot_count = int(np.clip(np.percentile(list(map(len, texts)), 99), 32, MAX_TOKENS))
    bucket_count = min(MAX_BUCKETS, 4 * len(set().union(*texts)) + 1024)
    return {"slots": slot_count, "buckets": bucket_count} if len(texts) > 1 else None


def fit_numeric(kind: str, values: np.ndarray, ranked: bool) -> Column | None:
    is_missing = find_missing(values)
    scales = {}
    for part, series in expand_parts(kind, values[~is_missing]):
        if scale := fit_scale(series[~np.isnan(series)], bounded=part == "trend", ranked=ranked):
            scales[part] = scale

    has_indicator = bool(is_missing.any() and not is_missing.all())
    return {"scales": scales, "blanks": has_indicator} if scales or has_indicator else None


def find_missing(values: np.ndarray) -> np.ndarray:
    return np.isnan(values) if values.ndim == 1 else np.isnan(values).all(axis=1)


def expand_parts(kind: str, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a number itself, each component of a vector, or a date's calendar features."""
    if kind == "number":
        yield "value", values
        return
    if kind == "vector":
        yield from ((str(index), series) for index, series in enumerate(values.T))
        return

    days, hours = np.divmod(values / 3600, 24)
    dates = np.nan_to_num(days).astype("int64").astype("datetime64[D]")
    yield "trend", values
    yield "weekday", (days + 3) % 7
    yield "day", np.where(np.isnan(days), np.nan, (dates - dates.astype("datetime64[M]")).astype(float))
    for cycle, phase in [("year", days / 365.2425), ("hour", hours / 24)]:
        yield f"{cycle} sine", np.sin(2 * np.pi * phase)
        yield f"{cycle} cosine", np.cos(2 * np.pi * phase)


def fit_scale(values: np.ndarray, bounded: bool, ranked: bool) -> dict[str, Any] | None:
    """Return the scaling parameters of `values`, or None if they are constant.

    `bounded` clips new values to the training range, so that a future date is encoded as the last training date.
    """
    if not len(values) or (low := float(values.min())) == (high := float(values.max())):
        return None

    sample = values[:: len(values) // SAMPLE_SIZE + 1]
    p1, p25, median, p75, p99 = np.percentile(sample, [1, 25, 50, 75, 99]).tolist()
    robust_scale = max((p75 - p25) / 1.35, (p99 - p1) / 10) or high - low  # the interquartile range may be 0
    margin = 0 if bounded else (high - low) / 2
    is_binary = bool(((values == low) | (values == high)).all())

    scale = {
        "centre": median,
        "spread": high - low if is_binary else robust_scale,
        "low": low - margin,
        "high": high + margin,
        "flag": is_binary,
    }
    if ranked and not is_binary:
        scale["quantiles"] = compute_quantiles(sample)
    return scale


def compute_quantiles(values: np.ndarray) -> list[float]:
    """Return QUANTILE_COUNT quantiles of `values`.

    Each value's count is capped at 1/32 of the rows, so that a mostly zero column has bins for its other values.
    """
    distinct, counts = np.unique(values, return_counts=True)
    ordered = distinct.repeat(counts.clip(max=len(values) // 32 + 1))
    return ordered[np.linspace(0, len(ordered) - 1, QUANTILE_COUNT).round().astype(int)].tolist()


def scale_values(values: np.ndarray, scale: Mapping[str, Any]) -> np.ndarray:
    """Standardize, impute the median, and compress monotonically into ±20."""
    z = np.nan_to_num((values.clip(scale["low"], scale["high"]) - scale["centre"]) / scale["spread"])
    return z / np.hypot(1, z / 20)


def rank_values(values: np.ndarray, scale: Mapping[str, Any]) -> np.ndarray:
    """Return each value's midrank among the training quantiles, within ±√3. NaN is imputed with the median."""
    knots, first_indices, counts = np.unique(scale["quantiles"], return_index=True, return_counts=True)
    knot_ranks = (2 * first_indices + counts) / len(scale["quantiles"]) - 1
    values = np.where(np.isnan(values), scale["centre"], values)

    # np.interp is ten times as fast when consecutive values lie between the same knots.
    order = (values >= knots[:, None]).view(np.uint8).sum(0, dtype=np.uint8).argsort(kind="stable")
    values[order] = np.interp(values[order], knots, knot_ranks * RANK_LIMIT)
    return values


def hash_tokens(text: str) -> list[int]:
    """Hash a text's distinct words, four-letter prefixes and bigrams."""
    words = TOKEN.findall(unicodedata.normalize("NFKC", text).casefold().replace("’", "'"))[: 4 * MAX_TOKENS]
    terms = dict.fromkeys([*words, *(f"{word[:4]}-" for word in words), *map(" ".join, pairwise(words))])
    return [zlib.crc32(term.encode()) for term in terms]


def list_features(columns: Sequence[Column]) -> list[tuple[str, Column, str]]:
    """Return (block, column, part) for each feature, in row order."""
    features = []
    for column in columns:
        if column["kind"] == "category":
            features.append(("shares" if "shares" in column else "levels", column, ""))
        elif column["kind"] == "text":
            features.append(("texts", column, ""))
        else:
            scales = column["scales"].items()
            features += [("flags" if scale["flag"] else "numbers", column, part) for part, scale in scales]
            features += [("ranks", column, part) for part, scale in scales if "quantiles" in scale]
            features += [("flags", column, "missing")] * column["blanks"]
    return sorted(features, key=lambda feature: BLOCKS.index(feature[0]))


def get_source_names(columns: Sequence[Column]) -> list[str]:
    """Return the name of the source column for each index of an encoded row."""
    return [column["name"] for _, column, _ in list_features(columns) for _ in range(column.get("slots", 1))]


def build_layout(columns: Sequence[Column]) -> dict[str, Any]:
    """Return the sizes of a row's blocks, from which the model builds its input layer."""
    blocks: dict[str, list[Column]] = {block: [] for block in BLOCKS}
    for block, column, _ in list_features(columns):
        blocks[block].append(column)

    return {
        "numbers": len(blocks["numbers"]),
        "ranks": len(blocks["ranks"]),
        "flags": len(blocks["flags"]),
        "shares": [column["shares"] for column in blocks["shares"]],
        "levels": [len(column["levels"]) for column in blocks["levels"]],
        "texts": [[column["slots"], column["buckets"]] for column in blocks["texts"]],
    }


def encode_rows(columns: Sequence[Column], parsed: Mapping[str, Values], legacy: bool = False) -> np.ndarray:
    """Return float32 [rows, width]. Labels and tokens are codes from 1; 0 is an unseen label, or padding."""
    features = list_features(columns)
    ends = np.cumsum([column.get("slots", 1) for _, column, _ in features])
    rows = np.zeros((len(parsed[columns[0]["name"]]), ends[-1]), np.float32, order="F")  # filled by column
    parts = {
        column["name"]: dict(expand_parts(column["kind"], parsed[column["name"]]))
        for column in columns
        if column.get("scales")
    }

    for (block, column, part), end in zip(features, ends):
        values = parsed[column["name"]]
        if column["kind"] == "category":
            rows[:, end - 1] = encode_labels(column["levels"], values, legacy)
        elif column["kind"] == "text":
            rows[:, end - column["slots"] : end] = encode_texts(column, values)
        elif part == "missing":
            rows[:, end - 1] = find_missing(values)
        else:
            transform = rank_values if block == "ranks" else scale_values
            rows[:, end - 1] = transform(parts[column["name"]][part], column["scales"][part])
    return np.ascontiguousarray(rows)


def encode_labels(levels: list[str], labels: pd.Categorical, legacy: bool) -> np.ndarray:
    """Return each label's code. An unseen missing marker, such as NA, gets the code of the marker in `levels`."""
    codes = match_labels(levels, labels.categories.tolist(), legacy) + 1
    missing_code = next((code for code, level in enumerate(levels, 1) if level in MISSING_MARKERS), 0)
    codes[(codes == 0) & labels.categories.isin(MISSING_MARKERS)] = missing_code
    return codes[labels.codes]


def encode_texts(column: Column, texts: pd.Categorical) -> np.ndarray:
    encoded = np.zeros((len(texts.categories), column["slots"]), np.float32)
    for slots, text in zip(encoded, texts.categories):
        codes = [token % column["buckets"] + 1 for token in hash_tokens(text)[: len(slots)]]
        slots[: len(codes)] = codes
    return encoded[texts.codes]
