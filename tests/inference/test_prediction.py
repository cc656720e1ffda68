import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlplab.files import escape_csv_formula
from mlplab.inference.prediction import write_predictions_csv

TEXTS = st.text('a,"\r\n%s =é', max_size=4)


@given(st.lists(st.tuples(TEXTS, st.floats(allow_nan=False), st.floats(0, 1)), min_size=1), TEXTS)
def test_csv_output_round_trips(rows, target):
    names, values, confidences = zip(*rows)
    table = {"input": np.array(names), f"prediction_{target}": np.array(values), "confidence": np.array(confidences)}
    file = io.StringIO(newline="")
    assert write_predictions_csv(file, [table, table]) == 2 * len(rows)

    file.seek(0)
    expected = [[escape_csv_formula(name), repr(value), f"{confidence:.6f}"] for name, value, confidence in rows]
    assert list(csv.reader(file)) == [list(table), *expected, *expected]


@pytest.mark.parametrize("values", [[1, 0], [True, False], [np.inf, 0.5], [1e13, np.nan], np.float16([0.5, 0])])
def test_csv_output_supports_any_numeric_column(values):
    table = {"input": np.arange(2), "confidence": np.array(values), "pair": np.array([[1], [2]])}
    write_predictions_csv(file := io.StringIO(), [table])
    assert file.getvalue().splitlines()[1:] == [f"{row},{value:.6f},[{row + 1}]" for row, value in enumerate(values)]
