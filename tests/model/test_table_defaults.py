import numpy as np
import pandas as pd
import pytest
import torch

import mlplab
from mlplab.errors import ConfigError
from mlplab.model.tasks.regression import Regression, SkewedRegression

TABLE_OVERRIDES = "data=table", "threads=1", "figures=false"


def create_prices(rows=600, shift=0.0):
    size, age, noise = np.random.default_rng(0).normal(size=(3, rows))
    return pd.DataFrame({"size": size, "age": age, "price": np.exp(8 + 0.8 * size - 0.4 * age + 0.1 * noise) + shift})


def build_price_schema(frame):
    return mlplab.TableDataModule(frame, target="price").schema


def test_ranks_depend_only_on_the_order_of_training_values():
    frame = create_prices()
    data, transformed = (
        mlplab.TableDataModule(table, target="price", split_by_time="age")
        for table in (frame, frame.assign(size=np.exp(3 * frame["size"])))
    )
    ranks, transformed_ranks = (item.examples.inputs[item.examples.rows["train"], 2] for item in (data, transformed))
    assert torch.allclose(ranks, transformed_ranks, atol=0.06)
    assert abs(ranks.mean()) < 0.05 and abs(ranks.std() - 1) < 0.05
    assert data.examples.inputs[:, 2][np.argsort(frame["size"])].diff().min() >= 0


def test_mostly_zero_column_spreads_ranks_over_nonzero_values():
    frame = create_prices()
    frame["size"] = frame["size"].where(frame["size"] > 1, 0)
    ranks = mlplab.TableDataModule(frame, target="price").examples.inputs[torch.tensor(frame["size"] > 0), 2]
    assert ranks.max() - ranks.min() > 2.5  # the full range is 3.5


@pytest.mark.parametrize(("shift", "task"), [(0, SkewedRegression), (-2000, Regression), (1e6, Regression)])
def test_only_a_positive_skewed_target_selects_skewed_regression(shift, task):
    assert type(mlplab.MLPModule(build_price_schema(create_prices(shift=shift))).task) is task


def test_custom_loss_keeps_standardized_regression():
    class AbsoluteErrorModule(mlplab.MLPModule):
        def loss(self, outputs, targets):
            return (outputs[:, 0] - (targets - self.task.mean) / self.task.std).abs().mean()

    assert type(AbsoluteErrorModule(build_price_schema(create_prices())).task) is Regression


def test_skewed_loss_is_minimized_by_the_mean():
    task, targets = SkewedRegression(build_price_schema(create_prices())), torch.tensor([0.0, 1000, 2000, 21_000])
    outputs = torch.linspace(-1, 1, 401)[:, None]
    best = min(outputs, key=lambda output: task.loss(output.expand(4, 1), targets))
    assert task.predict(best[None]).item() == pytest.approx(6000, rel=0.01)


def test_skewed_loss_is_finite_for_extreme_outputs_and_negative_targets():
    schema = build_price_schema(create_prices())
    task, outputs = SkewedRegression(schema), torch.tensor([[1e4], [-1e4]])
    assert task.loss(outputs, torch.tensor([-5.0, 5.0])).isfinite()
    assert task.predict(outputs).tolist() == pytest.approx([schema["targets"][0]["ceiling"], 0])


def test_table_defaults_pack_and_predict_in_target_units(tmp_path):
    frame = create_prices()
    data = mlplab.TableDataModule(frame, target="price", batch_size="auto")
    packed, lightning = (
        mlplab.train(
            *TABLE_OVERRIDES,
            "trainer.max_epochs=8",
            f"engine={engine}",
            f"hydra.run.dir={tmp_path / engine}",
            data=data,
        )
        for engine in ("packed", "lightning")
    )
    assert packed.metrics["test/rmse"] == lightning.metrics["test/rmse"]
    assert packed.result["epochs"] == 8 and packed.metrics["test/r2"] > 0.9
    assert np.median(mlplab.load(packed.dir).predict(frame)["prediction"] / frame["price"]) == pytest.approx(1, abs=0.1)


def test_decorrelation_is_fitted_on_training_rows_only():
    frame = create_prices()
    data = mlplab.TableDataModule(frame, target="price", split_by_time="age")
    centre = mlplab.load(
        mlplab.train(*TABLE_OVERRIDES, "trainer.max_epochs=1", data=data).dir
    ).module.encode.decorrelate.centre
    torch.testing.assert_close(centre, data.examples.inputs[data.examples.rows["train"]].mean(0)[: len(centre)])


def test_regression_has_a_larger_clipping_bound_than_classification():
    frame = create_prices()
    classes = build_price_schema(frame.assign(price=np.where(frame["size"] > 0, "high", "low")))
    bounds = [
        mlplab.MLPModule(item, decorrelate=True).encode.decorrelate.bound
        for item in (classes, build_price_schema(frame))
    ]
    assert bounds[0] < bounds[1]


def test_init_from_inherits_disabled_decorrelation_despite_an_experiment():
    create_prices().to_csv("table.csv", index=False)
    common = "data.path=table.csv", "data.target=price", "trainer.max_epochs=1", "figures=false"
    saved = mlplab.train("data=table", *common, "model.decorrelate=false")
    continued = mlplab.train("experiment=churn", *common, f"init_from={saved.dir}")
    assert continued.status == "finished" and continued.config["model"]["decorrelate"] is False
    with pytest.raises(
        ConfigError, match=r"trained with model\.hidden=\[128, 128\], model\.activation=relu, model\.bins=48\.$"
    ):
        mlplab.train(f"init_from={saved.dir}", "+recipe=deep")


def test_decorrelate_on_non_table_data_raises():
    with pytest.raises(ConfigError, match="no effect on non-tabular data"):
        mlplab.train("+model.decorrelate=true")
