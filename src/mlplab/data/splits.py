"""The training, validation and test splits.

A row's position in the shuffle depends on `split_seed` and the row's key: its content hash, or else its index. A row
therefore keeps its split when other rows are added or removed. Nothing here depends on a trial's `seed`.
"""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from mlplab.data.examples import Examples
from mlplab.data.groups import disambiguate_keys, find_group_first_rows, mix_bits
from mlplab.errors import ConfigError, DataError
from mlplab.seeding import derive_seed

Rows = np.ndarray  # row indices
SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = 1, 2, 4  # the bits of a row's split mask; 0 is an unused row


@dataclass
class SplitSizes:
    """`val` and `test` are fractions of the rows, or counts. With `folds`, validation is that `fold` instead."""

    val: float
    test: float
    folds: int | None = None
    fold: int = 0


def draw_splits(
    rows: Rows,
    sizes: SplitSizes,
    seed: int,
    labels: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    keys: np.ndarray | None = None,
    val: Rows | None = None,
    test: Rows | None = None,
) -> dict[str, Rows]:
    """Draw from `rows` whichever of `val` and `test` is None. See `Splitter` for the other arrays."""
    if keys is not None:
        keys = disambiguate_keys(compute_group_keys(keys, groups), groups)

    is_oversized = find_oversized_groups(rows, groups) & (not sizes.folds)  # folds hold out every row in turn
    splits = Splitter(seed, labels, groups, keys).draw(rows[~is_oversized], sizes, val, test)
    if is_oversized.any():
        splits["train"] = np.union1d(splits["train"], rows[is_oversized])
    return splits


@dataclass
class Splitter:
    """`labels` stratify, `groups` are never divided, and `keys` are integers. All are indexed by row."""

    seed: int
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    keys: np.ndarray | None = None

    def draw(self, rows: Rows, sizes: SplitSizes, val: Rows | None = None, test: Rows | None = None) -> dict[str, Rows]:
        val_count = resolve_row_count(sizes.val, len(rows))
        test_count = resolve_row_count(sizes.test, len(rows))

        if test is None:
            rows, test = self.hold_out(rows, test_count)
        if sizes.folds:
            rows = rows if val is None else np.concatenate([rows, val])
            rows, val = self.hold_out_fold(rows, sizes.folds, sizes.fold)
        elif val is None:
            rows, val = self.hold_out(rows, val_count)
        return {"train": rows, "val": val, "test": test}

    def hold_out(self, rows: Rows, count: float) -> tuple[Rows, Rows]:
        """Return (kept, held out), with about `count` rows held out. Every class keeps at least one row."""
        positions, is_last = self.shuffle_groups(rows)
        is_held_out = (positions * len(rows) < max(1, round(count)) - 0.5) & ~is_last & (count > 0)
        return rows[~is_held_out], rows[is_held_out]

    def hold_out_fold(self, rows: Rows, folds: int, fold: int) -> tuple[Rows, Rows]:
        """Return (kept, held out) for one fold. Each row is held out in exactly one."""
        is_held_out = (self.shuffle_groups(rows)[0] * folds + 1e-9).astype(int) == fold
        return rows[~is_held_out], rows[is_held_out]

    def shuffle_groups(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Order the groups, or else the rows, at random so that every slice has each class in proportion.

        Return, for each row, the fraction of rows before its group, and whether that group is the last of its class.
        """
        groups = rows if self.groups is None else self.groups[rows]
        _, first, group = np.unique(groups, return_index=True, return_inverse=True)
        first_rows = rows[first]  # a group has the label and key of its first row
        labels = np.zeros(len(first_rows), int) if self.labels is None else self.labels[first_rows]
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)

        # Shuffle each class.
        by_class = np.lexsort((self.draw_uniform(first_rows if self.keys is None else self.keys[first_rows]), classes))
        rank = np.empty(len(first_rows))
        rank[by_class] = np.arange(len(first_rows)) - np.repeat(counts.cumsum() - counts, counts)

        # Interleave the classes. The offsets break ties at random.
        offsets = 0.25 + self.draw_uniform(np.arange(len(counts))) / 2
        order = np.argsort((rank + offsets[classes]) / counts[classes], kind="stable")

        sizes = np.bincount(group)[order]
        positions = np.empty(len(first_rows))
        positions[order] = (sizes.cumsum() - sizes) / len(rows)
        return positions[group], (rank == counts[classes] - 1)[group]

    def draw_uniform(self, keys: np.ndarray) -> np.ndarray:
        """Return a number from 0 to 1 for each key, which depends only on the key and `seed`."""
        offset = np.uint64(derive_seed("split", self.seed))
        return mix_bits(keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + offset) / 2.0**64


def compute_group_keys(keys: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return the minimum key of each row's group, which does not depend on the row order."""
    if groups is None:
        return keys

    group = np.unique(groups, return_inverse=True)[1]
    minimums = np.full(group.max() + 1, keys.max())
    np.minimum.at(minimums, group, keys)
    return minimums[group]


def find_oversized_groups(rows: Rows, groups: np.ndarray | None) -> np.ndarray:
    """Return a mask of the `rows` whose group is so large that it would dominate a validation or test metric."""
    if groups is None or not len(rows):
        return np.zeros(len(rows), bool)

    _, group, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
    return sizes[group] > max(10 * np.median(sizes), len(rows) / 10)


def resolve_row_count(size: float, total: int) -> float:
    """Convert `val_size` or `test_size`, which is a fraction or a count, to a count."""
    return size * total if size < 1 else size


def subsample_rows(rows: Rows, labels: np.ndarray | None, train_size: Any, seed: int) -> Rows:
    """Return a stratified subset of `rows`. A smaller `train_size` gives a subset of a larger one."""
    count = resolve_train_size(train_size, len(rows))
    if count == len(rows):
        return rows

    positions, _ = Splitter(derive_seed("train_size", seed), labels).shuffle_groups(rows)
    shuffled = rows[np.argsort(positions, kind="stable")]
    if labels is not None:  # one row of each class goes first, so that rare classes are included
        first_indices = np.sort(np.unique(labels[shuffled], return_index=True)[1])
        shuffled = np.concatenate([shuffled[first_indices], np.delete(shuffled, first_indices)])
    return np.sort(shuffled[:count])


def resolve_train_size(size: Any, total: int) -> int:
    """Convert `train_size` to a count. Unlike in `val_size`, 1 is a fraction: all rows."""
    if size is None:
        return total

    is_number = isinstance(size, Real) and not isinstance(size, bool)
    if not is_number or not (0 < size <= 1 or (size > 1 and size % 1 == 0)):
        raise ConfigError(f"data.train_size must be a fraction above 0, a row count or null, got {size!r}.")
    if size > max(1, total):
        raise DataError(f"data.train_size={size} is more than the {total:,} training rows. null uses all of them.")
    return int(size) if size > 1 else min(total, max(1, round(size * total)))


def keep_groups_together(examples: Examples) -> Examples:
    """Move each row to the split of its group's first row, in case `load` returned splits that divide groups."""
    if examples.groups is None:
        return examples

    masks = get_split_masks(examples)
    used_rows = np.flatnonzero(masks)
    grouped_masks = masks.copy()
    grouped_masks[used_rows] = masks[used_rows[find_group_first_rows(examples.groups[used_rows])]]
    if not (moved_count := np.count_nonzero(grouped_masks != masks)):
        return examples

    message = "Metrics will be optimistic: every validation row has a duplicate in another split."
    if (grouped_masks & VAL).any():
        message = f"Moved {moved_count:,} rows to the split of their duplicate or group."
        examples = apply_split_masks(examples, grouped_masks)
    return replace(examples, notes=[*examples.notes, message])


def get_split_masks(examples: Examples) -> np.ndarray:
    masks = np.zeros(len(examples.inputs), np.uint8)
    for name, bit in zip(SPLITS, (TRAIN, VAL, TEST)):
        masks[examples.rows[name]] |= bit
    return masks


def apply_split_masks(examples: Examples, masks: np.ndarray) -> Examples:
    """Return `examples` with the splits in `masks`. An unchanged split keeps its row order."""
    changed_bits = get_split_masks(examples) ^ masks
    rows = {
        name: np.flatnonzero(masks & bit) if (changed_bits & bit).any() else examples.rows[name]
        for name, bit in zip(SPLITS, (TRAIN, VAL, TEST))
    }
    return replace(examples, rows=rows)


def validate_splits(splits: dict[str, Rows]) -> None:
    for split, name in [("train", "training"), ("val", "validation")]:
        if not len(splits[split]):
            total = sum(map(len, splits.values()))
            raise DataError(
                f"The split leaves no {name} examples out of {total}. Add data, or change data.val_size,"
                " data.test_size or data.folds."
            )
