"""Upgrade the configs, results and checkpoints of formats 1 and 2 when they are read.

This module handles plain values and imports no torch. The `legacy` package recovers the splits.
"""

import re
from typing import Any

Stored = dict[str, Any]

REMOVED_SCHEMA_KEYS = ("metrics", "class_counts", "target_mean", "target_std")
ADDED_MLP_SETTINGS = {"residual": False, "parametrization": "standard", "base_width": 256, "ema": None, "whiten": None}
LATER_MLP_SETTINGS = (  # name, disabled value, and a setting that identifies the kind of model
    ("mirror", False, "whiten"),
    ("input_noise", None, "whiten"),
    ("decorrelate", False, "input_scale"),
)
ADDED_TABLE_SETTINGS = {"bins": 0, "input_scale": False}
ADDED_DATA_SETTINGS = {"train_size": None, "label_noise": 0.0}
MOVED_DATAMODULES = {  # the config has the qualified name of a DataModule that was passed from Python
    "TableDataModule": "mlplab.readers.table.datamodule.TableDataModule",
    "ImageFolderDataModule": "mlplab.readers.images.datamodule.ImageFolderDataModule",
}
READER_OPTIONS = ("header", "subheader", "sheet", "decimal_separator", "dayfirst")
TEXT_READER_OPTIONS = ("encoding", "skip", "delim", "quote", "escape", "comment")


def parse_config_format(first_line: bytes) -> int:
    """Format 1 wrote no header in config.yaml."""
    header = re.match(rb"# mlplab format (\d+)", first_line)
    return int(header[1]) if header else 1


def upgrade_config(config: Stored) -> Stored:
    """A config has no format key. Format 1 is identified by the absence of `score_at`."""
    config = config if "score_at" in config else upgrade_format_1_config(config)
    disable_later_settings(config.get("model", {}))

    data = config.get("data", {})
    module_name, _, class_name = str(data.get("_target_")).rpartition(".")
    if module_name.startswith("mlplab.data.") and class_name in MOVED_DATAMODULES:
        data["_target_"] = MOVED_DATAMODULES[class_name]
    if class_name.endswith("TableDataModule") and isinstance(data.get("reader"), dict):
        is_binary = re.search(r"(?i)\.(parquet|pq|xls[xmb]?|ods)$", str(data.get("path")))
        upgrade_reader(data["reader"], data, READER_OPTIONS if is_binary else READER_OPTIONS + TEXT_READER_OPTIONS)
    return config


def upgrade_reader(reader: Stored, settings: Stored, supported: tuple[str, ...]) -> None:
    """Remove the options of DuckDB's read_csv that are not `supported`. `nullstr` moves to settings["missing"]."""
    for name in [name for name in reader if name not in supported]:
        value = reader.pop(name)
        if name in ("sep", "delimiter") and "delim" in supported:
            reader["delim"] = value
        elif name == "nullstr":
            lists = [item if isinstance(item, list) else [item] for item in (settings.get("missing"), value)]
            settings["missing"] = [marker for markers in lists for marker in markers if marker is not None]


def disable_later_settings(arguments: Stored) -> None:
    """Disable the MLP settings that were added after 0.2.0, where a stored config lacks them."""
    for name, disabled, marker in LATER_MLP_SETTINGS:
        if marker in arguments and "parametrization" in arguments:
            arguments.setdefault(name, disabled)


def upgrade_format_1_config(config: Stored) -> Stored:
    set_epoch_interval(config.get("scheduler"))
    if config.get("model", {}).get("_target_") == "mlplab.MLPModule":
        table_settings = ADDED_TABLE_SETTINGS if "embedding" in config["model"] else {}
        config["model"] = ADDED_MLP_SETTINGS | table_settings | config["model"]
    else:
        drop_unset_sizes(config.get("model", {}))
    if re.fullmatch(r"mlplab\.\w+", str(config.get("data", {}).get("_target_"))):
        config["data"] = ADDED_DATA_SETTINGS | config["data"]
    return config | {"score_at": "best", "diagnostics": False}


def drop_unset_sizes(model: Stored) -> None:
    """Format 1 did not pass a null `width` or `depth`, so the class used its default."""
    for name in ("width", "depth"):
        if name in model and model[name] is None:
            del model[name]


def set_epoch_interval(scheduler: Any) -> None:
    """Format 1 stepped every scheduler once per epoch, including those designed to step per batch."""
    if isinstance(scheduler, dict) and str(scheduler.get("_target_")).endswith(("OneCycleLR", "CyclicLR")):
        scheduler.setdefault("interval", "epoch")


def upgrade_result(result: Stored) -> Stored:
    add_epoch_indices(result)
    if result.get("format") == 1 and result.get("baseline"):
        result.setdefault("baseline_guess", "the majority class" if "val/acc" in result["baseline"] else "the mean")
    return result


def upgrade_checkpoint(checkpoint: Stored) -> Stored:
    """Identify old schemas by their keys, because a checkpoint from a callback or a plain Trainer has no format."""
    add_epoch_indices(checkpoint.get("mlplab", {}))
    for section in (checkpoint.get("hyper_parameters"), checkpoint.get("mlplab")):
        if not isinstance(section, dict) or not isinstance(schema := section.get("schema"), dict):
            continue

        if "class_counts" in schema and "targets" not in schema:
            upgrade_format_1_arguments(section)
        if schema.get("kind") == "table":
            upgrade_file_options(section["schema"]["reading"])
            if "input_scale" in section:
                section.setdefault("decorrelate", False)
    return checkpoint


def upgrade_format_1_arguments(arguments: Stored) -> None:
    arguments["schema"] = upgrade_schema(arguments["schema"])
    set_epoch_interval(arguments.get("scheduler"))
    if "embedding" in arguments:  # identifies the built-in MLP
        arguments["whiten"] = None
        if arguments["schema"]["kind"] == "table":
            arguments.update(ADDED_TABLE_SETTINGS)


def upgrade_file_options(reading: Stored) -> None:
    """Enable the table reader's compatibility options. Formats 1 and 2 also skipped a subheader in any file."""
    reading["spelling"].setdefault("legacy", "delimiter" not in reading["spelling"])
    reading["spelling"].pop("percents", None)
    if "subheader" not in reading:
        reading["subheader"] = True
        reader = dict(reading["reader"])
        upgrade_reader(reader, reading["spelling"], READER_OPTIONS + TEXT_READER_OPTIONS)
        reading["reader"] = reader | {"legacy": True, "realign": "format_1" not in reading}


def remove_row_hashes(checkpoint: Stored) -> Stored:
    """Return `checkpoint` without the row hashes of format 2, to be written again."""
    return checkpoint | {"mlplab": {key: value for key, value in checkpoint["mlplab"].items() if key != "rows"}}


def add_epoch_indices(record: Stored) -> None:
    """Format 1 had a history entry for every epoch, without its index."""
    if record.get("format") == 1 and "history" in record:
        record["history"] = [{"epoch": epoch} | metrics for epoch, metrics in enumerate(record["history"])]


def upgrade_schema(schema: Stored) -> Stored:
    reading = schema["reading"]
    target = {
        "name": str(reading.get("target", "")),
        "classes": schema["classes"],
        "counts": schema["class_counts"],
        "positive": 1,  # F1 used the second class
        "mean": schema["target_mean"],
        "std": schema["target_std"],
    }
    if schema["kind"] == "image":
        reading = reading | {"ground": "white"}  # the background of every transparent image
    if schema["kind"] == "table":
        reading = upgrade_table_reading(reading)

    retained = {key: value for key, value in schema.items() if key not in REMOVED_SCHEMA_KEYS}
    return retained | {"targets": [target], "reading": reading}


def upgrade_table_reading(reading: Stored) -> Stored:
    split_options = {
        "hashed": reading.get("hashed", []),
        "kinds": {column["name"]: column["kind"] for column in reading["columns"]},
        "dayfirst": reading["spelling"]["dayfirst"],
        "decimal": reading["spelling"]["decimal"],
    }
    spelling = reading["spelling"] | {"percent": 1.0, "ticks": True}  # 45% was 45, and a duration its raw ticks
    added = {"weight": None, "encoding": None}
    return reading | added | {"spelling": spelling, "format_1": split_options}
