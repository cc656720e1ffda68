import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import encode_table_inputs
from hypothesis import given
from hypothesis import strategies as st

import mlplab
from mlplab import MLPModule, TableDataModule
from mlplab.data.splits import SplitSizes
from mlplab.errors import DataError
from mlplab.readers.table.datamodule import split_by_time
from mlplab.readers.table.inputs import read_labeled

FAST_OVERRIDES = ("threads=1", "figures=false")


@pytest.fixture
def frame():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "price": (generator.random(200) * 5000).round(2),
            "colour": generator.choice(["red", "blue"], 200),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(generator.integers(0, 90, 200), "D"),
        }
    )
    return frame.assign(y=frame.price * 2 + 0.5)


def get_kinds(data):
    return {column["name"]: column["kind"] for column in data.schema["reading"]["columns"]}


def test_a_linear_target_is_learned_in_its_own_units():
    a, b = np.random.default_rng(0).random((2, 1000))
    pd.DataFrame({"a": a, "b": b, "y": 10 + 9 * a - 2 * b}).to_csv("line.csv", index=False)
    run = mlplab.train("data=table", "data.path=line.csv", "data.target=y", *FAST_OVERRIDES)
    assert run.metrics["test/r2"] > 0.99
    predicted = mlplab.load(run.dir).predict(pd.DataFrame({"b": [0.5], "a": [0.5]}))
    assert predicted["prediction"].item() == pytest.approx(13.5, abs=0.3)


def test_a_linear_function_of_skewed_values_is_learned(frame):
    amount = np.random.default_rng(0).lognormal(7, 0.7, 300)
    data = TableDataModule(frame.sample(300, replace=True, random_state=0).assign(price=amount, y=2 * amount), "y")
    assert mlplab.train("data=table", *FAST_OVERRIDES, data=data).metrics["val/r2"] > 0.98


def test_user_and_item_ids_predict_a_rating():
    generator = np.random.default_rng(0)
    users, items = generator.integers(0, 100, (2, 3000))
    ratings = generator.normal(size=100)[users] + generator.normal(size=100)[items] + generator.normal(0, 0.3, 3000)
    data = TableDataModule(pd.DataFrame({"user_id": users, "item_id": items}, dtype="category"), ratings)
    assert get_kinds(data) == {"user_id": "category", "item_id": "category"}
    assert mlplab.train("data=table", "trainer.max_epochs=10", *FAST_OVERRIDES, data=data).metrics["test/r2"] > 0.85


def test_new_rows_are_matched_by_name(frame):
    data = TableDataModule(frame, target="y")
    frame[frame.columns[::-1]].assign(extra=1).to_csv("reversed.csv", index=False)
    frame[:1].drop(columns="y").to_csv("one.csv", index=False)
    frame.drop(columns="y").to_csv("headerless.csv", index=False, header=False)
    for source in ["reversed.csv", "one.csv", "headerless.csv", frame.iloc[0]]:
        rows = encode_table_inputs(source, data.schema)
        assert torch.equal(rows, data.examples.inputs[: len(rows)])
    with pytest.raises(DataError, match="lacks the column 'colour'"):
        encode_table_inputs(frame.drop(columns="colour"), data.schema)


def test_an_outlier_in_validation_changes_no_statistic(frame):
    before = TableDataModule(frame.copy(), target="y", split_by_time="day")  # in a random split, an edited row may move
    frame.loc[before.examples.rows["val"][0], "price"] = 1e9
    after = TableDataModule(frame, target="y", split_by_time="day")
    assert after.schema == before.schema == json.loads(json.dumps(before.schema))
    assert after.examples.inputs.abs().max() < 20


def test_an_unseen_level_is_encoded_differently_from_seen_levels(frame):
    schema = TableDataModule(frame, target="y").schema
    rows = pd.concat([frame[:1].assign(colour=colour) for colour in ("red", "blue", "green")])
    outputs = MLPModule(schema).eval()(encode_table_inputs(rows, schema))
    assert outputs.isfinite().all() and len(outputs.unique()) == 3


def test_a_constant_column_with_one_missing_value_gives_a_finite_loss(frame):
    data = TableDataModule(frame.assign(half=[None] + [0.5] * 199), target="y")
    module = MLPModule(data.schema)
    assert module.loss(module(data.examples.inputs), data.examples.targets).isfinite()


def test_na_and_none_are_labels(frame):
    frame.assign(y=["NA", "EU", "None", "EU"] * 50).to_csv("regions.csv", index=False)
    examples = TableDataModule("regions.csv", "y").examples
    assert examples.classes == ["EU", "NA", "None"] and len(examples.targets) == 200


def test_rows_without_a_target_are_counted_and_still_predicted(frame):
    frame.assign(y=["NA", "0", "1", "1"] * 50).to_csv("missing.csv", index=False)
    data = TableDataModule("missing.csv", "y")
    assert data.examples.classes == ["0", "1"] and "150 with a target, 50 without" in data.examples.notes[0]
    assert len(encode_table_inputs("missing.csv", data.schema)) == 200
    assert next(read_labeled("missing.csv", data.schema)).names[:4] == [1, 2, 3, 5]


WRITERS = {
    "german.csv": lambda f, p: f.to_csv(p, index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "dollars[1].csv": lambda f, p: f.assign(price=f.price.map("${:,.2f}".format)).to_csv(p, index=False),
    "american.tsv": lambda f, p: f.to_csv(p, index=False, sep="\t", date_format="%m/%d/%y"),
    "titled.csv": lambda f, p: Path(p).write_text("Report,,,\n,,,\n" + f.to_csv(index=False)),
    "book.xlsx": lambda f, p: f.to_excel(p, index=False, startrow=2),
    "typed.parquet": lambda f, p: f.to_parquet(p),
}


@pytest.mark.parametrize("name", WRITERS)
def test_all_file_formats_give_equal_inputs(frame, name):
    WRITERS[name](frame, name)
    plain, saved = TableDataModule(frame, "y"), TableDataModule(name, "y")
    torch.testing.assert_close(saved.examples.inputs, plain.examples.inputs)
    torch.testing.assert_close(saved.examples.targets, plain.examples.targets)
    torch.testing.assert_close(encode_table_inputs(name, plain.schema), plain.examples.inputs)


@pytest.mark.parametrize(
    ("cells", "message", "reader"),
    [
        ([f"{n % 12 + 1}/02/2024" for n in range(40)], "day or the month", {"dayfirst": True}),
        ([f"1,{n * n % 900 + 100}" for n in range(40)], "thousands or decimals", {"decimal_separator": "."}),
    ],
)
def test_an_ambiguous_format_requires_a_setting(cells, message, reader):
    frame = pd.DataFrame({"x": cells, "y": ["a", "b"] * 20})
    with pytest.raises(DataError, match=message):
        TableDataModule(frame, "y").load()
    assert get_kinds(TableDataModule(frame, "y", reader=reader))["x"] in ("date", "number")


def test_id_columns_are_dropped_unless_overridden(frame):
    frame = frame.assign(row=range(200), order_id=[f"C-{n}" for n in range(200)], same=1)
    assert get_kinds(TableDataModule(frame, "y")) == {"price": "number", "colour": "category", "day": "date"}
    assert get_kinds(TableDataModule(frame, "y", columns={"row": "number"}))["row"] == "number"


def test_duplicates_and_groups_stay_in_one_split(frame):
    duplicated = pd.concat([frame, frame]).assign(id=range(400))
    for column, options in [("price", {}), ("day", {"split_by_group": "day", "folds": 3, "fold": 1})]:
        rows = TableDataModule(duplicated, "y", **options).examples.rows
        assert sum(duplicated[column].iloc[split].nunique() for split in rows.values()) == duplicated[column].nunique()


@given(st.lists(st.integers(0, 30), min_size=1), st.sampled_from([None, 3]), st.integers(0, 2))
def test_split_by_time_trains_only_on_earlier_rows(times, folds, fold):
    times = np.array(times, float)
    rows = split_by_time(times, SplitSizes(0.15, 0.15, folds, fold))
    spans = [times[split] for split in rows.values() if len(split)]
    assert all(spans[index].max() < spans[index + 1].min() for index in range(len(spans) - 1))
    assert np.array_equal(rows["test"], split_by_time(times, SplitSizes(0.15, 0.15))["test"])


def test_inherited_schema_keeps_the_encoding_and_the_classes(frame):
    frame["y"] = [3, 10, 20, 20] * 50
    first, second = TableDataModule(frame, "y"), TableDataModule(frame[frame.y > 3].iloc[:, ::-1], "y")
    second.inherited_schema = first.schema
    assert second.schema["classes"] == ["3", "10", "20"] and second.schema["reading"]["labels"] == [3, 10, 20]
    assert torch.equal(second.examples.inputs, first.examples.inputs[(frame.y > 3).tolist()])


@pytest.mark.parametrize("name", ["house_prices", "churn", "credit_risk", "bike_sharing", "sentiment"])
def test_each_experiment_trains_on_its_public_file(real_data_directory, name):
    for file in (real_data_directory / "tables").iterdir():
        Path(file.name).symlink_to(file)
    assert mlplab.train(f"experiment={name}", "trainer.max_epochs=1", *FAST_OVERRIDES).metrics["test/loss"] > 0


@pytest.mark.parametrize("settings", [{}, {"split_by_group": "shop"}])
def test_rows_keep_their_split_when_the_file_is_edited(frame, settings):
    frame = frame.assign(shop=[f"shop {row % 50}" for row in range(200)])

    def get_prices(table, split, **options):
        numbered = table.reset_index(drop=True).reset_index()
        return set(table.price.iloc[TableDataModule(numbered, "y", **settings, **options).examples.rows[split]])

    edited = frame[5:].sample(frac=1, random_state=0)
    assert not get_prices(frame, "train") & get_prices(edited, "test")
    assert get_prices(frame, "test") == get_prices(frame, "test", drop="colour", columns={"day": "category"})
    assert get_prices(frame, "test") == get_prices(frame.assign(empty=None), "test")
