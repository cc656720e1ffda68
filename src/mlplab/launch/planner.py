"""The plan of a sweep: its config, and a validated config and directory for each trial."""

import itertools
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mlplab.config import inheritance
from mlplab.config.compose import Composer, to_dict
from mlplab.config.hydra_internals import apply_overrides
from mlplab.config.jobs import ConfigDiff, Job, JobFactory
from mlplab.config.overrides import (
    escape_interpolations,
    get_override_key,
    get_sweep_dimensions,
    parse_override,
    quote_value,
    validate_trial_count,
)
from mlplab.config.python_arguments import PythonArguments
from mlplab.errors import ConfigError, RunError
from mlplab.files import write_text
from mlplab.launch.output_directory import resolve_output_directory
from mlplab.runs.run import PLAN_FILE, SWEEP_FILE, Run, create_run, find_runs, read_plan, read_yaml, to_yaml
from mlplab.runs.upgrade import upgrade_config
from mlplab.settings import validate_overrides_effective

PLUGIN_PREFIX = "hydra_plugins.mlplab_plugins."
EXCLUDE_KEYS = "hydra.job.config.override_dirname.exclude_keys"  # keys omitted from trial directory names

Batch = Sequence[Sequence[str]]  # the overrides of each of several jobs


class SweepPlan:
    def __init__(
        self, composer: Composer, config: DictConfig, python_arguments: PythonArguments, is_resumed: bool
    ) -> None:
        self.composer = composer
        self.config = config
        self.python_arguments = python_arguments
        self.is_resumed = is_resumed
        self.directory = Path(config.hydra.sweep.dir)
        self.task_overrides: list[str] = to_dict(config.hydra.overrides)["task"]
        self.overridden_keys: Sequence[str] = ()  # the user's, in a new sweep

        existing_runs = find_runs(self.directory) if is_resumed else []
        self.runs = {run.number: run for run in existing_runs if run.number is not None}

        state = read_plan(self.directory) if is_resumed else {}
        self.trial_count: int | None = state.get("trials")  # including trials that have no directory yet
        self.extension_numbers: set[int] = set(state.get("grown", []))  # job numbers assigned by extension.py
        self.pending_extensions: list[Batch] = state.get("requests", [])

    @classmethod
    def create(cls, composer: Composer, overrides: Sequence[str], python_arguments: PythonArguments) -> "SweepPlan":
        config = composer.compose_sweep(overrides)
        hydra = to_dict(config.hydra)

        dimensions = get_sweep_dimensions(hydra["sweeper"].get("params"), hydra["overrides"]["task"])
        swept_keys = [override.key_or_group for override in dimensions if override.is_sweep_override()]
        fixed_keys = [override.key_or_group for override in dimensions if not override.is_sweep_override()]
        directory = resolve_output_directory(config, "hydra.sweep.dir", python_arguments, swept_keys)

        # Every job is composed with `hydra.overrides.hydra`.
        pinned = [f"hydra.sweep.dir={quote_value(directory)}", "hydra.mode=MULTIRUN", "hydra.output_subdir=null"]
        apply_overrides(pinned, config)
        config.hydra.overrides.hydra = [format_exclude_keys(fixed_keys), *hydra["overrides"]["hydra"], *pinned]

        return cls(composer, config, python_arguments, is_resumed=False)

    @classmethod
    def load(cls, directory: Path, composer: Composer, python_arguments: PythonArguments) -> "SweepPlan":
        config = read_yaml(directory / SWEEP_FILE)
        if "hydra" not in config:
            raise RunError(f"{directory / SWEEP_FILE} is truncated. Restore it from a backup.")

        hydra = config["hydra"]
        hydra["sweep"]["dir"] = escape_interpolations(str(directory))  # the directory may have moved
        hydra["overrides"]["hydra"].append(f"hydra.sweep.dir={quote_value(directory)}")

        # Third-party launchers and sweepers would retrain every trial.
        if not hydra["launcher"]["_target_"].startswith(PLUGIN_PREFIX):
            hydra["launcher"] = {"_target_": f"{PLUGIN_PREFIX}PackedLauncher"}
        if hydra["sweeper"]["_target_"].endswith(".BasicSweeper"):
            hydra["sweeper"] = {"_target_": f"{PLUGIN_PREFIX}GridSweeper", "params": hydra["sweeper"]["params"]}
        elif not hydra["sweeper"]["_target_"].startswith(PLUGIN_PREFIX):
            raise RunError(f"{hydra['sweeper']['_target_']} cannot resume. Resume each trial's directory instead.")

        return cls(
            composer.copy_with_stored_sources(hydra), OmegaConf.create(config), python_arguments, is_resumed=True
        )

    @property
    def is_search(self) -> bool:
        return "n_trials" in self.config.hydra.sweeper

    def save_config(self) -> None:
        write_text(self.directory / SWEEP_FILE, to_yaml(to_dict(self.config)))

    def save_state(self) -> None:
        state = {
            "trials": self.trial_count,
            "grown": sorted(self.extension_numbers),
            "requests": self.pending_extensions,
        }
        write_text(self.directory / PLAN_FILE, json.dumps({key: value for key, value in state.items() if value}))

    def set_trial_count(self, trial_count: int) -> None:
        validate_trial_count(trial_count)
        if len(self.runs) < trial_count or self.trial_count not in (None, trial_count):
            self.trial_count = trial_count
            self.save_state()

    def get_job_numbers(self, start_index: int, count: int) -> list[int]:
        """Map `count` consecutive sweeper indices to job numbers, skipping `extension_numbers`."""
        numbers = (number for number in itertools.count() if number not in self.extension_numbers)
        return list(itertools.islice(numbers, start_index, start_index + count))

    def include_in_directory_names(self, keys: Sequence[str]) -> None:
        overrides = self.config.hydra.overrides.hydra
        for index, override in enumerate(to_dict(self.config.hydra.overrides)["hydra"]):
            if get_override_key(override) == EXCLUDE_KEYS:
                excluded_keys: Any = parse_override(override).value()
                overrides[index] = format_exclude_keys([key for key in excluded_keys if key not in keys])

    @cached_property
    def job_factory(self) -> JobFactory:
        """Created lazily, because a resumed sweep needs its config files only to plan new trials."""
        if not self.is_resumed:
            return JobFactory(self.composer, self.config, self.python_arguments)

        stored = upgrade_config(to_dict(self.config))
        current = to_dict(self.composer.compose_sweep([*stored["hydra"]["overrides"]["hydra"], *self.task_overrides]))
        return JobFactory(self.composer, self.config, self.python_arguments, ConfigDiff.from_configs(stored, current))

    def create_job(self, number: int, overrides: Sequence[str]) -> Job:
        inherited = []
        if inheritance.is_source_swept(self.task_overrides) and inheritance.should_inherit(overrides):
            checkpoint = inheritance.find_source_checkpoint(overrides, self.composer)
            inherited = inheritance.get_inherited_overrides(checkpoint, overrides)
        return inheritance.resolve_init_checkpoint(self.job_factory.create_job(number, overrides, inherited))

    def generate_missing_jobs(self, batch: Batch, start_index: int) -> Iterator[Job]:
        """Yield the jobs of `batch` that have no directory yet."""
        validate_trial_count(start_index + len(batch))
        for number, overrides in zip(self.get_job_numbers(start_index, len(batch)), batch):
            if number not in self.runs:
                yield self.create_job(number, overrides)

    def validate_jobs(self, jobs: Sequence[Job]) -> None:
        """Raise ConfigError if an override has no effect, or two trials have the same directory."""
        if not (self.runs or self.is_search):  # `jobs` is the whole sweep
            validate_overrides_effective(self.overridden_keys, [job.config for job in jobs])

        directories = [self.directory, *(job.dir for job in jobs), *(run.dir for run in self.runs.values())]
        if len(set(directories)) < len(directories):
            raise ConfigError("hydra.sweep.subdir maps two trials to the same directory. Include ${hydra.job.num}.")

        overrides_by_config: dict[str, list[str]] = {}
        for job in jobs:
            overrides = job.hydra["overrides"]["task"]
            first = overrides_by_config.setdefault(repr([job.config, job.hydra["runtime"]["choices"]]), overrides)
            if differing := [override for override in overrides if override not in first]:
                raise ConfigError(
                    f"Sweeping {get_override_key(differing[0])} has no effect: {differing[0]} produces the same config"
                    " as another value. Remove it, or the setting that overrides it."
                )

    def write_job(self, job: Job, pruning_thresholds: Sequence[float | None] = ()) -> Run:
        if pruning_thresholds:
            write_text(Run(job.dir).pruning_thresholds_file, json.dumps(pruning_thresholds))

        sibling = next(iter(self.runs.values()), None) if self.is_resumed else None
        run = create_run(job.dir, job.config, job.hydra, sibling)
        self.runs[job.hydra["job"]["num"]] = run
        return run


def format_exclude_keys(keys: Sequence[str]) -> str:
    return f"{EXCLUDE_KEYS}=[{','.join(map(quote_value, keys))}]"
