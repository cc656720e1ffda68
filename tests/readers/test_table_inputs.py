"""Batched reading of new rows for a trained model."""

import gzip
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import encode_table_inputs
from hypothesis import given
from hypothesis import strategies as st

from mlplab import TableDataModule
from mlplab.errors import DataError
from mlplab.readers.table import inputs
from mlplab.readers.table.encoding import fit_scale, rank_values


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    a, b = random.uniform(1, 400, (2, 200)).round(2)
    frame = pd.DataFrame({"a": a, "b": b, "c": random.choice(["red", "blue"], 200), "y": a + b})
    frame.to_csv("plain.csv", index=False)
    return frame


@given(st.lists(st.integers(-5, 50), min_size=3).filter(lambda values: len(set(values)) > 2))
def test_a_rank_depends_on_no_other_row(known):
    scale = fit_scale(np.array(known, float), bounded=False, ranked=True)
    values = np.array([np.nan, 99, *known, -99, 0.5])
    assert rank_values(values, scale).tolist() == [rank_values(value[None], scale)[0] for value in values]


def test_number_format_can_change_in_a_later_batch(frame, monkeypatch):
    monkeypatch.setattr(inputs, "BATCH_ROWS", 50)
    schema, written = TableDataModule("plain.csv", "y").schema, frame.astype(object)
    written.loc[120, "a"] = f"${frame.a[120]}"
    written.to_csv("new.csv", index=False)
    assert np.array_equal(encode_table_inputs("new.csv", schema), encode_table_inputs(frame, schema))

    written.loc[180, "b"] = "many"
    written.to_csv("new.csv", index=False)
    with pytest.raises(DataError, match="row 180 has 'many'"):
        encode_table_inputs("new.csv", schema)


@pytest.mark.parametrize("name", ["it's {1}.csv", "p[l]ain.csv", "a\\[b].csv", "y=1/größe.csv", "packed.csv.gz"])
def test_a_file_is_read_under_any_name(frame, name):
    content = frame[::-1].to_csv(index=False).encode()
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    schema = TableDataModule("plain.csv", "y").schema
    assert np.array_equal(encode_table_inputs(name, schema), encode_table_inputs(frame[::-1], schema))


def test_closing_a_partly_read_table_stops_the_reader_thread(frame, monkeypatch):
    monkeypatch.setattr(inputs, "BATCH_ROWS", 50)
    schema, before = TableDataModule("plain.csv", "y").schema, set(threading.enumerate())
    chunks = inputs.read_inputs("plain.csv", schema)
    assert next(chunks).names == list(range(50))
    chunks.close()
    assert set(threading.enumerate()) <= before


def test_predict_returns_a_row_for_a_total_whose_label_is_in_a_number_column(frame):
    schema = TableDataModule("plain.csv", "y").schema
    text = frame.to_csv(index=False)
    Path("new.csv").write_text(text + f"Total,{frame.b.sum()},,{frame.y.sum()}\n")
    assert len(encode_table_inputs("new.csv", schema)) == 201

    Path("new.csv").write_text(text + "Total,1.5,,2.5\n")
    with pytest.raises(DataError, match="Total"):
        encode_table_inputs("new.csv", schema)


def test_a_repeated_header_is_not_predicted(frame):
    schema = TableDataModule("plain.csv", "y").schema
    Path("new.csv").write_text(frame[:50].to_csv(index=False) + frame[50:].to_csv(index=False))
    assert np.array_equal(encode_table_inputs("new.csv", schema), encode_table_inputs(frame, schema))


def test_new_rows_have_a_subheader_only_if_training_had_one(frame):
    Path("units.csv").write_text(frame.to_csv(index=False).replace("\n", "\nkg,cm,,EUR\n", 1))
    assert len(encode_table_inputs("units.csv", TableDataModule("units.csv", "y").schema)) == 200
    with pytest.raises(DataError, match="kg"):
        encode_table_inputs("units.csv", TableDataModule("plain.csv", "y").schema)


def test_a_first_line_that_could_be_a_header_or_data_needs_a_setting():
    letters = pd.DataFrame(np.random.default_rng(0).choice(list("ABCD"), (120, 4)), columns=list("ABCD"))
    letters.assign(y=["early", "late"] * 60).to_csv("letters.csv", index=False)
    with pytest.raises(DataError, match="header:true"):
        TableDataModule("letters.csv", -1).load()

    for data in [TableDataModule("letters.csv", -1, reader={"header": True}), TableDataModule("letters.csv", "y")]:
        assert len(encode_table_inputs("letters.csv", data.schema)) == len(data.examples.inputs) == 120
