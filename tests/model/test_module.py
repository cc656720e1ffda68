from dataclasses import asdict

import pytest
import torch
from helpers import train
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn

from mlplab import MLP, Examples, MLPModule, TensorDataModule
from mlplab.model.optimizers import CosineDecay, LinearDecay
from mlplab.model.options import ACTIVATIONS, INITS, ModelOptions


class ArrayData(TensorDataModule):
    """Uses the same rows for all three splits."""

    def __init__(self, inputs, targets, **options):
        super().__init__(**options)
        self.arrays = inputs, targets

    def load(self):
        return Examples(
            *self.arrays, rows=dict.fromkeys(("train", "val", "test"), torch.arange(len(self.arrays[1])).numpy())
        )


@given(
    st.lists(st.integers(1, 9), max_size=4),
    st.sampled_from(list(ACTIVATIONS)),
    st.sampled_from([None, "batch", "layer"]),
    st.sampled_from(INITS),
)
def test_mlp_has_the_specified_widths(hidden, activation, norm, init):
    net = MLP(5, 3, hidden, activation, 0.1, norm, init)
    assert [layer.out_features for layer in net if isinstance(layer, nn.Linear)] == [*hidden, 3]
    assert net(torch.ones(4, 5)).shape == (4, 3)


def test_activation_can_differ_per_layer():
    net = MLP(2, 1, [3, 3], ["tanh", "silu"])
    assert [type(layer) for layer in net[:4]] == [nn.Linear, nn.Tanh, nn.Linear, nn.SiLU]


def test_twenty_samples_are_overfitted():
    data = ArrayData(torch.randn(20, 8, generator=torch.Generator().manual_seed(0)), torch.arange(20) % 10)
    run = train("model.hidden=[64]", "optimizer.lr=0.05", "trainer.max_epochs=40", data=data)
    assert run.history["train/loss"].iloc[-1] < 0.05
    module = MLPModule.load_from_checkpoint(run.checkpoint(), map_location="cpu", weights_only=True)
    torch.testing.assert_close(module.predict_step(data.arrays).sum(1), torch.ones(20))


def test_accuracy_is_averaged_over_rows():
    run = train("optimizer.lr=0.5", data=ArrayData(torch.zeros(100, 2), torch.tensor([0] * 90 + [1] * 5 + [2] * 5)))
    assert run.metrics["val/acc"] == pytest.approx(0.9) == run.result["baseline"]["val/acc"]


@pytest.mark.parametrize("engine", ["packed", "lightning"])
@pytest.mark.parametrize("rows, batch", [(50, 1024), (65, 64)])
def test_partial_batches_train_and_all_rows_are_evaluated(rows, batch, engine):
    data = ArrayData(torch.randn(rows, 4), torch.arange(rows) % 3)
    run = train(f"data.batch_size={batch}", "model.norm=batch", f"engine={engine}", data=data)
    module = MLPModule.load_from_checkpoint(run.checkpoint(), map_location="cpu").eval()
    assert run.metrics["test/loss"] == pytest.approx(
        module.loss(module(data.arrays[0]), data.arrays[1]).item(), rel=1e-3
    )


@given(st.integers(0, 1000), st.sampled_from(["binary", "multiclass", "regression"]))
def test_metrics_match_scikit_learn(seed, kind):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(40, 3, generator=generator)
    targets = {"binary": torch.arange(40) % 2, "multiclass": torch.arange(40) % 3}.get(
        kind, 1e9 + inputs[:, 0].double()
    )
    task = MLPModule(ArrayData(inputs, targets).schema).task
    predictions = task.predict(torch.randn(40, task.outputs, generator=generator))
    if kind == "regression":
        functions = {
            "rmse": metrics.root_mean_squared_error,
            "mae": metrics.mean_absolute_error,
            "r2": metrics.r2_score,
        }
        expected = {name: function(targets, predictions) for name, function in functions.items()}
    else:
        binary = kind == "binary"
        expected = {
            "acc": metrics.accuracy_score(targets, predictions.argmax(1)),
            "f1": metrics.f1_score(targets, predictions.argmax(1), average="binary" if binary else "macro"),
            "auroc": metrics.roc_auc_score(targets, predictions[:, 1] if binary else predictions, multi_class="ovr"),
        }
    for name, value in expected.items():
        assert task.metrics[name](predictions, targets, torch.ones(40)).item() == pytest.approx(value, abs=1e-4)


@given(st.sampled_from([LinearDecay, CosineDecay]), st.integers(1, 30), st.integers(0, 5))
def test_schedule_warms_up_then_decays_and_stays_positive(scheduler_class, decay, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    schedule, learning_rates = scheduler_class(optimizer, warmup + decay, warmup), []
    for _ in range(warmup + decay):
        learning_rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert learning_rates[warmup] == 1 and min(learning_rates) > 0
    assert learning_rates == sorted(learning_rates[:warmup]) + sorted(learning_rates[warmup:], reverse=True)


def test_hparams_contain_every_option():
    schema = ArrayData(torch.randn(20, 3), torch.arange(20) % 2).schema
    hparams = MLPModule(schema, [4], ema=0.9).hparams
    assert asdict(ModelOptions(ema=0.9)).items() <= hparams.items()
    assert hparams.hidden == [4]

    with pytest.raises(TypeError, match="label_smooth"):
        MLPModule(schema, label_smooth=0.1)
