"""Extending a sweep: `mlplab resume DIR OVERRIDES` applies each grid point of OVERRIDES to each existing trial.

The extension is stored as pending until all its trials have directories. Applying it is idempotent, so a plain
`resume` completes it after an interruption. The trial from which a new one is derived is called its source.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from mlplab.config.hydra_internals import apply_overrides
from mlplab.config.jobs import ConfigDiff, Job, resolve_path_setting
from mlplab.config.overrides import (
    expand_grid,
    get_override_key,
    get_sweep_dimensions,
    parse_override,
    quote_value,
    split_overrides,
    validate_trial_count,
)
from mlplab.errors import ConfigError, UserError
from mlplab.files import write_text
from mlplab.launch.planner import Batch, SweepPlan
from mlplab.runs.config_values import flatten_config, format_override
from mlplab.runs.run import PLAN_FILE, SWEEP_FILE, Run, read_yaml
from mlplab.settings import Config, has_setting


@contextmanager
def register_extension(plan: SweepPlan, overrides: Sequence[str]) -> Iterator[None]:
    """Store `overrides` as a pending extension of `plan`, and roll back if the block raises UserError."""
    original_numbers = set(plan.runs)
    paths = [plan.directory / SWEEP_FILE, plan.directory / PLAN_FILE]
    original_files = {path: path.read_text("utf-8") if path.exists() else "{}" for path in paths}

    hydra_overrides, task_overrides = split_overrides(overrides)
    points = expand_points([plan.composer.expand_glob(override) for override in task_overrides])
    apply_hydra_overrides(plan, hydra_overrides)

    if task_overrides:
        plan.include_in_directory_names([get_override_key(override) for override in task_overrides])
        next(generate_extension_jobs(plan, points), None)  # report an invalid key before any trial trains
        plan.pending_extensions.append(points)

    plan.save_config()
    plan.save_state()

    try:
        yield
    except UserError:
        plan.pending_extensions = [extension for extension in plan.pending_extensions if extension is not points]
        new_runs = [run.reload() for number, run in plan.runs.items() if number not in original_numbers]
        roll_back_extension(plan, new_runs, original_files)
        raise


def roll_back_extension(plan: SweepPlan, new_runs: list[Run], original_files: dict[Path, str]) -> None:
    """Delete the `new_runs` that have not started. If none has started, also restore `original_files`."""
    for run in new_runs:
        if not run.result:
            shutil.rmtree(run.dir / ".hydra")
            with suppress(OSError):
                run.dir.rmdir()

    plan.save_state()
    if not any(run.result for run in new_runs):
        for path, text in original_files.items():
            write_text(path, text)


def expand_points(overrides: Sequence[str]) -> Batch:
    for override in overrides:
        if parse_override(override).is_interval_sweep():
            raise ConfigError(f"Cannot extend a sweep by {override}. List the values, or start a new search.")

    points = expand_grid(get_sweep_dimensions(None, overrides))
    return [[resolve_relative_path(override) for override in point] for point in points]


def resolve_relative_path(override: str) -> str:
    """Resolve a path value against the current directory, which may differ from the sweep's original one."""
    parsed = parse_override(override)
    value = parsed.value()
    if not isinstance(value, str) or "${" in value:
        return override

    path = resolve_path_setting(parsed.key_or_group, value, Path.cwd())
    return f"{parsed.get_key_element()}={quote_value(path)}" if path else override


def apply_hydra_overrides(plan: SweepPlan, overrides: Sequence[str]) -> None:
    for override in overrides:
        key = get_override_key(override)
        if key not in ("hydra.sweeper.n_trials", "hydra.sweep.subdir") and not key.startswith("hydra.launcher."):
            raise ConfigError(
                f"resume cannot change {key}, only hydra.sweeper.n_trials, hydra.sweep.subdir and hydra.launcher.*."
            )
        if key == "hydra.sweeper.n_trials" and not plan.is_search:
            raise ConfigError(f"Only a search has {key}. To extend a grid, list the new values: seed=3,4")
        if parse_override(override).is_sweep_override():
            raise ConfigError(f"{key} takes a single value, not {override}.")

        if key == "hydra.sweep.subdir":
            plan.config.hydra.overrides.hydra.append(override)

    apply_overrides(overrides, plan.config)


def generate_extension_jobs(plan: SweepPlan, points: Batch) -> Iterator[Job]:
    """Yield a job for each source and point, except those whose config is already in the sweep."""
    runs = [plan.runs[number] for number in sorted(plan.runs)]
    sources = [run for run in runs if not plan.is_search or run.reload().status == "finished"]

    # Deduplicate by overrides first, which is much faster than composing.
    seen_overrides = {frozenset(run.overrides) for run in runs}
    candidates = []
    for source, overrides in combine_overrides(plan, sources, points):
        if frozenset(overrides) not in seen_overrides:
            seen_overrides.add(frozenset(overrides))
            candidates.append((source, overrides))
    if not candidates:
        return

    point_keys = [get_override_key(override) for override in points[0]]
    ignored_keys = ["figures", "ensemble"]
    if "threads" not in map(get_override_key, candidates[0][1]):  # its default depends on the machine
        ignored_keys.append("threads")

    seen_configs = {get_config_identity(run.config, ignored_keys) for run in runs}
    source_diffs: dict[Path, ConfigDiff] = {}
    number = max(plan.runs) + 1

    for source, overrides in candidates:
        job = plan.create_job(number, overrides)
        if source.dir not in source_diffs:
            source_diffs[source.dir] = diff_against_current_files(plan, source)
        source_diffs[source.dir].revert(job.config, job.hydra, [*point_keys, "threads"])

        if (identity := get_config_identity(job.config, ignored_keys)) not in seen_configs:
            seen_configs.add(identity)
            number += 1
            validate_trial_count(number)
            yield job


def combine_overrides(plan: SweepPlan, sources: Sequence[Run], points: Batch) -> list[tuple[Run, list[str]]]:
    """Return (source, new overrides) for each source and point. Sources that differ only in replaced keys merge."""
    replaced_keys = {get_override_key(override) for override in points[0]}
    if "model.hidden" in replaced_keys:
        replaced_keys |= {"model.width", "model.depth"}

    distinct_sources: dict[tuple[str, ...], Run] = {}
    for source in sources:
        retained = tuple(override for override in source.overrides if get_override_key(override) not in replaced_keys)
        distinct_sources.setdefault(retained, source)
    validate_trial_count(len(distinct_sources) * len(points))

    combinations = [
        (source, filter_applicable_overrides(plan, source, [*retained, *point]))
        for point in points
        for retained, source in distinct_sources.items()
    ]

    # Restore an override that applies to no trial, so that composition reports its unknown key.
    applied_keys = {get_override_key(override) for _, overrides in combinations for override in overrides}
    unknown = [override for override in points[0] if get_override_key(override) not in applied_keys]
    return [(source, [*overrides, *unknown]) for source, overrides in combinations]


def filter_applicable_overrides(plan: SweepPlan, source: Run, overrides: Sequence[str]) -> list[str]:
    """Drop overrides of keys that the selected group options lack, such as `optimizer.momentum` with AdamW.

    A key that `source` added with `+` is retained while its group's option is unchanged.
    """
    config, choices = compose_group_options(plan, overrides)
    _, source_choices = compose_group_options(plan, source.overrides)

    applicable = []
    for override in overrides:
        key = get_override_key(override)
        group, _, name = key.partition(".")
        is_new_key = override.startswith("+") and override not in source.overrides

        if not name or group not in choices or is_new_key or has_setting(config, key):
            applicable.append(override)
        elif choices[group] != source_choices.get(group):
            continue
        elif override in source.overrides:
            applicable.append(override)
        elif has_setting(source.config, key):
            applicable.append(override if override.startswith("~") else f"+{override}")
    return applicable


def compose_group_options(plan: SweepPlan, overrides: Sequence[str]) -> tuple[Config, Config]:
    """Return the config composed from only the group `overrides`, and the selected option of each group."""
    config, hydra = plan.job_factory.compose_base(tuple(filter(plan.composer.is_group_override, overrides)))
    return config, hydra["runtime"]["choices"]


def diff_against_current_files(plan: SweepPlan, source: Run) -> ConfigDiff:
    """Return how the config of `source` would change if it were composed from the current config files."""
    current = plan.create_job(source.number or 0, source.overrides)
    stored = source.config | read_yaml(source.hydra_file)
    return ConfigDiff.from_configs(stored, current.config | {"hydra": current.hydra})


def get_config_identity(config: Config, ignored_keys: Sequence[str]) -> frozenset[tuple[str, str]]:
    """Return a hashable value that is equal for equivalent configs, whichever overrides produced them."""
    values = {key: value for key, value in flatten_config(config) if key not in ignored_keys}
    if values.get("model.hidden") is not None:  # it is derived from these two, if they are set
        values |= {"model.width": None, "model.depth": None}
    return frozenset((key, format_override(value)) for key, value in values.items() if value is not None)
