"""Run each built-in experiment once, and print its metrics and its wall time from process start to exit.

python benchmarks/experiments.py --mnist DIR --tables DIR --photos DIR --cifar10 DIR [--only NAME ...]

The directories contain, in that order: MNIST/raw/, the public tables that the experiments name, the cat and dog
photos, and CIFAR-10 with one subdirectory per class. An experiment is skipped if its directory is not specified.
"""

import argparse
import tempfile
from pathlib import Path

import yaml
from timing import measure_cli, print_header, print_row

from mlplab.files import get_builtin_config_directory
from mlplab.runs.ranking import find_best_runs
from mlplab.runs.run import find_runs

CONFIG_PATHS = {path.stem: path for path in sorted((get_builtin_config_directory() / "experiment").glob("*.yaml"))}
CONFIG_PATHS.pop("table_best")  # benchmarked by tables.py


def get_data_overrides(experiment, arguments):
    """Return the overrides that set the experiment's data.path, or None if `arguments` lacks its directory."""
    config = yaml.safe_load(CONFIG_PATHS[experiment].read_text("utf-8"))
    dataset = next((entry["override /data"] for entry in config["defaults"] if "override /data" in entry), None)
    data_paths = {
        "mnist": arguments.mnist,
        "table": arguments.tables and arguments.tables / config.get("data", {}).get("path", ""),
        "image_folder": arguments.cifar10 if experiment == "cifar10" else arguments.photos,
    }
    if dataset not in data_paths:
        return []
    return [f"data.path={data_paths[dataset]}"] if data_paths[dataset] else None


def format_metrics(run, split):
    if "val/rmse" in run.metrics:
        names = ["rmse", "r2"]
    elif run.result["monitor"] == "val/auroc":
        names = ["auroc", "acc"]
    else:
        names = ["acc"]
    return ", ".join(f"{name} {run.metrics[key]:.4g}" for name in names if (key := f"{split}/{name}") in run.metrics)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--mnist", "--tables", "--photos", "--cifar10"):
        parser.add_argument(option, type=Path)
    parser.add_argument("--only", nargs="+", choices=CONFIG_PATHS, default=list(CONFIG_PATHS))
    arguments = parser.parse_args()

    print_header("Command", "Validation", "Test", "Seconds")
    for experiment in arguments.only:
        overrides = get_data_overrides(experiment, arguments)
        if overrides is None:
            continue

        with tempfile.TemporaryDirectory() as directory:
            seconds = measure_cli("train", f"experiment={experiment}", f"hydra.run.dir={directory}", *overrides).seconds
            run = find_best_runs(find_runs(Path(directory)))[0]
            metrics = format_metrics(run, "val"), format_metrics(run, "test")
        print_row(f"`mlplab train experiment={experiment}`", *metrics, f"{seconds:.0f}")


if __name__ == "__main__":
    main()
