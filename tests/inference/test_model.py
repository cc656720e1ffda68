import random
import shutil
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import LightningModule
from sklearn import metrics
from torch import nn

import mlplab
from mlplab import DigitsDataModule, Examples, MLPModule, TensorDataModule
from mlplab.errors import ConfigError, DataError, RunError
from mlplab.inference.evaluation import evaluate_batches
from mlplab.inference.loading import load_model
from mlplab.inference.prediction import create_predictor
from mlplab.runs.model_paths import find_checkpoint

QUICK = "trainer.max_epochs=2", "model.hidden=[16]", "figures=false"
DIGITS = DigitsDataModule().examples


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained") / "run"
    return mlplab.train(*QUICK, "model.dropout=0.2", "model.norm=batch", f"hydra.run.dir={directory}")


def create_customers(rows=200):
    generator = np.random.default_rng(0)
    age, plan = generator.normal(40, 10, rows), generator.choice(["basic", "plus"], rows)
    return pd.DataFrame({"age": age, "plan": plan, "churn": age > 40, "spend": 1e6 + 9 * age + 50 * (plan == "plus")})


def train_table(target, *overrides):
    if not Path("customers.csv").exists():
        create_customers().to_csv("customers.csv", index=False)
    return mlplab.train("data=table", "data.path=customers.csv", f"data.target={target}", *QUICK, *overrides)


def get_test_metrics(run):
    return pytest.approx({key: value for key, value in run.metrics.items() if key.startswith("test/")}, rel=1e-4)


def test_copied_checkpoint_gives_identical_predictions(run):
    shutil.copy(run.checkpoint(), "copy.ckpt")
    assert load_model("copy.ckpt").probabilities(DIGITS.inputs).equals(load_model(run).probabilities(DIGITS.inputs))
    with pytest.raises(RunError, match="Specify labeled data"):
        load_model("copy.ckpt").evaluate()


def test_top_classes_are_sorted_by_probability(run):
    model = load_model(run)
    table, probabilities = model.predict(DIGITS.inputs[:9], top=99), model.probabilities(DIGITS.inputs[:9])
    assert list(table.columns[:5]) == ["input", "prediction", "confidence", "prediction_2", "confidence_2"]
    assert table.prediction.tolist() == probabilities.idxmax(axis=1).tolist()
    assert np.array_equal(table.filter(like="confidence"), -np.sort(-probabilities))
    assert np.allclose(probabilities.sum(axis=1), 1)
    with pytest.raises(ConfigError, match="1 or more"):
        model.predict(DIGITS.inputs, top=0)


def test_evaluate_matches_the_run_metrics_and_scikit_learn(run):
    model, rows = load_model(run), DIGITS.rows["test"]
    evaluation = model.evaluate()
    actual, predicted = DIGITS.targets[rows], model.predict(DIGITS.inputs[rows]).prediction.astype(int)
    assert evaluation.scores == get_test_metrics(run)
    assert np.array_equal(evaluation.confusion, metrics.confusion_matrix(actual, predicted))
    expected = metrics.precision_recall_fscore_support(actual, predicted, average=None, zero_division=np.nan)[:2]
    assert np.allclose(evaluation.per_class[["precision", "recall"]].T, expected, equal_nan=True)


def test_load_and_evaluate_preserve_rng_state(run):
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    load_model(run).evaluate()
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_class_named_in_a_checkpoint_is_never_imported(run, monkeypatch):
    Path("named_in_checkpoint.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(".")
    checkpoint = torch.load(run.checkpoint())
    checkpoint["mlplab"]["module"] = "named_in_checkpoint.Module"
    torch.save(checkpoint, "other.ckpt")
    with pytest.raises(RunError, match="module="):
        load_model("other.ckpt")
    assert not Path("imported").exists()


def test_local_class_requires_the_module_argument():
    class Doubled(MLPModule):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    run = mlplab.train(*QUICK, module=Doubled)
    with pytest.raises(RunError, match="Doubled"):
        load_model(run)
    assert load_model(run, module=Doubled).evaluate().scores == get_test_metrics(run)


def test_unsaved_argument_never_falls_back_to_its_default():
    module = partial(MLPModule, activation=nn.Tanh)
    run = mlplab.train(*QUICK, module=module)
    with pytest.raises(RunError, match="activation"):
        load_model(run, module=MLPModule)
    assert load_model(run, module=module).evaluate().scores == get_test_metrics(run)


def test_target_in_the_run_config_is_instantiated_on_load():
    run = mlplab.train(*QUICK, "++model.activation={_target_:torch.nn.PReLU,_partial_:true}")
    assert load_model(run).evaluate().scores == get_test_metrics(run)


def test_plain_lightning_module_can_be_evaluated():
    class Linear(LightningModule):
        def __init__(self, schema):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.layer = nn.Linear(64, 10)

        def forward(self, images):
            return self.layer(images.flatten(1))

        def training_step(self, batch, index):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("val/acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    run = mlplab.train("trainer.max_epochs=2", module=Linear)
    assert load_model(run, module=Linear).evaluate()["test/acc"] > 0.7


class RandomData(TensorDataModule):
    def load(self):
        inputs = torch.randn(200, 3) + torch.from_numpy(np.random.rand(200, 3)).float()
        return Examples(inputs, 100 + inputs.sum(1))


def test_randomly_generated_data_is_reproduced():
    run = mlplab.train(*QUICK, f"data._target_={__name__}.RandomData")
    assert load_model(run).evaluate().scores == get_test_metrics(run)


def test_sweep_resolves_to_its_best_trial_and_raises_if_ambiguous():
    for name, overrides in {"slow": ["optimizer.lr=1e-6"], "fast": ["optimizer.lr=1e-2"]}.items():
        mlplab.train(*QUICK, *overrides, f"hydra.run.dir=all/{name}")
    assert find_checkpoint("all") == Path("all/fast/checkpoints/best.ckpt")
    mlplab.train(*QUICK, "data=moons", "hydra.run.dir=all/moons")
    with pytest.raises(RunError, match=r"(?s)Specify one.*fast.*moons"):
        load_model("all")


@pytest.mark.parametrize(("path", "message"), [("nowhere", "does not exist"), (".", "contains no run")])
def test_invalid_directory_raises(path, message):
    with pytest.raises(RunError, match=message):
        load_model(path)


@pytest.mark.parametrize("target", ["churn", "spend"])
def test_table_test_split_is_evaluated_unless_the_file_changed(target):
    run = train_table(target)
    fine_tuned = train_table(target, f"init_from={run.dir}", "data.split_seed=1")
    assert load_model(run).evaluate().scores == get_test_metrics(run)
    assert load_model(fine_tuned).evaluate().scores == get_test_metrics(fine_tuned)
    create_customers(201).to_csv("customers.csv", index=False)
    with pytest.raises(RunError, match="has changed"):
        load_model(run).evaluate()
    assert load_model(run).evaluate("customers.csv").example_count == 201


def test_predictions_align_with_the_rows_of_concatenated_files():
    model = load_model(train_table("spend"))
    Path("joined.csv").write_text(2 * Path("customers.csv").read_text())
    joined = pd.read_csv("joined.csv")
    joined["prediction"] = model.predict("joined.csv").prediction
    expected = list(model.predict("customers.csv").prediction)
    assert list(joined.prediction) == pytest.approx([*expected, np.nan, *expected], nan_ok=True)

    joined.to_parquet("joined.parquet")  # every Parquet row is data, including a repeated header
    with pytest.raises(DataError, match="row 200"):
        model.predict("joined.parquet")


def test_predictions_preserve_the_dataframe_index_and_label_type():
    model = load_model(mlplab.train(*QUICK, data=mlplab.TableDataModule(create_customers(), target="churn")))
    new = create_customers().sample(20, random_state=0)
    table = model.predict(new[new.columns[::-1]])
    assert table.index.equals(new.index)
    assert table.input.tolist() == list(range(20))
    assert (table.prediction == new.churn).mean() == pytest.approx(model.evaluate(new)["test/acc"])


def test_regression_predicts_in_target_units():
    model, new = load_model(train_table("spend")), create_customers()
    rmse = metrics.root_mean_squared_error(new.spend, model.predict(new).prediction)
    assert rmse == pytest.approx(model.evaluate(new)["test/rmse"], rel=1e-4)
    assert rmse < 2 * new.spend.std()
    with pytest.raises(RunError, match="no probabilities"):
        model.probabilities(new)


def test_datamodule_with_a_different_schema_raises(run):
    with pytest.raises(DataError, match="differs"):
        load_model(shutil.copy(run.checkpoint(), "copy.ckpt")).evaluate(mlplab.ToyDataModule())


def test_features_returns_the_activations_of_the_indexed_hidden_layer():
    model = load_model(mlplab.train(*QUICK, "model.hidden=[12,5]", "model.activation=tanh", "model.dropout=0.5"))
    inputs = model.module.encode(DIGITS.inputs / 255)
    for layer, end in [(0, 2), (1, 5), (-1, 5)]:
        assert np.allclose(
            model.features(DIGITS.inputs, layer=layer), model.module.net[:end](inputs).detach(), atol=1e-6
        )
    with pytest.raises(ConfigError, match="from 0 to 1"):
        model.features(DIGITS.inputs, layer=2)


def test_features_counts_a_residual_block_as_one_layer():
    model = load_model(mlplab.train(*QUICK, "model.hidden=[8,20]", "model.residual=true"))
    assert [model.features(DIGITS.inputs[:3], layer).shape for layer in (0, 1)] == [(3, 8), (3, 8)]
    with pytest.raises(ConfigError, match="from 0 to 1"):
        model.features(DIGITS.inputs, layer=2)


def test_evaluation_memory_is_not_quadratic_in_the_class_count():
    class ManyClasses(TensorDataModule):
        def load(self):
            return Examples(torch.randn(20_000, 2), torch.arange(20_000) % 10_000)

    data = ManyClasses(test_size=500)
    predictor = create_predictor(MLPModule(data.schema, [2]), data.schema)
    tracemalloc.start()  # traces NumPy and pandas allocations
    text = repr(evaluate_batches(predictor, data.batches("test")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "Most confused" in text and peak < 20e6


class NetworkWrapper(LightningModule):
    def __init__(self, net, hidden=3, dropout=0.5):
        super().__init__()
        self.net, self.settings = net, (hidden, dropout)

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0].flatten(1)), batch[1])

    def validation_step(self, batch, index):
        self.log("val/loss", self.training_step(batch, index))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def test_plain_module_keeps_its_defaults_and_does_not_mutate_its_arguments():
    net = nn.Linear(64, 10)
    module, before = partial(NetworkWrapper, net=net), net.weight.detach().clone()
    run = mlplab.train("trainer.max_epochs=1", "figures=false", "model.dropout=0", module=module)
    assert load_model(run, module=module).module.settings == (3, 0)
    assert torch.equal(net.weight, before)
