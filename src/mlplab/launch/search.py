"""The Optuna study of a search. The trial directories are the source of truth: `resume` replays their results."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import optuna
from hydra.core.override_parser.types import Override
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from mlplab.config.overrides import expand_override, parse_override
from mlplab.errors import ConfigError
from mlplab.runs.run import Run
from mlplab.schema import get_metric_sign

INTEGER_KEYS = ("model.width", "model.depth", "data.batch_size", "trainer.max_epochs", "scheduler.warmup_epochs")
MAX_TPE_ATTEMPTS = 3  # after this many duplicate samples, sample at random
MIN_PRUNING_TRIALS = 4


class Study:
    """Samples distinct points from the space that the `tuned` overrides define."""

    def __init__(self, tuned: Sequence[Override], sampler: str, seed: int) -> None:
        self.space = {override.get_key_element(): create_distribution(override) for override in tuned}
        self.size: Any = math.prod(map(count_values, self.space.values()))  # infinite for a continuous space
        self.sampler = sampler
        self.seed = seed
        self.study = optuna.create_study(direction="maximize")
        self.pending_trials: dict[int, optuna.Trial] = {}
        self.completed_trials: list[FrozenTrial] = []
        self.sampled_points: set[tuple[str, ...]] = set()
        self.journal: optuna.Study | None = None

    def generate_boundary_points(self) -> Iterator[list[str]]:
        """Yield the overrides of points that together cover every categorical choice and numeric bound."""
        boundaries = {
            key: getattr(distribution, "choices", None) or (distribution.low, distribution.high)
            for key, distribution in self.space.items()
        }
        first_point = {key: values[0] for key, values in boundaries.items()}
        for key, values in boundaries.items():
            for value in values:
                yield format_point(first_point | {key: value})

    def ask(self, index: int, existing_run: Run | None) -> list[str]:
        """Return the overrides of point `index`: those of `existing_run`, or else of a point not sampled before."""
        if existing_run:
            values = dict(override.split("=", 1) for override in existing_run.overrides if "=" in override)
            self.study.enqueue_trial({key: parse_value(values[key], self.space[key]) for key in self.space})

        for attempt in count():
            self.study.sampler = self.create_sampler(index, attempt)
            trial = self.study.ask(self.space)
            overrides = format_point({key: trial.params[key] for key in self.space})
            if existing_run or tuple(overrides) not in self.sampled_points:
                break
            self.study.tell(trial, state=TrialState.FAIL)  # samplers ignore failed trials

        self.pending_trials[index] = trial
        self.sampled_points.add(tuple(overrides))
        return overrides

    def create_sampler(self, index: int, attempt: int) -> BaseSampler:
        seed = Random(f"{self.seed} {index}" + (f" {attempt}" if attempt else "")).getrandbits(31)
        if self.sampler == "tpe" and attempt < MAX_TPE_ATTEMPTS:  # constant_liar diversifies the points of one round
            return TPESampler(n_startup_trials=8, seed=seed, multivariate=True, constant_liar=True)
        return RandomSampler(seed)

    def tell(self, index: int, runs: Sequence[Run]) -> None:
        """Record the `runs` of point `index`. The study maximizes, so a minimized metric is negated."""
        trial = self.pending_trials.pop(index)
        trial.set_user_attr("folders", [run.dir.name for run in runs])

        statuses = {run.status for run in runs}
        objectives = [get_metric_sign(run.result["monitor"]) * run.score for run in runs if run.score is not None]

        if "failed" in statuses:
            completed = self.study.tell(trial, state=TrialState.FAIL)
        elif "diverged" in statuses or len(objectives) < len(runs):
            completed = self.study.tell(trial, state=TrialState.PRUNED)  # without a value it ranks last
        elif "pruned" in statuses:
            trial.report(objectives[0], runs[0].result["epochs"])
            completed = self.study.tell(trial, state=TrialState.PRUNED)
        else:
            completed = self.study.tell(trial, fmean(objectives))
        self.completed_trials.append(completed)

    def save(self, path: Path) -> None:
        """Append new trials to the journal at `path`, for Optuna's tools. Rewrite it if a stored trial differs."""
        self.journal = self.journal or open_journal(path)
        stored = self.journal.get_trials(deepcopy=False)

        if any((old.state, old.params) != (new.state, new.params) for old, new in zip(stored, self.completed_trials)):
            path.unlink()
            self.journal, stored = open_journal(path), []

        self.journal.add_trials(self.completed_trials[len(stored) :])


def open_journal(path: Path) -> optuna.Study:
    # A killed process can leave a stale lock or a truncated last line.
    path.with_name(f"{path.name}.lock").unlink(missing_ok=True)
    if path.exists() and not path.read_bytes().endswith(b"\n"):
        path.unlink()

    lock = JournalFileOpenLock(str(path))  # the default lock is a symlink, unsupported on Windows and Google Drive
    storage = JournalStorage(JournalFileBackend(str(path), lock))

    if "mlplab" in optuna.get_all_study_names(storage):  # load_if_exists=True would append a record to the journal
        return optuna.load_study(storage=storage, study_name="mlplab")
    return optuna.create_study(storage=storage, study_name="mlplab", direction="maximize")


def create_distribution(override: Override) -> Any:
    sweep: Any = override.value()
    try:
        if override.is_interval_sweep():
            if override.key_or_group in INTEGER_KEYS or "int" in sweep.tags or isinstance(sweep.start, int):
                return IntDistribution(int(sweep.start), int(sweep.end), log="log" in sweep.tags)
            return FloatDistribution(sweep.start, sweep.end, log="log" in sweep.tags)

        if override.is_range_sweep() and all(isinstance(value, int) for value in (sweep.start, sweep.stop, sweep.step)):
            values = range(sweep.start, sweep.stop, sweep.step)
            low, high = sorted((values[0], values[-1]))
            return IntDistribution(low, high, "log" in sweep.tags, abs(values.step))
    except (ValueError, IndexError) as error:
        raise ConfigError(f"Cannot search {override.input_line}: {error}") from None

    return CategoricalDistribution([choice.split("=", 1)[1] for choice in expand_override(override)])


def count_values(distribution: Any) -> float:
    if isinstance(distribution, CategoricalDistribution):
        return len(set(distribution.choices))
    if isinstance(distribution, IntDistribution):
        return (distribution.high - distribution.low) // distribution.step + 1
    return 1 if distribution.single() else math.inf


def format_point(point: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in point.items()]


def parse_value(text: str, distribution: Any) -> Any:
    return text if isinstance(distribution, CategoricalDistribution) else parse_override(f"value={text}").value()


def compute_pruning_thresholds(previous_runs: Sequence[Run], keep_fraction: float) -> list[float | None]:
    """Return, for each validation, the best-so-far monitor value that a trial needs to continue, or None.

    After 2, 4, 8... validations, the threshold bounds the top `keep_fraction` of the `previous_runs` that got as far.
    """
    runs = [run for run in previous_runs if run.status in ("finished", "pruned")]
    if keep_fraction == 1 or not runs:
        return []

    monitor = runs[0].result["monitor"]
    sign = get_metric_sign(monitor)
    curves = [[metrics.get(monitor) for metrics in run.result["history"]] for run in runs]
    thresholds: list[float | None] = [None] * max(map(len, curves))

    validation_count = 2
    while validation_count <= len(thresholds):
        prefixes = [curve[:validation_count] for curve in curves if len(curve) >= validation_count]
        objectives = [[sign * value for value in prefix if value is not None] for prefix in prefixes]
        best_values = sorted(max(values) for values in objectives if values)

        if len(best_values) >= MIN_PRUNING_TRIALS:
            thresholds[validation_count - 1] = sign * best_values[int((1 - keep_fraction) * (len(best_values) - 1))]
        validation_count *= 2

    return thresholds
