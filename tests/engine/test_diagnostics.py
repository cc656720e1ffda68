"""Per-layer statistics in TensorBoard."""

import pytest
from helpers import BOTH_ENGINES, assert_same_training, load_raw_checkpoint, read_scalars, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mlplab


@BOTH_ENGINES
def test_diagnostics_are_correct_and_do_not_affect_training(engine):
    settings = engine, "model.hidden=[16,12]", "model.norm=batch", "model.dropout=0.2", "augment=affine"
    run = train(*settings, "diagnostics=true")
    assert_same_training(run, reference_run := train(*settings))
    previous_weight = load_raw_checkpoint(train(*settings, "trainer.max_epochs=2"))["state_dict"]["net.0.weight"]
    weight = load_raw_checkpoint(run)["state_dict"]["net.0.weight"]
    assert read_scalars(run, "diagnostics_weight_norm/net.0")[-1] == (2, pytest.approx(weight.norm().item()))
    assert read_scalars(run, "diagnostics_update_norm/net.0")[-1][1] == pytest.approx(
        (weight - previous_weight).norm().item()
    )
    assert all(value > 0 for _, value in read_scalars(run, "diagnostics_gradient_norm/net.8"))
    assert "diagnostics_activations/net.4" in EventAccumulator(str(run.dir)).Reload().Tags()["histograms"]
    assert "diagnostics" not in str(EventAccumulator(str(reference_run.dir)).Reload().Tags())


def test_dead_unit_fraction():
    class FourDeadUnitsModule(mlplab.MLPModule):
        def build_net(self, inputs, outputs):
            net = super().build_net(inputs, outputs)
            net[0].bias.data[:4] = -1000
            return net

    assert (
        read_scalars(train("diagnostics=true", module=FourDeadUnitsModule), "diagnostics_dead_units/net.0")[-1][1]
        == 4 / 16
    )
