"""Measure the wall time and peak memory of a subprocess, from start to exit."""

import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

BENCHMARK_DIRECTORY = Path(__file__).absolute().parent


@dataclass
class Measurement:
    seconds: float
    peak_memory_gib: float  # the largest resident set size of any single process in the process tree
    output: str

    def parse_value(self, label):
        """Return the number that follows the last occurrence of `label` in the output."""
        return float(self.output.rpartition(label)[2].split()[0])


def measure_command(*command, expect_failure=False):
    with tempfile.TemporaryFile("w+") as output_file:
        start, peak_bytes = time.perf_counter(), 0
        process = subprocess.Popen([*map(str, command)], stdout=output_file, stderr=subprocess.STDOUT)
        wait_thread = threading.Thread(target=process.wait)
        wait_thread.start()
        while wait_thread.is_alive():
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                process_tree = parent, *parent.children(recursive=True)
                peak_bytes = max(peak_bytes, *(member.memory_info().rss for member in process_tree))
            wait_thread.join(0.25)
        seconds = time.perf_counter() - start

        output_file.seek(0)
        output = output_file.read()

    if bool(process.returncode) != expect_failure:
        sys.exit(f"{command} exited with code {process.returncode}:\n{output}")
    return Measurement(seconds, peak_bytes / 2**30, output)


def measure_cli(*arguments, expect_failure=False):
    return measure_command(sys.executable, "-m", "mlplab", *arguments, expect_failure=expect_failure)


def measure_script(filename, *arguments, python=sys.executable):
    return measure_command(python, BENCHMARK_DIRECTORY / filename, *arguments)


def measure_python(code):
    return measure_command(sys.executable, "-c", f"import mlplab\n{code}")


def print_row(*cells):
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles):
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)
