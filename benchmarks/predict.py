"""Compare the time of `mlplab predict` with that of only reading its inputs, and measure peak memory at 10× the count.

python benchmarks/predict.py [--images 10000] [--rows 1000000]

Each measurement is a process, timed from start to exit. The commands are interleaved so that changes in system load
affect them equally, and the median over rounds is reported. "One input" measures the imports and model loading.
The ratio is (prediction time - one-input time) / (time of the process that only reads).
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

ROUND_COUNT = 7
MLPLAB_COMMAND = [sys.executable, "-m", "mlplab"]

# Inputs are generated in subprocesses, because a child process inherits its parent's peak memory.
GENERATE_IMAGES = """
import io, sys
from pathlib import Path
import numpy as np
from PIL import Image

directory, count = Path(sys.argv[1]), int(sys.argv[2])
generator, contents = np.random.default_rng(0), []
for _ in range(min(count, 100)):
    image = Image.fromarray(generator.integers(0, 256, (12, 16, 3), np.uint8)).resize((320, 240), Image.BICUBIC)
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    contents.append(buffer.getvalue())
for index in range(count):
    (directory / str(index % 2)).mkdir(parents=True, exist_ok=True)
    (directory / str(index % 2) / f"{index}.jpg").write_bytes(contents[index % len(contents)])
"""
GENERATE_ROWS = """
import sys, duckdb

numeric = ", ".join(f"round(random() * 100, 3) as x{index}" for index in range(16))
categorical = ", ".join(f"'kind ' || chr(97 + (random() * 5)::int) as c{index}" for index in range(4))
rows = duckdb.sql(f"select *, x0 + x1 > 100 as y from (select {numeric}, {categorical} from range({sys.argv[2]}))")
rows.to_csv(sys.argv[1])
"""
READ_IMAGES = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from PIL import Image

def read_image(path):
    with Image.open(path) as image:
        image.load()

with ThreadPoolExecutor(int(sys.argv[1])) as pool:
    for _ in pool.map(read_image, Path(sys.argv[2]).rglob("*.jpg")):
        pass
"""
READ_ROWS = "import sys, pandas; pandas.read_csv(sys.argv[2])"
PREDICT_IN_PYTHON = "import sys, mlplab; mlplab.load(sys.argv[1]).predict(sys.argv[2])"


class ResourceUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_memory_mib: float


def run_command(*command):
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} exited with code {os.waitstatus_to_exitcode(status)}.")
    return ResourceUsage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def print_medians(label, usages):
    wall_seconds, cpu_seconds, peak_memory_mib = map(median, zip(*usages))
    print(f"{label:<36}{wall_seconds:7.2f} s {cpu_seconds:7.2f} CPU s {peak_memory_mib:6.0f} MiB", flush=True)


def run_benchmark(unit, input_count, generate_code, read_code, suffix, overrides):
    with tempfile.TemporaryDirectory() as directory:
        os.environ["MLPLAB_CACHE"] = f"{directory}/cache"

        def prepare_inputs(count):
            path = Path(directory, f"{count}{suffix}")
            if not path.exists():
                run_command(sys.executable, "-c", generate_code, path, count)
            return path

        run_directory = f"{directory}/run"
        overrides = *overrides, f"data.path={prepare_inputs(2000)}", "trainer.max_epochs=1"
        run_command(*MLPLAB_COMMAND, "train", *overrides, f"hydra.run.dir={run_directory}")

        core_count = os.process_cpu_count() if sys.version_info >= (3, 13) else os.cpu_count()
        commands = {
            "read only": [sys.executable, "-c", read_code, core_count],
            "mlplab predict": [*MLPLAB_COMMAND, "predict", "--output", f"{directory}/out.csv", run_directory],
            "model.predict": [sys.executable, "-c", PREDICT_IN_PYTHON, run_directory],
        }
        usages = defaultdict(list)
        for _, name, count in product(range(ROUND_COUNT), commands, (1, input_count)):
            usages[name, count].append(run_command(*commands[name], prepare_inputs(count)))

        for name in commands:
            print_medians(f"{name}, one input", usages[name, 1])
            print_medians(f"{name}, {input_count:,} {unit}", usages[name, input_count])
            if name != "read only":
                rounds = zip(usages[name, 1], usages[name, input_count], usages["read only", input_count])
                ratios = [
                    (full.wall_seconds - single.wall_seconds) / read.wall_seconds for single, full, read in rounds
                ]
                print(f"  {median(ratios):.1f}× the read time (min {min(ratios):.1f}, max {max(ratios):.1f})")

        usage = run_command(*commands["mlplab predict"], prepare_inputs(10 * input_count))
        print_medians(f"mlplab predict, {10 * input_count:,} {unit}", [usage])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000, help="number of 320×240 JPEG files; 0 skips them")
    parser.add_argument("--rows", type=int, default=1_000_000, help="number of 20-column CSV rows; 0 skips them")
    arguments = parser.parse_args()

    if arguments.images:
        run_benchmark("images", arguments.images, GENERATE_IMAGES, READ_IMAGES, "", ["data=image_folder"])
    if arguments.rows:
        run_benchmark("rows", arguments.rows, GENERATE_ROWS, READ_ROWS, ".csv", ["data=table", "data.target=y"])


if __name__ == "__main__":
    main()
