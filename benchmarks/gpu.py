"""Compare mlplab with its peers on one GPU. Each measurement is a process, timed from start to exit.

python benchmarks/gpu.py [--data DIRECTORY] [--jax PYTHON] [--small]

DIRECTORY contains MNIST/raw/ and defaults to $MLPLAB_TEST_DATA. Without either, MNIST is downloaded.
PYTHON is an interpreter with JAX installed.
--small is a smoke test on the CPU, with 360 images and the tests' fake CUDA graphs. Its timings are not meaningful.
"""

import argparse
import contextlib
import os
import struct
import sys
import tempfile
from collections import Counter
from pathlib import Path

from reference import LEARNING_RATES, REFERENCE_OVERRIDES, fetch_mnist
from timing import BENCHMARK_DIRECTORY, measure_cli, measure_script, print_header, print_row

from mlplab.engine.devices import probe_all_gpus
from mlplab.runs.run import find_runs

HIDDEN_SHAPES = ",".join(str([width] * depth).replace(" ", "") for width in (64, 128, 256, 512) for depth in (1, 2))
SMOKE_TEST_ROW_COUNT = 360


def measure_sweep(directory, *overrides):
    """Return the sweep's seconds, and a table cell with its time, best accuracy and CUDA graph statuses."""
    overrides = *REFERENCE_OVERRIDES, f"optimizer.lr={LEARNING_RATES}", *overrides
    seconds = measure_cli("train", "-m", *overrides, f"hydra.sweep.dir={directory}").seconds

    runs = find_runs(Path(directory))
    status_counts = Counter(run.result.get("graphs", "none") for run in runs)
    statuses = ", ".join(f"{count:,} {status}" for status, count in status_counts.items())
    print(f"{len(runs):,} trials took {seconds:.1f} s", file=sys.stderr, flush=True)
    return seconds, f"{seconds:.1f} s, val/acc {max(run.score for run in runs):.4f} (graphs: {statuses})"


def format_outcome(is_target_met):
    return "met" if is_target_met else "missed"


def compare_with_baseline(trial_counts, overrides):
    baseline_seconds = measure_script("baseline.py", "data", "1e-3", "0").seconds
    for trial_count, target_fraction in zip(trial_counts, (0.25, 1)):
        seconds, cell = measure_sweep(f"reference_{trial_count}", f"seed=range({trial_count // 4})", *overrides)
        target_seconds = target_fraction * baseline_seconds
        target = f"under {target_seconds:.1f} s: {format_outcome(seconds < target_seconds)}"
        yield f"{trial_count:,} reference trials", cell, f"one baseline trial {baseline_seconds:.1f} s", target


def compare_with_jax(jax_python, seeds, backend, overrides):
    seconds, cell = measure_sweep("shapes", f"model.hidden={HIDDEN_SHAPES}", f"seed={seeds}", *overrides)
    workload = f"{32 * len(seeds.split(','))} trials over 8 shapes"
    if not jax_python:
        return workload, cell, "not measured: requires --jax", "2× JAX"

    peer = measure_script("peer_jax.py", "data", LEARNING_RATES, seeds, HIDDEN_SHAPES, python=jax_python)
    if f"backend {backend}" not in peer.output:
        return workload, cell, f"not measured: JAX did not use the {backend} backend", "2× JAX"

    peer_cell = f"JAX {peer.seconds:.1f} s, val/acc {peer.parse_value('val/acc'):.4f}: {peer.seconds / seconds:.1f}×"
    return workload, cell, peer_cell, f"2× JAX: {format_outcome(peer.seconds >= 2 * seconds)}"


def run_benchmarks(jax_python):
    overrides = ["trainer.accelerator=cuda"]
    return [*compare_with_baseline((64, 1024), overrides), compare_with_jax(jax_python, "0,1", "gpu", overrides)]


def truncate_mnist(raw_directory):
    """Keep the first SMOKE_TEST_ROW_COUNT rows of each IDX file."""
    for path in raw_directory.glob("*-ubyte"):
        content = path.read_bytes()
        header_size, row_size = (16, 784) if "images" in path.name else (8, 1)
        end = header_size + row_size * SMOKE_TEST_ROW_COUNT
        path.write_bytes(content[:4] + struct.pack(">I", SMOKE_TEST_ROW_COUNT) + content[8:end])


def run_smoke_test(jax_python):
    truncate_mnist(Path("data/MNIST/raw"))
    python_paths = [str(BENCHMARK_DIRECTORY.parent / "tests" / "fake_cuda"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, python_paths))
    os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")

    overrides = "data.val_size=30", "trainer.max_epochs=2", "hydra.launcher.pack_size=2"
    return [*compare_with_baseline((4, 8), overrides), compare_with_jax(jax_python, "0", "cpu", overrides)]


def select_single_gpu():
    """Restrict CUDA_VISIBLE_DEVICES to one GPU, as the targets assume. Exit if no GPU is usable."""
    probe_errors = probe_all_gpus()
    if None not in probe_errors:
        sys.exit(f"No GPU is usable by torch. {' '.join(probe_errors)} Use --small for a smoke test on the CPU.")

    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", str(probe_errors.index(None)))
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices.split(",")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=os.environ.get("MLPLAB_TEST_DATA"))
    parser.add_argument("--jax", type=os.path.abspath)
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    if not arguments.small:
        select_single_gpu()

    with tempfile.TemporaryDirectory() as directory:
        fetch_mnist(arguments.data, Path(directory, "data"))
        with contextlib.chdir(directory):
            rows = run_smoke_test(arguments.jax) if arguments.small else run_benchmarks(arguments.jax)
            result = find_runs(Path("shapes"))[0].result

    prefix = "CPU smoke test (timings are not meaningful): " if arguments.small else ""
    print(f"\n{prefix}{result['device']}, {os.cpu_count()} cores, torch {result['versions']['torch']}\n")
    print_header("Workload", "mlplab", "Peer", "Target")
    for cells in rows:
        print_row(*cells)


if __name__ == "__main__":
    main()
