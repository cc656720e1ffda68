"""Starting and resuming a run or sweep, for both the command line and the Python API."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

from hydra.core.utils import run_job
from hydra.types import RunMode
from omegaconf import DictConfig

from mlplab.config.compose import Composer, to_dict
from mlplab.config.hydra_internals import create_plugin_context, get_job_error
from mlplab.config.inheritance import inherit_overrides, resolve_init_checkpoint
from mlplab.config.jobs import create_job
from mlplab.config.overrides import escape_interpolations, get_override_key, normalize_overrides
from mlplab.config.python_arguments import PythonArguments
from mlplab.errors import ConfigError, RunError
from mlplab.files import expand_path
from mlplab.launch.extension import register_extension
from mlplab.launch.launchers import Executor, InProcessExecutor
from mlplab.launch.output_directory import reserve_directory, resolve_output_directory
from mlplab.launch.planner import SweepPlan
from mlplab.launch.progress import Progress
from mlplab.launch.sweepers import run_sweep
from mlplab.runs.lock import lock_directory, validate_unlocked
from mlplab.runs.run import Run, create_run, is_run, is_sweep
from mlplab.settings import validate_overrides_effective


class Session:
    """The state of one `train`, `sweep` or `resume` call."""

    def __init__(self, composer: Composer | None = None, python_arguments: PythonArguments | None = None) -> None:
        self.composer = composer or Composer()
        self.python_arguments = python_arguments or PythonArguments()
        self.progress = Progress()
        self.executor = InProcessExecutor(self.python_arguments, self.progress)  # a sweep creates its own

    @property
    def output_directory(self) -> Path | None:
        """None until there is something to resume."""
        return self.progress.output_directory

    @property
    def is_sweep(self) -> bool:
        return self.python_arguments.sweeping

    def start(self, overrides: Sequence[str], multirun: bool | None) -> list[Run]:
        """Train a run or a sweep. If `multirun` is None, the config's `hydra.mode` selects which."""
        user_overrides = normalize_overrides(overrides)
        overridden_keys = [get_override_key(override) for override in user_overrides]
        overrides, self.composer = inherit_overrides(user_overrides, self.composer, bool(multirun))

        if not multirun:
            # The `hydra.mode` of an experiment that is inherited through `init_from` is ignored.
            is_inherited = overrides != user_overrides
            config = self.composer.compose(overrides) if is_inherited else self.compose_single_run(overrides)
            if config is not None:
                return self.start_run(config, overridden_keys)

        if multirun is False:
            raise ConfigError("This experiment sets hydra.mode=MULTIRUN. Run it with mlplab.sweep.")
        return self.start_sweep(overrides, overridden_keys)

    def compose_single_run(self, overrides: Sequence[str]) -> DictConfig | None:
        """Return the config, or None if it sets `hydra.mode=MULTIRUN`."""
        try:
            config = self.composer.compose(overrides)
        except ConfigError:  # the overrides may be valid only for a sweep
            config = self.composer.compose_sweep(overrides)
            if config.hydra.mode != RunMode.MULTIRUN:
                raise
        return None if config.hydra.mode == RunMode.MULTIRUN else config

    def start_run(self, config: DictConfig, overridden_keys: Sequence[str]) -> list[Run]:
        if "hydra/launcher=slurm" in to_dict(config.hydra.overrides)["hydra"]:
            raise ConfigError("hydra/launcher=slurm applies only to sweeps. Add -m, even for a single run.")

        directory = resolve_output_directory(config, "hydra.run.dir", self.python_arguments)
        config.hydra.run.dir = escape_interpolations(str(directory))
        config.hydra.mode = RunMode.RUN

        job = resolve_init_checkpoint(create_job(config, directory, self.python_arguments))
        validate_overrides_effective(overridden_keys, [job.config])
        self.executor.resolve_threads(job.config)

        write_run = partial(create_run, directory, job.config, job.hydra)
        with reserve_directory(directory, "hydra.run.dir", write_run), closing(self.progress), closing(self.executor):
            self.progress.output_directory = directory
            self.train_as_hydra_job(Run(directory), config)
            return self.finalize_results(directory, self.executor, has_new_result=True)

    def train_as_hydra_job(self, run: Run, config: DictConfig) -> None:
        """Train with Hydra's callbacks, logging, `chdir` and `env_set`."""
        config.hydra.output_subdir = None  # otherwise Hydra overwrites the resolved config with an unresolved one
        context = create_plugin_context(self.composer.loader, config)

        def train(_: DictConfig) -> float | None:
            self.executor.train_incomplete([run], [run])
            return run.reload().score

        context.callbacks.on_run_start(config=config, config_name=self.composer.name)
        job_return = run_job(train, config, "hydra.run.dir", None, context)
        context.callbacks.on_run_end(config=config, config_name=self.composer.name, job_return=job_return)

        if error := get_job_error(job_return):
            raise error

    def start_sweep(self, overrides: Sequence[str], overridden_keys: Sequence[str]) -> list[Run]:
        plan = SweepPlan.create(self.composer, overrides, self.python_arguments)
        plan.overridden_keys = overridden_keys

        with reserve_directory(plan.directory, "hydra.sweep.dir", plan.save_config), lock_directory(plan.directory):
            return self.complete_sweep(plan)

    def resume(self, directory: Path, overrides: Sequence[str] = ()) -> list[Run]:
        """Complete the run or sweep in `directory`. `overrides` extend a sweep."""
        directory = expand_path(directory).absolute()
        overrides = normalize_overrides(overrides)

        if is_run(directory) and overrides:
            raise ConfigError(
                f"Only a sweep can be extended, and {directory} is a single run. Specify the sweep's directory, or"
                " start from this run's weights and settings: mlplab train init_from=DIR OVERRIDES"
            )
        if is_run(directory):
            return self.resume_run(Run(directory))
        if is_sweep(directory):
            return self.resume_sweep(directory, overrides)

        problem = "is not a run or a sweep" if directory.exists() else "does not exist"
        raise RunError(f"{directory} {problem}. Specify an output directory of `mlplab train`.")

    def resume_run(self, run: Run) -> list[Run]:
        validate_unlocked(run.dir)

        with closing(self.progress), closing(self.executor):
            self.progress.output_directory = run.dir
            was_trained = self.executor.train_incomplete([run], [run])
            return self.finalize_results(run.dir, self.executor, has_new_result=was_trained and run.number is None)

    def resume_sweep(self, directory: Path, overrides: Sequence[str]) -> list[Run]:
        with lock_directory(directory):
            plan = SweepPlan.load(directory, self.composer, self.python_arguments)

            # A Slurm job can still be running after the command that submitted it has exited.
            validate_unlocked(*(run.dir for run in plan.runs.values() if run.result and run.needs_training()))

            with register_extension(plan, overrides) if overrides else nullcontext():
                return self.complete_sweep(plan)

    def complete_sweep(self, plan: SweepPlan) -> list[Run]:
        self.python_arguments.sweeping = True
        self.progress.output_directory = plan.directory

        with closing(self.progress), run_sweep(plan, self.progress) as executor:
            return self.finalize_results(plan.directory, executor)

    def finalize_results(self, directory: Path, executor: Executor, has_new_result: bool = False) -> list[Run]:
        from mlplab.launch.results import finalize_results  # slow to import, which would delay config errors

        return finalize_results(directory, executor.call, self.progress.print_once, has_new_result)
