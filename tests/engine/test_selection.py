"""The choice of the monitored metric and of the best epoch, divergence and pruning."""

import math
from types import SimpleNamespace

import pytest
from helpers import read_scalars, train

import mlplab
from mlplab.engine.selection import History, choose_monitor, find_validation_loss
from mlplab.errors import ConfigError


def test_score_at_last_saves_and_tests_the_last_epoch():
    settings = "optimizer.lr=0.3", "trainer.max_epochs=7"
    best, last = train(*settings), train(*settings, "score_at=last")
    assert best.result["best_epoch"] < 6 == last.result["best_epoch"]
    assert last.score == best.history["val/acc"][6] < best.score
    assert mlplab.load(last).evaluate()["test/loss"] == pytest.approx(last.metrics["test/loss"])


def test_score_at_loss_selects_the_lowest_loss_and_reports_the_monitor():
    class LowestLossAtEpochTwo(mlplab.MLPModule):
        def loss(self, outputs, targets):
            return super().loss(outputs, targets) + abs(self.current_epoch - 2)

    run = train("trainer.max_epochs=8", "score_at=loss", module=LowestLossAtEpochTwo)
    assert run.result["best_epoch"] == run.history["val/loss"].idxmin() == 2 != run.history["val/acc"].idxmax()
    assert read_scalars(run, "best/val/acc")[-1][1] == run.score == run.history["val/acc"][run.result["best_epoch"]]


def test_saturated_monitor_selects_the_epoch_with_the_lowest_loss():
    run = train("data=blobs", "data.noise=0.01", "monitor=val/auroc", "optimizer.lr=0.01", "trainer.max_epochs=6")
    assert (run.history["val/auroc"] == run.score).sum() > 1
    assert run.result["best_epoch"] == run.history["val/loss"].idxmin() == 5


def test_unlogged_monitor_raises_with_a_suggestion():
    with pytest.raises(ConfigError, match="Did you mean 'val/acc'"):
        train("monitor=val/accuracy")


@pytest.mark.parametrize(
    ("names", "monitor"),
    [
        (["val_loss", "val_kl_loss", "val_mae"], "val_loss"),
        (["val_loss", "val_acc"], "val_acc"),
        (["Loss/validation", "grad_norm"], "Loss/validation"),
        (["val_f1"], "val_f1"),
    ],
)
def test_choose_monitor_prefers_standard_metrics(names, monitor):
    assert choose_monitor(names) == monitor


def test_choose_monitor_rejects_ambiguous_names():
    with pytest.raises(ConfigError, match="Set monitor to one of: val_f1, val_mae"):
        choose_monitor(["val_mae", "val_f1"])
    with pytest.raises(ConfigError, match="val_unknown"):
        choose_monitor(["val_unknown"])


def test_find_validation_loss_ignores_name_formatting():
    assert find_validation_loss({"loss": 1, "train_loss": 2, "val_kl_loss": 3, "loss/val": 4}) == 4


def create_history(pruning_thresholds=()):
    trial = SimpleNamespace(monitor="val/acc", config={"score_at": "best", "monitor": None})
    return History(trial, pruning_thresholds)


@pytest.mark.parametrize(("is_last_epoch", "expected_outcome"), [(False, "pruned"), (True, None)])
def test_pruning_compares_the_best_value_and_skips_the_last_epoch(is_last_epoch, expected_outcome):
    history = create_history([None, 0.5, 0.7])
    history.append({"val/acc": 0.6}, epoch=0)
    history.append({"val/acc": 0.4}, epoch=1)
    assert history.outcome is None

    history.append({"val/acc": 0.65}, epoch=2, is_last_epoch=is_last_epoch)
    assert (history.outcome, history.best_epoch) == (expected_outcome, 2)


def test_diverged_epoch_is_never_selected():
    history = create_history()
    history.append({"val/acc": 0.5, "val/loss": 1.0}, epoch=0)
    history.append({"val/acc": 0.9, "val/loss": math.nan}, epoch=1)
    assert (history.outcome, history.best_epoch, history.epoch_count) == ("diverged", 0, 2)
