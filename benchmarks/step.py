"""Profile a training step on one CPU core, and print the fraction of time spent in each torch operation.

python benchmarks/step.py data=table data.path=FILE data.target=COLUMN
"""

import itertools
import sys
import tempfile
from collections import Counter
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

import mlplab
from mlplab.engine.memory import retain_freed_memory
from mlplab.engine.packed.steps import StepRunner

MATMUL_OPERATIONS = "aten::mm", "aten::addmm", "aten::bmm"
SAMPLING_INTERVAL = 10  # every 10th step group is profiled


def categorize_event(event_key):
    if event_key in MATMUL_OPERATIONS:
        return "matmuls"
    return event_key if event_key.startswith("aten::") else "overhead: Python, autograd and the profiler"


def profile_steps(overrides):
    """Train one trial, and return each operation's self time in microseconds per step, in descending order."""
    microseconds, profiled_batch_sizes = Counter(), []
    call_counter, run_steps = itertools.count(1), StepRunner.run_steps

    def run_steps_with_sampling(step_runner, step_group):
        if next(call_counter) % SAMPLING_INTERVAL:
            run_steps(step_runner, step_group)
            return

        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            run_steps(step_runner, step_group)
        profiled_batch_sizes.extend(step_group)
        for event in profiler.key_averages():
            microseconds[categorize_event(event.key)] += event.self_cpu_time_total

    with patch.object(StepRunner, "run_steps", run_steps_with_sampling), tempfile.TemporaryDirectory() as directory:
        mlplab.train(*overrides, "trainer.accelerator=cpu", "threads=1", "figures=false", f"hydra.run.dir={directory}")
    return {name: total / len(profiled_batch_sizes) for name, total in microseconds.most_common()}


def main():
    retain_freed_memory()  # as the CLI and its workers do
    for _ in range(2):  # prefault the heap, so that the profiler's allocations cause no page faults in the step
        [torch.ones(2**20) for _ in range(32)]

    microseconds = profile_steps(sys.argv[1:])
    total = sum(microseconds.values())
    print(f"{total:.0f} µs per step, including profiler overhead")
    for name, duration in list(microseconds.items())[:8]:
        print(f"{duration / total:6.1%}  {name}")


if __name__ == "__main__":
    main()
