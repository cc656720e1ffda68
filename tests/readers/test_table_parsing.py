"""Numbers, durations, dates, vectors and labels are parsed by rules that read only their own column."""

from dataclasses import asdict
from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import encode_table_inputs

from mlplab import TableDataModule
from mlplab.errors import DataError
from mlplab.readers.table.inputs import read_labeled
from mlplab.readers.table.parsing import ParsingOptions, match_labels
from mlplab.readers.table.values import normalize_cells
from mlplab.runs.upgrade import upgrade_file_options


def parse_column(cells, options=None, kind="number", fit=True):
    columns = {"x": normalize_cells(pa.chunked_array([cells]))}
    return (options or ParsingOptions()).parse(columns, {"x": kind}, np.arange(len(cells)), fit)["x"].tolist()


def fit_options(cells, delimiter=None, kind="number"):
    options = ParsingOptions(delimiter=delimiter)
    parse_column(cells, options, kind)
    return options


@pytest.fixture
def frame():
    rng, row_count = np.random.default_rng(0), 80
    columns = {
        "fraction": rng.integers(1, 99, row_count) / 100,
        "area": rng.integers(300, 3000, row_count),
        "depth": rng.uniform(1, 9, row_count).round(3),
        "member": rng.random(row_count) < 0.5,
        "duration": pd.to_timedelta(rng.integers(600, 9000, row_count), "s"),
        "born": pd.Timestamp("1970-01-01") + pd.to_timedelta(rng.integers(0, 20_000, row_count), "D"),
        "town": rng.choice(["Graz", "Köln"], row_count),
        "y": rng.normal(size=row_count).round(4),
    }
    return pd.DataFrame(columns)


def format_as_german(frame):
    return frame.assign(
        fraction=frame.fraction.map("{:.0%}".format),
        area=frame.area.map("{:,}_0".format).str.replace(",", ".").str.replace("_", ","),
        member=frame.member.astype(int),
        duration=[f"{seconds // 60}:{seconds % 60:02}" for seconds in frame.duration.dt.seconds],
        born=frame.born.dt.strftime("%d.%m.%y"),
    )


def test_every_format_gives_the_same_inputs(frame):
    frame.to_csv("plain.csv", index=False)
    frame.to_parquet("typed.parquet")
    frame.assign(duration=format_as_german(frame).duration).to_excel("book.xlsx", index=False)
    format_as_german(frame).to_csv("german.csv", index=False, sep=";", decimal=",")
    sources = [frame, "plain.csv", "typed.parquet", "book.xlsx", "german.csv"]

    datamodules = [TableDataModule(source, "y") for source in sources]
    for data in datamodules:
        for source in sources:
            torch.testing.assert_close(encode_table_inputs(source, data.schema), data.examples.inputs)
    for data in datamodules[1:4]:  # in german.csv, member is a number
        torch.testing.assert_close(data.examples.inputs, datamodules[0].examples.inputs)
        assert np.array_equal(data.examples.keys, datamodules[0].examples.keys)


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["1.234", "2.5"], ";", [1.234, 2.5]),
        (["1,234", "2,5"], ",", [1.234, 2.5]),
        (["1.234", "985"], ",", [1.234, 985]),
        (["1,234", "5,678"], ",", [1234, 5678]),
        (["1,234", "5,678"], ";", [1.234, 5.678]),
        (["1,234", "985"], ";", [1.234, 985]),
        (["1.234", "5.678"], "\t", [1.234, 5.678]),
        (["1.234", "985"], None, [1.234, 985]),
        (["$1,234", "($2.5M)"], ";", [1234, -2.5e6]),
        (["76.7 kg", "80kg"], None, [76.7, 80]),
        (["EUR 3,20", "EUR 4"], None, [3.2, 4]),
        (["45%", "0.5"], None, [0.45, 0.5]),
        (["<1", ">20", "20+"], None, [0.5, 20.5, 20]),
        (["2h 50m", "45m", "1d 2h", "1d2h", "30 s"], None, [10_200, 2700, 93_600, 93_600, 30]),
        (["77:10:09", "45:30", "1 day, 2:00:00", "PT1H5M"], None, [277_809, 2730, 93_600, 3900]),
        (["5 m", "7 m"], None, [5, 7]),
    ],
)
def test_number_formats(cells, delimiter, expected):
    assert parse_column(cells, ParsingOptions(delimiter=delimiter)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("cells", "delimiter"),
    [(["1,234", "5,678"], "\t"), (["1.234", "5.678"], ";"), (["1,234", "985"], None), (["1.234", "-999"], ";")],
)
def test_an_ambiguous_separator_requires_the_setting(cells, delimiter):
    with pytest.raises(DataError, match="decimal_separator"):
        parse_column(cells, ParsingOptions(delimiter=delimiter))
    assert parse_column(cells, ParsingOptions(delimiter=delimiter, decimal=cells[0][1]))[0] == 1.234


@pytest.mark.parametrize("seed", range(20))
def test_a_formatted_number_is_recovered_or_rejected(seed):
    rng = np.random.default_rng(seed)
    for delimiter, translation in [(",", ",."), ("\t", ",."), (";", ".,")]:
        precision = rng.integers(0, 5)
        expected = rng.uniform(100, 10.0 ** rng.integers(3, 8), 50).round(precision)
        cells = [f"{value:,.{precision}f}".translate(str.maketrans(",.", translation)) for value in expected]
        try:
            assert parse_column(cells, ParsingOptions(delimiter=delimiter)) == pytest.approx(expected)
        except DataError:
            assert precision == 0 and delimiter != ","


def test_other_columns_do_not_change_a_number_format(frame):
    table = frame[["depth"]].assign(choices=["1", "1,2", "2,3", "3"] * 20, y=frame.depth + 40)
    table.to_csv("survey.csv", index=False, float_format="%.3f")
    assert TableDataModule("survey.csv", "y").examples.targets.tolist() == pytest.approx(table.y.tolist())


def test_new_rows_use_the_decimal_separator_of_training():
    options = fit_options(["2,5", "1.234,5"], ";")
    assert parse_column(["7.062"], options, fit=False) == [7062]
    assert parse_column(["7.062", "8.85"], options, fit=False) == [7.062, 8.85]
    with pytest.raises(DataError, match="two ways"):
        parse_column(["7,062", "8.85"], options, fit=False)

    comma_delimited = ParsingOptions.from_reading({"spelling": asdict(options)}, ",")
    assert parse_column(["7.062"], comma_delimited, fit=False) == [7.062]


@pytest.mark.parametrize(
    ("training_cells", "new_cells", "message"),
    [
        (["$5", "$6"], ["¥700"], "currencies"),
        (["5 kg", "6 kg"], ["3 lb"], "3 lb"),
        ([timedelta(hours=5)], [0.25], "time unit"),
        (["2h 50m"], ["0.25"], "time unit"),
        ([0.25], [timedelta(hours=5)], "durations"),
        (["5", "6"], ["5m"], "5m"),
    ],
)
def test_new_rows_in_another_unit_are_rejected(training_cells, new_cells, message):
    with pytest.raises(DataError, match=message):
        parse_column(new_cells, fit_options(training_cells), fit=False)


def test_mixed_currencies_are_rejected():
    with pytest.raises(DataError, match=r"\$ and ¥"):
        parse_column(["$5"] * 5000 + ["¥700"])


def test_a_typed_duration_is_converted_to_the_unit_of_training():
    assert parse_column([timedelta(hours=36)], fit_options(["3 days", "5 days"]), fit=False) == [1.5]


def test_new_dates_in_the_other_order_are_rejected():
    options = fit_options(["25/03/2023"], kind="date")
    with pytest.raises(DataError, match="should start with the day"):
        parse_column(["03/04/2023", "03/25/2023"], options, "date", fit=False)


def test_a_distant_date_is_kept(frame):
    table = frame.astype({"born": str})
    table.loc[:29, "born"] = "9999-12-31"
    columns = {column["name"]: column for column in TableDataModule(table, "y").schema["reading"]["columns"]}
    assert not columns["born"]["blanks"]
    assert columns["born"]["scales"]["trend"]["high"] == pd.Timestamp("9999-12-31").timestamp()


def test_a_vector_is_encoded_by_component():
    vectors = np.random.default_rng(0).normal(size=(80, 3)).round(3)
    frame = pd.DataFrame({"v": [None, *vectors[1:]], "y": vectors.sum(1)})
    frame.to_parquet("v.parquet")
    frame.to_csv("v.csv", index=False)

    data = TableDataModule("v.parquet", "y")
    assert np.corrcoef(data.examples.inputs[1:, 2], vectors[1:, 2])[0, 1] > 0.999
    torch.testing.assert_close(TableDataModule("v.csv", "y").examples.inputs, data.examples.inputs)
    assert encode_table_inputs(frame[:1], data.schema)[0].tolist() == data.examples.inputs[0].tolist()
    with pytest.raises(DataError, match="list of 3 numbers"):
        encode_table_inputs(frame[:1].assign(v=[[1.0, 2.0]]), data.schema)


@pytest.mark.parametrize(
    "labels", [["AA", "Aa", "aa"], ["3.1", "3.2", "3.10"], ["1", "2", "01"], ["Inc", "Ltd", "Inc."], ["x2", "y", "x²"]]
)
def test_distinct_labels_stay_distinct_however_rare(frame, labels):
    cells = np.repeat(labels, [60, 15, 5])
    table = frame.assign(town=cells, y=cells)
    data = TableDataModule(table, "y")

    assert [data.examples.classes[index] for index in next(read_labeled(table, data.schema)).targets] == list(cells)
    assert len(encode_table_inputs(frame.iloc[[0, 0, 0]].assign(town=labels), data.schema).unique(dim=0)) == 3


def test_an_unseen_label_matches_only_an_equal_integer_or_boolean():
    assert match_labels(["AA", "Aa", ">50K", "7"], ["aa", ">50k.", "007", "7.0"]).tolist() == [-1, -1, -1, 3]
    assert match_labels(["False", "True"], ["1", "no"]).tolist() == [1, 0]


def test_a_format_2_schema_keeps_its_merged_labels_and_pooled_currencies():
    reading = {"spelling": {"missing": []}, "reader": {}}
    upgrade_file_options(reading)
    options = ParsingOptions.from_reading(reading, ";")
    assert match_labels(["AA", "Aa"], ["aa", "Aa"], options.legacy).tolist() == [0, 1]
    assert parse_column(["$5", "¥7.125"], options) == [5, 7.125]
    assert ParsingOptions.from_reading({"spelling": asdict(options)}).legacy


def test_prediction_warns_about_unseen_values(frame):
    table = frame.assign(fraction=format_as_german(frame).fraction, ticket=[f"T-{index}" for index in range(80)])
    schema = TableDataModule(table, "y").schema
    assert len(encode_table_inputs(table, schema)) == 80  # pytest turns a warning into an error

    with pytest.warns(UserWarning, match="80 of 80 rows, 'town'"):
        encode_table_inputs(table.assign(town="Wien"), schema)


def test_a_missing_marker_is_case_sensitive():
    assert parse_column(["NA", "Na"], ParsingOptions(missing=["NA"]), "category") == ["", "Na"]


def test_a_two_digit_year_has_a_fixed_century_or_is_rejected():
    expected = parse_column(["1969-01-31", "2049-01-31"], kind="date")
    assert parse_column(["31.01.69", "31.01.49"], kind="date") == expected
    with pytest.raises(DataError, match="century"):
        parse_column(["31.01.55"], kind="date")


@pytest.mark.parametrize(("name", "cell"), [("depth", "low"), ("y", "low"), ("y", ">100")])
def test_a_word_among_numbers_or_a_bound_in_the_target_requires_a_setting(frame, name, cell):
    table = frame.astype({name: str})
    table.loc[:19, name] = cell
    with pytest.raises(DataError, match=rf"'{cell}'.*data\.missing"):
        TableDataModule(table, "y").load()
    assert len(TableDataModule(table, "y", missing=cell).examples.targets) == (60 if name == "y" else 80)
