"""Model selection within a trial: the monitored metric, the best epoch, divergence and pruning."""

import math
import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from operator import itemgetter

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from mlplab.errors import ConfigError, suggest_choice
from mlplab.schema import MAXIMIZED_METRICS, MINIMIZED_METRICS, get_metric_sign, infer_monitor_mode
from mlplab.training import Metrics, Trial

PREFERRED_MONITORS = "acc", "accuracy", "rmse", "loss"  # highest priority first


class History:
    """The metrics of each validated epoch, and the decisions that follow from them."""

    def __init__(self, trial: Trial, pruning_thresholds: Sequence[float | None] = ()) -> None:
        self.trial = trial
        self.pruning_thresholds = pruning_thresholds  # one per validation
        self.entries: list[Metrics] = []  # one per validation: its metrics and its "epoch"
        self.best_epoch: int | None = None
        self.outcome: str | None = None  # "finished", "diverged" or "pruned"; None while training

    @property
    def epoch_count(self) -> int:
        """The number of trained epochs at the last validation."""
        return int(self.entries[-1]["epoch"]) + 1 if self.entries else 0

    @property
    def best_value(self) -> float | None:
        return None if self.best_epoch is None else self.get_metrics(self.best_epoch)[self.trial.monitor]

    def get_metrics(self, epoch: int) -> Metrics:
        entry = self.entries[bisect_left(self.entries, epoch, key=itemgetter("epoch"))]
        return {name: value for name, value in entry.items() if name != "epoch"}

    def append(self, metrics: Metrics, epoch: int, is_last_epoch: bool = False) -> None:
        """Add a validated epoch, update `best_epoch`, and set `outcome` if the trial has diverged or is pruned."""
        monitor = self.trial.monitor
        self.entries.append(metrics | {"epoch": epoch})

        if not all(math.isfinite(value) for name, value in metrics.items() if "loss" in name or name == monitor):
            self.outcome = "diverged"
        elif monitor in metrics:
            if self.is_new_best(metrics):
                self.best_epoch = epoch
            if not is_last_epoch and self.should_prune():
                self.outcome = "pruned"

    def is_new_best(self, metrics: Metrics) -> bool:
        if self.best_epoch is None or self.trial.config["score_at"] == "last":
            return True
        return self.get_sort_key(metrics) > self.get_sort_key(self.get_metrics(self.best_epoch))

    def get_sort_key(self, metrics: Metrics) -> tuple[float, float]:
        """Return a key that is higher for better `metrics`: the monitor and the loss, one breaking the other's ties."""
        monitor_key = get_metric_sign(self.trial.monitor) * metrics[self.trial.monitor]
        loss_key = -(find_validation_loss(metrics) or 0)

        if self.trial.config["score_at"] == "loss" and not self.trial.config["monitor"]:
            return loss_key, monitor_key
        return monitor_key, loss_key

    def should_prune(self) -> bool:
        index = len(self.entries) - 1
        threshold = self.pruning_thresholds[index] if index < len(self.pruning_thresholds) else None
        if threshold is None or self.best_value is None:
            return False

        sign = get_metric_sign(self.trial.monitor)
        return sign * self.best_value < sign * threshold


def resolve_monitor(trial: Trial, logged_names: Collection[str]) -> None:
    """Switch to one of the validation metrics in `logged_names` if the module does not log the default monitor."""
    if logged_names and not trial.config["monitor"] and trial.monitor not in logged_names:
        monitor = choose_monitor(logged_names)
        for callback in trial.callbacks:
            if isinstance(callback, EarlyStopping | ModelCheckpoint) and callback.monitor == trial.monitor:
                set_callback_monitor(callback, monitor)

        trial.monitor = monitor
        if len(logged_names) > 1:
            trial.end_messages.append(f"The best epoch was selected by {monitor}. Set monitor=NAME to change this.")

    if normalize_metric_name(trial.monitor).rpartition(" ")[2] not in MINIMIZED_METRICS | MAXIMIZED_METRICS:
        message = f"Inferred mode={infer_monitor_mode(trial.monitor)} from the name of monitor={trial.monitor}."
        if message not in trial.end_messages:
            trial.end_messages.append(message)


def choose_monitor(logged_names: Collection[str]) -> str:
    original_names = {normalize_metric_name(name): name for name in logged_names}
    for name in PREFERRED_MONITORS:
        if name in original_names:
            return original_names[name]

    if len(logged_names) > 1:
        choices = ", ".join(sorted(logged_names))
        raise ConfigError(f"Cannot infer which metric selects the best epoch. Set monitor to one of: {choices}.")

    (monitor,) = logged_names
    infer_monitor_mode(monitor)  # raises ConfigError if the name implies no optimization direction
    return monitor


def validate_monitor(monitor: str, metrics: Metrics) -> None:
    if monitor not in metrics:
        raise ConfigError(f"The module does not log monitor={monitor!r}. {suggest_choice(monitor, metrics)}")


def set_callback_monitor(callback: EarlyStopping | ModelCheckpoint, monitor: str) -> None:
    """Change `monitor` and `mode` of a callback that has not received a metric yet."""
    if callback.mode != infer_monitor_mode(monitor):
        if isinstance(callback, EarlyStopping):
            callback.min_delta = -callback.min_delta
            callback.best_score = -callback.best_score
        else:
            callback.kth_value = -callback.kth_value

    callback.monitor = monitor
    callback.mode = infer_monitor_mode(monitor)


def normalize_metric_name(name: str) -> str:
    """Remove the split, case and punctuation: val/loss, val_loss and Loss/validation all become "loss"."""
    words = re.findall("[a-z0-9]+", name.lower())
    return " ".join(word for word in words if word not in ("val", "valid", "validation"))


def find_validation_loss(metrics: Metrics) -> float | None:
    for name, value in metrics.items():
        if "val" in name.lower() and normalize_metric_name(name) == "loss":
            return value
    return None
