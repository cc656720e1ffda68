from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from mlplab import ToyDataModule
from mlplab.errors import DataError
from mlplab.readers.arrays import read_inputs, read_labeled

SCHEMA = ToyDataModule().schema
POINTS = [[0.5, 1.0], [2.0, -3.0], [4.0, 5.25]]


def read_values(source):
    return torch.cat([chunk.inputs for chunk in read_inputs(source, SCHEMA)]).tolist()


@pytest.mark.parametrize("array_type", [list, np.array, torch.tensor, pd.DataFrame])
def test_all_array_types_give_equal_inputs(array_type):
    assert read_values(array_type(POINTS)) == POINTS


def test_one_input_needs_no_batch_dimension():
    assert read_values([0.5, 1]) == [[0.5, 1]]


@pytest.mark.parametrize(
    "text",
    [
        "0.5,1\n2,-3\n4,5.25\n",
        "x,y\n0.5,1\n2,-3\n4,5.25",
        "\ufeffx;y\r\n0.5;1\r\n2;-3\r\n4;5.25\r\n",
        "0.5\t1\n2\t-3\n4\t5.25\n",
    ],
)
def test_a_csv_loses_no_row_with_or_without_a_header(text):
    Path("points [1].csv").write_bytes(text.encode())
    assert read_values("points [1].csv") == POINTS


def test_large_file_is_read_in_chunks_with_row_indices():
    values = np.random.default_rng(0).random((300_000, 2), np.float32)
    np.save("points.npy", values)
    chunks = list(read_inputs("points.npy", SCHEMA))
    assert len(chunks) > 1
    assert [name for chunk in chunks for name in chunk.names] == list(range(len(values)))
    assert np.array_equal(torch.cat([chunk.inputs for chunk in chunks]), values)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([[1, 2, 3]], r"shape \[2\]"),
        ([[1, 2], [3]], "differ in length"),
        ([[1, 2], [np.nan, 2]], "Row 1"),
        ([["a", "b"]], "numbers only"),
        ("missing.csv", "missing.csv"),
    ],
)
def test_invalid_inputs_are_rejected(source, message):
    with pytest.raises(DataError, match=message):
        read_values(source)


def test_a_pickled_array_is_not_loaded():
    np.save("objects.npy", np.array([[{}, {}]]))
    with pytest.raises(DataError, match=r"objects\.npy"):
        read_values("objects.npy")


def test_targets_are_class_names_or_indices():
    schema = SCHEMA | {"classes": ["no", "yes"]}
    Path("labeled.csv").write_text("x,y,label\n0,1,yes\n1,1,no\n")
    for source in ("labeled.csv", np.array([[0.0, 1, 1], [1, 1, 0]]), ([[0, 1], [1, 1]], ["yes", "no"])):
        (chunk,) = read_labeled(source, schema)
        assert (chunk.inputs.tolist(), chunk.targets.tolist()) == ([[0, 1], [1, 1]], [1, 0])
    with pytest.raises(DataError, match="no class 'yess'"):
        list(read_labeled(([[0, 1]], ["yess"]), schema))
