"""The grid and search sweepers, and `SweepRunner`, which plans and trains the batches of jobs that they request."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig

from mlplab.config.compose import format_hydra_error
from mlplab.config.hydra_internals import create_plugin_context
from mlplab.config.jobs import Job
from mlplab.config.overrides import expand_grid, get_sweep_dimensions
from mlplab.errors import ConfigError, UserError, validate_choice
from mlplab.launch.extension import generate_extension_jobs
from mlplab.launch.launchers import Executor, ExternalLauncherExecutor, PackedLauncher, TrainJob
from mlplab.launch.planner import PLUGIN_PREFIX, Batch, SweepPlan
from mlplab.launch.progress import Progress
from mlplab.runs.run import REPEAT_KEYS, STUDY_FILE, Run

INCOMPARABLE_KEYS = {"data", "data.path", "data.target", "data.weight", "data.positive", "monitor"}


@contextmanager
def run_sweep(plan: SweepPlan, progress: Progress) -> Iterator[Executor]:
    """Run the sweep to completion, then yield its executor, whose workers stay alive until the block ends."""
    config, plugins = plan.config, Plugins.instance()
    context = create_plugin_context(plan.composer.loader, config)
    context.callbacks.on_multirun_start(config=config, config_name=plan.composer.name)

    train_job = TrainJob(plan.python_arguments, progress)
    with convert_plugin_errors():
        launcher = plugins.instantiate_launcher(context, train_job, config)

    if isinstance(launcher, PackedLauncher):
        executor = launcher.create_executor(plan.python_arguments, progress)
    else:
        executor = ExternalLauncherExecutor(plan.python_arguments, progress, launcher, plan.directory)

    with closing(executor):
        # mlplab's plugins receive the SweepRunner as their task function. A third-party sweeper forwards it to the
        # launcher that it creates.
        is_planned = any(config.hydra[role]._target_.startswith(PLUGIN_PREFIX) for role in ("launcher", "sweeper"))
        task_function: Any = SweepRunner(plan, executor) if is_planned else train_job

        with convert_plugin_errors():
            sweeper = plugins.instantiate_sweeper(config=config, hydra_context=context, task_function=task_function)
            sweeper.sweep(arguments=plan.task_overrides)
        if plan.is_resumed:
            task_function.run_extensions()

        context.callbacks.on_multirun_end(config=config, config_name=plan.composer.name)
        yield executor


@contextmanager
def convert_plugin_errors() -> Iterator[None]:
    try:
        yield
    except HydraException as error:
        cause = error.__cause__
        raise (cause if isinstance(cause, UserError) else ConfigError(format_hydra_error(error))) from None


class SweepRunner:
    def __init__(self, plan: SweepPlan, executor: Executor) -> None:
        self.plan = plan
        self.executor = executor
        self.progress = executor.progress
        self.unvalidated_runs = [run for run in plan.runs.values() if run.needs_training()]

        incomplete = {run.dir for run in self.unvalidated_runs}
        self.progress.add_completed_runs([run for run in plan.runs.values() if run.dir not in incomplete])

    def set_trial_count(self, sweeper_trial_count: int) -> None:
        trial_count = sweeper_trial_count + len(self.plan.extension_numbers & self.plan.runs.keys())
        self.plan.set_trial_count(trial_count)
        self.progress.trial_count = trial_count

    def run_batch(self, batch: Batch, start_index: int, pruning_thresholds: Sequence[float | None] = ()) -> list[Run]:
        """Plan and train `batch`, whose first job is the sweeper's trial `start_index`."""
        jobs = self.collect_jobs(self.plan.generate_missing_jobs(batch, start_index), len(batch))
        self.write_jobs(jobs, len(batch), pruning_thresholds)
        return self.train_jobs(self.plan.get_job_numbers(start_index, len(batch)))

    def run_extensions(self) -> None:
        """Complete the trials of earlier extensions, then plan and train each pending extension."""
        plan = self.plan
        self.train_jobs(sorted(plan.extension_numbers & plan.runs.keys()))

        while plan.pending_extensions:
            previous_count = len(plan.runs)
            jobs = self.collect_jobs(generate_extension_jobs(plan, plan.pending_extensions[0]), trial_count=1)
            numbers = [job.hydra["job"]["num"] for job in jobs]

            plan.extension_numbers.update(numbers)
            plan.set_trial_count(previous_count + len(jobs))
            self.write_jobs(jobs, len(jobs))
            del plan.pending_extensions[0]
            plan.save_state()

            message = f"Extending the sweep from {previous_count:,} to {len(plan.runs):,} trials."
            self.progress.print_once(message if jobs else "The sweep already contains these trials.")
            self.train_jobs(numbers)

    def collect_jobs(self, new_jobs: Iterable[Job], trial_count: int) -> list[Job]:
        """Compose and validate all `new_jobs`, while the executor warms up for `trial_count` trials."""
        jobs = []
        for job in new_jobs:
            jobs.append(job)
            if len(jobs) == 1:
                self.executor.warm_up(job.config, trial_count)

        self.plan.validate_jobs(jobs)
        return jobs

    def write_jobs(self, jobs: Sequence[Job], batch_size: int, pruning_thresholds: Sequence[float | None] = ()) -> None:
        trial_count = max(batch_size, len(self.plan.runs))
        for job in jobs:
            self.executor.resolve_threads(job.config, trial_count)
            self.unvalidated_runs.append(self.plan.write_job(job, pruning_thresholds))

    def train_jobs(self, numbers: Sequence[int]) -> list[Run]:
        runs = [self.plan.runs[number] for number in numbers]
        if self.executor.train_incomplete(runs, self.unvalidated_runs):
            self.unvalidated_runs = []
        return [run.reload() for run in runs]


class GridSweeper(Sweeper):
    """`hydra/sweeper=grid`: the trials of Hydra's basic sweeper, without a full composition for each."""

    def __init__(self, params: Mapping[str, Any] | None = None) -> None:
        self.params = params

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self.sweep_runner: SweepRunner = task_function

    def sweep(self, arguments: list[str]) -> None:
        batch = expand_grid(get_sweep_dimensions(self.params, arguments))
        self.sweep_runner.set_trial_count(len(batch))
        self.sweep_runner.run_batch(batch, 0)


class SearchSweeper(GridSweeper):
    """`hydra/sweeper=tpe` and `random`: samples points with Optuna in rounds, and prunes underperforming trials.

    A round depends only on earlier rounds, so the trials are independent of the worker count and of interruptions.
    """

    def __init__(
        self, sampler: str, n_trials: int, round_size: int, keep: float, seed: int, params: Mapping[str, Any] | None
    ) -> None:
        super().__init__(params)

        validate_choice("hydra.sweeper.sampler", sampler, ("tpe", "random"))
        for name, value, minimum in [("n_trials", n_trials, 1), ("round_size", round_size, 1), ("seed", seed, 0)]:
            if type(value) is not int or value < minimum:
                raise ConfigError(f"hydra.sweeper.{name} must be an integer of at least {minimum}, not {value!r}.")
        if type(keep) not in (int, float) or not 0 < keep <= 1:
            raise ConfigError(f"hydra.sweeper.keep must be above 0 and at most 1, not {keep!r}.")

        self.sampler = sampler
        self.n_trials = n_trials
        self.round_size = round_size
        self.keep_fraction = keep
        self.seed = seed

    def sweep(self, arguments: list[str]) -> None:
        import optuna

        dimensions = get_sweep_dimensions(self.params, arguments)
        tuned = select_tuned_overrides(dimensions)
        repeats = expand_grid([override for override in dimensions if override not in tuned])

        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                self.run_search(tuned, repeats)
        finally:
            optuna.logging.set_verbosity(verbosity)

    def run_search(self, tuned: Sequence[Override], repeats: Batch) -> None:
        """Train each sampled point once per element of `repeats`: the fixed overrides, with one seed and fold."""
        from mlplab.launch.search import Study, compute_pruning_thresholds

        study = Study(tuned, self.sampler, self.seed)
        plan, repeat_count = self.sweep_runner.plan, len(repeats)

        existing_point_count = math.ceil(len(plan.runs.keys() - plan.extension_numbers) / repeat_count)
        point_count = max(min(self.n_trials, study.size), existing_point_count)
        self.sweep_runner.set_trial_count(point_count * repeat_count)

        if not plan.runs:
            for point in study.generate_boundary_points():  # report an invalid choice or bound before training
                plan.create_job(0, [*repeats[0], *point])
        if point_count < self.n_trials:
            self.sweep_runner.progress.print_once(f"The search space has only {study.size} configs. Trying each once.")

        keep_fraction = self.keep_fraction if repeat_count == 1 else 1  # pruning would drop a point's hardest folds
        previous_runs: list[Run] = []

        for start in range(0, point_count, self.round_size):
            indices = range(start, min(start + self.round_size, point_count))
            first_numbers = plan.get_job_numbers(start * repeat_count, len(indices) * repeat_count)[::repeat_count]
            points = [study.ask(index, plan.runs.get(number)) for index, number in zip(indices, first_numbers)]

            batch = [[*repeat, *point] for point in points for repeat in repeats]
            thresholds = compute_pruning_thresholds(previous_runs, keep_fraction)
            runs = self.sweep_runner.run_batch(batch, start * repeat_count, thresholds)
            if any(run.status == "interrupted" for run in runs):
                return  # later rounds must not depend on an incomplete round

            for offset, index in enumerate(indices):
                study.tell(index, runs[offset * repeat_count : (offset + 1) * repeat_count])
            study.save(plan.directory / STUDY_FILE)
            previous_runs += runs


def select_tuned_overrides(overrides: Sequence[Override]) -> list[Override]:
    swept = [override for override in overrides if override.is_sweep_override()]
    tuned = [override for override in swept if override.key_or_group not in REPEAT_KEYS]

    if not tuned:
        raise ConfigError("The search space is empty. Specify one: 'optimizer.lr=tag(log,interval(1e-4,1e-1))'")
    if keys := INCOMPARABLE_KEYS & {override.key_or_group for override in tuned}:
        raise ConfigError(f"Metrics are not comparable across values of {keys.pop()}. Run one search per value.")
    return tuned
