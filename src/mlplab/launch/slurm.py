"""`hydra/launcher=slurm`: trains a sweep's trials as a Slurm job array, through submitit."""

import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mlplab.config.python_arguments import PythonArguments
from mlplab.errors import ConfigError, RunError
from mlplab.launch.launchers import Executor, PackedLauncher, PoolExecutor
from mlplab.launch.pool import WorkerPool
from mlplab.launch.progress import Progress
from mlplab.runs.run import TERMINAL_STATUSES, Run
from mlplab.settings import Config

POLL_SECONDS = 10
LOCAL_POLL_SECONDS = 1
QUERY_TIMEOUT_SECONDS = 60
SIGTERM_PAUSE_SECONDS = 120  # longer than Slurm's KillWait, whose default is 30

# The user's own settings. All other Slurm variables describe the enclosing allocation, if there is one.
INHERITED_VARIABLE_PREFIXES = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS")


class SlurmLauncher(PackedLauncher):
    """The settings in conf/hydra/launcher/slurm.yaml. `resources` are submitit's parameters."""

    def __init__(
        self,
        trials_per_job: int,
        cluster: str,
        max_requeues: int,
        workers: int | None,
        pack_size: int | None,
        **resources: Any,
    ) -> None:
        super().__init__(workers, pack_size)

        try:
            import submitit  # noqa: F401
        except ImportError:
            raise ConfigError("hydra/launcher=slurm requires submitit. Run: pip install submitit") from None

        if type(trials_per_job) is not int or trials_per_job < 1:
            raise ConfigError(f"hydra.launcher.trials_per_job must be 1 or more, not {trials_per_job!r}.")

        self.trials_per_job = trials_per_job
        self.cluster = cluster
        self.max_requeues = max_requeues

        specified = OmegaConf.create({name: value for name, value in resources.items() if value is not None})
        self.resources: Any = OmegaConf.to_container(specified, resolve=True)

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        super().setup(hydra_context=hydra_context, task_function=task_function, config=config)
        self.log_directory = Path(config.hydra.sweep.dir) / ".submitit"

    def create_executor(self, python_arguments: PythonArguments, progress: Progress) -> Executor:
        return SlurmExecutor(python_arguments, progress, self)


class SlurmExecutor(PoolExecutor):
    """Trains on the cluster. One local worker runs the preflight checks and draws the figures."""

    def __init__(self, python_arguments: PythonArguments, progress: Progress, launcher: SlurmLauncher) -> None:
        super().__init__(python_arguments, progress, launcher)
        self.launcher = launcher
        self.task = TrainPack(python_arguments, launcher.workers, launcher.pack_size)

    def warm_up(self, config: Config, trial_count: int) -> None:
        self.pool.start_workers(1)

    def get_default_threads(self, config: Config, trial_count: int) -> int:
        return 1  # the compute node's core count is unknown here

    def train(self, runs: Sequence[Run]) -> None:
        directories = [run.dir for run in runs]
        trials_per_job = self.launcher.trials_per_job
        packs = [directories[start : start + trials_per_job] for start in range(0, len(runs), trials_per_job)]

        jobs = self.submit_jobs(packs)

        try:
            self.progress.print_once(f"Training on {self.launcher.cluster}, with logs in {self.launcher.log_directory}")
            self.wait_for_jobs(dict(zip(jobs, packs)))
        except BaseException:
            self.cancel_jobs(jobs)
            raise

    def submit_jobs(self, packs: list[list[Path]]) -> list[Any]:
        import submitit

        launcher = self.launcher
        options = {f"{launcher.cluster}_max_num_timeout": launcher.max_requeues}
        inherited = {name: value for name, value in os.environ.items() if name.startswith(INHERITED_VARIABLE_PREFIXES)}

        try:
            with submitit.helpers.clean_env():
                os.environ.update(inherited)
                executor = submitit.AutoExecutor(launcher.log_directory, launcher.cluster, **options)
                executor.update_parameters(**launcher.resources)
                return executor.map_array(self.task, packs)
        except (RuntimeError, ValueError, NameError, AssertionError) as error:
            raise RunError(f"The jobs were not submitted: {error}\nCheck the settings in hydra.launcher.") from error

    def wait_for_jobs(self, pending: dict[Any, list[Path]]) -> None:
        """Report each trial when it completes or its job ends. `pending` maps jobs to their unreported trials."""
        absence_counts: Counter[Any] = Counter()  # consecutive polls in which each job was not live

        while pending:
            time.sleep(POLL_SECONDS if self.launcher.cluster == "slurm" else LOCAL_POLL_SECONDS)
            live_jobs = self.list_live_jobs(list(pending))

            for job, directories in list(pending.items()):
                if live_jobs is not None:
                    absence_counts[job] = 0 if job in live_jobs else absence_counts[job] + 1

                # Two polls must agree, because a preempted job can leave the queue just before it is requeued.
                has_ended = absence_counts[job] >= 2
                statuses = {directory: Run(directory).status for directory in directories}

                for directory, status in statuses.items():
                    if has_ended or status in TERMINAL_STATUSES:
                        directories.remove(directory)
                        self.progress.handle_event("done", directory)

                if has_ended and "interrupted" in statuses.values():
                    self.progress.print_once(f"Job {job.job_id} ended early. See {job.paths.stderr}")

                # A local job is a child process, so it is polled until it exits.
                is_remote = self.launcher.cluster == "slurm"
                if has_ended or (is_remote and not directories and job.paths.result_pickle.exists()):
                    del pending[job]

    def list_live_jobs(self, jobs: Sequence[Any]) -> set[Any] | None:
        """Return the `jobs` that can still run, or None if squeue fails.

        On Slurm, submitit's `Job.done` is unsuitable: it caches SUSPENDED as final, never treats PREEMPTED as final,
        and requires an accounting database.
        """
        if self.launcher.cluster != "slurm":
            return {job for job in jobs if not job.done()}

        try:
            reasons = query_squeue()
        except (OSError, subprocess.SubprocessError):
            self.progress.print_once("squeue failed. Killed jobs are undetected until it succeeds. Ctrl-C aborts.")
            return None

        if any("held" in reasons.get(job.job_id, "").lower() for job in jobs):
            self.progress.print_once(f"A job is held. To continue, run: scontrol release {get_array_id(jobs)}")

        return {job for job in jobs if job.job_id in reasons}

    def cancel_jobs(self, jobs: Sequence[Any]) -> None:
        if self.launcher.cluster != "slurm":
            for job in jobs:
                job.cancel(check=False)
            return

        try:
            subprocess.run(["scancel", get_array_id(jobs)], check=True)
        except (OSError, subprocess.SubprocessError):
            self.progress.print_once(f"scancel failed, so job {get_array_id(jobs)} may still be running.")


def get_array_id(jobs: Sequence[Any]) -> str:
    return jobs[0].job_id.partition("_")[0]


def query_squeue() -> dict[str, str]:
    """Map the ID of each of the user's pending, running or suspended jobs to Slurm's reason for its state."""
    # --jobs would make a purged job an error, indistinguishable by exit code from an unreachable controller.
    command = ["squeue", f"--user={os.getuid()}", "--all", "--array", "--noheader", "--format=%i|%r"]

    # Filters such as SQUEUE_PARTITION would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}

    output = subprocess.check_output(
        command, env=environment, stderr=subprocess.DEVNULL, text=True, timeout=QUERY_TIMEOUT_SECONDS
    )
    return dict(line.strip().split("|", 1) for line in output.splitlines() if "|" in line)


class TrainPack:
    """The callable of one array task. After a requeue it runs again, and its trials resume from their checkpoints."""

    def __init__(self, python_arguments: PythonArguments, worker_count: int | None, pack_size: int | None) -> None:
        self.python_arguments = python_arguments
        self.worker_count = worker_count
        self.pack_size = pack_size

    def __call__(self, directories: Sequence[Path]) -> None:
        # Slurm sends SIGTERM to the workers too, which save and exit. The pool must not restart them, and this
        # process must stay alive: SIGUSR2 may follow, on which submitit requeues the job.
        signal.signal(signal.SIGTERM, lambda *_: time.sleep(SIGTERM_PAUSE_SECONDS))

        runs = [run for run in map(Run, directories) if run.status not in TERMINAL_STATUSES]
        with closing(WorkerPool(self.python_arguments, self.log_event, self.pack_size)) as pool:
            pool.train(runs, self.worker_count)

    def checkpoint(self, directories: Sequence[Path]) -> Any:
        """submitit's hook, called on SIGUSR2 before `scontrol requeue`."""
        from submitit.helpers import DelayedSubmission

        # The requeue causes a SIGTERM, which must neither delay the exit nor kill scontrol.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

        return DelayedSubmission(self, directories)

    @staticmethod
    def log_event(event: str, *details: Any) -> None:
        if event != "epoch":
            print(event, *details, flush=True)
