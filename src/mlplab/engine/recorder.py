"""Writing a run directory: checkpoints, TensorBoard events and result.json. Both engines use it."""

import copy
import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from mlplab.config.python_arguments import get_target_name
from mlplab.config.secrets import has_secret
from mlplab.data.datamodule import TensorDataModule
from mlplab.data.loader import BatchLoader, DeviceTensors
from mlplab.engine.diagnostics import Diagnostics
from mlplab.engine.process_state import disable_tf32
from mlplab.engine.selection import History, validate_monitor
from mlplab.errors import RunError
from mlplab.inference.calibration import fit_module_calibration, remove_row_data, save_errors
from mlplab.model.metrics import PredictionAccumulator
from mlplab.model.module import MLPModule
from mlplab.model.task import Task
from mlplab.model.tasks import create_task
from mlplab.runs.checkpoints import (
    Checkpoint,
    clone_state,
    count_parameters,
    get_training_weights,
    load_weights,
    read_checkpoint,
    serialize_checkpoint,
    write_serialized_checkpoint,
)
from mlplab.runs.run import FORMAT_VERSION, Run, get_git_commit, get_package_versions
from mlplab.runs.tensorboard import TrialEventWriter
from mlplab.settings import Config
from mlplab.training import Metrics, Trial

SAVE_INTERVAL_SECONDS = 30  # checkpoints are buffered in memory for this long; most trials end sooner


class RunWriter:
    """Writes the files of `run`, continuing from its checkpoints if it has any.

    `metadata` is added to result.json. Under DDP every rank has a RunWriter, and only rank zero writes files.
    After each validation, `on_epoch_end` receives the epoch count, the planned epoch count and (monitor, best value).
    """

    def __init__(
        self, run: Run, trial: Trial, metadata: dict[str, Any], on_epoch_end: Callable[..., None], is_rank_zero: bool
    ) -> None:
        self.run = run
        self.trial = trial
        self.metadata = metadata
        self.on_epoch_end = on_epoch_end
        self.is_rank_zero = is_rank_zero
        self.start_time = self.last_save_time = time.monotonic()
        self.previous_seconds = run.result.get("seconds", 0)

        self.best_checkpoint, self.last_checkpoint = load_resume_checkpoints(run)
        self.unsaved_checkpoints = {"best", "last"}  # a resumed run may have only one of the two files
        self.unsaved_rows = getattr(trial.data, "split_record", None)

        self.history = History(
            trial, json.loads(run.pruning_thresholds_file.read_bytes()) if run.pruning_thresholds_file.exists() else []
        )
        if self.last_checkpoint:
            state = self.last_checkpoint["mlplab"]
            self.history.entries = list(state["history"])
            self.history.best_epoch = state["best_epoch"]
            self.history.outcome = state.get("outcome")

        self.diagnostics = None
        if is_rank_zero:
            if trial.config["diagnostics"]:
                self.diagnostics = Diagnostics(
                    trial, self.last_checkpoint and get_training_weights(self.last_checkpoint)
                )
            self.events = TrialEventWriter(run)
            self.replay_events()
            self.write_result("interrupted")  # the status that remains if the process is killed

    def replay_events(self) -> None:
        """Write the TensorBoard scalars of the epochs that preceded the resume."""
        replayed = History(self.trial)
        for entry in self.history.entries:
            epoch = int(entry["epoch"])
            metrics = self.history.get_metrics(epoch)
            replayed.append(metrics, epoch)
            self.events.add_epoch(metrics, epoch, self.trial.monitor, replayed.best_value)

    def log_epoch(self, metrics: Metrics, epoch: int, planned_epochs: int | None) -> None:
        """Record a validated epoch. Training must stop if this sets `history.outcome`."""
        monitor = self.trial.monitor
        if any(name.startswith("val") for name in metrics):
            validate_monitor(monitor, metrics)

        self.history.append(metrics, epoch, is_last_epoch=epoch + 1 == planned_epochs)
        best_value = self.history.best_value

        if self.is_rank_zero:
            self.events.add_epoch(metrics, epoch, monitor, best_value)
        if self.diagnostics and self.history.outcome != "diverged":
            self.diagnostics.write(self.events, epoch)
        self.on_epoch_end(epoch + 1, planned_epochs, None if best_value is None else (monitor, best_value))

    def update_checkpoints(self, checkpoint: Checkpoint) -> None:
        """Buffer a copy of `checkpoint`, the state after the last logged epoch, as "last" and possibly "best"."""
        history = self.history
        snapshot = {
            key: value if key == "hyper_parameters" else clone_state(value) for key, value in checkpoint.items()
        }
        snapshot["epoch"] = history.epoch_count - 1
        snapshot["mlplab"] = {
            "format": FORMAT_VERSION,
            "module": get_target_name(self.trial.module),
            "history": history.entries.copy(),
            "best_epoch": history.best_epoch,
            "outcome": history.outcome,
        }
        if "schema" not in snapshot.get("hyper_parameters", {}):  # not an MLPModule
            snapshot["mlplab"]["schema"] = self.trial.schema

        self.last_checkpoint = snapshot
        self.unsaved_checkpoints.add("last")
        if history.best_epoch == snapshot["epoch"] or (history.best_epoch is None and history.outcome == "finished"):
            self.best_checkpoint = snapshot
            self.unsaved_checkpoints.add("best")

        if time.monotonic() - self.last_save_time > SAVE_INTERVAL_SECONDS:
            self.save("interrupted")

    def add_calibration(self, has_best_weights: bool) -> None:
        """Calibrate the best checkpoint on the validation split, loading its weights unless `has_best_weights`."""
        trial, best = self.trial, self.best_checkpoint
        if not (self.is_rank_zero and best):
            return
        if not has_best_weights:
            load_weights(trial.module, best["state_dict"])

        with disable_tf32():
            calibration = fit_module_calibration(trial.module, trial.schema, trial.data)
        self.best_checkpoint = best | {"mlplab": best["mlplab"] | {"calibration": calibration}}
        self.unsaved_checkpoints.add("best")

    def save(self, status: str, test_metrics: Metrics | None = None, error: str | None = None) -> None:
        """Write all buffered state. result.json is written last, so a finished run always has its checkpoints."""
        if not self.is_rank_zero:
            return
        if status == "diverged":
            error = (
                f"The loss became NaN or infinite by epoch {self.history.epoch_count - 1}. Try a lower optimizer.lr."
            )

        write_checkpoints = self.prepare_checkpoint_write()
        write_checkpoints()

        best_epoch = self.best_checkpoint["epoch"] if self.best_checkpoint else None
        self.events.add_result(status, self.get_best_metrics() | (test_metrics or {}), best_epoch)
        self.write_result(status, test_metrics, error)
        self.last_save_time = time.monotonic()

    def prepare_checkpoint_write(self) -> Callable[[], None]:
        """Copy the unsaved checkpoints to the CPU, and return a function that writes them from any thread."""
        pending = {
            name: serialize_checkpoint(remove_row_data(remove_secrets(checkpoint, self.trial.config)))
            for name, checkpoint in (("best", self.best_checkpoint), ("last", self.last_checkpoint))
            if checkpoint and name in self.unsaved_checkpoints
        }
        best = self.best_checkpoint if "best" in pending else None
        calibration: Any = best["mlplab"].get("calibration", {}) if best else {}

        def write_checkpoints() -> None:
            if pending and self.unsaved_rows:  # first, so that no checkpoint exists without rows.npz
                self.unsaved_rows.save(self.run.rows_file)
                self.unsaved_rows = None
            save_errors(calibration, self.run.dir)

            for name, checkpoint in pending.items():
                write_serialized_checkpoint(checkpoint, self.run.checkpoint(name))
                self.unsaved_checkpoints.discard(name)

        return write_checkpoints

    def get_best_metrics(self) -> Metrics:
        metrics = self.history.get_metrics(self.best_checkpoint["epoch"]) if self.best_checkpoint else {}
        return {name: value for name, value in metrics.items() if name != "lr"}

    def write_result(self, status: str, test_metrics: Metrics | None = None, error: str | None = None) -> None:
        result = {
            "format": FORMAT_VERSION,
            "status": status,
            "overrides": self.run.overrides,
            "monitor": self.trial.monitor,
            "best_epoch": self.best_checkpoint["epoch"] if self.best_checkpoint else None,
            "metrics": self.get_best_metrics() | (test_metrics or {}),
            "error": error,
            "epochs": self.history.epoch_count,
            "steps": self.last_checkpoint["global_step"] if self.last_checkpoint else 0,
            "seconds": round(self.previous_seconds + time.monotonic() - self.start_time, 3),
        }
        self.run.write_result(result | self.metadata | {"history": self.history.entries})


def load_resume_checkpoints(run: Run) -> tuple[Checkpoint | None, Checkpoint | None]:
    """Return the best and the latest checkpoint, or (None, None) to restart if the best epoch's is lost."""
    checkpoints = {}
    for name in ("best", "last"):
        if run.checkpoint(name).exists():
            with suppress(RunError):  # a corrupt file counts as missing
                checkpoints[name] = read_checkpoint(run.checkpoint(name))

    # best.ckpt is written first, so after a kill it can be newer than last.ckpt.
    latest = max(reversed(checkpoints.values()), key=lambda checkpoint: checkpoint["epoch"], default=None)
    if latest is None or latest["mlplab"]["best_epoch"] is None:
        return checkpoints.get("best"), latest

    for checkpoint in checkpoints.values():
        if checkpoint["epoch"] == latest["mlplab"]["best_epoch"]:
            return checkpoint, latest
    return None, None


def remove_secrets(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """Return a copy without the hyperparameters from environment variables. Loading resolves them again."""
    checkpoint = checkpoint.copy()
    if has_secret(config["data"]):
        checkpoint.pop("datamodule_hyper_parameters", None)

    hparams = checkpoint.get("hyper_parameters", {})
    if secret_names := [name for name in hparams if has_secret(config["model"].get(name))]:
        checkpoint["hyper_parameters"] = {name: value for name, value in hparams.items() if name not in secret_names}
        checkpoint["unsaved_hyper_parameters"] = [*checkpoint.get("unsaved_hyper_parameters", []), *secret_names]
    return checkpoint


class RunMetadata:
    """Collects the fields of result.json that are known before training, caching those that trials have in common."""

    def __init__(self) -> None:
        self.git_commit = get_git_commit()
        self.baseline_cache: dict[tuple[Any, ...], Metrics] = {}

    def collect(self, trial: Trial, device: torch.device, engine: str) -> dict[str, Any]:
        return {
            "engine": engine,
            "parameters": count_parameters(trial.module),
            **self.collect_task_fields(trial),
            "data": getattr(trial.data, "fingerprint", None),
            "targets": getattr(trial.data, "targets_fingerprint", None),
            "val_rows": getattr(trial.data, "val_fingerprint", None),
            "threads": trial.config["threads"],
            "precision": trial.config["trainer"].get("precision"),
            "tf32": trial.config["tf32"],
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "versions": get_package_versions(),
            "git_commit": self.git_commit,
        }

    def collect_task_fields(self, trial: Trial) -> dict[str, Any]:
        module, data, schema = trial.module, trial.data, trial.schema
        if schema is None:
            return {"baseline": {}, "baseline_guess": None, "positive": None}

        task = module.task if isinstance(module, MLPModule) else create_task(schema, monitor=trial.monitor)
        key = getattr(data, "fingerprint", None), type(task), *task.metric_names, repr(schema["targets"])
        if key not in self.baseline_cache:
            self.baseline_cache[key] = compute_baseline(task, data) if isinstance(data, TensorDataModule) else {}
        return {"baseline": self.baseline_cache[key], "baseline_guess": task.guess, "positive": task.positive}


@torch.no_grad()
def compute_baseline(task: Task, data: TensorDataModule) -> Metrics:
    """Return the validation metrics of the constant prediction `task.baseline`."""
    cpu = torch.device("cpu")
    task = copy.deepcopy(task).cpu()
    tensors = DeviceTensors(data.examples, cpu)  # neither shuffled nor augmented

    prediction = task.baseline(batch[1] for batch in BatchLoader(tensors, "train", cpu))
    if prediction.shape != task.predict(torch.zeros(1, task.outputs)).shape[1:]:  # a custom `predict`
        return {}

    accumulator = PredictionAccumulator()
    for inputs, *targets_and_weights in BatchLoader(tensors, "val", cpu):
        accumulator.add("val", task, prediction.expand(len(inputs), *prediction.shape), *targets_and_weights)
    return {f"val/{name}": float(value) for name, value in accumulator.compute_metrics().items()}
