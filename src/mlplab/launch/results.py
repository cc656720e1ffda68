"""Outputs derived from the trials after training: ranks, results.csv, figures and the ensemble."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlplab.config.secrets import redact_secrets
from mlplab.errors import UserError, format_error
from mlplab.files import remove_partial_files
from mlplab.reports.best_trial import write_best_experiments
from mlplab.reports.tables import write_ranks, write_results
from mlplab.runs.model_paths import ENSEMBLE_CHECKPOINT, ENSEMBLE_DIRECTORY, ENSEMBLE_SUMMARY, is_ensemble_sweep
from mlplab.runs.ranking import find_best_runs
from mlplab.runs.run import TERMINAL_STATUSES, Run, find_runs, is_sweep

if TYPE_CHECKING:
    from mlplab.engine.trial import TrialBuilder


def finalize_results(
    directory: Path, call: Callable[..., Any], print_message: Callable[[str], None], has_new_result: bool
) -> list[Run]:
    """Write the outputs in `directory` that are missing or outdated, and return its runs.

    `call` is `Executor.call`. `has_new_result` applies to a single run; a sweep compares modification times.
    """
    runs = find_runs(directory)
    for run in runs:
        if run.status in TERMINAL_STATUSES:  # clean up after earlier attempts
            remove_partial_files(run.dir)
            (run.dir / "error.log").unlink(missing_ok=True)

    data_configs = [run.config["data"] for run in runs]
    folds = {(data["folds"], data.get("fold")) for data in data_configs if data.get("folds")}
    if len(folds) == 1:
        fold_count, _ = folds.pop()
        print_message(f"Only one fold was trained. To cross-validate, add: -m 'data.fold=range({fold_count})'")

    if is_sweep(directory) and is_outdated(directory / "results.csv", runs):
        write_ranks(runs)
        write_best_experiments(directory, runs)
        write_results(directory, runs)
    elif has_new_result:
        write_ranks(runs)

    for run in find_best_runs(runs):
        marker = run.dir / ".drawing"  # remains after an interruption, when figures/ is incomplete
        if run.config["figures"] and (marker.exists() or not (run.dir / "figures").exists()):
            marker.touch()
            call(save_figures, run.dir)
            marker.unlink()

    if is_ensemble_outdated(directory, runs) and (error_message := call(try_create_ensemble, directory)):
        print_message(f"Cannot create the ensemble. {error_message}")
    return runs


def is_outdated(path: Path, runs: list[Run]) -> bool:
    if not path.exists():
        return True
    modified_ns = path.stat().st_mtime_ns
    return any(not run.result or (run.dir / "result.json").stat().st_mtime_ns > modified_ns for run in runs)


def is_ensemble_outdated(directory: Path, runs: list[Run]) -> bool:
    if not is_ensemble_sweep(directory, runs) or not any(run.status == "finished" for run in runs):
        return False
    ensemble = directory / ENSEMBLE_DIRECTORY
    return is_outdated(ensemble / ENSEMBLE_SUMMARY, runs) or not (ensemble / ENSEMBLE_CHECKPOINT).is_file()


def try_create_ensemble(builder: "TrialBuilder", directory: Path) -> str | None:
    """Return the message of a UserError instead of raising it, so that the leaderboard is still printed."""
    from mlplab.inference.ensemble_selection import create_ensemble

    try:
        create_ensemble(directory, builder.data_cache)
    except UserError as error:
        return str(error)
    return None


def save_figures(builder: "TrialBuilder", directory: Path) -> None:
    from mlplab.reports.run_figures import save_run_figures
    from mlplab.runs.checkpoints import load_weights, read_checkpoint

    run = Run(directory)
    try:
        trial = builder.build(run)
        if trial.schema is not None:
            load_weights(trial.module, read_checkpoint(run.checkpoint())["state_dict"])
            save_run_figures(directory, trial.module.eval(), trial.data)
    except OSError:
        raise
    except Exception as error:  # the data may have changed, or a custom module may reject a figure's inputs
        warnings.warn(f"Some figures were not drawn: {redact_secrets(format_error(error), run.config)}", stacklevel=1)
