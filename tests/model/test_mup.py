from functools import partial

import pytest
import torch
from helpers import assert_same_training, train
from torch import nn
from torch.optim import SGD, AdamW

import mlplab
from mlplab.errors import ConfigError
from mlplab.model.muon import Muon

OPTIMIZERS = {
    "adamw": partial(AdamW, lr=3e-3),
    "sgd": partial(SGD, lr=0.05),
    "muon": partial(Muon, lr=0.01, adam_lr=3e-3),
}


@pytest.fixture(scope="module")
def digits():
    data = mlplab.DigitsDataModule()
    data.setup("fit")
    return data.schema, *next(iter(data.train_dataloader()))


def measure_output_change(digits, width, **settings):
    """Return the standard deviation of the change in each linear layer's outputs after three steps."""
    schema, inputs, targets = digits
    torch.manual_seed(0)
    module = mlplab.MLPModule(schema, [width] * 2, base_width=64, **settings)
    optimizer, outputs = module.configure_optimizers(), []
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    for layer in layers:
        layer.register_forward_hook(lambda _, __, output: outputs.append(output.detach()))
    for _ in range(3):
        optimizer.zero_grad()
        module.loss(module(inputs), targets).backward()
        optimizer.step()
    module(inputs)
    return torch.stack([(last - first).std() for first, last in zip(outputs, outputs[-len(layers) :])])


def measure_width_sensitivity(digits, **settings):
    """Return the largest ratio between a layer's output changes at widths 128 and 768."""
    return (
        (measure_output_change(digits, 768, **settings) / measure_output_change(digits, 128, **settings))
        .log()
        .abs()
        .max()
        .exp()
    )


@pytest.mark.parametrize(
    "optimizer, settings",
    [
        *((name, {}) for name in OPTIMIZERS),
        ("sgd", {"residual": True}),
        ("sgd", {"init": "glorot"}),
        ("adamw", {"residual": True, "init": "orthogonal"}),
    ],
)
def test_coordinate_check_passes_only_with_mup(digits, optimizer, settings):
    settings = settings | {"optimizer": OPTIMIZERS[optimizer]}
    assert measure_width_sensitivity(digits, parametrization="mup", **settings) < 1.4
    assert measure_width_sensitivity(digits, **settings) > 2


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon"])
def test_mup_equals_standard_parametrization_at_base_width(optimizer):
    settings = f"optimizer={optimizer}", "model.hidden=[16,16]", "trainer.max_epochs=1"
    assert_same_training(train(*settings, "model.parametrization=mup", "model.base_width=16"), train(*settings))


def test_scheduler_max_lr_keeps_the_group_ratios(digits):
    scheduler = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.1, "total_steps": 10}
    module = mlplab.MLPModule(digits[0], [32, 32], parametrization="mup", base_width=8, scheduler=scheduler)
    assert [group["max_lr"] for group in module.configure_optimizers()["optimizer"].param_groups] == [0.1, 0.025]


def test_mup_requires_the_optimizer_class(digits):
    with pytest.raises(ConfigError, match="optimizer class"):
        mlplab.MLPModule(
            digits[0], parametrization="mup", optimizer=lambda weights: SGD(weights)
        ).configure_optimizers()


def test_init_from_with_another_base_width_discards_mismatched_optimizer_state():
    overrides = "data=moons", "model.hidden=[32,16]", "model.parametrization=mup"
    source = train(*overrides, "model.base_width=16")
    run = train(*overrides, f"init_from={source.dir}", "model.base_width=32")
    moments = torch.load(run.checkpoint("last"))["optimizer_states"][0]["state"]
    assert run.status == "finished" and moments[5]["exp_avg"].shape == (1, 16)
