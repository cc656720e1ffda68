"""A pool of worker processes: assigns trials, retries them after out-of-memory errors and replaces crashed workers."""

import os
import signal
import socket
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle
from loky.backend import get_context

from mlplab.config.python_arguments import PythonArguments
from mlplab.engine.devices import clear_failed_probes, count_ranks, count_workers, select_gpus
from mlplab.errors import ConfigError, RunError
from mlplab.launch.worker import run_worker
from mlplab.runs.run import TERMINAL_STATUSES, Run
from mlplab.settings import get_graph_cache_key

GPU_PACK_SIZE = 32  # torch has 32 streams per device
EXTRA_CRASH_COUNT = 3  # a sweep aborts after worker_count + this many crashes with one cause and no successful trial

WORKER_ENVIRONMENT = {
    # Each trial sets torch's thread count. These prevent oversubscription before that, and in other libraries.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_DEVICE_MAX_CONNECTIONS": str(GPU_PACK_SIZE),  # the default is 8
}


class Worker:
    """The parent's handle to a worker process. worker.py describes the messages."""

    def __init__(self, pickled_arguments: bytes, **environment: str) -> None:
        context = get_context("loky")  # unlike "spawn", it does not re-execute the user's script
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(
            target=run_worker, args=(child_connection,), env=WORKER_ENVIRONMENT | environment
        )
        self.process.start()
        child_connection.close()

        self.trials: dict[Path, int] = {}  # each active trial's directory and maximum pack size
        self.fatal_error: str | None = None
        self.send(pickled_arguments)

    def send(self, message: object) -> None:
        with suppress(OSError):  # `receive_events` reports the crash
            self.connection.send(message)

    def has_capacity(self, pack_size: int) -> bool:
        return len(self.trials) < min([pack_size, *self.trials.values()])

    def describe_crash(self) -> str:
        self.process.join(1)
        exit_code = self.process.exitcode
        hint = " The machine may be out of memory." if exit_code == -9 else ""
        return self.fatal_error or f"The worker process terminated with exit code {exit_code}.{hint}"


def receive_events(workers: Sequence[Worker]) -> Iterator[tuple[Worker, str, list[Any]]]:
    """Wait up to a second, and yield at most one event per worker. An exited worker yields "crash"."""
    ready = wait([worker.connection for worker in workers], timeout=1)

    for worker in [worker for worker in workers if worker.connection in ready or not worker.process.is_alive()]:
        message: Sequence[Any] = ["crash"]
        with suppress(EOFError, OSError):
            if worker.connection.poll():
                message = worker.connection.recv()

        event, *details = message
        if event == "raise":
            raise details[0]
        if event == "fatal_error":
            worker.fatal_error = details[0]
        else:
            yield worker, event, details


def terminate_workers(workers: Sequence[Worker], timeout_seconds: float = 30) -> None:
    """Send SIGTERM to each worker, then SIGKILL after `timeout_seconds`."""
    for worker in workers:
        worker.process.terminate()

    for worker in workers:
        worker.process.join(timeout_seconds)
        if worker.process.is_alive():
            os.kill(worker.process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            worker.process.join()
        worker.connection.close()


class TrialQueue:
    """Pending trials, grouped by graph cache key so that consecutive trials can reuse CUDA graphs."""

    def __init__(self, runs: Sequence[Run], pack_size: int) -> None:
        indices: dict[str, int] = {}
        self.group_indices = {
            run.dir: indices.setdefault(get_graph_cache_key(run.config), len(indices)) for run in runs
        }
        self.pending = deque(sorted(self.group_indices, key=self.group_indices.__getitem__))
        self.pack_size = self.initial_pack_size = pack_size
        self.retry_pack_sizes: dict[Path, int] = {}
        self.crashed: set[Path] = set()  # trials that were active in a worker when it crashed

    def get_next_pack_size(self) -> int:
        return min(self.pack_size, self.retry_pack_sizes.get(self.pending[0], self.pack_size))

    def retry_after_out_of_memory(self, directory: Path, pack_size: int) -> bool:
        """Requeue the trial at half of `pack_size`. Return False if it already ran alone."""
        if pack_size == 1:
            self.pack_size = self.initial_pack_size  # this trial was the cause, so the others need no reduction
            return False

        self.retry_pack_sizes[directory] = pack_size // 2
        self.pack_size = min(self.pack_size, pack_size // 2)
        self.pending.appendleft(directory)
        return True

    def retry_after_crash(self, directory: Path, pack_size: int) -> bool:
        """Requeue the trial to run alone, and move its group to the end. Return False if that retry crashed too."""
        if directory in self.crashed and pack_size == 1:
            return False

        self.crashed.add(directory)
        self.retry_pack_sizes[directory] = 1

        group = self.group_indices[directory]
        self.pending = deque(sorted([*self.pending, directory], key=lambda other: self.group_indices[other] == group))
        return True


class WorkerPool:
    def __init__(
        self, python_arguments: PythonArguments, on_event: Callable[..., None], pack_size: int | None = None
    ) -> None:
        try:
            self.pickled_arguments = cloudpickle.dumps(python_arguments)
        except Exception as error:
            raise ConfigError(f"Cannot pickle module, data or callbacks for the worker processes: {error}") from error

        self.on_event = on_event
        self.pack_size = pack_size
        self.workers: list[Worker] = []
        self.ranks: list[Worker] = []  # the processes of the current DDP trial
        self.crash_counts: Counter[str] = Counter()  # by cause, since the last successful trial
        self.abort_reason: str | None = None

    def start_workers(self, worker_count: int) -> None:
        while len(self.workers) < worker_count:
            self.workers.append(Worker(self.pickled_arguments))

    def replace_worker(self, worker: Worker) -> None:
        terminate_workers([worker])
        self.workers[self.workers.index(worker)] = Worker(self.pickled_arguments)

    def close(self) -> None:
        workers = self.workers + self.ranks
        self.workers, self.ranks = [], []
        terminate_workers(workers)
        clear_failed_probes()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(trial_builder, *arguments)`, evaluated in a worker. Retry once after a crash."""
        for _ in range(2):
            self.start_workers(1)
            worker = self.workers[0]
            worker.send(("call", function, *arguments))

            events: list[Any] = []
            while not events:
                events = list(receive_events([worker]))

            _, event, details = events[0]
            if event == "return":
                return details[0]

            cause = worker.describe_crash()
            self.replace_worker(worker)

        raise RunError(f"A worker crashed twice in {function.__name__}. {cause}")

    def train(self, runs: Sequence[Run], max_workers: int | None) -> None:
        """Train the single-process trials, one set of GPUs at a time, then the DDP trials sequentially."""
        runs_by_gpus: dict[tuple[int, ...], list[Run]] = {}
        for run in runs:
            runs_by_gpus.setdefault(tuple(select_gpus(run.config)), []).append(run)

        for gpus, group in runs_by_gpus.items():
            if single_rank_runs := [run for run in group if count_ranks(run.config) == 1]:
                worker_count = count_workers(single_rank_runs[0].config, len(single_rank_runs), max_workers)
                queue = TrialQueue(single_rank_runs, self.pack_size or (GPU_PACK_SIZE if gpus else 1))
                self.process_queue(queue, worker_count, gpus)

        for run in runs:
            if count_ranks(run.config) > 1:
                self.train_distributed(run)

    def process_queue(self, queue: TrialQueue, worker_count: int, gpus: Sequence[int]) -> None:
        if not self.abort_reason:
            self.start_workers(worker_count)

        while self.assign_trials(queue, worker_count, gpus):
            for worker, event, details in receive_events(self.workers):
                if event == "crash":
                    self.handle_crash(worker, queue)
                elif event == "done":
                    self.handle_trial_end(worker, queue, *details)
                else:
                    self.on_event(event, *details)

    def assign_trials(self, queue: TrialQueue, worker_count: int, gpus: Sequence[int]) -> bool:
        """Fill the first `worker_count` workers from `queue`, and return whether any trial is active."""
        while queue.pending and self.abort_reason:
            self.fail_trial(queue.pending.popleft(), self.abort_reason)

        while queue.pending:
            pack_size = queue.get_next_pack_size()
            available = [worker for worker in self.workers[:worker_count] if worker.has_capacity(pack_size)]
            if not available:
                break

            worker = min(available, key=lambda worker: len(worker.trials))
            directory = queue.pending.popleft()
            worker.trials[directory] = pack_size
            worker.send(("train", directory, gpus[self.workers.index(worker) % len(gpus)] if gpus else None))

        return any(worker.trials for worker in self.workers)

    def handle_trial_end(
        self, worker: Worker, queue: TrialQueue, directory: Path, is_out_of_memory: bool, error_message: str | None
    ) -> None:
        pack_size = worker.trials.pop(directory)
        if not error_message:
            self.crash_counts.clear()
        if not (is_out_of_memory and queue.retry_after_out_of_memory(directory, pack_size)):
            self.on_event("done", directory)

    def handle_crash(self, worker: Worker, queue: TrialQueue) -> None:
        cause = worker.describe_crash()
        self.crash_counts[cause] += 1

        if self.abort_reason or self.crash_counts[cause] >= len(self.workers) + EXTRA_CRASH_COUNT:
            self.abort_reason = f"Aborted after repeated worker crashes. {cause}"
            terminate_workers([worker])
            self.workers.remove(worker)
        else:
            self.replace_worker(worker)

        for directory, pack_size in worker.trials.items():
            if Run(directory).status in TERMINAL_STATUSES:
                self.on_event("done", directory)
            elif not queue.retry_after_crash(directory, pack_size):
                self.fail_trial(directory, cause)

    def train_distributed(self, run: Run) -> None:
        """Train `run` in one new process per rank. Lightning's launcher would re-execute the whole command."""
        rank_count, gpus = count_ranks(run.config), select_gpus(run.config)
        if 0 < len(gpus) < rank_count:
            raise ConfigError(f"trainer.devices requests {rank_count} GPUs, but torch can use only {len(gpus)}.")

        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address, port = probe.getsockname()

        cluster = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "NODE_RANK": "0", "WORLD_SIZE": str(rank_count)}
        for rank in range(rank_count):
            self.ranks.append(Worker(self.pickled_arguments, LOCAL_RANK=str(rank), MLPLAB_RANK=str(rank), **cluster))
            self.ranks[-1].send(("train", run.dir, gpus[rank] if gpus else None))

        error_message = self.wait_for_ranks()
        ranks, self.ranks = self.ranks, []
        terminate_workers(ranks, timeout_seconds=5)

        if error_message and run.reload().status not in TERMINAL_STATUSES:
            self.fail_trial(run.dir, error_message)
        else:
            self.on_event("done", run.dir)

    def wait_for_ranks(self) -> str | None:
        """Return None when rank 0 succeeds, or the error of the first rank to fail, which deadlocks the others."""
        while True:
            for worker, event, details in receive_events(self.ranks):
                if event == "crash":
                    return worker.describe_crash()

                if event == "done":
                    _, _, error_message = details
                    if error_message or worker is self.ranks[0]:
                        return error_message
                elif worker is self.ranks[0]:
                    self.on_event(event, *details)

    def fail_trial(self, directory: Path, error_message: str) -> None:
        Run(directory).write_failure(error_message)
        self.on_event("done", directory)
