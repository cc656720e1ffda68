"""Model settings, checked against independent NumPy calculations."""

import numpy as np
import pytest
import torch
from helpers import load_raw_checkpoint, train
from lightning import Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import mlplab
from mlplab import MLP, Examples, MLPModule, TensorDataModule

X = np.random.default_rng(0).normal(size=(60, 3))
ONE_STEP = "model.hidden=[]", "model.init=zeros", "optimizer=sgd", "optimizer.lr=1", "optimizer.momentum=0"


class ImbalancedData(TensorDataModule):
    def __init__(self, classes):
        super().__init__(batch_size=None, standardize=False)
        self.labels = np.minimum(np.arange(60) // 8, classes - 1)

    def load(self):
        return Examples(X, self.labels, rows=dict.fromkeys(("train", "val"), np.arange(60)))


def compute_gradient(labels, smoothing=0.0, class_weights=None):
    """Return the cross-entropy gradient at zero weights. The last column is the bias gradient."""
    classes = labels.max() + 1
    errors = 1 / classes - (np.eye(classes)[labels] * (1 - smoothing) + smoothing / classes)
    errors *= 1 if class_weights is None else np.asarray(class_weights)[labels, None]
    gradient = errors.T @ np.c_[X, np.ones(60)] / 60
    return gradient[1:] if classes == 2 else gradient


def get_sgd_update(weights):
    return -np.c_[weights["net.0.weight"], weights["net.0.bias"]]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("setting", ["smoothing", "balanced", "explicit", "norm", "value"])
def test_first_step_matches_the_analytic_gradient(setting, classes):
    data = ImbalancedData(classes)
    labels, default_gradient, explicit = data.labels, compute_gradient(data.labels), [5, 1, 2][:classes]
    overrides, expected = {
        "smoothing": (["model.label_smoothing=0.3"], compute_gradient(labels, 0.3)),
        "balanced": (["model.class_weights=balanced"], compute_gradient(labels, 0, 60 / classes / np.bincount(labels))),
        "explicit": ([f"model.class_weights={explicit}"], compute_gradient(labels, 0, explicit)),
        "norm": (["trainer.gradient_clip_val=0.02"], 0.02 * default_gradient / np.linalg.norm(default_gradient)),
        "value": (
            ["trainer.gradient_clip_val=0.02", "+trainer.gradient_clip_algorithm=value"],
            default_gradient.clip(-0.02, 0.02),
        ),
    }[setting]
    run = train(*ONE_STEP, "trainer.max_epochs=1", *overrides, data=data)
    assert not np.allclose(expected, default_gradient, atol=1e-3)
    assert np.allclose(get_sgd_update(load_raw_checkpoint(run)["state_dict"]), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fused", [True, False])
def test_gradients_are_unscaled_before_clipping(fused):
    data = ImbalancedData(3)
    optimizer = {"_target_": "torch.optim.SGD", "lr": 1.0, "fused": fused}
    module = MLPModule(data.schema, [], init="zeros", optimizer=optimizer)
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
    trainer_options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=0.02, plugins=[precision], **trainer_options).fit(
        module, data
    )
    default_gradient = compute_gradient(data.labels)
    assert np.allclose(
        get_sgd_update(module.state_dict()), 0.02 * default_gradient / np.linalg.norm(default_gradient), atol=1e-4
    )


@pytest.mark.parametrize(
    ("init", "variance"),
    [("default", 1 / 1200), ("he", 2 / 400), ("glorot", 2 / 500), ("lecun", 1 / 400), ("orthogonal", 1 / 400)],
)
def test_init_has_the_expected_variance(init, variance):
    torch.manual_seed(0)
    layer = MLP(400, 1, [100], init=init)[0].requires_grad_(False)
    assert layer.weight.var().item() == pytest.approx(variance, rel=0.03)
    assert layer.bias.any() == (init == "default")
    assert torch.allclose(layer.weight @ layer.weight.T, torch.eye(100), atol=1e-4) == (init == "orthogonal")


def test_each_layer_instantiates_custom_activation_and_norm():
    run = train("model.hidden=[8,4]", "model.norm=torch.nn.RMSNorm", "model.activation={_target_:torch.nn.PReLU}")
    net = mlplab.load(run).module.net
    assert [type(layer) for layer in net[:6]] == [nn.Linear, nn.RMSNorm, nn.PReLU] * 2
    assert net[2].weight != net[5].weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_rate_and_scaling_apply_only_in_training(dtype):
    torch.manual_seed(0)
    layer, ones = MLP(1, 1, [1], dropout=0.2)[2], torch.ones(100_000, dtype=dtype)
    dropped = layer(ones)
    assert dropped.dtype == dtype and dropped.unique().tolist() == [0, 1.25]
    assert (dropped == 0).float().mean() == pytest.approx(0.2, abs=0.005)
    assert torch.equal(layer.eval()(ones), ones)


def test_mlp_with_dropout_is_fx_traceable():
    net = MLP(3, 2, [8], dropout=0.5)
    assert torch.fx.symbolic_trace(net)(torch.ones(4, 3)).shape == (4, 2)


def test_input_noise_equals_a_ridge_penalty():
    inputs = np.random.default_rng(0).normal(size=(2000, 2))
    targets = inputs @ [0.8, -0.6]

    class LinearData(TensorDataModule):
        def load(self):
            return Examples(inputs, targets, rows=dict.fromkeys(("train", "val"), np.arange(2000)))

    steps = "optimizer.lr=0.1", "scheduler=linear", "trainer.max_epochs=60", "score_at=last", "callbacks=none"
    linear = "model.hidden=[]", "optimizer=sgd", "optimizer.momentum=0", "model.input_noise=0.5"
    model = mlplab.load(train(*linear, *steps, data=LinearData(batch_size=None)).dir)
    at_zero, *at_unit_vectors = model.predict_array(np.array([[0.0, 0], [1, 0], [0, 1]]))
    assert np.subtract(at_unit_vectors, at_zero) == pytest.approx(np.array([0.8, -0.6]) / (1 + 0.5**2), abs=0.015)
    assert np.array_equal(model.predict_array(inputs), model.predict_array(inputs))


def test_subclass_input_noise_argument_does_not_enable_the_option():
    class NoisyModule(MLPModule):
        def __init__(self, schema, input_noise=0.5, **settings):
            super().__init__(schema, **settings)
            self.input_noise = input_noise

    module = mlplab.load(train("trainer.max_epochs=1", module=NoisyModule).dir, module=NoisyModule).module.train()
    images = torch.rand(4, 1, 8, 8)
    assert module.input_noise == 0.5 and torch.equal(module(images), module(images))
