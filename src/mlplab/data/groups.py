"""Row hashes, and the groups of duplicate rows that must be in the same split."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mlplab.data.examples import Examples

HASH_BLOCK_BYTES = 2**18  # fits in the CPU cache
FREQUENCY_SAMPLE_ROWS = 5000
MIN_DISTINCT_ROWS = 20  # below this, as in a truth table, equal rows are not treated as duplicates
DUPLICATE_FACTOR = 5  # a row is a duplicate if it repeats this many times more often than expected by chance


def mix_bits(numbers: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 finalizer to uint64 numbers."""
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        numbers = numbers ^ (numbers >> np.uint64(shift))
        numbers *= np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))


def hash_rows(values: Any) -> np.ndarray:
    """Return a uint64 hash of each row of [rows, ...]. Numbers are hashed as float32. Stored runs depend on this."""
    values = np.asarray(values).reshape(len(values), -1)
    step = max(1, HASH_BLOCK_BYTES // max(1, values[:1].nbytes))
    return np.concatenate([hash_block(values[start : start + step]) for start in range(0, len(values), step)])


def hash_block(values: np.ndarray) -> np.ndarray:
    if values.dtype != np.uint8:
        with np.errstate(over="ignore"):
            values = values.astype(np.float32, order="C") + np.float32(0)  # turns -0.0 into 0.0
        values[np.isnan(values)] = np.nan  # one bit pattern for every NaN

    content = np.ascontiguousarray(values).view(np.uint8)
    if padding := -content.shape[1] % 8:
        content = np.pad(content, [(0, 0), (0, padding)])

    words = content.view(np.uint64)
    positions = mix_bits(np.arange(1, words.shape[1] + 1, dtype=np.uint64))
    return mix_bits(words ^ positions).sum(axis=1)


def group_duplicate_inputs(examples: Examples) -> Examples:
    """Return `examples` with each input's hash as its key, and with duplicate inputs in one group."""
    flat = examples.inputs.reshape(len(examples.inputs), -1)
    columns = (flat.float() if flat.dtype == torch.bfloat16 else flat).numpy(force=True)
    keys = hash_rows(columns)
    return replace(examples, keys=keys, groups=merge_groups(examples.groups, group_duplicates(keys, columns)))


def has_duplicates(keys: np.ndarray) -> bool:
    ordered = np.sort(keys)
    return bool((ordered[1:] == ordered[:-1]).any())


def group_duplicates(keys: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray | None:
    """Return a group index for each row, equal for duplicates, or None if there are no duplicates.

    Rows with equal `keys` are duplicates, unless their values in `columns`, [rows, n], are frequent enough to
    coincide by chance. Omit `columns` for values that cannot coincide, such as text.
    """
    if not has_duplicates(keys):
        return None

    _, first, inverse, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    is_duplicate = counts > 1
    if columns is not None:
        if len(first) < MIN_DISTINCT_ROWS:
            return None
        is_duplicate[is_duplicate] = exceeds_expected_count(columns, first[is_duplicate], counts[is_duplicate])

    return np.where(is_duplicate[inverse], first[inverse], np.arange(len(keys))) if is_duplicate.any() else None


def exceeds_expected_count(columns: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return whether each of `rows` has far more `counts` than independent columns would give it."""
    total = len(columns)
    sample = columns[np.random.default_rng(0).permutation(total)[:FREQUENCY_SAMPLE_ROWS]]
    expected = np.full(len(rows), float(total))
    exceeds = np.zeros(len(rows), bool)

    for column in range(columns.shape[1]):
        ordered, values = np.sort(sample[:, column]), columns[rows, column]
        frequencies = (ordered.searchsorted(values, "right") - ordered.searchsorted(values, "left")) / len(ordered)
        expected *= np.maximum(frequencies, counts / total)
        exceeds = counts - 1 > DUPLICATE_FACTOR * expected
        if exceeds.all():
            break
    return exceeds


def disambiguate_keys(
    keys: np.ndarray, groups: np.ndarray | None = None, tie_breakers: np.ndarray | None = None
) -> np.ndarray:
    """Return keys that are equal only within a group.

    Groups with equal keys are ranked by `tie_breakers`, and each adds `mix_bits(rank)`, which is 0 for the first.
    """
    keys = keys.astype(np.uint64)
    if not has_duplicates(keys):
        return keys

    groups = np.arange(len(keys)) if groups is None else groups
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((group, group if tie_breakers is None else tie_breakers[first][group], keys))

    group_counts = np.cumsum(np.diff(group[order], prepend=-1) != 0)
    key_starts = keys[order].searchsorted(keys[order])
    keys[order] += mix_bits((group_counts - group_counts[key_starts]).astype(np.uint64))
    return keys


def merge_groups(*groupings: np.ndarray | None) -> np.ndarray | None:
    """Return the grouping in which two rows are in one group if they are in any of `groupings`."""
    specified = [groups for groups in groupings if groups is not None]
    if len(specified) < 2:
        return specified[0] if specified else None

    first_rows = [find_group_first_rows(groups) for groups in specified]
    rows = np.arange(len(specified[0]))
    return find_components(len(rows), np.tile(rows, len(specified)), np.concatenate(first_rows))


def find_group_first_rows(groups: np.ndarray) -> np.ndarray:
    """Return, for each row, the first row of its group."""
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    return first[group]


def find_components(node_count: int, sources: np.ndarray, destinations: np.ndarray) -> np.ndarray:
    """Return each node's connected component in the graph with edges from `sources` to `destinations`."""
    from scipy.sparse import coo_array, csgraph

    edges = coo_array((np.ones(len(sources), bool), (sources, destinations)), shape=(node_count, node_count))
    return csgraph.connected_components(edges, directed=False)[1]
