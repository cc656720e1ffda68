"""TensorBoard event files: a trial's curves, and its row in the HParams tab. Both engines use this module.

TensorBoard expands the first two tag groups in alphabetical order, and HParams shows the first five tags.
The most important metrics are therefore also written under `best/` and `curves/`.
"""

import hashlib
import math
import re
import string
import time
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from mlplab.files import get_builtin_config_directory, write_atomically
from mlplab.runs.config_values import flatten_config, format_override, is_number
from mlplab.runs.run import SWEEP_FILE, Run, is_sweep, read_sweep_config

EVENT_FILE_PATTERN = "events.out.tfevents.*"
HPARAMS_FILE = "config.tfevents"  # sorts before the event files, so TensorBoard reads it first and does not poll it
RANK_TAG = "best/val_rank"
TIMESTAMP_PREFIX = re.compile(r"^\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_")

# The HParams filter hides a row with a string that JSON would escape, so such strings are percent-encoded.
JSON_ESCAPED_CHARACTER = re.compile(r'[^ -~]|["\\]')
SAFE_CHARACTERS = string.punctuation.replace('"', "").replace("\\", "") + " "


class EventWriter:
    """Writes a new event file that supersedes earlier ones with the same `name`. It keeps no thread or open file."""

    def __init__(self, directory: Path, name: str = "scores") -> None:
        for previous in directory.glob(f"{EVENT_FILE_PATTERN}.{name}"):
            previous.write_bytes(b"")  # a running TensorBoard would wait forever on a deleted file

        # TensorBoard polls the file whose name sorts last.
        self.path = directory / f"events.out.tfevents.{time.time():.6f}.{name}"
        self.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        append_summary(self.path, create_scalar_summary(scalars), step)

    def add_histogram(self, tag: str, histogram: Mapping[str, Any], step: int) -> None:
        append_summary(self.path, Summary(value=[{"tag": tag, "histo": histogram}]), step)

    def add_image(self, tag: str, png: bytes, width: int, height: int) -> None:
        image = Summary.Image(encoded_image_string=png, width=width, height=height, colorspace=4)
        append_summary(self.path, Summary(value=[Summary.Value(tag=tag, image=image)]))

    def add_event(self, event: Event) -> None:
        append_event(self.path, event)


class TrialEventWriter(EventWriter):
    """Writes a trial's HParams row, curves and final result."""

    def __init__(self, run: Run) -> None:
        self.hparams_path = run.dir / HPARAMS_FILE
        self.hparams = plugin_data_pb2.HParamsPluginData()
        session = self.hparams.session_start_info
        session.group_name = get_session_name(run)
        session.start_time_secs = time.time()
        for key, value in collect_hparams(run).items():
            setattr(session.hparams[key], "string_value" if isinstance(value, str) else "number_value", value)

        self.write_hparams("started")  # not "running": a running TensorBoard never rereads the row
        super().__init__(run.dir)

    def add_epoch(self, metrics: Mapping[str, float], epoch: int, monitor: str, best_score: float | None) -> None:
        """Write the `metrics` of one epoch. `best_score` is the value of `monitor` at the best epoch so far."""
        main_metrics = {
            f"curves/{name}": metrics[name] for name in ("train/loss", "val/loss", monitor) if name in metrics
        }
        if best_score is not None:
            main_metrics[f"best/{monitor}"] = best_score
        self.add_scalars({**metrics, **main_metrics}, epoch)

    def add_result(self, status: str, metrics: Mapping[str, float], best_epoch: int | None) -> None:
        """Write the final `status`, and the validation and test `metrics` of `best_epoch`."""
        if status == "interrupted":
            return

        session_end = plugin_data_pb2.HParamsPluginData()
        session_end.session_end_info.status = api_pb2.STATUS_SUCCESS if status == "finished" else api_pb2.STATUS_FAILURE
        session_end.session_end_info.end_time_secs = time.time()

        validation = {f"kept/{name}": value for name, value in metrics.items() if name.startswith("val")}
        test = {name: value for name, value in metrics.items() if name.startswith("test")}
        summary = create_scalar_summary(validation | test)
        summary.MergeFrom(create_hparams_summary(metadata.SESSION_END_INFO_TAG, session_end))
        append_summary(self.path, summary, best_epoch or 0)
        self.write_hparams(status)

    def write_hparams(self, status: str) -> None:
        self.hparams.session_start_info.hparams["Status"].string_value = status  # capitalized to sort first
        with write_atomically(self.hparams_path) as temporary:
            append_summary(temporary, create_hparams_summary(metadata.SESSION_START_INFO_TAG, self.hparams))


def write_rank(run: Run, rank: int) -> None:
    """Append the run's leaderboard rank to the event file that TensorBoard polls."""
    if path := max(run.dir.glob(EVENT_FILE_PATTERN), default=None):
        append_summary(path, create_scalar_summary({RANK_TAG: rank}))


def create_scalar_summary(scalars: Mapping[str, float]) -> Summary:
    summary = Summary()
    for tag, value in scalars.items():
        summary.value.add(tag=tag, simple_value=value)
    return summary


def create_hparams_summary(tag: str, plugin_data: Any) -> Summary:
    summary_metadata = metadata.create_summary_metadata(plugin_data)
    return Summary(value=[Summary.Value(tag=tag, metadata=summary_metadata, tensor=metadata.NULL_TENSOR)])


def append_summary(path: Path, summary: Summary, step: int = 0) -> None:
    append_event(path, Event(wall_time=time.time(), step=step, summary=summary))


def append_event(path: Path, event: Event) -> None:
    with path.open("ab") as file:
        RecordWriter(file).write(event.SerializeToString())


def get_session_name(run: Run) -> str:
    """Return a unique name that starts with the run's directory name, because the HParams column is narrow."""
    *parents, name = (TIMESTAMP_PREFIX.sub("", part) for part in run.dir.absolute().parts[-3:])
    digest = hashlib.sha256(bytes(run.dir.absolute())).hexdigest()[:8]
    return f"{name} in {'/'.join(parents)} ({digest})"


def collect_hparams(run: Run) -> dict[str, float | str]:
    """Return the run's config as an HParams row.

    TensorBoard cannot sort a column that mixes numbers and strings, and a run cannot see the other runs. The type of
    each column is therefore derived from what all runs have in common: the built-in config files and the sweep.
    """
    values: dict[str, Any] = {name: None for name, section in run.config.items() if section == {}}
    for key, value in flatten_config(run.config):
        if key.endswith("._target_"):
            values[key.removesuffix("._target_")] = str(value).rpartition(".")[2]
        elif "._" not in key:
            values[key] = value

    sweep = run.dir.parent
    string_keys = read_swept_string_keys(sweep, (sweep / SWEEP_FILE).stat().st_mtime_ns) if is_sweep(sweep) else set()
    row: dict[str, float | str] = {}
    for key, value in values.items():
        column_type = read_builtin_types().get(key, float if is_finite(value) and key not in string_keys else str)
        if column_type is str:
            row[key] = format_hparam(value)
        elif is_finite(value):
            row[key] = value
        else:
            row[f"{key} as text"] = format_hparam(value)
    return row


def format_hparam(value: Any) -> str:
    """Format a value for a string column. Numbers are left-padded with spaces, so that 2 sorts before 10."""
    if is_finite(value):
        integer, point, fraction = f"{value:.12f}".rstrip("0").rstrip(".").partition(".")
        return f"{integer:>9}{point}{fraction}"

    text = str(value) if isinstance(value, list) else format_override(value)
    return quote(text, safe=SAFE_CHARACTERS, errors="replace") if JSON_ESCAPED_CHARACTER.search(text) else text


@cache
def read_builtin_types() -> dict[str, type]:
    """Map each key of the built-in config files to float if it is numeric in all of them, and otherwise to str."""
    types: dict[str, type] = {"data.batch_size": str}  # can be null, for full-batch training
    for path in get_builtin_config_directory().rglob("*.yaml"):
        content = path.read_bytes()
        is_global = path.parent == get_builtin_config_directory() or content.startswith(b"# @package _global_")
        config = yaml.load(content, yaml.CSafeLoader) or {}
        for key, value in flatten_config(config, "" if is_global else f"{path.parent.name}."):
            types[key] = types.get(key, float) if resolves_to_number(value) else str
    return types


@lru_cache(maxsize=8)
def read_swept_string_keys(directory: Path, modification_time: int) -> set[str]:
    """Return the keys for which the sweep has a non-numeric choice. `modification_time` invalidates the cache."""
    hydra = read_sweep_config(directory)
    params = hydra.get("sweeper", {}).get("params") or {}
    texts = [*(f"{key}={values}" for key, values in params.items()), *hydra.get("overrides", {}).get("task", [])]

    overrides = OverridesParser.create().parse_overrides(texts)
    choices = {override.key_or_group: getattr(override.value(), "list", []) for override in overrides}
    return {key for key, values in choices.items() if not all(map(resolves_to_number, values))}


def is_finite(value: Any) -> bool:
    return is_number(value) and math.isfinite(value)


def resolves_to_number(value: Any) -> bool:
    """Return whether `value` is a number, a string such as "1e-3" from PyYAML, or an interpolation."""
    return is_finite(value) or (isinstance(value, str) and bool(re.fullmatch(r"[-+\d.]+e[-+\d]+|\$\{.*", value)))
