import pytest

from mlplab.schema import infer_monitor_mode


@pytest.mark.parametrize("name", ["val_brier_score", "val/mse_score", "val_perplexity", "val/loss_dice", "val_f1_loss"])
def test_error_metrics_are_minimized(name):
    assert infer_monitor_mode(name) == "min"


@pytest.mark.parametrize("name", ["val/my_score", "val_f1_score", "val/neg_mse_score", "val_dice", "val/error/r2"])
def test_score_metrics_are_maximized(name):
    assert infer_monitor_mode(name) == "max"
