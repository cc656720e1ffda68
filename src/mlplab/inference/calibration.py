"""Temperature scaling for classifiers and split conformal intervals for regression, fitted on validation rows."""

import math
import warnings
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor

from mlplab.data.datamodule import TensorDataModule
from mlplab.data.loader import to_float
from mlplab.errors import RunError
from mlplab.files import write_atomically
from mlplab.inference.links import Link
from mlplab.inference.prediction import BATCH_ROWS, Calibration, Predictor, create_predictor
from mlplab.inference.run_data import is_split_by_time, load_split
from mlplab.model.module import MLPModule
from mlplab.model.task import Task
from mlplab.runs.checkpoints import Checkpoint
from mlplab.runs.upgrade import remove_row_hashes
from mlplab.schema import Schema

MAX_CALIBRATION_ROWS = 10_000
MAX_SCALED_LOGITS = 2**22  # in memory at once
GRID_STEP, GRID_RADIUS = 0.5, 8  # log(factor) is searched over GRID_STEP * [-GRID_RADIUS, GRID_RADIUS]
ERRORS_FILE = "validation_errors.npy"
CHECKPOINT_LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)


def fit_module_calibration(module: LightningModule, schema: Schema | None, data: Any) -> Calibration:
    """Fit a Calibration on the validation split, on the module's device. It is empty if none applies."""
    try:
        return fit_calibration(create_predictor(module.eval(), schema), data) if schema else {}
    except Exception:
        if type(module) is MLPModule and isinstance(data, TensorDataModule):
            raise
        return {}  # a custom module or loader may not support prediction, which must not fail the trial


@torch.no_grad()
def fit_calibration(predictor: Predictor, data: Any) -> Calibration:
    task = predictor.task
    if not task.has_targets or (task.probability_labels and not predictor.has_logits):
        return {}
    device = next(predictor.parameters(), torch.empty(0)).device
    if not isinstance(predictor.module, MLPModule):
        predictor.output_task.to(device)

    split = load_split(data, "val", MAX_CALIBRATION_ROWS, device)
    outputs = torch.cat([predictor.compute_outputs(to_float(batch)) for batch in split.inputs.split(BATCH_ROWS)])
    if not predictor.link:
        predictions = predictor.predict_uncalibrated(outputs)
        return compute_errors(task, predictions, split.targets, split.weights, is_split_by_time(data))

    shift = task.get_logit_shift()
    factors = fit_factors(predictor.link, outputs.float(), split.targets, split.weights, 0 if shift is None else shift)
    return {"factors": factors} if shift is None else {"factors": factors, "shift": shift.cpu()}


def fit_factors(link: Link, logits: Tensor, targets: Tensor, weights: Tensor, shift: Tensor | float = 0) -> Tensor:
    """Return the inverse temperatures that minimize log loss, with a standard normal prior on their logarithms.

    A grid search with parabolic interpolation needs only one GPU synchronization, unlike an iterative optimizer.
    """
    grid = torch.arange(-GRID_RADIUS, GRID_RADIUS + 1, device=logits.device) * GRID_STEP
    factor_batches = grid.exp()[:, None, None].split(max(1, MAX_SCALED_LOGITS // logits.numel()))
    weights = (weights / weights.mean()).float()[:, None]
    losses = [(link.compute_log_losses(batch * logits, shift, targets) * weights).sum(1) for batch in factor_batches]
    objective = (torch.cat(losses) + grid[:, None].square() / 2).cpu()  # [grid, factors]

    best = objective.argmin(0).clamp(1, 2 * GRID_RADIUS - 1)
    left, center, right = objective.gather(0, best + torch.tensor([[-1], [0], [1]]))
    offset = ((left - right) / (2 * (left - 2 * center + right).clamp(min=1e-9))).clamp(-1, 1)
    return ((best - GRID_RADIUS + offset) * GRID_STEP).exp().nan_to_num(1.0)


def compute_errors(task: Task, predictions: Tensor, targets: Tensor, weights: Tensor, by_time: bool) -> Calibration:
    """Return the absolute residuals of the rows with positive `weights`, from which intervals are computed."""
    if predictions.shape != targets.shape:
        return {}
    residuals = task.to_interval_scale(predictions) - task.to_interval_scale(targets)
    errors = residuals.abs().float().reshape(len(targets), -1).cpu()
    return {"errors": errors[weights.cpu() > 0], "by_time": by_time}


def resolve_margins(calibration: Calibration, level: float) -> Tensor:
    """Return each target's interval half-width for coverage `level`, from the errors or the stored margins."""
    if "errors" in calibration:
        margins = compute_margins(calibration["errors"], level)
    elif "margins" not in calibration:
        raise RunError(
            "interval requires validation errors, and this model has none. Specify the directory of a finished run"
            " that predicts one number per target."
        )
    elif level in calibration["margins"]:
        margins = calibration["margins"][level]
    else:
        raise RunError(
            f"interval={level} needs {ERRORS_FILE} from the model's directory. The checkpoint alone supports the levels"
            f" {list(calibration['margins'])}."
        )

    if calibration["by_time"]:
        warnings.warn(
            f"The data was split by time, so {100 * level:g}% coverage is not guaranteed: later rows may differ from"
            " the validation rows.",
            stacklevel=1,
        )
    return margins


def compute_margins(errors: Tensor, level: float) -> Tensor:
    """Return the ceil((n + 1) * level)-th smallest of the n non-missing errors in each column."""
    fraction = Fraction(str(level))  # exact: in floating point, ceil(100 * 0.55) is 56
    margins = []
    for column in errors.T:
        present = column[~column.isnan()]
        rank = math.ceil((len(present) + 1) * fraction)
        if rank > len(present):
            required_count = math.ceil(fraction / (1 - fraction))
            hint = ", or train with a larger data.val_size" if required_count <= MAX_CALIBRATION_ROWS else ""
            raise RunError(
                f"interval={level} needs at least {required_count:,} validation rows, and this model has"
                f" {len(present):,}. Use a lower level{hint}."
            )
        margins.append(present.kthvalue(rank).values)
    return torch.stack(margins)


def summarize_errors(calibration: Calibration) -> Calibration:
    """Return `calibration` with its per-row errors replaced by the margins at CHECKPOINT_LEVELS."""
    if "errors" not in calibration:
        return calibration

    summary = calibration.copy()
    errors = summary.pop("errors")
    summary["margins"] = {}
    for level in CHECKPOINT_LEVELS:
        with suppress(RunError):  # too few rows for this level
            summary["margins"][level] = compute_margins(errors, level)
    return summary


def remove_row_data(checkpoint: Checkpoint) -> Checkpoint:
    """Return a copy of `checkpoint` without per-row hashes or errors."""
    checkpoint = remove_row_hashes(checkpoint)
    if "calibration" in checkpoint["mlplab"]:
        checkpoint["mlplab"]["calibration"] = summarize_errors(checkpoint["mlplab"]["calibration"])
    return checkpoint


def save_errors(calibration: Calibration, directory: Path) -> None:
    if "errors" in calibration:
        with write_atomically(directory / ERRORS_FILE) as temporary:
            np.save(temporary, calibration["errors"].numpy())


def restore_errors(calibration: Calibration, directory: Path) -> Calibration:
    """Return `calibration` with the errors saved in `directory`, if they match its margins."""
    if not calibration.get("margins"):
        return calibration

    with suppress(OSError, EOFError, ValueError, RunError):  # the stored margins still work without the file
        errors = torch.from_numpy(np.load(directory / ERRORS_FILE))
        if all(compute_margins(errors, level).equal(margin) for level, margin in calibration["margins"].items()):
            return calibration | {"errors": errors}
    return calibration
