"""Executors, which decide where planned trials train, and the Hydra launcher that selects one. See also slurm.py."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig, OmegaConf

from mlplab.config.compose import to_dict
from mlplab.config.hydra_internals import create_job_return
from mlplab.config.inheritance import resolve_init_checkpoint
from mlplab.config.jobs import create_job
from mlplab.config.overrides import quote_value
from mlplab.config.python_arguments import PythonArguments
from mlplab.engine.devices import count_ranks, count_threads, count_workers
from mlplab.errors import ConfigError, RunError
from mlplab.launch.pool import GPU_PACK_SIZE, WorkerPool
from mlplab.launch.preflight import validate_runs
from mlplab.launch.progress import Progress
from mlplab.runs.run import TERMINAL_STATUSES, Run, create_run, is_run
from mlplab.settings import Config

if TYPE_CHECKING:
    from mlplab.engine.runner import Runner

MAX_WORKERS = 256


class Executor(ABC):
    def __init__(self, python_arguments: PythonArguments, progress: Progress) -> None:
        self.python_arguments = python_arguments
        self.progress = progress

    def warm_up(self, config: Config, trial_count: int) -> None:  # noqa: B027
        """Called with the first trial's `config`, while the other trials are being planned."""

    def get_default_threads(self, config: Config, trial_count: int) -> int:
        return count_threads(config)

    def resolve_threads(self, config: Config, trial_count: int = 1) -> None:
        config["threads"] = config["threads"] or self.get_default_threads(config, trial_count)

    @abstractmethod
    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(trial_builder, *arguments)`, evaluated in a process that may import torch."""

    @abstractmethod
    def train(self, runs: Sequence[Run]) -> None:
        """Train `runs`, and write each result to the run's directory."""

    @abstractmethod
    def close(self) -> None: ...

    def train_incomplete(self, runs: Sequence[Run], unvalidated_runs: Sequence[Run]) -> bool:
        """If any of `runs` needs training, validate `unvalidated_runs`, train, and return True."""
        incomplete_runs = [run for run in runs if run.needs_training()]
        if not incomplete_runs:
            return False

        self.call(validate_runs, unvalidated_runs)

        for run in incomplete_runs:
            if run.status in TERMINAL_STATUSES:
                self.progress.print_once(f"{run.checkpoint()} is missing or truncated. Retraining this run.")
                run.write_result(run.result | {"status": "interrupted"})

        self.progress.add_pending_runs(incomplete_runs)
        self.train(incomplete_runs)
        return True


class InProcessExecutor(Executor):
    """Trains sequentially in this process, so that debuggers work and Python arguments are not copied."""

    last_error: Exception | None = None

    @cached_property
    def runner(self) -> "Runner":
        from mlplab.engine.runner import Runner

        return Runner(self.python_arguments, self.handle_event)

    def handle_event(self, event: str, *details: Any) -> None:
        if event == "done":
            _, self.last_error = details
        self.progress.handle_event(event, *details)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        from mlplab.engine.process_state import preserve_process_state

        with preserve_process_state():
            return function(self.runner.builder, *arguments)

    def train(self, runs: Sequence[Run]) -> None:
        from mlplab.engine.process_state import preserve_process_state

        for run in runs:
            if count_ranks(run.config) > 1:
                with closing(WorkerPool(self.python_arguments, self.progress.handle_event)) as pool:
                    pool.train_distributed(run)
            else:
                with preserve_process_state(), closing(self.runner):
                    self.runner.start_trial(run.dir)
                    self.runner.run_until_complete()

    def close(self) -> None:
        if "runner" in vars(self):
            self.runner.close()
            del self.runner  # break the reference cycle, to free the data immediately


class PoolExecutor(Executor):
    """Trains in worker processes: by default one per GPU, or one per core without a GPU."""

    def __init__(self, python_arguments: PythonArguments, progress: Progress, launcher: "PackedLauncher") -> None:
        super().__init__(python_arguments, progress)
        self.max_workers = launcher.workers
        self.pool = WorkerPool(python_arguments, progress.handle_event, launcher.pack_size)

    def warm_up(self, config: Config, trial_count: int) -> None:
        self.pool.start_workers(1)  # it imports torch during the slow GPU probe below
        if count_ranks(config) == 1:
            self.pool.start_workers(count_workers(config, trial_count, self.max_workers))

    def get_default_threads(self, config: Config, trial_count: int) -> int:
        return count_threads(config, count_workers(config, trial_count, self.max_workers))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.pool.call(function, *arguments)

    def train(self, runs: Sequence[Run]) -> None:
        self.pool.train(runs, self.max_workers)

    def close(self) -> None:
        self.pool.close()


class PackedLauncher(Launcher):
    """`hydra/launcher=packed`. Only third-party sweepers call `launch`; mlplab's use the executor directly."""

    def __init__(self, workers: int | None = None, pack_size: int | None = None) -> None:
        for name, value, maximum in [("workers", workers, MAX_WORKERS), ("pack_size", pack_size, GPU_PACK_SIZE)]:
            if value is not None and value not in range(1, maximum + 1):
                raise ConfigError(f"hydra.launcher.{name} must be an integer from 1 to {maximum}, not {value!r}.")

        self.workers = workers
        self.pack_size = pack_size

    def create_executor(self, python_arguments: PythonArguments, progress: Progress) -> Executor:
        return PoolExecutor(python_arguments, progress, self)

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self.sweep_runner = task_function  # see `sweepers.run_sweep`

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        runs = self.sweep_runner.run_batch(job_overrides, initial_job_idx)
        return [create_job_return(run.overrides, run.dir, run.score) for run in runs]


class ExternalLauncherExecutor(InProcessExecutor):
    """Trains through a third-party launcher, such as `hydra/launcher=basic`. `call` still runs in this process."""

    def __init__(
        self, python_arguments: PythonArguments, progress: Progress, launcher: Launcher, sweep_directory: Path
    ) -> None:
        super().__init__(python_arguments, progress)
        self.launcher = launcher
        self.sweep_directory = sweep_directory

    def train(self, runs: Sequence[Run]) -> None:
        batch = [
            [*run.overrides, f"hydra.sweep.subdir={quote_value(os.path.relpath(run.dir, self.sweep_directory))}"]
            for run in runs
        ]
        self.launcher.launch(batch, runs[0].number or 0)


class TrainJob:
    """The task function that a third-party launcher calls for each job, possibly in another process."""

    def __init__(self, python_arguments: PythonArguments, progress: Progress | None = None) -> None:
        self.executor = InProcessExecutor(python_arguments, progress or Progress())

    def __call__(self, config: DictConfig) -> float:
        hydra = HydraConfig.get()
        run = Run(Path(to_dict(hydra.runtime)["output_dir"]))  # type: ignore[arg-type]

        if not is_run(run.dir):  # a third-party sweeper does not plan its trials
            full_config = OmegaConf.create({"hydra": hydra, **to_dict(config)})
            OmegaConf.copy_cache(config, full_config)
            OmegaConf.set_readonly(full_config.hydra, False)

            job = resolve_init_checkpoint(create_job(full_config, run.dir, self.executor.python_arguments))
            self.executor.resolve_threads(job.config)
            create_run(job.dir, job.config, job.hydra)
        elif run.result:
            raise RunError(f"{run.dir} already contains a run. Include ${{hydra.job.num}} in hydra.sweep.subdir.")

        self.executor.progress.add_pending_runs([run])
        self.executor.train([run])

        score = run.reload().score
        return math.nan if score is None else score

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainJob, (self.executor.python_arguments,)
