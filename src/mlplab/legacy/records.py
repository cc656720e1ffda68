"""Recover the `SplitRecord` of a run that began in format 1 or 2.

Format 2 stored row hashes in its checkpoints. Format 1 stored none, so its split is drawn again as 0.1.0 drew it.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlplab.data.datamodule import TensorDataModule
from mlplab.data.groups import group_duplicate_inputs
from mlplab.data.splits import SPLITS, Rows, Splitter, apply_split_masks, get_split_masks
from mlplab.data.targets import resolve_task
from mlplab.errors import UserError
from mlplab.runs.checkpoints import Checkpoint, get_schema, read_checkpoint, read_run_checkpoint
from mlplab.runs.run import FORMAT_VERSION, Run, find_checkpoint_run, find_runs, is_sweep
from mlplab.runs.split_record import SplitRecord, create_split_record, get_split_record
from mlplab.schema import Schema

DataFactory = Callable[[], Any]
SPLIT_SETTINGS = ("split_seed", "val_size", "test_size", "folds", "fold")


def unpack_record(checkpoint: Checkpoint) -> SplitRecord | None:
    """Decode the record in `checkpoint`, or return None. A row is 5 little-endian bytes: `id << 3 | mask`.

    Of the two entries after the rows, the first is obsolete and the second is the id of the targets.
    """
    packed = checkpoint.get("mlplab", {}).get("rows")
    if packed is None:
        return None

    numbers = np.pad(packed.numpy(), [(0, 0), (0, 3)]).view("<u8")[:, 0]
    ids = numbers >> np.uint64(3)
    return SplitRecord(ids[:-2], (numbers[:-2] % 8).astype(np.uint8), ids[-1])


def has_obsolete_fingerprint(run: Run) -> bool:
    """Return whether `run` began in format 2 and has no checkpoint, so its original rows and columns are unknown."""
    return run.initial_format == 2 and not any(run.checkpoint(name).exists() for name in ("best", "last"))


def recover_record(
    run: Run, checkpoint: Checkpoint, source: Checkpoint | None, create_data: DataFactory
) -> tuple[Schema | None, SplitRecord | None]:
    """Return the schema and record of a run that has no rows file. `checkpoint` is empty if it saved none."""
    schema = get_schema(checkpoint)
    if not checkpoint and (sibling := find_sibling(run)):
        checkpoint = read_run_checkpoint(sibling)
        schema = get_schema(checkpoint)
        if record := SplitRecord.load(sibling.rows_file):
            return schema, record

    if record := unpack_record(checkpoint):
        if schema and schema["kind"] == "table" and is_instance(create_data(), "TableDataModule"):
            from mlplab.legacy.table_rows import select_recorded_rows

            record.row_indices = select_recorded_rows(create_data, schema, record)
        return schema, record

    if run.initial_format == 1:
        data = load_with_format_1_split(create_data(), schema or get_schema(source or {}))
        return schema or data.schema, get_split_record(data)
    return schema, None


def recover_row_indices(run: Run, create_data: DataFactory) -> np.ndarray | None:
    """Return the table rows that other folds of the sweep used, for a trial whose own fold has no checkpoint."""
    sibling = find_sibling(run, ignored_settings=(*SPLIT_SETTINGS, "train_size"))
    if sibling is None:
        return None

    record = SplitRecord.load(sibling.rows_file)
    record = record or recover_record(sibling, read_run_checkpoint(sibling), None, create_data)[1]
    return record.row_indices if record else None


def apply_row_indices(data: Any, row_indices: np.ndarray) -> None:
    """Make a TableDataModule use the rows that an earlier format selected, in that format's numbering."""
    from mlplab.legacy.table_rows import restore_reader_defaults

    restore_reader_defaults(data)
    data.row_indices = row_indices


def find_sibling(run: Run, ignored_settings: tuple[str, ...] = ()) -> Run | None:
    """Return a trial with the same data and a checkpoint, if `run` belongs to a sweep of an earlier format."""
    if run.initial_format == FORMAT_VERSION or not is_sweep(run.dir.parent):
        return None

    def get_data_settings(trial: Run) -> dict[str, Any]:
        ignored = dict.fromkeys(["batch_size", *ignored_settings])
        return trial.config["data"] | ignored | {"init_from": trial.config.get("init_from")}

    trained = (other for other in find_runs(run.dir.parent) if other.checkpoint().exists())
    return next((other for other in trained if get_data_settings(other) == get_data_settings(run)), None)


def upgrade_source_record(record: SplitRecord, checkpoint: Checkpoint, create_data: DataFactory) -> None:
    """Adapt the `record` of an `init_from` checkpoint to the new data, if an earlier format selected its rows."""
    schema = get_schema(checkpoint)
    is_legacy = "rows" in checkpoint.get("mlplab", {}) or record.row_indices is not None
    if is_legacy and schema and schema["kind"] == "table" and is_instance(data := create_data(), "TableDataModule"):
        from mlplab.legacy.table_rows import realign_row_ids

        data.inherited_schema = schema
        realign_row_ids(data, record)


def recover_source_record(
    run: Run, schema: Schema | None, create_data: DataFactory, rebuild_data: Callable[..., Any]
) -> SplitRecord | None:
    """Return the rows of a format 1 `run` that `init_from` names, and of the runs that it started from.

    If its data is unavailable, the new data (`create_data`) is split with its settings. Tables and images were split by
    content, so that finds the same rows in a moved or sorted copy.
    """
    if run.initial_format != 1:
        return None

    section = run.config["data"]
    try:
        data = load_with_format_1_split(rebuild_data(section), schema)
    except UserError:
        data = create_data()
        vars(data).update({name: section[name] for name in SPLIT_SETTINGS if name in section})
        data = load_with_format_1_split(data, schema)
    if not isinstance(data, TensorDataModule):
        return None

    path = Path(run.config.get("init_from") or "")
    source_run = find_checkpoint_run(path) if path.is_file() else None
    source = None
    if source_run:
        source = recover_source_record(source_run, get_schema(read_checkpoint(path)), create_data, rebuild_data)

    examples = data.examples
    if source:  # each row takes the earlier of its two splits
        masks, source_masks = get_split_masks(examples), source.find_split_masks(examples)
        examples = apply_split_masks(examples, np.where(source_masks > 0, np.minimum(masks, source_masks), masks))
    return create_split_record(examples, source)


def is_instance(data: Any, class_name: str) -> bool:
    """Return whether `data` has a class or base class named `class_name`. This avoids slow reader imports."""
    return any(base.__name__ == class_name for base in type(data).__mro__)


def load_with_format_1_split(data: Any, schema: Schema | None) -> Any:
    """Load `data` with the rows and splits of format 1. Its `load` calls `split`, so a subclass overrides that."""
    if not isinstance(data, TensorDataModule):
        return data

    data.__class__ = type(type(data).__name__, (type(data),), {"split": draw_format_1_split})
    data.inherited_schema, data.train_size, data.label_noise = schema, None, 0.0
    if is_table := is_instance(data, "TableDataModule"):
        from mlplab.legacy import table_rows

        table_rows.restore_reader_defaults(data, realign=False)
        apply_row_indices(data, table_rows.select_format_1_rows(data))

    examples = resolve_task(data.load(), type(data).__name__, data.task, data.positive, schema)
    if examples.keys is None:
        examples = group_duplicate_inputs(examples)

    if is_table:
        splits = table_rows.draw_table_split(data, examples)
    elif is_instance(data, "ImageFolderDataModule"):
        splits = draw_image_split(data)
    else:
        splits = examples.rows or data.split(np.arange(len(examples.inputs)), examples.strata)

    data.clean_examples = replace(examples, rows={name: np.asarray(splits.get(name, ()), int) for name in SPLITS})
    return data


def draw_format_1_split(
    data: TensorDataModule,
    rows: Rows,
    labels: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    val: Rows | None = None,
    test: Rows | None = None,
    keys: np.ndarray | None = None,
) -> dict[str, Rows]:
    """Split `rows` as 0.1.0 did: a group has its first row's key, and can be held out at any size."""
    return Splitter(data.split_seed, labels, groups, keys).draw(rows, data.split_sizes, val, test)


def draw_image_split(data: Any) -> dict[str, Rows]:
    """Return format 1's split of an ImageFolderDataModule, which grouped only identical files."""
    from mlplab.readers.images.datamodule import select_predefined_splits

    images = data.read_images(messages=[])
    splits = select_predefined_splits(images, images.keys, messages=[])
    return data.split(splits["train"], images.labels, images.keys, splits.get("val"), splits.get("test"), images.keys)
