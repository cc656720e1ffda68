"""The split that a run saves, which restores it on `resume` and prevents leakage through `init_from`.

It is never part of a checkpoint, because the hash of a row reveals whether that row was in the data.
"""

import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from mlplab.data.examples import Examples
from mlplab.data.groups import disambiguate_keys, hash_rows, mix_bits
from mlplab.data.splits import SPLITS, TRAIN, VAL, apply_split_masks, get_split_masks
from mlplab.data.targets import list_targets
from mlplab.errors import DataError, RunError
from mlplab.files import write_atomically
from mlplab.schema import Schema

DISCARDED_BITS = np.uint64(27)  # of a 64-bit hash, which leaves a 37-bit id


@dataclass
class SplitRecord:
    """The rows of a data set in order, followed by any others that earlier models trained or validated on."""

    row_ids: np.ndarray  # uint64
    split_masks: np.ndarray  # uint8
    targets_id: np.uint64  # of all the targets, in order
    row_indices: np.ndarray | None = None  # see `TableDataModule.row_indices`

    def save(self, path: Path) -> None:
        arrays = {name: values for name, values in vars(self).items() if values is not None}
        with write_atomically(path) as temporary:
            np.savez(temporary, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Return None if `path` does not exist."""
        if not path.is_file():
            return None

        try:
            with path.open("rb") as file, np.load(file) as arrays:
                targets_id = arrays["targets_id"][()]
                return cls(arrays["row_ids"], arrays["split_masks"], targets_id, arrays.get("row_indices"))
        except (zipfile.BadZipFile, EOFError, LookupError, ValueError) as error:
            raise RunError(f"{path} is damaged. Restore it from a copy, or delete it.") from error

    def restore_split(self, examples: Examples) -> Examples:
        """Assign the recorded splits by row index. The caller verifies the data's fingerprint."""
        row_count = len(examples.inputs)
        return apply_split_masks(examples, self.split_masks[:row_count]) if len(self.row_ids) >= row_count else examples

    def prevent_leakage(self, examples: Examples, schema: Schema | None) -> Examples:
        """If `examples.rows` would leak recorded rows, restore each known row to its recorded split.

        Validation excludes the recorded training rows, and the test excludes the recorded training and validation
        rows. `schema` is that of the model that was trained on this record.
        """
        masks, source_masks = get_split_masks(examples), self.find_split_masks(examples)
        messages = list(examples.notes)

        known_count = np.count_nonzero(source_masks)
        comparable_count = min(int(np.count_nonzero(self.split_masks)), len(masks))
        if known_count < comparable_count / 2 and matches_schema(examples, schema):
            messages.append(
                f"init_from knows {known_count:,} of these {len(masks):,} rows. If others are edits of rows that it"
                " trained on, the metrics will be optimistic."
            )

        is_known = (source_masks > 0) & (masks > 0)
        if leaked_count := np.count_nonzero(is_known & (masks > source_masks)):  # TRAIN < VAL < TEST
            examples = apply_split_masks(examples, np.where(is_known, source_masks, masks))
            train_count, val_count, test_count = (len(examples.rows[name]) for name in SPLITS)
            if not val_count:
                raise DataError(
                    "The model of init_from has trained on every row that could validate it, or on others of its"
                    " group. Add new data, use the split settings of that model's run, or train without init_from."
                )
            messages.append(
                f"This split would evaluate init_from on {leaked_count:,} rows that it trained on or validated on."
                f" Known rows keep their splits, which leaves {train_count:,} for training, {val_count:,} for"
                f" validation and {test_count:,} for the test."
            )
        return replace(examples, notes=messages)

    def find_split_masks(self, examples: Examples) -> np.ndarray:
        """Return each row's recorded split mask, or 0. All rows of a group take the group's earliest split."""
        row_count = len(examples.inputs)
        distinct_ids, inverse = np.unique(np.append(compute_row_ids(examples), self.row_ids), return_inverse=True)
        masks = combine_masks(inverse[row_count:], self.split_masks, len(distinct_ids))[inverse[:row_count]]

        # An equal sequence of targets identifies the rows by index, even if their inputs were edited.
        if self.targets_id == compute_targets_id(examples.targets) and is_irregular(examples.targets):
            masks = np.where(masks > 0, masks, self.split_masks[:row_count])
        if examples.groups is None:
            return masks

        _, group, sizes = np.unique(examples.groups, return_inverse=True, return_counts=True)
        group_masks = combine_masks(group, masks, len(sizes))
        lowest_bits = group_masks & -group_masks
        return np.where(sizes[group] > 1, lowest_bits[group], masks)


def get_split_record(data: Any) -> SplitRecord:
    """Return the stored split of the TensorDataModule `data`, or else a new record of its split."""
    if data.stored_split:
        return data.stored_split

    record = create_split_record(data.clean_examples, data.source_split)
    return replace(record, row_indices=getattr(data, "row_indices", None))


def create_split_record(examples: Examples, source: SplitRecord | None = None) -> SplitRecord:
    """Record the split of `examples`, and the absent rows that the `source` model trained or validated on."""
    row_ids, masks = compute_row_ids(examples), get_split_masks(examples)
    if source is not None:
        is_absent = (source.split_masks & (TRAIN | VAL) > 0) & ~np.isin(source.row_ids, row_ids[masks > 0])
        row_ids = np.append(row_ids, source.row_ids[is_absent])
        masks = np.append(masks, source.split_masks[is_absent])
    return SplitRecord(row_ids, masks, compute_targets_id(examples.targets))


def matches_schema(examples: Examples, schema: Schema | None) -> bool:
    """Return whether `examples` have the input shape and the classes of `schema`."""
    if not schema or schema["shape"] != list(examples.inputs.shape[1:]):
        return False
    return [target["classes"] for target in schema["targets"]] == [target.classes for target in list_targets(examples)]


def combine_masks(groups: np.ndarray, masks: np.ndarray, group_count: int) -> np.ndarray:
    """Return the bitwise OR of the `masks` in each group."""
    combined = np.zeros(group_count, np.uint8)
    np.bitwise_or.at(combined, groups, masks)
    return combined


def compute_row_ids(examples: Examples) -> np.ndarray:
    """Return an id for each row. Rows whose inputs are equal by chance are ranked by the hashes of their targets."""
    assert examples.keys is not None
    return truncate_keys(disambiguate_keys(examples.keys, examples.groups, hash_rows(examples.targets)))


def truncate_keys(keys: np.ndarray) -> np.ndarray:
    return mix_bits(keys) >> DISCARDED_BITS


def compute_targets_id(targets: Tensor) -> np.uint64:
    return hash_rows(targets[None])[0] >> DISCARDED_BITS


def is_irregular(targets: Tensor) -> bool:
    """Return False for sorted or cyclic `targets`, which an unrelated data set could also have."""
    return len(zlib.compress(targets[:1000].diff(dim=0).numpy().tobytes())) > 100
