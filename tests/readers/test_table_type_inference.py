"""Which columns are inputs, and of which kind."""

import numpy as np
import pandas as pd
import pytest

from mlplab import TableDataModule
from mlplab.errors import ConfigError, DataError

ROW_COUNT = 200
SHUFFLED = np.random.default_rng(0).permutation(ROW_COUNT) + 200
DAYS = pd.date_range("2020-01-01", periods=ROW_COUNT).strftime("%Y%m%d").astype(int)


@pytest.fixture
def frame():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 3)), columns=["a", "b", "y"])


def get_kinds(source, **settings):
    columns = TableDataModule(source, "y", **settings).schema["reading"]["columns"]
    return {column["name"]: column["kind"] for column in columns}


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("customer_id", SHUFFLED, None),
        ("customerID", [f"C-{number}" for number in SHUFFLED], None),
        ("Unnamed: 0", SHUFFLED // 2, None),
        ("customer_id", SHUFFLED % 50, "number"),
        ("zip", SHUFFLED % 50, "number"),
        ("sample", [f"C-{number}" for number in SHUFFLED], "category"),
        ("temperature", SHUFFLED, "number"),
        ("lines_of_code", SHUFFLED % 50, "number"),
        ("row", SHUFFLED, None),
        ("row", SHUFFLED % 60, "number"),
        ("chromosome", [*map(str, range(1, 24)), "X", "Y"] * 8, "category"),
        ("chromosome", [*map(str, range(1, 25)), "X"] * 8, "category"),
        ("choices", ["1,1", "1,10", "1,2", "2"] * 50, "category"),
        ("dilution", ["1:10", "1:20"] * 100, "category"),
        ("version", ["3.10.12", "3.11.10", "3.9.18", "3.12.11"] * 50, "category"),
        ("Unnamed: 3", SHUFFLED % 40, "number"),
        ("level_1", SHUFFLED % 60, "number"),
        ("paid", SHUFFLED, "number"),
        ("year", range(1800, 2000), "number"),
        ("order_date", DAYS, "number"),
        ("expiration", ["1d", "2h"] * 100, "category"),
        ("duration", [f"{number // 60}h {number % 60}m" for number in SHUFFLED], "number"),
    ],
)
def test_the_kind_is_the_same_in_a_frame_and_a_file(frame, name, values, expected):
    frame[name] = values
    frame.to_csv("table.csv", index=False)
    assert get_kinds(frame).get(name) == get_kinds("table.csv").get(name) == expected


def test_the_kind_does_not_depend_on_the_target(frame):
    shops = SHUFFLED % 40
    assert get_kinds(frame.assign(shop=shops, y=frame.y[shops].to_numpy()))["shop"] == "number"


def test_a_categorical_dtype_is_a_category(frame):
    table = frame.assign(a=pd.Categorical([10, 20, 70, 5] * 50), b=pd.cut(frame.b, 4), y=pd.Categorical(SHUFFLED % 40))
    table.drop(columns="b").to_parquet("table.parquet")
    assert get_kinds(table)["b"] == "category"
    for source in [table, "table.parquet"]:
        assert get_kinds(source)["a"] == "category"
        assert len(TableDataModule(source, "y").examples.classes) == 40


def test_a_row_counter_requires_a_setting(frame):
    table = frame.assign(instant=range(ROW_COUNT), y=frame.y.mask(frame.index == 9))
    with pytest.raises(DataError, match=r"data\.drop=\[instant\].*data\.columns=\{instant:number\}"):
        get_kinds(table)

    assert "instant" not in get_kinds(table, drop="instant")
    assert get_kinds(table, columns={"instant": "number"})["instant"] == "number"
    assert get_kinds(table, split_by_time="instant")["instant"] == "number"
    assert get_kinds(table[["instant", "y"]]) == {"instant": "number"}


@pytest.mark.parametrize(
    ("name", "values", "key"),
    [("candidate", range(ROW_COUNT), "candidate"), ("index", SHUFFLED % 60, "index"), ("#1 (mg)", range(ROW_COUNT), 3)],
)
def test_the_settings_that_an_ambiguous_index_suggests_resolve_it(frame, name, values, key):
    frame[name] = values
    with pytest.raises(DataError, match=rf"data\.drop=\[{key}\]"):
        get_kinds(frame)
    assert name not in get_kinds(frame, drop=[key])
    assert name in get_kinds(frame, columns={key: "number"})


def test_distinct_labels_do_not_hide_duplicate_rows(frame):
    table = pd.concat([frame, frame]).assign(reference=[f"R{index}" for index in range(2 * ROW_COUNT)])
    splits = TableDataModule(table, "y").examples.rows
    assert sum(table.a.iloc[rows].nunique() for rows in splits.values()) == ROW_COUNT


@pytest.mark.parametrize("change", [{"drop": "a"}, {"drop": [0]}, {"columns": {"a": "category"}}, {"target": "a"}])
def test_init_from_rejects_a_change_of_the_inputs(frame, change):
    frame["c"] = SHUFFLED % 3
    settings = {"target": "y", "drop": ["b"], "columns": {"c": "category"}}
    same, changed = TableDataModule(frame.drop(columns="b"), **settings), TableDataModule(frame, **settings | change)
    same.inherited_schema = changed.inherited_schema = TableDataModule(frame, **settings).schema

    assert same.schema["shape"] == same.inherited_schema["shape"]
    with pytest.raises(ConfigError, match="use of 'a'"):
        changed.load()


def test_attributes_changed_after_construction_are_validated_and_used(frame):
    data = TableDataModule(frame.assign(town=["NA", "N", "A", "B"] * 50), "y")
    data.missing, data.drop = "NA", "a"
    columns = {column["name"]: column for column in data.load().reading["columns"]}
    assert sorted(columns["town"]["levels"]) == ["", "A", "B", "N"]
    assert "a" not in columns

    data.columns = {"town": "word"}
    with pytest.raises(ConfigError, match=r"data\.columns\.town"):
        data.load()
