"""experiment/winner.yaml: the config of the best trial as a Hydra experiment file."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from mlplab.config.compose import Composer, to_dict
from mlplab.config.secrets import ENV_REFERENCE
from mlplab.errors import ConfigError
from mlplab.files import can_overwrite, get_builtin_config_directory, write_text
from mlplab.runs.comparison import TrialRecord
from mlplab.runs.config_values import substitute_strings
from mlplab.runs.ranking import find_best_runs
from mlplab.runs.run import Run, read_yaml

EXPERIMENT_SIGNATURE = "# The best trial on validation:"  # identifies existing files too, so it must not change


def write_best_experiments(directory: Path, runs: list[Run]) -> list[Path]:
    """Write experiment/winner.yaml, and winner_2.yaml and so on for further datasets. Return the written paths."""
    paths = []
    for number, run in enumerate(find_best_runs(runs), 1):
        path = directory / "experiment" / ("winner.yaml" if number == 1 else f"winner_{number}.yaml")
        if save_experiment(path, format_experiment(run)):
            paths.append(path)
    return paths


def save_experiment(path: Path, text: str) -> bool:
    """Write `text` unless `path` is a user's file. Return whether it was written."""
    if not can_overwrite(path, EXPERIMENT_SIGNATURE):
        return False
    write_text(path, text)
    return True


def format_experiment(run: Run) -> str:
    """Return an experiment file that reproduces the run: its config group choices, and the values that differ."""
    expected = escape_config(run.config | {"threads": run.result.get("threads") or run.config.get("threads")})
    if run.config["trainer"].get("precision") == "auto":
        expected["trainer"]["precision"] = run.result["precision"]

    choices = get_builtin_choices(run)
    base = compose_choices(choices)
    if base is None or has_extra_keys(base, expected):  # an experiment cannot delete a key, so select no group
        choices = dict.fromkeys(choices)
        base = compose_choices(choices)

    # An interpolation, such as scheduler.epochs, is overridden only if it resolves to a different value.
    changes = diff_configs(expected, base, skip_interpolations=True)
    merged = OmegaConf.merge(base, substitute_strings(ENV_REFERENCE, "", changes))  # a secret may be unset now
    remaining = diff_configs(expected, escape_config(OmegaConf.to_container(merged, resolve=True)))
    values = OmegaConf.merge({"seed": expected["seed"]}, changes, remaining)

    defaults = {"defaults": [{f"override /{group}": option} for group, option in choices.items()]}
    header = f"# @package _global_\n{EXPERIMENT_SIGNATURE} {run.result['monitor']} {run.score:.5g}."
    return f"{header}\n{OmegaConf.to_yaml(defaults)}\n{OmegaConf.to_yaml(values)}"


def get_builtin_choices(run: Run) -> dict[str, str | None]:
    """Return the run's option from each config group, or None where the option is not a built-in file."""
    directory = get_builtin_config_directory()
    defaults = read_yaml(directory / "config.yaml")["defaults"]
    groups = [group for entry in defaults if isinstance(entry, dict) for group in entry]

    choices = TrialRecord(run).choices
    return {
        group: choices[group] if (directory / group / f"{choices.get(group)}.yaml").is_file() else None
        for group in groups
        if group not in ("experiment", "hydra")
    }


def compose_choices(choices: dict[str, str | None]) -> Any:
    """Return the unresolved config for `choices`, or None if they are incompatible."""
    overrides = [f"{group}={option}" if option else f"~{group}" for group, option in choices.items()]
    try:
        config = Composer().compose(overrides)
    except ConfigError:
        return None
    return {key: value for key, value in to_dict(config).items() if key != "hydra"}


def diff_configs(expected: dict[str, Any], base: dict[str, Any], skip_interpolations: bool = False) -> dict[str, Any]:
    """Return the entries of `expected` that are absent or different in `base`."""
    changes = {}
    for key, value in expected.items():
        if key not in base:
            changes[key] = value
        elif isinstance(value, dict) and isinstance(base[key], dict):
            if nested := diff_configs(value, base[key], skip_interpolations):
                changes[key] = nested
        elif repr(value) != repr(base[key]) and not (skip_interpolations and "${" in str(base[key])):
            changes[key] = value
    return changes


def has_extra_keys(base: Any, expected: Any) -> bool:
    if not (isinstance(base, dict) and isinstance(expected, dict)):
        return False
    return any(key not in expected or has_extra_keys(value, expected[key]) for key, value in base.items())


def escape_config(config: Any) -> Any:
    """Escape `${` in all strings, so that OmegaConf does not interpolate it. `${oc.env:...}` is preserved."""
    return substitute_strings(r"(\\*)\$\{(?!oc\.env:[^{}]+\})", r"\1\1\\${", config)
