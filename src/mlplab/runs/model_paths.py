"""Resolve a user's path (a checkpoint, run, sweep or ensemble) to a checkpoint file. Imports no torch."""

import os
import warnings
from pathlib import Path

from mlplab.errors import RunError
from mlplab.files import expand_path
from mlplab.runs.ranking import find_best_runs
from mlplab.runs.run import Run, find_runs, is_sweep

ENSEMBLE_DIRECTORY = "ensemble"
ENSEMBLE_CHECKPOINT = "ensemble.ckpt"
ENSEMBLE_SUMMARY = "ensemble.json"

type PathLike = str | os.PathLike[str]


def is_ensemble_sweep(directory: Path, runs: list[Run]) -> bool:
    """Return whether `directory` is a sweep that was started with `ensemble=true`."""
    return is_sweep(directory) and any(run.config.get("ensemble") for run in runs)


def find_model_file(path: PathLike) -> Path:
    """Return the checkpoint to predict with. A sweep means its best trial, or its ensemble if `ensemble=true`."""
    path = expand_path(path)
    if path.is_file():
        return path
    if (path / ENSEMBLE_CHECKPOINT).is_file():
        return path / ENSEMBLE_CHECKPOINT

    runs = find_runs(path)
    if is_ensemble_sweep(path, runs):
        ensemble_file = path / ENSEMBLE_DIRECTORY / ENSEMBLE_CHECKPOINT
        if ensemble_file.is_file():
            return ensemble_file
        warnings.warn(f"{path} has no ensemble yet; using its best trial. Run `mlplab resume`.", stacklevel=1)
    return find_best_checkpoint(path, runs)


def find_checkpoint(path: PathLike) -> Path:
    """Return the checkpoint for `init_from`: `path` itself, or the best.ckpt of a run or of a sweep's best trial."""
    path = expand_path(path)
    if path.name == ENSEMBLE_CHECKPOINT or (path / ENSEMBLE_CHECKPOINT).is_file():
        raise RunError(f"{path} is an ensemble, which cannot be trained further. Specify its sweep or one trial.")
    return path if path.is_file() else find_best_checkpoint(path, find_runs(path))


def find_best_checkpoint(path: Path, runs: list[Run]) -> Path:
    if not runs:
        problem = "contains no run" if path.exists() else "does not exist"
        raise RunError(f"{path} {problem}. Specify an output directory of `mlplab train`, or a .ckpt file.")

    best_runs = find_best_runs(runs) if len(runs) > 1 else runs
    if not best_runs:
        raise RunError(f"No trial in {path} has finished. Run `mlplab resume`, or specify one trial's directory.")
    if len(best_runs) > 1:
        choices = "".join(f"\n  {run.dir}" for run in best_runs)
        raise RunError(f"The trials in {path} are ranked separately. Specify one of the best trials:{choices}")

    (run,) = best_runs
    if not run.checkpoint().is_file():
        raise RunError(f"{run.dir} ({run.status}) has no checkpoints/best.ckpt. Resume it, or train again.")
    return run.checkpoint()
