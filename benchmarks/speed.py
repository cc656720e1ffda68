"""Compare mlplab's speed with its peers. Each measurement is a process, timed from start to exit.

python benchmarks/speed.py [--data DIRECTORY] [--jax PYTHON] [--only BENCHMARK ...]

DIRECTORY contains MNIST/raw/ and optionally FashionMNIST/raw/. Without --data, MNIST is downloaded.
PYTHON is an interpreter with JAX installed. Run it on an idle machine.
"""

import argparse
import contextlib
import os
import platform
import tempfile
from functools import cache
from pathlib import Path
from statistics import fmean, median

import numpy as np
import pandas as pd
import torch
from reference import LEARNING_RATES, REFERENCE_OVERRIDES, fetch_mnist
from timing import measure_cli, measure_python, measure_script, print_header, print_row

from mlplab.runs.ranking import rank_runs
from mlplab.runs.run import find_runs

CPU_OVERRIDE = "trainer.accelerator=cpu"
SEEDS = "0,1,2,3"


@cache
def measure_baseline():
    return measure_script("baseline.py", "data", "1e-3", "0")


def format_baseline_speedup(seconds, trial_count=1):
    baseline_seconds = measure_baseline().seconds
    return f"baseline {baseline_seconds:.1f} s per trial: {trial_count * baseline_seconds / seconds:.1f}×"


def format_peer_speedup(seconds, peer_name, peer):
    return f"{peer_name} {peer.seconds:.1f} s, val/acc {peer.parse_value('val/acc'):.4f}: {peer.seconds / seconds:.2f}×"


def benchmark_single_trial():
    for workload, overrides, target in [
        ("One reference trial", [], "3.5×"),
        ("One reference trial on the Trainer", ["engine=lightning"], "2.5×"),
    ]:
        seconds = measure_cli("train", *REFERENCE_OVERRIDES, *overrides).seconds
        print_row(workload, f"{seconds:.1f} s", format_baseline_speedup(seconds), target)

    seconds = measure_python(f"mlplab.train(*{REFERENCE_OVERRIDES})").seconds
    print_row("One reference trial from Python, packed", f"{seconds:.1f} s", format_baseline_speedup(seconds), "3.5×")


def read_final_accuracy(sweep_directory):
    """Return the best mean val/acc over seeds. It uses the last epoch, because scikit-learn reports that epoch."""
    groups = rank_runs(find_runs(sweep_directory))[0].groups
    return max(fmean(trial.run.result["history"][-1]["val/acc"] for trial in group.trials) for group in groups)


def benchmark_sweeps(jax_python):
    peers = {"scikit-learn": measure_script("peer_sklearn.py", "data", LEARNING_RATES, SEEDS)}
    if jax_python:
        peers["JAX"] = measure_script("peer_jax.py", "data", LEARNING_RATES, SEEDS, "[256,128]", python=jax_python)

    for precision, target in [("32-true", "1.25× JAX, 2× scikit-learn"), ("bf16-mixed", "1.5× scikit-learn")]:
        grid = f"optimizer.lr={LEARNING_RATES}", f"seed={SEEDS}", f"trainer.precision={precision}"
        sweep = measure_cli("train", "-m", *REFERENCE_OVERRIDES, CPU_OVERRIDE, *grid, f"hydra.sweep.dir={precision}")
        accuracy = read_final_accuracy(Path(precision))
        speedups = [format_peer_speedup(sweep.seconds, name, peer) for name, peer in peers.items()]
        print_row(
            f"16 reference trials on the CPU, {precision}",
            f"{sweep.seconds:.1f} s, {sweep.peak_memory_gib:.2f} GiB per worker, val/acc {accuracy:.4f}",
            "; ".join([*speedups, format_baseline_speedup(sweep.seconds, 16)]),
            target,
        )


def benchmark_overhead():
    one_step = "data.batch_size=null", "data.val_size=64", "data.test_size=1669", "trainer.max_epochs=1"
    command = "train", "-m", *one_step, CPU_OVERRIDE, "threads=1", "hydra.launcher.workers=1"
    grid = [
        "model.hidden=[16],[64],[16,16],[64,64]",
        "model.activation=relu,gelu,tanh,silu",
        "model.dropout=0,0.1",
        "optimizer.lr=1e-4,3e-4,1e-3,3e-3,1e-2,3e-2,0.1,0.3",
    ]
    small_seconds = measure_cli(*command, f"seed={SEEDS}").seconds
    large_seconds = measure_cli(*command, *grid, f"seed={SEEDS}", "hydra.sweep.dir=large").seconds
    milliseconds_per_trial = 1000 * (large_seconds - small_seconds) / (1024 - 4)
    cell = f"{large_seconds:.1f} s: {milliseconds_per_trial:.1f} ms per trial, including training"
    print_row("1,024 one-step trials, one worker", cell, "", "20 ms for Hydra and file I/O")

    figure_options = "--x", "optimizer.lr", "--by", "model.hidden", "--output", "large.png"
    extra_trial = "model.hidden=[8]", "model.activation=relu", "model.dropout=0", "optimizer.lr=1e-3", "seed=0"
    for workload, arguments in [
        ("`report` on 1,024 trials", ["report", "large"]),
        ("`report` on 1,024 trials, with a figure", ["report", "large", *figure_options]),
        ("`resume` adding one trial to 1,024", ["resume", "large", *extra_trial]),
    ]:
        print_row(workload, f"{measure_cli(*arguments).seconds:.1f} s", "", "5 s")

    measure_cli("train", "-m", CPU_OVERRIDE, "trainer.max_epochs=2", *grid, "hydra.sweep.dir=members")
    print_row("`ensemble` of 256 trials", f"{measure_cli('ensemble', 'members').seconds:.1f} s", "", "15 s")


def benchmark_engines():
    """Compare the engines on workloads that were not used for tuning. Times exclude imports and data loading."""
    generator = np.random.default_rng(0)
    wide_table = pd.DataFrame(generator.normal(size=(5000, 1000)).round(3)).add_prefix("x")
    wide_table.assign(y=wide_table.x0 + wide_table.x1 > 0).to_csv("wide.csv", index=False)

    one_epoch = *REFERENCE_OVERRIDES, "trainer.max_epochs=1"
    workloads = {
        "MNIST epoch, batch 16": [*one_epoch, "data.batch_size=16"],
        "MNIST epoch, batch 4,096": [*one_epoch, "data.batch_size=4096"],
        "MNIST epoch, hidden 2048-2048": [*one_epoch, "model.hidden=[2048,2048]"],
        "5,000 × 1,000 table, 10 epochs": [
            "data=table",
            "data.path=wide.csv",
            "data.target=y",
            "trainer.max_epochs=10",
        ],
        "Digits, 100 epochs": ["trainer.max_epochs=100"],
    }
    if Path("data/FashionMNIST").exists():
        workloads["Fashion-MNIST epoch"] = ["data=fashion_mnist", *one_epoch[1:]]

    common_overrides = "engine=packed,lightning", "hydra.launcher.workers=1", "figures=false"
    for index, (workload, overrides) in enumerate(workloads.items()):
        measure_cli("train", "-m", *overrides, *common_overrides, f"hydra.sweep.dir=engines/{index}")
        packed_seconds, trainer_seconds = (run.result["seconds"] for run in find_runs(Path(f"engines/{index}")))
        trainer_cell = f"{trainer_seconds:.2f} s on the Trainer: {trainer_seconds / packed_seconds:.2f}×"
        print_row(workload, f"{packed_seconds:.2f} s packed", trainer_cell, "at least 1×")


def benchmark_commands():
    measure_cli("train", *REFERENCE_OVERRIDES, "trainer.max_epochs=1", "hydra.run.dir=model")
    for command, code in [
        ("train", "mlplab.train()"),
        ("train -m seed=0,1,2,3", "mlplab.sweep('seed=0,1,2,3')"),
        ("evaluate model", "mlplab.load('model').evaluate()"),
        ("export model --output model.onnx", "mlplab.load('model').export('model.onnx')"),
    ]:
        cli_seconds = measure_cli(*command.split()).seconds
        python_seconds = measure_python(code).seconds
        print_row(f"`mlplab {command}`", f"{cli_seconds:.1f} s", f"from Python {python_seconds:.1f} s", "")

    import_seconds = measure_python("import lightning").seconds
    print_row("Importing Lightning (included in each command)", "", f"{import_seconds:.1f} s", "")


def benchmark_scaling():
    """Run the scripts that measure large image directories and tables, and print their output."""
    for command in (["images.py"], ["predict.py"], ["tables_million.py", "read"]):
        print(f"\n{' '.join(command)}\n{measure_script(*command).output}", flush=True)


def benchmark_startup():
    for command, expect_failure in [("--help", False), ("train --cfg job", False), ("train optimzer.lr=0.1", True)]:
        seconds = median(measure_cli(*command.split(), expect_failure=expect_failure).seconds for _ in range(5))
        print_row(f"`mlplab {command}`", f"{seconds:.2f} s", "", "0.4 s")


def main():
    benchmarks = {
        "sweeps": lambda: benchmark_sweeps(arguments.jax),
        "single": benchmark_single_trial,
        "startup": benchmark_startup,
        "overhead": benchmark_overhead,
        "engines": benchmark_engines,
        "commands": benchmark_commands,
        "scale": benchmark_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--jax", type=os.path.abspath)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        fetch_mnist(arguments.data, Path(directory, "data"))
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
        print(f"{os.cpu_count()} cores ({platform.machine()}), {device}, torch {torch.__version__}\n")

        print_header("Workload", "mlplab", "Peer", "Target")
        with contextlib.chdir(directory):
            for name in arguments.only:
                benchmarks[name]()


if __name__ == "__main__":
    main()
