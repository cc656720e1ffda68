"""Time each command and each setting, at a typical row count and at 10× that count. Run it on an idle machine.

python benchmarks/commands.py [--rows 5000] [--only commands settings]

A command is timed from process start to exit. The equivalent Python call is timed after a warm-up call.
A setting is reported as the trial's recorded duration, divided by that of the same trial without the setting.
"""

import argparse
import contextlib
import io
import tempfile
import time

import numpy as np
import pandas as pd
import torch
from timing import measure_cli, print_header, print_row

import mlplab

TABLE_OVERRIDES = "data=table data.path=table.csv data.target=y"
PYTHON_CALL_BY_COMMAND = {
    f"train {TABLE_OVERRIDES} hydra.run.dir=run": lambda: mlplab.train(*TABLE_OVERRIDES.split()),
    f"train -m {TABLE_OVERRIDES} seed=0,1 model.dropout=0,0.2 hydra.sweep.dir=sweep": lambda: mlplab.sweep(
        *TABLE_OVERRIDES.split(), "seed=0,1", "model.dropout=0,0.2"
    ),
    "ensemble sweep": lambda: mlplab.ensemble("sweep"),
    "report sweep --x model.dropout --output a.png": lambda: mlplab.report("sweep", x="model.dropout", output="b.png"),
    "predict run table.csv --interval 0.9 --output a.csv": lambda: mlplab.load("run").predict(
        "table.csv", interval=0.9
    ),
    "predict sweep/ensemble table.csv --output a.csv": lambda: mlplab.load("sweep/ensemble").predict("table.csv"),
    "evaluate run --importance": lambda: mlplab.load("run").evaluate(importance=True),
    "export sweep/ensemble --output a.onnx": lambda: mlplab.load("sweep/ensemble").export("b.onnx"),
}
SETTINGS = [
    "optimizer=muon",
    "model.ema=0.99",
    "model.residual=true",
    "model.parametrization=mup",
    "model.dropout=0.2",
    "model.whiten=256",
    "model.mirror=true",
    "diagnostics=true",
    "scheduler=linear scheduler.interval=step",
    "augment=elastic",
]
WARMUP_ROW_COUNT = 200


class RandomImageDataModule(mlplab.TensorDataModule):
    def __init__(self, row_count):
        super().__init__(batch_size=128)
        self.row_count = row_count

    def load(self):
        pixels = torch.randint(256, (self.row_count, 1, 28, 28), generator=torch.Generator().manual_seed(0))
        return mlplab.Examples(pixels.byte(), torch.arange(self.row_count) % 10, kind="image")


def write_table(row_count):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(row_count, 16)).round(3)).add_prefix("x")
    for level_count in (3, 10, 100):
        table[f"category{level_count}"] = [f"level {level}" for level in generator.choice(level_count, row_count)]
    table["y"] = table.x0 * table.x1 + table.x2 + generator.normal(size=row_count)
    table.to_csv("table.csv", index=False)


@contextlib.contextmanager
def suppress_output():
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def benchmark_commands(row_count):
    write_table(row_count)
    for command, python_call in PYTHON_CALL_BY_COMMAND.items():
        cli_seconds = measure_cli(*command.split()).seconds

        start = time.perf_counter()
        with suppress_output():
            python_call()
        yield f"`{command}`", f"CLI {cli_seconds:.1f} s, Python {time.perf_counter() - start:.1f} s"


def benchmark_settings(row_count):
    def time_trial(*overrides):
        common_overrides = "trainer.max_epochs=5", "figures=false", "threads=1"
        with suppress_output():
            return mlplab.train(*common_overrides, *overrides, data=RandomImageDataModule(row_count)).result["seconds"]

    default_seconds = min(time_trial(), time_trial())
    yield "Defaults", f"{default_seconds:.2f} s"
    for setting in SETTINGS:
        yield f"`{setting}`", f"{time_trial(*setting.split()) / default_seconds:.2f}×"


def run_benchmark(benchmark, row_count):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        return dict(benchmark(row_count))


def main():
    benchmarks = {"commands": benchmark_commands, "settings": benchmark_settings}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    arguments = parser.parse_args()

    for name in arguments.only:
        run_benchmark(benchmarks[name], WARMUP_ROW_COUNT)  # excludes import time from the measurements
        small_results = run_benchmark(benchmarks[name], arguments.rows)
        large_results = run_benchmark(benchmarks[name], 10 * arguments.rows)

        print()
        print_header(name.capitalize(), f"{arguments.rows:,} rows", f"{10 * arguments.rows:,} rows")
        for label in small_results:
            print_row(label, small_results[label], large_results[label])


if __name__ == "__main__":
    main()
