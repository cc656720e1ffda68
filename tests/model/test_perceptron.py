import numpy as np
import pytest
import torch

import mlplab
from mlplab import DigitsDataModule, ToyDataModule
from mlplab.errors import ConfigError
from mlplab.model.perceptron import Perceptron
from mlplab.runs.checkpoints import read_checkpoint

SMALL_OVERRIDES = "data.samples=200", "figures=false"


@pytest.mark.parametrize("engine", ["packed", "lightning"])
def test_training_matches_rosenblatts_rule(engine):
    settings = "data=moons", "data.standardize=false", "trainer.max_epochs=2", "optimizer.lr=0.5"
    run = mlplab.train("experiment=perceptron", f"engine={engine}", *settings, *SMALL_OVERRIDES)

    data = ToyDataModule("moons", 200, run.config["data"]["noise"], batch_size=1)
    data.seed = 0
    examples = data.train_dataloader()
    weights, bias, error_count = np.zeros(2, np.float32), 0.0, 0
    for _ in range(2):
        for inputs, target in examples:
            error = int(target) - int(weights @ inputs[0].numpy() + bias > 0)
            weights, bias, error_count = (
                weights + 0.5 * error * inputs[0].numpy(),
                bias + 0.5 * error,
                error_count + abs(error),
            )

    learned = read_checkpoint(run.checkpoint("last"))["state_dict"]
    assert error_count > 10
    assert (learned["net.0.weight"][0].tolist(), learned["net.0.bias"].item()) == (weights.tolist(), bias)


@pytest.mark.parametrize("seed", range(3))
def test_perceptron_separates_blobs_but_not_xor(seed):
    seeds = f"seed={seed}", f"data.split_seed={seed}"
    blobs = mlplab.train("experiment=perceptron", *seeds, *SMALL_OVERRIDES)
    assert blobs.metrics["val/acc"] == blobs.metrics["test/acc"] == 1
    xor = mlplab.train("experiment=perceptron", "data=xor", *seeds, *SMALL_OVERRIDES)
    assert max(xor.history[["train/acc", "val/acc"]].max(axis=None), xor.metrics["test/acc"]) <= 0.75


def test_hidden_layer_solves_xor():
    run = mlplab.train("experiment=xor", "figures=false")
    model = mlplab.load(run)
    assert run.metrics["test/acc"] == 1
    assert model.module.net[-1].out_features == 1
    assert model.predict([[0, 0], [0, 1], [1, 0], [1, 1]]).prediction.tolist() == ["0", "1", "1", "0"]


def test_multiclass_update_changes_only_target_and_predicted_class():
    module = Perceptron(DigitsDataModule(standardize=False).schema)
    image = torch.rand(1, 1, 8, 8)
    module.loss(module(image), torch.tensor([7])).backward()
    module.configure_optimizers().step()
    expected = torch.zeros(10, 64)
    expected[7], expected[0] = image.flatten(), -image.flatten()  # zero weights predict the first class
    assert torch.equal(module.net[0].weight, expected)


def test_regression_data_raises():
    with pytest.raises(ConfigError, match="linear regression"):
        Perceptron(ToyDataModule(task="regression").schema)


def test_step_activation_in_hidden_layer_raises():
    with pytest.raises(ConfigError, match="gradient is zero"):
        mlplab.train("experiment=xor", "model.activation=step")


@pytest.mark.slow
def test_gradient_descent_experiment_compares_three_batch_sizes():
    table = mlplab.sweep("experiment=gradient_descent", "seed=0", "trainer.max_epochs=1", *SMALL_OVERRIDES)
    steps = [run.result["steps"] for run in mlplab.runs.run.find_runs(table.attrs["dir"])]
    assert steps == [140, 5, 1]
