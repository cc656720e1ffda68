"""Count the training steps that TPE with pruning needs to match an unpruned 256-trial random search.

python benchmarks/search.py TABLE TARGET [--seeds 3]

TPE's steps are counted in whole rounds, including the first round in which a trial matches.
"""

import argparse
import contextlib
import io
import math
import tempfile
from pathlib import Path

from timing import print_header, print_row

import mlplab
from mlplab.runs.run import find_runs
from mlplab.schema import get_metric_sign

SEARCH_SPACE = [
    "optimizer.lr=tag(log,interval(1e-5,1e-1))",
    "optimizer.weight_decay=tag(log,interval(1e-4,1))",
    "model.width=tag(log,interval(8,128))",
    "model.depth=range(1,4)",
    "model.dropout=interval(0,0.5)",
    "model.activation=relu,gelu,tanh",
]
FIXED_OVERRIDES = ["data=table", "trainer.max_epochs=16", "data.batch_size=512", "threads=1", "figures=false"]
TRIAL_COUNT, ROUND_SIZE = 256, 8


def run_search(*overrides):
    """Return the trials' step counts and their metrics, signed so that higher is better (-inf if unfinished)."""
    overrides = *FIXED_OVERRIDES, *SEARCH_SPACE, *overrides, f"hydra.sweeper.n_trials={TRIAL_COUNT}"
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        mlplab.sweep(*overrides, f"hydra.sweep.dir={directory}")
        runs = find_runs(Path(directory))
        sign = get_metric_sign(runs[0].result["monitor"])
        metrics = [sign * run.score if run.status == "finished" else -math.inf for run in runs]
        return [run.result["steps"] for run in runs], metrics


def compare_searches(table_path, target, seed):
    """Return the cells of the result row for one search seed."""
    overrides = f"data.path={table_path}", f"data.target={target}", f"hydra.sweeper.seed={seed}"
    random_steps, random_metrics = run_search(*overrides, "hydra/sweeper=random", "hydra.sweeper.keep=1")
    tpe_steps, tpe_metrics = run_search(*overrides, "hydra/sweeper=tpe", f"hydra.sweeper.round_size={ROUND_SIZE}")

    random_best = max(random_metrics)
    match_index = next((index for index, metric in enumerate(tpe_metrics) if metric >= random_best), None)
    trial_count = len(tpe_steps) if match_index is None else (match_index // ROUND_SIZE + 1) * ROUND_SIZE
    step_fraction = f"{sum(tpe_steps[:trial_count]) / sum(random_steps):.0%} of random's"
    match_cells = ("not matched", f"over {step_fraction}") if match_index is None else (trial_count, step_fraction)
    return seed, f"{abs(random_best):.5g}", f"{sum(random_steps):,}", f"{abs(max(tpe_metrics)):.5g}", *match_cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("target")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()

    print_header("Search seed", "Random's best", "Random's steps", "TPE's best", "Trials to match", "Steps to match")
    for seed in range(arguments.seeds):
        print_row(*compare_searches(arguments.table, arguments.target, seed))


if __name__ == "__main__":
    main()
