"""Comparison of trials: which were evaluated on the same data, and in which config keys they differ."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from mlplab.runs.config_values import flatten_config, format_override, has_variation, has_variation_within
from mlplab.runs.run import REPEAT_KEYS, Run, is_sweep, read_yaml
from mlplab.settings import DATASET_KEYS, affects_results

PER_REPEAT_INTERPOLATION = re.compile(r"\$\{(seed|data\.fold|data\.split_seed|hydra|now)\b")

type Columns = dict[str, list[Any]]  # config key -> its value in each trial
type Fingerprints = dict[tuple[Any, ...], set[str]]  # (result.json key, split) -> recorded fingerprints


class TrialRecord:
    """A run's config and results, in a form that can be compared with other runs."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.config = dict(flatten_config(run.config))
        self.overrides = {key.lstrip("+~"): value for key, _, value in (item.partition("=") for item in run.overrides)}
        self.repeat_id = tuple(self.config.get(key) for key in REPEAT_KEYS)
        self.sweep_directory = run.dir.parent if is_sweep(run.dir.parent) else run.dir  # a single run is its own sweep
        self.is_finished = run.status == "finished" and run.score is not None
        self.is_unsuccessful = not self.is_finished and run.status != "interrupted"  # diverged, failed or pruned

    @cached_property
    def choices(self) -> dict[str, Any]:
        """The option selected from each Hydra config group."""
        path = self.run.hydra_file
        return read_yaml(path)["hydra"].get("runtime", {}).get("choices", {}) if path.is_file() else {}

    @property
    def stopped_early(self) -> bool:
        """Whether the trial finished before reaching trainer.max_epochs or trainer.max_steps."""
        limits = {unit: self.config.get(f"trainer.max_{unit}") or 0 for unit in ("epochs", "steps")}
        below_limit = [self.run.result.get(unit, limit) < limit for unit, limit in limits.items() if limit > 0]
        return self.is_finished and any(below_limit) and all(below_limit)

    @property
    def has_builtin_data(self) -> bool:
        return str(self.config.get("data._target_")).startswith("mlplab.")

    def get_curve(self, name: str) -> dict[int, float]:
        """Return the metric `name` by epoch, for the epochs that logged it."""
        history = self.run.result.get("history", [])
        values = {int(row.get("epoch", index)): get_metric(row, name) for index, row in enumerate(history)}
        return {epoch: value for epoch, value in values.items() if value is not None}


def get_metric(metrics: dict[str, Any], name: str) -> float | None:
    """Return `metrics[name]`, or None. An error rate that was not logged is computed as 1 - accuracy."""
    if name in metrics or not name.endswith("error"):
        return metrics.get(name)
    accuracy = metrics.get(name.removesuffix("error") + "acc")
    return None if accuracy is None else 1 - accuracy


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Any]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def read_trials(runs: list[Run]) -> list[TrialRecord]:
    """Return a record for each run, normalized so that the configs of repeats differ only in REPEAT_KEYS."""
    trials = [TrialRecord(run) for run in runs]
    repeats = defaultdict(list)
    for trial in trials:
        overrides = {key: text for key, text in trial.overrides.items() if key not in REPEAT_KEYS}
        repeats[trial.sweep_directory, frozenset(overrides.items())].append(trial)

        for key, text in overrides.items():
            if key in trial.config and PER_REPEAT_INTERPOLATION.search(text):  # such as a logger named run${seed}
                trial.config[key] = text

    # Config files can interpolate the seed too, so trials of one sweep with equal overrides get equal values.
    for first, *others in repeats.values():
        for trial in others:
            trial.config |= {key: value for key, value in first.config.items() if key not in REPEAT_KEYS}
        resolve_precisions([first, *others])
    return trials


def resolve_precisions(repeats: list[TrialRecord]) -> None:
    """Replace `trainer.precision=auto` with the recorded value, so that bf16 and float32 trials are not repeats."""
    recorded = [trial.run.result.get("precision") for trial in repeats]
    default = next(filter(None, recorded), "auto")  # for trials that have not started

    for trial, precision in zip(repeats, recorded):
        if trial.config.get("trainer.precision") == "auto":
            trial.config["trainer.precision"] = precision or default


def group_comparable_trials(trials: list[TrialRecord]) -> list[list[TrialRecord]]:
    """Partition `trials` into groups with the same dataset keys, data fingerprints and monitored metric."""
    groups = group_by(trials, lambda trial: tuple(format_override(trial.config.get(key)) for key in DATASET_KEYS))
    groups = [subgroup for group in groups for subgroup in group_by_fingerprints(group)]
    return [subgroup for group in groups for subgroup in group_by_monitor(group)]


def group_by_monitor(trials: list[TrialRecord]) -> list[list[TrialRecord]]:
    defaults = (trial.run.result.get("monitor") for trial in trials if not trial.config.get("monitor"))
    default = next(filter(None, defaults), None)  # for trials that have not started
    return group_by(trials, lambda trial: trial.run.result.get("monitor") or trial.config.get("monitor") or default)


def group_by_fingerprints(trials: list[TrialRecord]) -> list[list[TrialRecord]]:
    """Separate trials that read different rows, for example because the data file was edited between sweeps."""
    groups: list[tuple[Fingerprints, set[TrialRecord]]] = []
    for same_data in group_by(trials, lambda trial: (trial.sweep_directory, get_data_settings(trial))):
        fingerprints = collect_fingerprints(same_data)
        for known, members in groups:
            if all(known[key] & values for key, values in fingerprints.items() if key in known):
                known.update(fingerprints)
                members.update(same_data)
                break
        else:
            groups.append((fingerprints, set(same_data)))

    return [[trial for trial in trials if trial in members] for _, members in groups]


def get_data_settings(trial: TrialRecord) -> tuple[tuple[str, str], ...]:
    """Return the keys and values that determine the trial's data, except REPEAT_KEYS."""
    keys = (key for key in trial.config if key.startswith(("data.", "init_from")) and key not in REPEAT_KEYS)
    return tuple((key, format_override(trial.config[key])) for key in sorted(keys) if key != "data.batch_size")


def collect_fingerprints(trials: list[TrialRecord]) -> Fingerprints:
    """Return the fingerprints of trials with equal data settings, keyed by the scope in which they must match.

    Targets must match for any data settings, and inputs only for equal ones. The validation rows are checked only
    for a custom DataModule, because DATASET_KEYS determines the split of the built-in ones.
    """
    fingerprints, data_settings = defaultdict(set), get_data_settings(trials[0])
    for trial in trials:
        split_seed, fold = trial.config.get("data.split_seed"), trial.config.get("data.fold")
        scopes: dict[str, tuple[Any, ...]] = {"targets": (split_seed,), "data": (split_seed, fold, data_settings)}
        if not trial.has_builtin_data:
            scopes["val_rows"] = split_seed, fold

        for name, scope in scopes.items():
            if fingerprint := trial.run.result.get(name):
                fingerprints[name, *scope].add(fingerprint)
    return dict(fingerprints)


def find_swept_values(trials: list[TrialRecord]) -> list[dict[str, Any]]:
    """Return each trial's values of the keys that vary, omitting keys that an overridden key determines."""
    overridden = find_overridden_columns(trials)
    repeats = {key: values for key in REPEAT_KEYS if has_variation(values := get_column(trials, key))}
    columns = overridden | find_unexplained_columns(trials, overridden) | repeats
    return [{key: values[index] for key, values in columns.items()} for index in range(len(trials))]


def find_overridden_columns(trials: list[TrialRecord]) -> Columns:
    """Return the keys and config groups that vary and that some trial overrides."""
    columns = {}
    sweeps = [trial.sweep_directory for trial in trials]
    for key in dict.fromkeys(key for trial in trials for key in trial.overrides if key not in REPEAT_KEYS):
        is_config_group = all(key not in trial.config for trial in trials)
        values = get_group_choices(trials, key) if is_config_group else get_column(trials, key)

        if not affects_results(key):
            is_swept = has_variation_within([trial.overrides.get(key) for trial in trials], sweeps)
        else:
            is_swept = has_variation(values)
        if is_swept:
            columns[key] = values
    return columns


def find_unexplained_columns(trials: list[TrialRecord], overridden: Columns) -> Columns:
    """Return the other keys that vary, unless the `overridden` columns determine their values.

    A key that varies only between sweeps is included, because a config file may have been edited between them.
    """
    excluded = {*REPEAT_KEYS, *(key for trial in trials for key in trial.overrides)}
    sweeps = [trial.sweep_directory for trial in trials]
    rows = [tuple(format_override(values[index]) for values in overridden.values()) for index in range(len(trials))]

    columns = {}
    for key in dict.fromkeys(key for trial in trials for key in trial.config):
        values = get_column(trials, key)
        if key in excluded or not affects_results(key) or not has_variation(values):
            continue

        may_be_derived = key.partition(".")[0] in overridden or has_variation_within(values, sweeps)
        if not may_be_derived or has_variation_within(values, rows):
            columns[key] = values
    return columns


def get_column(trials: list[TrialRecord], key: str) -> list[Any]:
    return [trial.config.get(key) for trial in trials]


def get_group_choices(trials: list[TrialRecord], config_group: str) -> list[Any]:
    """Return each trial's option from `config_group`. hydra.yaml is slow to parse, so equivalent trials share one."""
    representatives: dict[Any, TrialRecord] = {}
    choices = []
    for trial in trials:
        if config_group in trial.overrides:
            choices.append(trial.overrides[config_group] or None)
        else:
            group_overrides = tuple(item for item in trial.overrides.items() if item[0] not in trial.config)
            representative = representatives.setdefault((trial.sweep_directory, group_overrides), trial)
            choices.append(representative.choices.get(config_group))
    return choices
