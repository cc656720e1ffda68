"""Calibrated probabilities, intervals and importance."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import train
from hypothesis import given, settings
from hypothesis import strategies as st

import mlplab
from mlplab.errors import ConfigError, RunError
from mlplab.inference.calibration import fit_factors, resolve_margins
from mlplab.inference.links import Sigmoid, Softmax
from mlplab.inference.run_data import read_dataloader
from mlplab.model.tasks.multiclass import Multiclass

SEEDS = st.integers(0, 10_000)


def create_houses(rows=600, seed=0):
    generator = np.random.default_rng(seed)
    area, side = generator.normal(80, 20, rows), generator.choice(["north", "south", "east"], rows)
    table = pd.DataFrame({"area": area, "side": side, "=luck": generator.random(rows)})
    table["sold"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(generator.permutation(rows), "D")
    return table.assign(price=1e3 * area + 2e4 * (side == "south") + generator.normal(0, 5e3, rows))


def train_houses(*overrides, table=None):
    (create_houses() if table is None else table).to_csv("houses.csv", index=False)
    return train("data=table", "data.path=houses.csv", "data.target=price", "optimizer.lr=0.03", *overrides)


@settings(max_examples=15)
@given(SEEDS, st.floats(0.2, 5))
def test_temperature_corrects_overconfidence_and_preserves_predicted_classes(seed, overconfidence):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(4000, 3, generator=generator)
    classes = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    labels = torch.bernoulli(logits.sigmoid(), generator=generator)
    labels[::5, 0] = torch.nan
    for link, targets in [(Softmax(), classes), (Sigmoid([1, 1, 1]), labels)]:
        factors = fit_factors(link, overconfidence * logits, targets, torch.ones(4000))
        assert torch.allclose(factors * overconfidence, torch.ones(1), rtol=0.2)
        assert torch.equal(link.scale_logits(logits, factors) > 0, logits > 0)


@pytest.mark.parametrize("engine", ["packed", "lightning"])
def test_calibration_matches_confidence_to_accuracy_and_preserves_metrics(engine):
    run = train("model.label_smoothing=0.5", "optimizer.lr=0.02", f"engine={engine}")
    model, images = mlplab.load(shutil.copy(run.checkpoint(), "copy.ckpt")), mlplab.DigitsDataModule().examples.inputs
    predicted, raw = model.predict(images), replace(model, calibration={}).predict(images)
    evaluation = mlplab.load(run).evaluate()
    assert predicted.prediction.equals(raw.prediction)
    assert (
        abs(predicted.confidence.mean() - evaluation["test/acc"])
        < 0.05
        < evaluation["test/acc"] - raw.confidence.mean()
    )
    assert evaluation.scores == pytest.approx({key: run.metrics[key] for key in evaluation.scores}, rel=1e-4)

    reliability = evaluation.reliability
    assert np.average(reliability.accuracy, weights=reliability.examples) == pytest.approx(evaluation["test/acc"])
    assert list(evaluation.figures()) == ["reliability"]


def create_failures(rows, seed):
    generator = np.random.default_rng(seed)
    wear, noise = generator.normal(size=rows), generator.logistic(size=(2, rows))
    table = pd.DataFrame({"wear": wear, "broke": wear + noise[0] > 2, "leaked": wear + noise[1] > 1.5})
    return table.assign(state=np.array(["good", "worn", "ruined"])[np.digitize(wear + noise[0], [1.5, 3])])


@pytest.mark.parametrize("target", ["broke", "state", "[broke,leaked]"])
def test_class_weights_affect_the_predicted_class_but_not_calibration(target):
    names, new = target.strip("[]").split(","), create_failures(4000, seed=1)
    create_failures(2000, seed=0)[["wear", *names]].to_csv("failures.csv", index=False)
    overrides = "data=table", "data.path=failures.csv", f"data.target={target}", "data.val_size=0.4", "model.hidden=[8]"
    for seed in (0, 1):
        run = train(*overrides, "model.class_weights=balanced", f"seed={seed}", f"hydra.run.dir=all/{seed}")
    single, ensemble, suffix = mlplab.load(run), mlplab.ensemble("all"), f"_{names[0]}" * (len(names) > 1)
    uncalibrated = replace(single, calibration={}).predict(new)[f"prediction{suffix}"]
    assert single.predict(new)[f"prediction{suffix}"].equals(uncalibrated)

    for model in (single, ensemble):
        result = model.predict(new)
        predicted, confidence = result[f"prediction{suffix}"].astype(str), result[f"confidence{suffix}"]
        correct, rare = predicted == new[names[0]].astype(str), ~predicted.isin(["False", "good"])
        assert rare.mean() > 0.25 and confidence[rare].mean() == pytest.approx(correct[rare].mean(), abs=0.06)
        assert model.evaluate(new).reliability.attrs["error"] < 0.06

    if target == "broke":
        session = pytest.importorskip("onnxruntime").InferenceSession(ensemble.export("model.onnx"))
        metadata = session.get_modelmeta().custom_metadata_map
        weighted = session.run(None, {"input": ensemble.encode(new)})[0] * json.loads(metadata["class_weights"])
        assert (np.array(json.loads(metadata["classes"]))[weighted.argmax(1)] == predicted).mean() > 0.999


@given(st.integers(1, 200), st.sampled_from([0.5, 0.8, 0.9, 0.95]))
def test_margin_is_the_smallest_error_with_the_requested_coverage(count, level):
    calibration = {"errors": torch.arange(1.0, count + 1).flip(0)[:, None], "by_time": False}
    if count / (count + 1) < level:
        with pytest.raises(RunError, match=f"this model has {count}"):
            resolve_margins(calibration, level)
    else:
        rank = resolve_margins(calibration, level).item()
        assert (rank - 1) / (count + 1) < level <= rank / (count + 1)


def test_interval_coverage_for_a_run_an_uncalibrated_run_and_an_ensemble():
    new = create_houses(2000, seed=1)
    for seed in (0, 1):
        run = train_houses("data.val_size=0.4", f"seed={seed}", f"hydra.run.dir=all/{seed}")
    for model in (mlplab.load(run), replace(mlplab.load(run), calibration={}), mlplab.ensemble("all")):
        result = model.predict(new, interval=0.8)
        assert new.price.between(result.low, result.high).mean() == pytest.approx(0.8, abs=0.07)
    with pytest.raises(ConfigError, match="between 0 and 1"):
        model.predict(new, interval=90)


def test_each_target_has_bounds_and_a_time_split_warns():
    model = mlplab.load(train_houses("data.target=[price,area]", "data.split_by_time=sold"))
    with pytest.warns(UserWarning, match="not guaranteed"):
        result = model.predict(create_houses(), interval=0.9)
    assert (result.high_price - result.low_price).min() > 100 * (result.high_area - result.low_area).max() > 0


@given(st.integers(1, 300), st.integers(1, 20))
def test_large_dataloader_is_subsampled_evenly(count, batch):
    class IndexedRows:
        def val_dataloader(self):
            return [(rows[:, None].expand(-1, 2), rows) for rows in torch.arange(count).split(batch)]

    split = read_dataloader(IndexedRows(), "val", max_values=100)
    assert min(count, 20) <= len(split) <= 52 and torch.equal(split.rows, split.targets)
    assert len(split.rows.diff().unique()) <= 1 and count - split.rows[-1] <= 8


def test_interval_width_scales_with_the_prediction_for_a_skewed_target():
    old, new = (
        frame.assign(price=np.exp(frame.price / 2e4)) for frame in (create_houses(), create_houses(2000, seed=1))
    )
    result = mlplab.load(train_houses("data.val_size=0.4", table=old)).predict(new, interval=0.8)
    assert result.low.min() >= 0 and (result.high - result.low).corr(result.prediction) > 0.9
    assert new.price.between(result.low, result.high).mean() == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize("target", ["price", "[price,debt]"])
def test_interval_is_clamped_at_zero_without_losing_coverage(target):
    old, new = (
        frame.assign(price=1e5 * frame["=luck"] ** 2, debt=frame.area - 80)
        for frame in (create_houses(), create_houses(500, 1))
    )
    model = mlplab.load(train_houses(f"data.target={target}", "data.drop=['=luck']", table=old))
    result = model.predict(new, interval=0.9).rename(columns=lambda name: name.removesuffix("_price"))
    margin = result.high - result.prediction
    assert result.low.min() == 0 > (result.prediction - margin).min()
    assert new.price.between(result.low, result.high).equals((new.price - result.prediction).abs() <= margin)
    assert target == "price" or result.low_debt.min() < 0


def test_confidence_stays_below_one_when_all_rows_are_correct():
    logits, targets = torch.tensor([[2.0, 0.0]]).expand(50, 2), torch.zeros(50, dtype=torch.long)
    assert (logits * fit_factors(Softmax(), logits, targets, torch.ones(50))).softmax(1).max() < 51 / 52


def test_single_class_auroc_is_undefined_and_a_single_member_ensemble_equals_its_member():
    table = create_failures(300, seed=0)[["wear", "broke"]]
    table.to_csv("failures.csv", index=False)
    overrides = "data=table", "data.path=failures.csv", "data.target=broke", "model.class_weights=balanced"
    model = mlplab.load(train(*overrides, "hydra.run.dir=all/0"))
    evaluation = model.evaluate(table[table.broke], importance=True)
    assert "undefined" in repr(evaluation) and "test/auroc" not in evaluation.intervals
    assert evaluation.importance.attrs["metric"] == "loss"
    assert np.allclose(mlplab.ensemble("all").probabilities(table), model.probabilities(table), atol=1e-5)
    assert "loss uses calibrated probabilities" in repr(mlplab.load("all/ensemble").evaluate())


def test_importance_is_reported_by_source_column():
    evaluation = mlplab.load(train_houses("trainer.max_epochs=10")).evaluate(importance=True)
    table = evaluation.importance
    assert list(table.index[:2]) == ["area", "side"] and set(table.index[2:]) == {"=luck", "sold"}
    assert table.importance["side"] > 3 * table.importance[2:].abs().max()
    assert [path.name for path in evaluation.save("out")] == ["importance.png", "importance.csv"]
    assert "'=luck" in Path("out/importance.csv").read_text() and "side" in repr(evaluation)


def test_options_that_do_not_apply_to_the_model_raise():
    model = mlplab.load(train("trainer.max_epochs=1"))
    with pytest.raises(ConfigError, match="by column"):
        model.evaluate(importance=True)
    with pytest.raises(ConfigError, match="for a regression"):
        model.predict(np.zeros((1, 64)), interval=0.9)
    with pytest.raises(ConfigError, match="a single class target"):
        Multiclass(mlplab.TableDataModule(create_houses(50), target="price").schema)
