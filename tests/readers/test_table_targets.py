"""Multiple targets, row weights and the positive class."""

import numpy as np
import pandas as pd
import pytest
import torch

from mlplab import TableDataModule
from mlplab.errors import DataError
from mlplab.readers.table.inputs import read_inputs, read_labeled


@pytest.fixture
def frame():
    a, b = np.random.default_rng(0).normal(size=(2, 120)).round(3)
    frame = pd.DataFrame({"a": a, "b": b, "price": 9000 + 800 * a, "stars": (3 + b).round(), "w": np.abs(a)})
    frame = frame.assign(sold=np.where(a > 0, "yes", "no"), new=b > 0, kind=list("vwxyz") * 24)
    frame.loc[:9, "price"] = frame.loc[5:14, "stars"] = frame.loc[:2, "sold"] = None
    return frame


def test_a_missing_target_keeps_the_other_targets(frame):
    frame[["a", "price", "b", "stars"]].to_csv("t.csv", index=False)
    data = TableDataModule("t.csv", ["price", "stars"])
    assert data.schema["task"] == "multiregression" and "115 with a target, 5 without" in data.examples.notes[0]
    np.testing.assert_allclose(data.examples.targets, frame[["price", "stars"]].dropna(how="all"))
    torch.testing.assert_close(next(read_labeled("t.csv", data.schema)).targets, data.examples.targets, equal_nan=True)
    assert len(next(read_inputs(frame[["a", "b"]].to_numpy(), data.schema)).inputs) == 120


def test_each_binary_target_keeps_its_class_names(frame):
    data = TableDataModule(frame, ["sold", "new"])
    assert data.schema["task"] == "multilabel" and data.examples.classes == [["no", "yes"], ["False", "True"]]
    assert data.schema["reading"]["labels"] == [None, [False, True]]
    scored = next(read_labeled(frame.astype({"new": int}), data.schema))
    torch.testing.assert_close(scored.targets, data.examples.targets, equal_nan=True)


def test_na_is_missing_in_a_multilabel_target(frame):
    frame.to_csv("t.csv", index=False, na_rep="NA")
    data = TableDataModule("t.csv", ["sold", "new"])
    assert (
        data.examples.targets[:, 0].isnan().sum() == next(read_labeled("t.csv", data.schema)).targets.isnan().sum() == 3
    )


def test_targets_may_be_a_frame_or_an_array(frame):
    inputs, targets = frame[["a", "b"]], frame[["price", "stars"]]
    named, plain = TableDataModule(inputs, targets), TableDataModule(inputs.to_numpy(), targets.to_numpy())
    assert named.examples.target_names == ["price", "stars"] and plain.examples.target_names == ["target_0", "target_1"]
    torch.testing.assert_close(named.examples.targets, plain.examples.targets, equal_nan=True)
    assert TableDataModule(inputs, (inputs > 0).to_numpy(int).tolist()).schema["task"] == "multilabel"


@pytest.mark.parametrize("targets", [["price", "kind"], ["sold", "kind"]])
def test_a_mismatch_among_targets_names_the_column(frame, targets):
    with pytest.raises(DataError, match="The target 'kind'"):
        TableDataModule(frame, targets).load()


def test_weights_are_aligned_with_rows_and_are_not_an_input(frame):
    data = TableDataModule(frame, "price", weight="w")
    assert "w" not in [column["name"] for column in data.schema["reading"]["columns"]]
    assert data.examples.weights.tolist() == next(read_labeled(frame, data.schema)).weights.tolist() == [*frame.w[10:]]
    assert torch.equal(
        TableDataModule(frame[["a"]], frame.price, weight=frame.w).examples.weights, data.examples.weights
    )
    assert np.array_equal(data.examples.rows["test"], TableDataModule(frame, "price").examples.rows["test"])
    assert "have weight 1" in next(read_labeled(frame.drop(columns="w"), data.schema)).messages[-1]
    with pytest.raises(DataError, match="row 20 has -1"):
        TableDataModule(frame.assign(w=frame.w.mask(frame.index == 20, -1)), "price", weight="w").load()


def test_evaluation_accepts_x_and_y(frame):
    inputs, targets = frame[["a", "b"]], frame[["price", "stars"]]
    arrays = inputs.to_numpy(), frame.kind.to_numpy()
    for training_data, evaluation_data in [(arrays, arrays), ((inputs, targets), (inputs, targets.iloc[::-1, ::-1]))]:
        data = TableDataModule(*training_data, weight=frame.w)
        (chunk,) = read_labeled((*evaluation_data, frame.w), data.schema)
        assert torch.equal(chunk.inputs, data.examples.inputs) and torch.equal(chunk.weights, data.examples.weights)
        torch.testing.assert_close(chunk.targets, data.examples.targets, equal_nan=True)
    with pytest.raises(DataError, match="model takes 2"):
        next(read_labeled((inputs, frame.price), data.schema))


def test_the_positive_class_can_be_named(frame):
    assert TableDataModule(frame, "sold", positive="no").schema["targets"][0]["positive"] == 0


def test_a_reconstruction_takes_the_numbers_and_no_target(frame):
    examples = TableDataModule(frame[["a", "b", "kind"]], "kind", task="reconstruction").load()
    assert examples.inputs.shape == (120, 2) and not examples.target_names
    unlabeled = TableDataModule(frame[["a", "b", "kind"]], drop="kind", task="reconstruction").load()
    assert torch.equal(unlabeled.inputs, examples.inputs)
    with pytest.raises(DataError, match=r"Add 'kind' to data\.drop"):
        TableDataModule(frame[["a", "kind"]], task="reconstruction").load()


def test_an_outlier_is_kept_and_named(frame):
    data = TableDataModule(table := frame.assign(a=frame.a.mask(frame.index == 12, 6e8)), "a")
    assert data.examples.targets.tolist() == next(read_labeled(table, data.schema)).targets.tolist() == [*table.a]
    assert any("600,000,000 in row 12" in message for message in data.examples.notes)
    assert not any("outlier" in message for message in TableDataModule(frame, "a").examples.notes)


@pytest.mark.parametrize(("name", "class_count"), [("class_id", 24), ("class", 24), ("students_per_class", 0)])
def test_many_integers_are_classes_only_under_a_class_name(frame, name, class_count):
    examples = TableDataModule(frame.assign(**{name: [*range(24)] * 5}), name).examples
    assert len(examples.classes) == class_count
    assert any("data.task=multiclass" in message for message in examples.notes) == (class_count == 0)


def test_a_target_series_is_aligned_by_index(frame):
    inputs = frame[["b"]].sort_values("b")
    assert TableDataModule(inputs, frame.a).examples.targets.tolist() == frame.a[inputs.index].tolist()
    assert TableDataModule(inputs, frame.a.to_numpy()).examples.targets.tolist() == frame.a.tolist()


def test_weight_with_several_columns_raises():
    inputs = np.random.default_rng(0).random((50, 2))
    with pytest.raises(DataError, match="weight has 2 columns"):
        _ = TableDataModule(inputs, inputs.sum(1), weight=inputs).examples
