"""No row of a table leaks between splits."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import roc_auc_score

from mlplab import TableDataModule


def create_random_frame(seed=0, rows=400):
    frame = pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 3)).round(3), columns=list("abc"))
    return frame.assign(y=np.repeat(["no", "yes"], rows // 2))  # sorted by class, so that the row number leaks


def compute_holdout_auroc(examples):
    """Return the held-out AUROC of a model that remembers every training row."""
    train, held_out = examples.rows["train"], np.concatenate([examples.rows["val"], examples.rows["test"]])
    inputs, targets = examples.inputs.numpy(), examples.targets.numpy()
    trees = ExtraTreesClassifier(10, random_state=0).fit(inputs[train], targets[train])
    return roc_auc_score(targets[held_out], trees.predict_proba(inputs[held_out])[:, 1])


def get_messages(frame, **settings):
    return "\n".join(TableDataModule(frame, "y", **settings).examples.notes)


@pytest.mark.parametrize(("seed", "label"), list(enumerate([None, "Unnamed: 0", "Unnamed: 0.1", "...1"])))
def test_random_labels_score_at_chance_despite_duplicates_order_and_index(seed, label):
    random = np.random.default_rng(seed)
    frame = create_random_frame(seed, 1200).sample(400, random_state=seed)
    frame = frame.iloc[np.repeat(np.arange(400), random.choice([1, 2, 30], 400, p=[0.8, 0.19, 0.01]))]
    frame.sample(frac=1, random_state=seed).to_csv("t.csv", index_label=label)
    examples = TableDataModule("t.csv", "y").examples
    assert [column["name"] for column in examples.reading["columns"]] == ["a", "b", "c"]
    assert sum(len(set(examples.keys[rows])) for rows in examples.rows.values()) == 400
    assert abs(compute_holdout_auroc(examples) - 0.5) < 0.25


def test_a_row_hash_depends_only_on_its_row():
    frame = create_random_frame().assign(town=["Graz", "Linz"] * 200)
    keys = TableDataModule(frame, "y").examples.keys
    edited = (
        pd.concat([frame, create_random_frame(1, 50).assign(town="Wels")]).assign(y=["p", "q"] * 225).iloc[::-1, ::-1]
    )
    edited.iloc[0, 2] = 7.5
    edited.to_csv("t.csv", sep=";", decimal=",")
    assert np.array_equal(TableDataModule("t.csv", "y").examples.keys[::-1][:400], keys)


def test_float32_rows_have_the_same_hash_in_a_csv():
    frame = create_random_frame().astype({"a": "float32"})
    frame.to_csv("t.csv", index=False)
    assert np.array_equal(TableDataModule("t.csv", "y").examples.keys, TableDataModule(frame, "y").examples.keys)


def test_duplicates_of_a_single_input_stay_in_one_split():
    examples = TableDataModule(
        create_random_frame()[["a", "y"]].sample(900, replace=True, random_state=0), "y"
    ).examples
    assert not set(examples.keys[examples.rows["train"]]) & set(examples.keys[examples.rows["test"]])


def test_duplicates_with_few_input_levels_stay_in_one_split():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 4, (300, 3)), columns=list("abc")).assign(y=rng.normal(size=300))
    examples = TableDataModule(pd.concat([frame, frame]), "y").examples
    assert sum(len(examples.targets[rows].unique()) for rows in examples.rows.values()) == 300


def test_a_saved_model_does_not_change_the_split():
    first, second = (
        TableDataModule(create_random_frame(), "y", drop="a"),
        TableDataModule(create_random_frame(), "y", drop="a"),
    )
    second.inherited_schema = first.schema
    assert np.array_equal(first.examples.rows["test"], second.examples.rows["test"])
    assert np.array_equal(first.examples.keys, second.examples.keys) and first.schema == second.schema


def test_the_encoding_is_fitted_on_the_rows_that_train_size_leaves():
    data = TableDataModule(create_random_frame(), "y", train_size=50, label_noise=0.2)
    centre = data.schema["reading"]["columns"][0]["scales"]["value"]["centre"]
    assert len(data.examples.rows["train"]) == 50
    assert centre == pytest.approx(create_random_frame().a[data.examples.rows["train"]].median())


def test_distinct_integers_are_an_input():
    frame = create_random_frame(rows=200).assign(heat=np.random.default_rng(0).permutation(300)[:200])
    assert "heat" in [column["name"] for column in TableDataModule(frame, "y").examples.reading["columns"]]


def test_leaking_columns_are_named():
    frame, patients = create_random_frame(), np.arange(400) // 8
    assert "data." not in get_messages(frame).replace("data.positive", "")
    assert "split_by_group=patient" in get_messages(frame.assign(patient=patients))
    assert "split_by" not in get_messages(frame.assign(patient=patients), split_by_group="patient")
    assert "leakage: 'refund'" in get_messages(frame.assign(refund=frame.a + 50 * (frame.y == "yes")))
