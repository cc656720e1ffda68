"""`mlplab ensemble`: select and weight a sweep's trials on validation rows. Test rows are only evaluated afterwards."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from mlplab.config.build import DataCache
from mlplab.data.datamodule import TensorDataModule
from mlplab.data.loader import to_float
from mlplab.errors import RunError
from mlplab.inference.calibration import MAX_CALIBRATION_ROWS, compute_errors, fit_factors
from mlplab.inference.ensemble import (
    EnsembleModel,
    join_chunks,
    predict_member,
    register_view,
    write_ensemble,
)
from mlplab.inference.evaluation import Evaluation, evaluate_batches, evaluate_outputs
from mlplab.inference.links import MIN_PROBABILITY
from mlplab.inference.loading import get_member_factory, restore_model
from mlplab.inference.model import TrainedModel, to_batch
from mlplab.inference.prediction import BATCH_ROWS, Calibration, Predictor
from mlplab.inference.run_data import (
    SplitTensors,
    intersect_rows,
    is_split_by_time,
    load_split,
    setup_datamodule,
    subsample_evenly,
)
from mlplab.model.task import weighted
from mlplab.readers.chunks import Chunk
from mlplab.runs.checkpoints import read_checkpoint
from mlplab.runs.comparison import TrialRecord, get_data_settings, group_by
from mlplab.runs.config_values import format_override
from mlplab.runs.formatting import format_count
from mlplab.runs.model_paths import ENSEMBLE_CHECKPOINT, ENSEMBLE_DIRECTORY
from mlplab.runs.ranking import rank_runs
from mlplab.runs.run import Run, find_runs, is_run
from mlplab.runs.split_record import SplitRecord
from mlplab.schema import Schema, get_metric_sign, get_output_signature
from mlplab.seeding import preserve_rng_state
from mlplab.settings import DATASET_KEYS

SELECTION_STEPS = 40  # so weights are multiples of 2.5%, or coarser
MAX_PREDICTED_VALUES = 2**24  # over all candidates; validation rows are subsampled to fit
MIN_SELECTION_ROWS = 200
MIN_TEST_ROW_OVERLAP = 0.8  # between views: dropping a column can create duplicates, which move to one split
REQUIRED_EQUAL_KEYS = [key for key in DATASET_KEYS if key not in ("data.folds", "data.val_size")]

type Candidate = list[TrialRecord]  # one trial, or one trial per fold


def create_ensemble(directory: Path, data_cache: DataCache) -> None:
    runs = find_sweep_runs(directory)
    finished_names = [run.dir.name for run in runs if run.status == "finished"]
    candidates = find_candidates(runs)
    if not candidates:
        raise RunError(f"No trial or complete set of folds in {directory} has finished. Run `mlplab resume`.")

    trials = list(chain.from_iterable(candidates))
    for trial in trials:  # before reading any data
        if keys := find_differing_keys(trials[0], trial, REQUIRED_EQUAL_KEYS):
            raise create_mismatch_error(trials[0], trial, "data and test rows", keys)
    if excluded_count := len(finished_names) - len(trials):
        excluded = format_count(excluded_count, "trial")
        warnings.warn(f"The ensemble excludes {excluded} with a missing metric or fold.", stacklevel=1)

    with preserve_rng_state(), torch.no_grad():
        selector = EnsembleSelector(candidates, data_cache)
        selected = [(candidates[index], weight) for index, weight in selector.select_weights().items()]
        weights = {trial: weight / len(candidate) for candidate, weight in selected for trial in candidate}
        members = [selector.load_member(trial) for trial in weights]
        average = torch.stack([selector.predict(candidate) * weight for candidate, weight in selected]).sum(0)

        calibration = selector.calibrate_ensemble(members, list(weights.values()), average)
        path = directory / ENSEMBLE_DIRECTORY / ENSEMBLE_CHECKPOINT
        model = EnsembleModel.from_members(members, list(weights.values()), calibration, path)
        metrics = selector.compute_validation_metrics(model, average)
        test = selector.evaluate_test_rows(model)

    summary = {
        "monitor": selector.monitor,
        "rows": len(selector.rows),
        "metrics": metrics | (test.scores if test else {}),
        "intervals": test.intervals if test else {},
        "trials": finished_names,
    }
    write_ensemble(model, [selector.held_out[trial].split_record for trial in weights], summary)


def find_sweep_runs(directory: Path) -> list[Run]:
    advice = "Specify the directory of a sweep, such as: mlplab train -m seed=0,1,2"
    if is_run(directory):
        raise RunError(f"{directory} is a single run. {advice}")
    if not (runs := find_runs(directory)):
        raise RunError(f"{directory} {'contains no trials' if directory.exists() else 'does not exist'}. {advice}")

    output_directory = directory / ENSEMBLE_DIRECTORY
    if output_directory.is_file() or find_runs(output_directory):
        raise RunError(f"Cannot write the ensemble, because {output_directory} is a file or contains a run. Rename it.")
    return runs


def find_candidates(runs: list[Run]) -> list[Candidate]:
    """Return the finished candidates, best first. One that lacks a fold cannot predict all rows, and is excluded."""
    groups = [group.finished_trials for leaderboard in rank_runs(runs) for group in leaderboard.groups]
    folds_by_count = defaultdict(set)
    for trial in chain.from_iterable(groups):
        folds_by_count[trial.config.get("data.folds")].add(get_fold(trial))

    candidates: list[Candidate] = []
    for group in groups:
        for trials in group_by(group, lambda trial: trial.config.get("data.split_seed")):
            trials_by_fold = group_by(trials, get_fold)
            if len(trials_by_fold) == len(folds_by_count[trials[0].config.get("data.folds")]):
                candidates += map(list, zip(*trials_by_fold))  # one per seed
    return candidates


def get_fold(trial: TrialRecord) -> Any:
    return trial.config.get("data.folds") and trial.config.get("data.fold")


@dataclass(eq=False)
class HeldOutData:
    trial: TrialRecord  # the first trial that uses this data
    schema: Schema
    view: int
    val: SplitTensors
    test: SplitTensors
    targets_fingerprint: Any
    by_time: bool
    split_record: SplitRecord | None


def load_held_out_data(trials: Iterable[TrialRecord], data_cache: DataCache) -> dict[TrialRecord, HeldOutData]:
    """Return each trial's validation and test splits, reading each distinct data set once."""
    views: list[Schema] = []
    by_key: dict[Any, HeldOutData] = {}
    by_trial = {}
    for trial in trials:
        split_seed, fingerprint = trial.config.get("data.split_seed"), trial.run.result.get("data")
        key = get_data_settings(trial), split_seed, get_fold(trial), fingerprint
        if key not in by_key:
            held_out = read_held_out_data(trial, data_cache, views)
            for other in {other.view: other for other in by_key.values()}.values():  # one per view
                validate_compatible(other, held_out)
            by_key[key] = held_out
        by_trial[trial] = by_key[key]
    return by_trial


def read_held_out_data(trial: TrialRecord, data_cache: DataCache, views: list[Schema]) -> HeldOutData:
    data = data_cache.get_shared_data(trial.run, None)
    if not data.schema:
        raise RunError(f"{trial.run.dir} was not trained on (inputs, targets) batches, so it cannot be ensembled.")

    data = setup_datamodule(data, "fit")
    val = load_split(data, "val")
    test = load_split(setup_datamodule(data, "test"), "test") if is_overridden("test_dataloader", data) else val[:0]
    test = test[test.rows.argsort()]
    fingerprint: Any
    record: Any
    if isinstance(data, TensorDataModule):
        fingerprint, record = data.targets_fingerprint, data.split_record
    else:
        fingerprint, record = (val.targets.tolist(), test.targets.tolist()), None
    view = register_view(views, data.schema)
    return HeldOutData(trial, views[view], view, val, test, fingerprint, is_split_by_time(data), record)


def validate_compatible(first: HeldOutData, second: HeldOutData) -> None:
    same_outputs = get_output_signature(first.schema) == get_output_signature(second.schema)
    if first.targets_fingerprint != second.targets_fingerprint or not same_outputs:
        raise create_mismatch_error(first.trial, second.trial, "targets")

    required_count = max(len(first.test), len(second.test)) * (1 if first.view == second.view else MIN_TEST_ROW_OVERLAP)
    if len(intersect_rows([first.test.rows, second.test.rows])) < required_count:
        raise create_mismatch_error(first.trial, second.trial, "test rows")

    if first.view == second.view:
        same_inputs = torch.allclose(first.test.inputs.float(), second.test.inputs.float(), atol=1e-4, equal_nan=True)
    else:  # only images and tables are preprocessed, so arrays with different views are different data
        same_inputs = first.schema["kind"] == second.schema["kind"] != "array" and bool(first.schema["targets"])
    if not same_inputs:
        raise create_mismatch_error(first.trial, second.trial, "inputs")


def find_differing_keys(first: TrialRecord, second: TrialRecord, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if format_override(first.config.get(key)) != format_override(second.config.get(key))]


def create_mismatch_error(
    first: TrialRecord, second: TrialRecord, subject: str, keys: list[str] | None = None
) -> RunError:
    """Return an error that says which `subject` differs, and names `keys` or the settings that probably cause it."""
    prefixes = ("model.task",) if subject == "tasks" else ("data.", "init_from")
    related_keys = [
        key for key in first.config | second.config if key.startswith(prefixes) and key != "data.batch_size"
    ]
    keys = keys or find_differing_keys(first, second, related_keys)
    keys = [key for key in keys if key != "data.fold"] or keys
    differences = [
        f"{key} is {format_override(first.config.get(key))} vs. {format_override(second.config.get(key))}"
        for key in keys[:3]
    ]
    cause = "; ".join(differences) or "their settings are equal, so the data changed between the trials"
    return RunError(
        f"Cannot ensemble {first.run.dir.name} and {second.run.dir.name}, which have different {subject}: {cause}."
        " Specify a sweep in which this is constant."
    )


class EnsembleSelector:
    """Fits weights and calibration on the rows that every candidate holds out. Loads one trial's model at a time."""

    def __init__(self, candidates: list[Candidate], data_cache: DataCache) -> None:
        self.candidates, self.python_arguments = candidates, data_cache.python_arguments
        self.held_out = load_held_out_data(chain.from_iterable(candidates), data_cache)
        self.best_trial = candidates[0][0]
        self.best_predictor = self.load_member(self.best_trial).predictor
        self.monitor = self.best_trial.run.result["monitor"]

        example = self.held_out[self.best_trial].val[:1]
        prediction = predict_member(self.best_predictor, to_float(example.inputs))
        self.prediction_shape = prediction.shape[1:]
        row_width = self.reduce_predictions(prediction, example.targets).numel() * len(candidates) + prediction.numel()
        rows = self.find_common_rows()
        self.rows = rows[subsample_evenly(len(rows), max(MIN_SELECTION_ROWS, MAX_PREDICTED_VALUES // row_width))]

        folds = list(self.get_folds(candidates[0]).values())
        self.targets = self.merge_folds(folds, [fold.targets for fold in folds])
        self.row_weights = self.merge_folds(folds, [fold.weights for fold in folds])

    def load_member(self, trial: TrialRecord) -> TrainedModel:
        path, factory = trial.run.checkpoint(), get_member_factory(trial.run, self.python_arguments)
        return restore_model(path, read_checkpoint(path), trial.run, factory)

    def find_common_rows(self) -> Tensor:
        """Return the rows that are in a validation fold of every candidate."""
        first, *others = dict.fromkeys(tuple(self.held_out[trial] for trial in trials) for trials in self.candidates)
        rows = torch.cat([fold.val.rows for fold in first]).unique()
        for folds in others:
            rows = intersect_rows([rows, torch.cat([fold.val.rows for fold in folds])])
            if not len(rows):
                raise create_mismatch_error(first[0].trial, folds[0].trial, "validation rows")
        return rows

    def get_folds(self, candidate: Candidate) -> dict[TrialRecord, SplitTensors]:
        """Return each trial's validation examples among `self.rows`, omitting trials that have none."""
        folds = {trial: self.held_out[trial].val.select_rows(self.rows) for trial in candidate}
        return {trial: fold for trial, fold in folds.items() if len(fold)}

    def merge_folds(self, folds: Iterable[SplitTensors], values: list[Tensor]) -> Tensor:
        """Concatenate one tensor of `values` per fold, in the order of `self.rows`."""
        sorted_rows, order = torch.cat([fold.rows for fold in folds]).sort(stable=True)
        return torch.cat(values)[order[torch.searchsorted(sorted_rows, self.rows)]]

    def predict(self, candidate: Candidate) -> Tensor:
        """Return out-of-fold predictions for `self.rows`."""
        folds, predictions = self.get_folds(candidate), []
        for trial, fold in folds.items():
            member = self.load_member(trial).predictor
            batches = [predict_member(member, to_float(batch)) for batch in fold.inputs.split(BATCH_ROWS)]
            same_type = get_prediction_type(member) is get_prediction_type(self.best_predictor)
            if not same_type or batches[0].shape[1:] != self.prediction_shape:
                raise create_mismatch_error(self.best_trial, trial, "tasks")
            predictions.append(torch.cat(batches))
        return self.merge_folds(folds.values(), predictions)

    def reduce_predictions(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """For classification, keep only the probabilities of `targets`, which determine the log loss of any average."""
        link = self.best_predictor.link
        return link.get_likelihoods(predictions, targets) if link else predictions

    def select_weights(self) -> dict[int, float]:
        """Minimize the monitored metric or, for classification, log loss, which is less noisy than accuracy."""
        task, weights = self.best_predictor.task, self.row_weights / self.row_weights.mean()
        loss_arguments = (self.targets, weights) if (weights != 1).any() else (self.targets,)
        metric = task.resolve_metric_name(self.monitor)

        def compute_error(average: Tensor) -> Tensor:
            if self.best_predictor.link:
                return weighted(-average.clamp(min=MIN_PROBABILITY).log().mean(1), weights)
            if not task.metric_names:
                return self.best_predictor.loss(average, *loss_arguments)
            metrics = task.compute_metrics(*task.summarize_batch(average, self.targets), weights)
            return -get_metric_sign(metric) * metrics[metric]

        predictions = [self.reduce_predictions(self.predict(candidate), self.targets) for candidate in self.candidates]
        return select_greedily(predictions, compute_error)

    def calibrate_ensemble(self, members: list[TrainedModel], weights: list[float], average: Tensor) -> Calibration:
        first, sample = members[0].predictor, subsample_evenly(len(average), MAX_CALIBRATION_ROWS)
        average, targets, row_weights = average[sample], self.targets[sample], self.row_weights[sample]
        calibration: Calibration = {}
        if len(members) == 1 and "factors" in first.calibration:  # already calibrated
            calibration["factors"] = torch.ones_like(first.calibration["factors"])
        elif first.link:
            calibration["factors"] = fit_factors(first.link, first.link.to_logits(average), targets, row_weights)
        elif first.task.has_targets:
            predictions = average if first.task.metric_names else self.best_predictor.predict_uncalibrated(average)
            by_time = self.held_out[self.best_trial].by_time
            calibration = compute_errors(first.task, predictions, targets, row_weights, by_time)

        # The members' probabilities exclude their class weights, so the ensemble applies their mean logit shift.
        pairs = zip([member.calibration for member in members], weights)
        if shifts := [stored["shift"] * weight for stored, weight in pairs if "shift" in stored]:
            calibration["shift"] = torch.stack(shifts).sum(0)
        return calibration

    def compute_validation_metrics(self, model: EnsembleModel, average: Tensor) -> dict[str, float]:
        """Return each metric's mean over the best candidate's folds, as the leaderboard does."""
        predictor = model.predictor
        batch = [predictor.convert_to_outputs(average), self.targets]
        if model.schema.get("weighted"):
            batch.append(self.row_weights)

        fold_metrics = []
        for fold in self.get_folds(self.candidates[0]).values():
            in_fold = torch.isin(self.rows, fold.rows)
            fold_metrics.append(evaluate_outputs(predictor, [[tensor[in_fold] for tensor in batch]]).scores)
        means = pd.DataFrame(fold_metrics).mean()
        return {str(name).replace("test/", "val/", 1): float(value) for name, value in means.items()}

    def evaluate_test_rows(self, model: EnsembleModel) -> Evaluation | None:
        """Evaluate on the test rows that all views have in common, if any."""
        splits_by_directory = {trial.run.dir: data.test for trial, data in self.held_out.items()}
        splits = [splits_by_directory[member.run.dir] for member in model.view_members if member.run]
        rows = intersect_rows([split.rows for split in splits])
        if not len(rows):
            return None

        streams = []
        for split in (split.select_rows(rows) for split in splits):
            weights = split.weights if model.schema.get("weighted") else None
            streams.append([Chunk(split.rows.tolist(), split.inputs, split.targets, weights)])
        return evaluate_batches(model.predictor, map(to_batch, join_chunks(streams)))


def get_prediction_type(member: Predictor) -> type:
    """Return a type that is equal for members whose `predict_member` values can be averaged."""
    return type(member.link) if member.task.metric_names else type(member.task)


def select_greedily(predictions: Sequence[Tensor], compute_error: Callable[[Tensor], Tensor]) -> dict[int, float]:
    """Run greedy ensemble selection with replacement (Caruana et al. 2004).

    Return the weights at the step with the lowest error, by index in `predictions`, largest first.
    """
    total, selected, errors = torch.zeros_like(predictions[0]), [], []
    for step in range(1, SELECTION_STEPS + 1):
        candidate_errors = torch.stack([compute_error((total + prediction) / step) for prediction in predictions])
        candidate_errors = candidate_errors.nan_to_num(math.inf)
        selected.append(int(candidate_errors.argmin()))
        errors.append(float(candidate_errors.min()))
        total = total + predictions[selected[-1]]

    threshold = min(errors) + 1e-6 * abs(min(errors))
    best_step = next(step for step, error in enumerate(errors, 1) if error <= threshold)
    return {index: count / best_step for index, count in Counter(selected[:best_step]).most_common()}
