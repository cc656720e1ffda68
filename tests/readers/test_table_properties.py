"""A clean table is used unchanged, whether it is a DataFrame or a CSV, Parquet or Excel file."""

import zlib

import numpy as np
import openpyxl
import pandas as pd
import pytest

import mlplab

ROW_COUNT = 120
FORMATS = ("frame", "csv", "parquet", "xlsx")
ID_COLUMNS = ("id", "customer_id")
OVERRIDES = ("data=table", "trainer.max_epochs=1", "model.hidden=[8]", "figures=false", "threads=1")


def sample_normal(rng, mean=0, std=1):
    return rng.normal(mean, std, ROW_COUNT).round(4)


def sample_labels(rng, *labels):
    return rng.permutation(np.resize(np.array(labels, object), ROW_COUNT)).tolist()


def sample_rare_labels(rng, common, rare):
    return sample_labels(rng, *[common] * 9, rare)


def sample_counter(rng, start):
    return start + rng.permutation(ROW_COUNT)


def sample_timedeltas(rng, unit, limit):
    return pd.to_timedelta(rng.integers(0, limit, ROW_COUNT), unit=unit)


def sample_dates(rng, unit, limit):
    return pd.Timestamp("2021-01-01") + sample_timedeltas(rng, unit, limit)


def replace_values(rng, values, replacements):
    series = pd.Series(values)
    series.iloc[rng.choice(ROW_COUNT, len(replacements), replace=False)] = replacements
    return series


def create_dilution_series(rng):
    """The last row of each series is close to the sum of the rows above it."""
    concentration = np.resize(2.0 ** np.arange(12), ROW_COUNT)
    scale = rng.integers(1, 50, ROW_COUNT // 12).repeat(12) + 0.5
    return {"dose": concentration * scale, "volume": concentration * 3, "y": concentration * scale / 4}


def create_summary_like_rows(rng, aggregate):
    """The last row is an aggregate of the others, and has an ordinary label."""
    frame = pd.DataFrame({name: sample_normal(rng, 50, 10) for name in ("a", "b", "y")})
    frame.iloc[-1] = frame.iloc[:-1].agg(aggregate).round(8)
    return {"site": sample_labels(rng, "north", "south"), **frame}


def create_letter_columns(rng):
    """Two data rows consist of the column names."""
    frame = pd.DataFrame({name: sample_labels(rng, *"ABCDEFGHIJKLMNOPQRST") for name in "ABCD"})
    frame.iloc[[30, 70]] = [list("DCBA"), list("ABCD")]
    return {**frame, "y": sample_labels(rng, "early", "late")}


# Each factory returns the columns of a table. The last column is the target.
TABLE_FACTORIES = {
    "heavy_tails": lambda rng: {
        "ratio": rng.standard_cauchy(ROW_COUNT).round(4),
        "income": rng.lognormal(10, 2, ROW_COUNT).round(2),
        "y": rng.pareto(0.7, ROW_COUNT).round(4),
    },
    "peaks": lambda rng: {
        "rain": replace_values(rng, sample_normal(rng, 5), [900.5, 9999, -999]),
        "y": replace_values(rng, sample_normal(rng, 20), [2500.5, 3100.25]),
    },
    "ids_and_magnitudes": lambda rng: {
        "id": np.arange(ROW_COUNT),
        "customer_id": [f"C{number:05}" for number in sample_counter(rng, 100)],
        "tiny": [float(f"{value}e-12") for value in rng.integers(1, 999, ROW_COUNT)],
        "large": rng.integers(10**12, 10**13, ROW_COUNT),
        "y": sample_normal(rng, 1e9, 100),
    },
    "counters_with_quantity_names": lambda rng: {
        "lines_of_code": rng.choice(90_000, ROW_COUNT, replace=False),
        "temperature": sample_counter(rng, 200),
        "number_of_visits": sample_counter(rng, 0),
        "humid": sample_counter(rng, 1),
        "y": sample_labels(rng, *range(12, 42)),
    },
    "dilution_series": create_dilution_series,
    "mean_imputed_row": lambda rng: create_summary_like_rows(rng, "mean"),
    "row_equal_to_sum": lambda rng: create_summary_like_rows(rng, "sum"),
    "letter_columns": create_letter_columns,
    "case_distinct_labels": lambda rng: {
        "genotype": sample_rare_labels(rng, "AA", "aa"),
        "unit": sample_rare_labels(rng, "mW", "MW"),
        "dose": sample_normal(rng),
        "y": sample_rare_labels(rng, "BB", "bb"),
    },
    "versions_and_numeric_labels": lambda rng: {
        "python": sample_labels(rng, "3.1", "3.10", "3.9", "3.11"),
        "release": sample_labels(rng, "1.2.3", "1.2.30", "1.10.3"),
        "branch": sample_labels(rng, "01", "1", "001", "2"),
        "chromosome": sample_labels(rng, *map(str, range(1, 23)), "X", "Y"),
        "depth": sample_normal(rng),
        "y": sample_labels(rng, "+", "-"),
    },
    "comma_labels_beside_three_decimals": lambda rng: {
        "options": sample_labels(rng, "1,2", "1,3", "2,3"),
        "width": (rng.integers(100, 9999, ROW_COUNT) * 10 + 3) / 1000,
        "y": (rng.integers(100, 9999, ROW_COUNT) * 10 + 1) / 1000,
    },
    "punctuation_and_unicode": lambda rng: {
        "size; nominal": sample_labels(rng, '5" disk', "a,b", "a;b", "a|b", "#1 pick", "it's", "two\nlines"),
        "città": sample_labels(rng, "Zürich", "Zurich", "東京", "Αθήνα"),
        "language": sample_labels(rng, "C", "C++", "C#"),
        "y": sample_labels(rng, "A+", "A", "A-"),
    },
    "labels_like_totals_and_missing_markers": lambda rng: {
        "surgery": sample_rare_labels(rng, "Partial", "Total"),
        "rating": sample_labels(rng, "Good", "Average", "Poor"),
        "country": sample_labels(rng, "NA", "DE", "NO"),
        "garage": sample_labels(rng, "None", "Attached", None),
        "area": sample_normal(rng),
        "y": sample_labels(rng, "None", "Mild", "Severe"),
    },
    "year_headers": lambda rng: {
        "region": sample_labels(rng, "north", "south", "east"),
        **{year: sample_normal(rng, 100, 20) for year in range(2019, 2024)},
    },
    "dates_and_durations": lambda rng: {
        "lap": sample_timedeltas(rng, "s", 7200),
        "delay": sample_timedeltas(rng, "s", 7200) - pd.Timedelta(hours=1),
        "uptime": sample_timedeltas(rng, "s", 10**6),
        "day": sample_dates(rng, "D", 900),
        "timestamp": sample_dates(rng, "s", 10**8),
        "founded": replace_values(rng, sample_dates(rng, "D", 900), [pd.Timestamp("1950-06-01"), pd.NaT]),
        "y": sample_normal(rng, 50, 10),
    },
    "booleans_and_missing_values": lambda rng: {
        "color": sample_labels(rng, "red", "blue", None),
        "sparse": replace_values(rng, sample_normal(rng), [np.nan] * 100),
        "count": replace_values(rng, rng.integers(0, 9, ROW_COUNT).astype(float), [np.nan] * 20),
        "member": sample_labels(rng, True, False),
        "answer": sample_labels(rng, "yes", "no"),
        "consent": sample_labels(rng, True, False, None),
        "age": sample_normal(rng),
        "y": sample_labels(rng, True, False),
    },
    "duplicate_rows": lambda rng: {
        "rooms": sample_labels(rng, 1, 2, 3, 4, 5),
        "floor": sample_labels(rng, 0, 1, 2, 3),
        "y": sample_labels(rng, 0, 1, 2),
    },
}


def create_table(name, seed=0):
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return pd.DataFrame(TABLE_FACTORIES[name](rng))


def write_workbook(frame, path):
    """`DataFrame.to_excel` would write durations as plain numbers."""
    workbook = openpyxl.Workbook()
    workbook.active.append(list(frame.columns))
    for row in frame.astype(object).itertuples(index=False):
        workbook.active.append([None if pd.isna(value) else value for value in row])
    workbook.save(path)


def write_sources(frame, directory):
    """Return the table in each of FORMATS."""
    paths = {suffix: str(directory / f"table.{suffix}") for suffix in FORMATS[1:]}
    frame.to_csv(paths["csv"], index=False)
    frame.rename(columns=str).to_parquet(paths["parquet"])
    write_workbook(frame, paths["xlsx"])
    return {"frame": frame, **paths}


@pytest.fixture(scope="module", params=TABLE_FACTORIES)
def frame(request):
    return create_table(request.param)


@pytest.fixture(scope="module")
def sources(frame, tmp_path_factory):
    return write_sources(frame, tmp_path_factory.mktemp("sources"))


@pytest.fixture(scope="module")
def datamodules(frame, sources):
    target = "y" if "y" in frame else -1
    return {name: mlplab.TableDataModule(source, target=target) for name, source in sources.items()}


@pytest.fixture(scope="module")
def model(datamodules, tmp_path_factory):
    """One model stands for all formats, since they give identical training data."""
    directory = tmp_path_factory.mktemp("model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLPLAB_CACHE", str(directory / "cache"))
        run = mlplab.train(*OVERRIDES, f"hydra.run.dir={directory / 'run'}", data=datamodules["csv"])
    return mlplab.load(run)


def is_regression(frame):
    return frame.iloc[:, -1].nunique() > 20


def encode_column_values(model, frame, name, values):
    """Encode copies of the first row that differ only in the column `name`."""
    rows = frame.iloc[[0] * len(values)].reset_index(drop=True)
    rows[name] = values.reset_index(drop=True)
    return model.encode(rows)


def test_every_row_is_in_exactly_one_split(frame, datamodules):
    for name, data in datamodules.items():
        indices = np.concatenate(list(data.examples.rows.values()))
        assert sorted(indices) == list(range(len(frame))), name


def test_targets_are_unchanged(frame, datamodules):
    for name, data in datamodules.items():
        targets = data.examples.targets.tolist()
        if is_regression(frame):
            assert targets == frame.iloc[:, -1].tolist(), name
        else:
            labels = [data.schema["classes"][index] for index in targets]
            assert labels == frame.iloc[:, -1].map(str).tolist(), name


def test_all_formats_give_identical_training_data(datamodules):
    expected = datamodules["frame"].examples
    for name, data in datamodules.items():
        np.testing.assert_array_equal(data.examples.inputs, expected.inputs, err_msg=name)
        np.testing.assert_array_equal(data.examples.targets, expected.targets, err_msg=name)
        np.testing.assert_equal(data.examples.rows, expected.rows, err_msg=name)


def test_distinct_values_stay_distinct_in_every_column_except_ids(frame, datamodules, model):
    training_rows = frame.iloc[datamodules["csv"].examples.rows["train"]]
    for name in frame.columns[:-1]:
        values = training_rows[name].drop_duplicates()
        encoded = encode_column_values(model, frame, name, values)
        assert len(np.unique(encoded, axis=0)) == (1 if name in ID_COLUMNS else len(values)), name


def test_numbers_dates_and_durations_keep_their_order(frame, datamodules, model):
    training_rows = frame.iloc[datamodules["csv"].examples.rows["train"]]
    inputs = training_rows.iloc[:, :-1].drop(columns=[*ID_COLUMNS], errors="ignore")
    for name, column in inputs.select_dtypes(["number", "datetime", "timedelta"]).items():
        values = column.dropna().drop_duplicates().sort_values()
        differences = np.diff(encode_column_values(model, frame, name, values), axis=0)
        assert (differences > 0).all(axis=0).any(), name


def test_all_formats_predict_the_same_for_every_row(frame, sources, model):
    expected = model.predict(frame)
    assert expected["input"].tolist() == list(range(len(frame)))
    for name, source in sources.items():
        pd.testing.assert_frame_equal(model.predict(source), expected, check_exact=True, obj=name)


def test_evaluate_matches_metrics_computed_from_predictions(frame, sources, model):
    predictions = model.predict(frame)["prediction"]
    if is_regression(frame):
        errors = predictions - frame.iloc[:, -1]
        expected = {"test/rmse": np.sqrt((errors**2).mean()), "test/mae": errors.abs().mean()}
    else:
        expected = {"test/acc": (predictions.map(str) == frame.iloc[:, -1].map(str)).mean()}

    for name, source in sources.items():
        evaluation = model.evaluate(source)
        assert {key: evaluation[key] for key in expected} == pytest.approx(expected, rel=1e-5), name


def test_mixed_currencies_are_not_pooled(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"price": sample_labels(rng, "$5", "¥5", "$20", "¥20"), "y": sample_normal(rng)})
    for name, source in write_sources(table, tmp_path).items():
        with pytest.raises(mlplab.UserError, match="currencies"):
            mlplab.TableDataModule(source, target="y").load()

        data = mlplab.TableDataModule(source, target="y", columns={"price": "category"})
        assert len(np.unique(data.examples.inputs, axis=0)) == 4, name


@pytest.mark.parametrize("kind", ["date", "category"])
def test_excel_durations_match_typed_durations_under_a_specified_kind(kind, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"lap": 7 * sample_timedeltas(rng, "min", 20), "y": sample_normal(rng)})
    sources = write_sources(table, tmp_path)

    expected, actual = (
        mlplab.TableDataModule(sources[name], target="y", columns={"lap": kind}) for name in ("frame", "xlsx")
    )
    np.testing.assert_array_equal(actual.examples.inputs, expected.examples.inputs)
    assert actual.schema["reading"]["columns"] == expected.schema["reading"]["columns"]
