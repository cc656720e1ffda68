"""Measure the host overhead per reference trial in a packed GPU sweep. Requires no GPU.

python benchmarks/host.py [TRIALS] [--shrunk] [--cold] [--profile]

The real CUDA slots run on the CPU with no-op graphs, and all output files are written. Each trial uses the reference
network for 10 epochs of 430 steps. The validation and test splits have 10 rows each, because a GPU would evaluate
them. The CPU still computes each trial's first step, shuffles and state copies.

--shrunk makes that computation negligible: it makes the same calls for a 4-4-4-10 network with batch size 2, and pads
each checkpoint to its real size. The result is a lower bound, because kernel launches cost more than those calls.
"""

import argparse
import cProfile
import gc
import os
import pstats
import statistics
import sys
import tempfile
import time
from collections import deque
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from reference import LEARNING_RATES, TRIAL_OVERRIDES

import mlplab
from mlplab.config.python_arguments import PythonArguments
from mlplab.engine import process_state, recorder
from mlplab.engine.memory import retain_freed_memory
from mlplab.engine.runner import Runner
from mlplab.launch.pool import GPU_PACK_SIZE, WORKER_ENVIRONMENT, WorkerPool
from mlplab.runs.run import find_runs

sys.path.append(str(Path(__file__).parents[1] / "tests" / "fake_cuda"))
import fake_graphs

ROUND_COUNT = 3
CHECKPOINT_VALUE_COUNT = 3 * 235_146  # the reference network's parameters and AdamW's two moments


class RandomImageDataModule(mlplab.TensorDataModule):
    def __init__(self, train_row_count, image_size, batch_size):
        super().__init__(batch_size=batch_size)
        self.train_row_count, self.image_size = train_row_count, image_size

    def load(self):
        train_end, val_end, test_end = (self.train_row_count + offset for offset in (0, 10, 20))
        pixels = torch.randint(256, (test_end, 1, self.image_size, self.image_size), dtype=torch.uint8)
        rows = {"train": range(train_end), "val": range(train_end, val_end), "test": range(val_end, test_end)}
        return mlplab.Examples(pixels, torch.arange(len(pixels)) % 10, rows=rows, kind="image")


def create_data(is_shrunk):
    if is_shrunk:
        return RandomImageDataModule(train_row_count=860, image_size=2, batch_size=2)
    return RandomImageDataModule(train_row_count=55_000, image_size=28, batch_size=128)


def create_planned_runs(sweep_directory, trial_count, is_shrunk):
    """Plan a sweep without training it, and return its run directories."""
    overrides = ["model.hidden=[4,4]" if is_shrunk and "model.hidden" in item else item for item in TRIAL_OVERRIDES]
    overrides += [f"optimizer.lr={LEARNING_RATES}", f"seed=range({trial_count // 4})", "threads=1", "figures=false"]
    with (
        patch.object(WorkerPool, "train"),
        patch.object(WorkerPool, "call"),
        patch.object(WorkerPool, "start_workers"),
        patch("builtins.print"),
    ):
        mlplab.sweep(*overrides, f"hydra.sweep.dir={sweep_directory}", data=create_data(is_shrunk))
    return [run.dir for run in find_runs(sweep_directory)]


def time_trials(runner, run_directories):
    """Train with up to GPU_PACK_SIZE active trials, as a worker does. Return the mean milliseconds per trial."""
    pending, start = deque(run_directories), time.perf_counter()
    while pending or runner.active_trials:
        if pending and len(runner.active_trials) < GPU_PACK_SIZE:
            runner.start_trial(pending.popleft())
        else:
            runner.advance_next_trial()
    return 1000 * (time.perf_counter() - start) / len(run_directories)


def prefault_page_cache(directory, trial_count):
    """Write and delete as many bytes as the trials will. In a virtual machine, a page's first write is 10× slower."""
    with tempfile.TemporaryFile(dir=directory) as file:
        for _ in range(trial_count):
            file.write(bytes(8 * 2**20))


def pad_checkpoints():
    """Add to each checkpoint a copy of as many values as a reference trial transfers from the GPU."""
    padding, serialize_checkpoint = torch.rand(CHECKPOINT_VALUE_COUNT), recorder.serialize_checkpoint
    recorder.serialize_checkpoint = lambda checkpoint: serialize_checkpoint(checkpoint) | {"padding": padding.clone()}


def measure_rounds(trial_count, is_shrunk, is_cold, profiler):
    """Return the milliseconds per trial in each round, after a warm-up that loads the data and captures the graphs."""
    fake_graphs.install_fakes(setattr, fake_graphs.NoOpGraph)
    process_state.is_onednn_exact = lambda: False  # oneDNN's setup cost per matmul does not exist on a GPU
    if is_shrunk:
        pad_checkpoints()
    gc.freeze()  # as a worker does
    retain_freed_memory()

    with tempfile.TemporaryDirectory() as directory, process_state.preserve_process_state():
        run_directories = create_planned_runs(Path(directory), GPU_PACK_SIZE + ROUND_COUNT * trial_count, is_shrunk)
        runner = Runner(PythonArguments(data=create_data(is_shrunk)), lambda *_: None)
        time_trials(runner, run_directories[:GPU_PACK_SIZE])

        milliseconds = []
        with profiler or nullcontext():
            for round_index in range(ROUND_COUNT):
                if not is_cold:
                    prefault_page_cache(directory, trial_count)
                milliseconds.append(time_trials(runner, run_directories[GPU_PACK_SIZE + round_index :: ROUND_COUNT]))
        runner.close()

        for run in find_runs(Path(directory))[GPU_PACK_SIZE:]:
            assert (run.result["status"], run.result["steps"], run.result["graphs"]) == ("finished", 4300, "reused")
    return milliseconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trials", nargs="?", type=int, default=128, help="trials per round; a multiple of 4")
    parser.add_argument("--shrunk", action="store_true")
    parser.add_argument("--cold", action="store_true", help="do not prefault the page cache before each round")
    parser.add_argument("--profile", action="store_true", help="print cProfile statistics")
    arguments = parser.parse_args()

    # Restart with a worker's environment variables, because some are read only at process start.
    if not WORKER_ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | WORKER_ENVIRONMENT)

    profiler = cProfile.Profile() if arguments.profile else None
    milliseconds = measure_rounds(arguments.trials, arguments.shrunk, arguments.cold, profiler)
    rounds = ", ".join(f"{value:.1f}" for value in milliseconds)
    print(f"{statistics.median(milliseconds):.1f} ms per trial (median of {rounds})")
    if profiler:
        pstats.Stats(profiler).sort_stats("cumulative").print_stats(70)


if __name__ == "__main__":
    main()
