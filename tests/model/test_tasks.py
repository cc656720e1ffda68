"""Multiple targets, reconstruction and row weights, from training to export."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import InterruptCallback, assert_same_training, train
from lightning import LightningDataModule
from sklearn import metrics
from torch.utils.data import TensorDataset

import mlplab
from mlplab import Examples, MLPModule, TensorDataModule, UserError
from mlplab.model.metrics import mae


class ArrayData(TensorDataModule):
    def __init__(self, *fields, positive=None, **named_fields):
        super().__init__(batch_size=32, positive=positive)
        self.fields, self.named_fields = fields, named_fields

    def load(self):
        return Examples(*self.fields, **self.named_fields)


RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(400, 4)).astype(np.float32)
WEIGHTS = RANDOM.exponential(1e6, 400) * (RANDOM.random(400) > 0.1)
IS_MISSING = RANDOM.random((400, 2)) < 0.2
NUMBERS = pd.DataFrame({"a": 1e9 + X[:, 0].astype(float), "b": 1e-4 * X[:, 1].astype(float)}).mask(IS_MISSING)
LABELS = pd.DataFrame({"a": X[:, 0] > 0, "b": X[:, 1] < 0.8}).astype(float).mask(IS_MISSING)
PAIRS = [["no", "yes"], ["fraud", "legit"]]
DATA_FACTORIES = {
    "numbers": partial(ArrayData, X, NUMBERS, weights=WEIGHTS),
    "labels": partial(ArrayData, X, LABELS, PAIRS, weights=WEIGHTS),
    "reconstruction": partial(ArrayData, 50 + 9 * X, task="reconstruction"),
    "weighted": partial(ArrayData, X, (X[:, 0] + X[:, 1] ** 3 > 1).astype(int), weights=WEIGHTS),
}
TRAIN_OVERRIDES = "optimizer.lr=0.02", "trainer.max_epochs=4", "model.dropout=0.05"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tasks")
    return {
        kind: train(*TRAIN_OVERRIDES, "engine=packed", f"hydra.run.dir={directory / kind}", data=data())
        for kind, data in DATA_FACTORIES.items()
    }


@pytest.mark.parametrize("kind", DATA_FACTORIES)
def test_interrupted_lightning_run_matches_packed_run(runs, kind):
    with pytest.raises(KeyboardInterrupt):
        train(
            *TRAIN_OVERRIDES,
            "hydra.run.dir=run",
            data=DATA_FACTORIES[kind](),
            callbacks=[InterruptCallback(2, midway=True)],
        )
    assert_same_training(mlplab.resume("run", data=DATA_FACTORIES[kind](), callbacks=[InterruptCallback()]), runs[kind])


@pytest.mark.parametrize("kind", DATA_FACTORIES)
def test_model_beats_baseline_and_evaluate_reproduces_test_metrics(runs, kind):
    run = runs[kind]
    monitor, baseline = run.result["monitor"], run.result["baseline"]
    assert run.score < baseline[monitor] / 2 if kind == "reconstruction" else run.score > baseline[monitor] + 0.05
    test_metrics = {name: value for name, value in run.metrics.items() if name.startswith("test/")}
    assert mlplab.load(run).evaluate(DATA_FACTORIES[kind]()).scores == pytest.approx(test_metrics, rel=1e-4)


def test_multiregression_metrics_use_target_units_and_skip_missing_values(runs):
    model = mlplab.load(runs["numbers"])
    table, scores = model.predict(X), model.evaluate((X, NUMBERS, WEIGHTS)).scores
    assert list(table) == ["input", "prediction_a", "prediction_b"]
    for name, actual in NUMBERS.items():
        is_present = actual.notna()
        pair = actual[is_present], table[f"prediction_{name}"][is_present]
        weighted = {"sample_weight": WEIGHTS[is_present]}
        assert scores[f"test/{name}/rmse"] == pytest.approx(metrics.root_mean_squared_error(*pair, **weighted), 1e-4)
        assert scores[f"test/{name}/mae"] == pytest.approx(metrics.mean_absolute_error(*pair, **weighted), 1e-4)
        assert scores[f"test/{name}/r2"] == pytest.approx(metrics.r2_score(*pair, **weighted), 1e-4)
        assert scores[f"test/{name}/r2"] > 0.9
    assert scores["test/r2"] == pytest.approx((scores["test/a/r2"] + scores["test/b/r2"]) / 2)


def test_multilabel_reports_class_confidence_and_metrics_per_label(runs):
    model = mlplab.load(runs["labels"])
    table, probabilities, scores = model.predict(X), model.probabilities(X), model.evaluate((X, LABELS, WEIGHTS)).scores
    assert list(table) == ["input", "prediction_a", "confidence_a", "prediction_b", "confidence_b"]
    for name, pair, positive in zip("ab", PAIRS, ["yes", "fraud"]):
        is_present = LABELS[name].notna()
        actual, predicted = (
            np.array(pair)[LABELS[name][is_present].astype(int)],
            table[f"prediction_{name}"][is_present],
        )
        weighted = {"sample_weight": WEIGHTS[is_present]}
        expected = {
            "acc": metrics.accuracy_score(actual, predicted, **weighted),
            "f1": metrics.f1_score(actual, predicted, pos_label=positive, **weighted),
            "auroc": metrics.roc_auc_score(actual == positive, probabilities[name][is_present], **weighted),
        }
        assert {metric: scores[f"test/{name}/{metric}"] for metric in expected} == pytest.approx(expected, 1e-4)
        assert np.allclose(table[f"confidence_{name}"], np.maximum(probabilities[name], 1 - probabilities[name]))


def test_reconstruction_uses_input_units_and_reports_rmse(runs):
    model, inputs = mlplab.load(runs["reconstruction"]), 50 + 9 * X
    squares = (model.predict_array(inputs) - inputs) ** 2
    assert np.allclose(model.predict(inputs).rmse, squares.mean(1) ** 0.5, atol=1e-5)
    assert model.evaluate(inputs)["test/rmse"] == pytest.approx(squares.mean() ** 0.5, 1e-4)


def test_reconstruction_target_is_the_augmented_input():
    data = mlplab.DigitsDataModule(task="reconstruction", augment=torch.nn.Dropout())
    inputs, targets = next(iter(data.train_dataloader()))
    assert inputs.max() > 1 and torch.equal(inputs, targets)


@pytest.mark.parametrize("kind", ["numbers", "labels", "reconstruction"])
@pytest.mark.slow
def test_onnx_export_matches_predictions(runs, kind):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = mlplab.load(runs[kind])
    (exported,) = onnxruntime.InferenceSession(model.export("model.onnx")).run(None, {"input": X})
    expected = model.predict_array(X)
    assert (abs(exported - expected) < 1e-3 * expected.std(0)).all()


@pytest.mark.parametrize(
    "targets", [X[:60, 0], (X[:60, 0] > 0).astype(int), np.arange(60) % 3, NUMBERS[:60], LABELS[:60], None]
)
def test_integer_weight_equals_repeating_the_row(targets):
    data = ArrayData(X[:60], targets, task="reconstruction" if targets is None else None)
    module = MLPModule(data.schema, [5])
    inputs, targets = data.batches("val").gather(torch.arange(60))
    counts = torch.arange(60) % 4
    task, outputs, repeated = module.task, module(inputs).detach(), torch.arange(60).repeat_interleave(counts)

    weights = counts / counts.float().mean()
    torch.testing.assert_close(task.loss(outputs, targets, weights), task.loss(outputs[repeated], targets[repeated]))
    task.metric_names = list(dict.fromkeys([*task.metric_names, *task.metrics]))
    predictions, targets = task.summarize_batch(task.predict(outputs), targets)
    expected = task.compute_metrics(predictions[repeated], targets[repeated], torch.ones(len(repeated)))
    torch.testing.assert_close(task.compute_metrics(predictions, targets, weights), expected)


def test_row_weights_change_the_learned_probabilities():
    targets = np.arange(400) % 2
    run = train("optimizer.lr=0.03", data=ArrayData(X * 0, targets, weights=np.where(targets, 9.0, 1.0)))
    assert mlplab.load(run).probabilities(X[:1] * 0)["1"].item() == pytest.approx(0.9, abs=0.04)
    assert run.metrics["val/acc"] == pytest.approx(0.9) == run.result["baseline"]["val/acc"]


@pytest.mark.parametrize("targets", [NUMBERS, LABELS])
def test_only_missing_targets_have_zero_gradient(targets):
    outputs = torch.randn(400, 2, requires_grad=True)
    MLPModule(ArrayData(X, targets).schema).loss(outputs, torch.tensor(targets.to_numpy())).backward()
    assert np.array_equal(outputs.grad == 0, IS_MISSING)


@pytest.mark.parametrize(
    ("classes", "specified", "positive"),
    [
        (["fraud", "legit"], None, "fraud"),
        (["No", "Yes"], None, "Yes"),
        (["true", "false"], None, "true"),
        (["0", "1"], None, "1"),
        (["fraud", "legit"], "legit", "legit"),
        (["no", "yes"], False, "no"),
    ],
)
def test_f1_positive_class_is_specified_or_affirmative_or_rarer(classes, specified, positive):
    data = ArrayData(X, (X[:, 0] > -1).astype(int), classes, positive=specified)
    task, targets = MLPModule(data.schema).task, data.examples.targets
    predictions = task.predict(torch.tensor(X[:, :1] + X[:, 1:2]))
    expected = metrics.f1_score(targets, predictions.argmax(1), pos_label=classes.index(positive))
    assert task.compute_metrics(predictions, targets, torch.ones(400))["f1"].item() == pytest.approx(expected)
    assert any(repr(positive) in note for note in data.examples.notes)


class MedianTask(mlplab.Task):
    packable = True
    metrics = {"mae": mae}  # noqa: RUF012

    def loss(self, outputs, targets):
        return F.l1_loss(outputs[:, 0], targets.float())


def test_custom_task_is_selected_by_its_class_path():
    run = train(*TRAIN_OVERRIDES, f"model.task={__name__}.MedianTask", "engine=packed", data=ArrayData(X, X[:, 0]))
    assert run.result["monitor"] == "val/mae" and run.score < run.result["baseline"]["val/mae"] / 2
    model = mlplab.load(run)
    assert model.evaluate((X, X[:, 0]))["test/mae"] == pytest.approx(abs(model.predict(X).prediction - X[:, 0]).mean())


@pytest.mark.parametrize(
    ("overrides", "data", "message"),
    [
        (["data.task=multilabel"], ArrayData(X, LABELS.assign(price=X[:, 2])), "'price' has values other"),
        ([], ArrayData(X, NUMBERS.assign(c=np.nan)), "'c' .* missing in every row"),
        ([], ArrayData(X, X[:, 0], weights=X[:, 1]), "non-negative"),
        ([], ArrayData(X), "data.task=reconstruction"),
        (["data.positive=fruad"], ArrayData(X, LABELS.a.fillna(0).astype(int), PAIRS[1]), "Did you mean 'fraud'"),
        (["data.positive=1"], ArrayData(X, X[:, 0]), "two-class target"),
        (["model.label_smoothing=0.1"], ArrayData(X, NUMBERS), "does not support model.label_smoothing"),
        (["monitor=val/acc"], ArrayData(X, NUMBERS), "monitor cannot be"),
        ([f"model.task={__name__}.MedianTask"], ArrayData(X, X[:, 0], weights=WEIGHTS), r"MedianTask\.loss"),
    ],
)
def test_task_mismatch_raises_a_descriptive_error(overrides, data, message):
    with pytest.raises(UserError, match=message):
        train(*overrides, data=data)


@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_single_target_column_does_not_broadcast():
    rows = TensorDataset(torch.tensor(X), torch.tensor(X[:, :1]))
    data = LightningDataModule.from_datasets(rows, rows, rows, batch_size=32)
    run = train(*TRAIN_OVERRIDES, data=data)
    assert mlplab.load(run).evaluate(data)["test/r2"] == pytest.approx(run.metrics["test/r2"])
    assert run.metrics["test/r2"] > 0.9
