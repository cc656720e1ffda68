"""Compare the test error and CPU time of mlplab, CatBoost, LightGBM and RealMLP on identical splits of each table.

python benchmarks/tables.py DIRECTORY [--models mlplab table_best catboost lightgbm realmlp] [--only NAME ...]

DIRECTORY contains tables and an index.csv with the columns file, target and task, or the files in DEFAULT_TABLES.
Results are cached in --cache by model and split. --again recomputes the results of the specified models.
"""

import argparse
import contextlib
import hashlib
import io
import json
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from tables_peers import PEERS, evaluate_peer

import mlplab
from mlplab.launch.launchers import InProcessExecutor, PackedLauncher

MLPLAB_OVERRIDES = {"mlplab": ["data=table"], "table_best": ["experiment=table_best"]}
METRIC_BY_TASK = {"binary": "auroc", "multiclass": "loss", "regression": "rmse"}
DEFAULT_TABLES = {
    "california-housing.csv": {"target": "median_house_value"},
    "ames-kaggle-train.csv": {"target": "SalePrice"},
    "telco-customer-churn.csv": {"target": "Churn"},
    "german-credit-noheader.csv": {"target": -1},
    "adult.data": {"target": -1},
    "winequality-red.csv": {"target": "quality", "task": "regression"},
    "bike-sharing-day.csv": {"target": "cnt", "drop": ["instant", "casual", "registered"], "split_by_time": "dteday"},
    "AirQualityUCI.csv": {"target": "CO(GT)", "missing": [-200]},
    "penguins.csv": {"target": "species"},
}


def find_tables(directory):
    """Return the `data` settings of each table, by table name."""
    tables = DEFAULT_TABLES
    if (directory / "index.csv").exists():
        index = pd.read_csv(directory / "index.csv")
        tables = {row.file: {"target": row.target, "task": row.task} for row in index.itertuples()}
    return {file.split(".")[0]: {"path": str(directory / file), **settings} for file, settings in tables.items()}


def get_error(metrics, split, task):
    """Return the error as `tables_peers.compute_error` defines it."""
    value = metrics[f"{split}/{METRIC_BY_TASK[task]}"]
    return 1 - value if task == "binary" else value


def evaluate_mlplab(model, settings, task):
    """Return the validation error, the test error and the CPU seconds, which include reading the file.

    For table_best, the validation error is out-of-fold, and the trials run in this process to exclude import time.
    """
    overrides = [*MLPLAB_OVERRIDES[model], *(f"data.{key}={value!r}" for key, value in settings.items())]
    overrides += ["threads=1", "figures=false"]

    start = time.process_time()
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        if model == "table_best":
            with patch.object(PackedLauncher, "create_executor", lambda _, *arguments: InProcessExecutor(*arguments)):
                mlplab.sweep(*overrides, f"hydra.sweep.dir={directory}/sweep")
            metrics = json.loads(Path(directory, "sweep", "ensemble", "ensemble.json").read_bytes())["metrics"]
        else:
            metrics = mlplab.train(*overrides, f"hydra.run.dir={directory}/run").metrics

    errors = {split: get_error(metrics, split, task) for split in ("val", "test")}
    return errors | {"seconds": time.process_time() - start}


def collect_results(tables, models, recomputed_models, cache_path):
    """Yield a result for each table and model, from the cache if it has one for the same split."""
    lines = cache_path.read_text().splitlines() if cache_path.exists() else []
    cache = {(result["model"], result["split"]): result for result in map(json.loads, lines)}
    for table, settings in tables.items():
        data = mlplab.TableDataModule(**settings)
        split_hash = hashlib.sha256(b"".join(rows.tobytes() for rows in data.examples.rows.values())).hexdigest()[:16]
        for model in models:
            if model in recomputed_models or (model, split_hash) not in cache:
                if model in PEERS:
                    result = evaluate_peer(model, data)
                else:
                    result = evaluate_mlplab(model, settings, data.schema["task"])

                cache[model, split_hash] = {"table": table, "model": model, "split": split_hash, **result}
                with cache_path.open("a") as file:
                    print(json.dumps(cache[model, split_hash]), file=file)
            yield cache[model, split_hash]


def format_summary(results):
    """Format the test errors, their ratios to CatBoost's (clipped to [0.5, 2]), the CPU seconds and the totals."""
    pivot = pd.DataFrame(results).pivot_table(["test", "seconds"], "table", "model", sort=False)
    errors, seconds = pivot["test"], pivot["seconds"]
    ratios = errors.div(errors["catboost"], axis=0).clip(0.5, 2)
    totals = {
        "geometric mean of error ratios": np.exp(np.log(ratios).mean()),
        "tables with lower error than CatBoost": (ratios < 1).sum(),
        "CPU seconds": seconds.sum(),
    }
    sections = {
        "Test error": errors,
        "Error relative to CatBoost": ratios,
        "CPU seconds": seconds,
        "Summary": pd.DataFrame(totals).T,
    }
    return "\n\n".join(f"{title}\n{frame.to_string(float_format='{:.4g}'.format)}" for title, frame in sections.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--models", nargs="+", choices=[*MLPLAB_OVERRIDES, *PEERS], default=["mlplab", "lightgbm"])
    parser.add_argument("--again", nargs="+", choices=[*MLPLAB_OVERRIDES, *PEERS], default=[])
    parser.add_argument("--only", nargs="+", help="table file names, without extension")
    parser.add_argument("--split-seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=Path("outputs/tables.jsonl"))
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    arguments.cache.parent.mkdir(parents=True, exist_ok=True)
    tables = find_tables(arguments.directory)
    tables = {name: tables[name] | {"split_seed": arguments.split_seed} for name in arguments.only or tables}
    models = list(dict.fromkeys(["catboost", *arguments.models]))
    print(format_summary(list(collect_results(tables, models, arguments.again, arguments.cache))))


if __name__ == "__main__":
    main()
