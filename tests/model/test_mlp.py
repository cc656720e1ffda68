from pathlib import Path

import pytest
import torch
from helpers import assert_same_training, expect_interrupt_at, load_raw_checkpoint, read_scalars, train
from torch import nn

import mlplab
from mlplab.model.mlp import ResidualBlock, ResidualMLP
from mlplab.reports.run_figures import trace_layers
from mlplab.runs.run import Run


def test_residual_blocks_add_to_a_stream_of_the_first_width():
    net, inputs = ResidualMLP(5, 3, [8, 20], ["tanh", "relu"]), torch.randn(4, 5)
    stem, *blocks, last_norm, head = net
    stream = stem(inputs)
    for (norm, first_linear, activation, second_linear), width in zip(blocks, [8, 20], strict=True):
        assert isinstance(norm, nn.LayerNorm) and first_linear.weight.shape == (width, 8)
        stream = stream + second_linear(activation(first_linear(norm(stream))))
    assert torch.equal(net(inputs), head(last_norm(stream)))


def test_residual_mlp_without_norm_or_hidden_layers():
    layer_types = {type(layer) for layer in ResidualMLP(5, 3, [8], norm="none").modules()}
    assert layer_types == {ResidualMLP, ResidualBlock, nn.Linear, nn.ReLU}
    assert [type(layer) for layer in ResidualMLP(5, 3, [])] == [nn.Linear]


def test_deep_network_trains_only_with_residual_blocks():
    deep = f"model.hidden={[16] * 16}", "trainer.max_epochs=2", "optimizer.lr=3e-3"
    assert train(*deep).metrics["val/acc"] < 0.3 < 0.7 < train(*deep, "model.residual=true").metrics["val/acc"]


def test_network_diagram_records_skip_connections():
    _, layers = trace_layers(ResidualMLP(5, 3, [8, 20]), torch.randn(2, 5))
    assert [layer.skip_length for layer in layers] == [0, 0, 2, 0, 2, 0]


def test_residual_mlp_matches_between_engines_and_logs_block_diagnostics():
    settings = "model.residual=true", "model.parametrization=mup", "optimizer=muon", "diagnostics=true"
    packed, lightning = train(*settings, "engine=packed"), train(*settings, "engine=lightning")
    assert_same_training(packed, lightning)
    assert len(read_scalars(packed, "diagnostics_dead_units/net.1.1")) == 3


@pytest.mark.parametrize("engine", ["packed", "lightning"])
def test_residual_mlp_resumes_exactly_with_muon_and_mup(engine):
    settings = "model.residual=true", "model.parametrization=mup", "optimizer=muon", "scheduler=cosine"
    uninterrupted = train(*settings)
    with expect_interrupt_at(1):
        train(*settings, f"engine={engine}", "hydra.run.dir=run")
    assert load_raw_checkpoint(Run(Path("run")))["epoch"] == 0
    assert_same_training(mlplab.resume("run"), uninterrupted)
