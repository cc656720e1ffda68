"""Every line of a table is used or skipped with a reason, or else the file is rejected with the cause."""

import csv
import gzip
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.sparse

from mlplab.errors import DataError
from mlplab.readers.table import delimited, io, rows
from mlplab.runs.upgrade import upgrade_config


def create_sales(seed=0, row_count=60):
    generator = np.random.default_rng(seed)
    ads, staff = generator.uniform(1, 99, (2, row_count)).round(2)
    region = np.sort(generator.choice(["east", "north", "south"], row_count))
    y = (3 * ads + 9 * staff + generator.normal(0, 5, row_count)).round(1)
    return pd.DataFrame({"region": region, "ads": ads, "staff": staff, "y": y})


def create_summary_row(frame, label, function="sum"):
    return pd.DataFrame([{"region": label, **frame.drop(columns="region").agg(function).round(2)}])


def load_table(source, **options):
    return rows.LoadedTable(io.open_table(source, options))


def load_text(text, name="table.csv", **options):
    Path(name).write_bytes(text.encode())
    return load_table(name, **options)


def get_cells(loaded):
    return [loaded[name].to_pylist() for name in loaded.columns]


def get_last_column(loaded):
    return [float(str(cell).replace(",", ".")) for cell in get_cells(loaded)[-1]]


@pytest.mark.parametrize("seed", range(12))
def test_each_line_is_used_or_skipped_for_its_reason(seed):
    generator, frame = np.random.default_rng(seed), create_sales(seed)
    separator, line_end = generator.choice([",", ";", "\t", "|"]), generator.choice(["\n", "\r\n", "\r"])
    header = separator.join(frame.columns)
    total = create_summary_row(frame, generator.choice(["Σ", "Total:", "Summe", "合計"]))
    extra_lines = {
        rows.EMPTY: separator * 3,
        rows.HEADER: header,
        rows.FOOTNOTE: "Source: the head office",
        rows.TOTAL: total.to_csv(index=False, header=False, sep=separator).strip(),
    }
    lines = [(None, line) for line in frame.to_csv(index=False, header=False, sep=separator).splitlines()]
    for reason in generator.permutation(list(extra_lines))[: generator.integers(1, 5)]:
        lines.insert(generator.integers(len(lines)) + 1, (reason, extra_lines[reason]))
    titles = ["Sales by region"] * generator.integers(2)

    loaded = load_text(line_end.join([*titles, header, *(line for _, line in lines)]))

    reasons = {row: reason for reason, indices in loaded.skipped.items() for row in indices}
    assert [reasons.get(row) for row in range(len(lines))] == [reason for reason, _ in lines]
    assert get_last_column(loaded) == frame.y.tolist()


def add_subtotals(frame, label, function="sum", step=1):
    groups = frame.groupby("region")
    return [
        part
        for name, group in groups
        for part in (group, create_summary_row(group, label.format(name), function))[::step]
    ]


SUMMARIES = {
    "total and mean": lambda frame: [
        frame,
        create_summary_row(frame, "All"),
        create_summary_row(frame, "Average", "mean"),
    ],
    "total first": lambda frame: [create_summary_row(frame, "Total"), frame],
    "subtotals": lambda frame: [*add_subtotals(frame, "{} Total"), create_summary_row(frame, "Grand Total")],
    "subtotals above": lambda frame: add_subtotals(frame, "Subtotal", step=-1),
    "group means": lambda frame: add_subtotals(frame, "avg", "mean"),
}


@pytest.mark.parametrize("name", SUMMARIES)
def test_totals_are_skipped_in_files_and_kept_in_typed_input(name):
    frame = create_sales()
    table = pd.concat(SUMMARIES[name](frame))
    table.to_excel("table.xlsx", index=False)
    table.to_parquet("table.parquet")

    assert get_last_column(load_text(table.to_csv(index=False, sep=";", decimal=","))) == frame.y.tolist()
    assert get_last_column(load_table("table.xlsx")) == frame.y.tolist()
    assert len(load_table(table).rows) == len(load_table("table.parquet").rows) == len(table)


def test_a_total_needs_both_a_label_and_the_arithmetic():
    frame = create_sales()
    assert not load_text(pd.concat([frame, create_summary_row(frame, "east")]).to_csv(index=False)).skipped

    loaded = load_text(pd.concat([frame, frame[:1].assign(region="Total")]).to_csv(index=False))
    assert not loaded.skipped
    assert any("Row 60" in message for message in loaded.table.messages)


def test_a_category_named_average_is_data_beside_a_real_total():
    frame = create_sales().assign(region=["Good", "Average", "Poor"] * 20)
    loaded = load_text(pd.concat([frame, create_summary_row(frame, "Total")]).to_csv(index=False))
    assert get_last_column(loaded) == frame.y.tolist()


@pytest.mark.parametrize("seed", range(20))
def test_clean_tables_lose_no_row(seed):
    generator = np.random.default_rng(seed)
    row_count = generator.choice([12, 40, 400])
    labels = generator.choice(["Average", "All", "Total", "mean girls", "a", "b", "c", "d"], row_count)
    ratings = pd.DataFrame({"label": labels, "score": generator.integers(1, 6, row_count)})
    letters = pd.DataFrame(generator.choice(list("ABCDEF"), (400, 4)), columns=list("ABCD"))
    dilution = pd.DataFrame({"sample": [f"s{index}" for index in range(15)], "dose": 2.0 ** np.arange(15)})

    for frame in (ratings, letters, dilution):
        assert len(load_text(frame.to_csv(index=False), header=True).rows) == len(frame)


def test_row_indices_replace_the_rule_for_totals():
    frame = create_sales()
    pd.concat([frame, create_summary_row(frame, "Total")]).to_csv("table.csv", index=False)
    loaded = rows.LoadedTable(io.open_table("table.csv", {}), row_indices=np.array([3, 60]))
    assert loaded.rows.tolist() == [3, 60]


LAYOUTS = {
    "spaces.data": lambda frame: frame.to_csv(index=False, sep=" "),
    "spaces-and-gaps.data": lambda frame: frame.assign(ads=frame.ads[3:]).to_csv(index=False, sep=" "),
    "aligned.txt": lambda frame: frame.to_string(index=False),
    "spaces-and-tab.data": lambda frame: "".join('"{} side"\t{}   {}  {}\n'.format(*row) for row in frame.values),
    "decimal-commas.csv": lambda frame: frame.to_csv(index=False, header=False, sep=";", decimal=","),
    "title-and-decimal-commas.csv": lambda frame: "Sales, 2024\n" + LAYOUTS["decimal-commas.csv"](frame),
    "semicolons-in-cells.csv": lambda frame: frame.assign(region="a;b").to_csv(index=False),
    "title.test": lambda frame: "|second half\n" + frame.to_csv(index=False, header=False).replace(",", ", "),
    "years.csv": lambda frame: "region,2019,2020,2021\n" + frame.to_csv(index=False, header=False),
    "years-above.csv": lambda frame: "region,2016,2016,2016\n" + frame.to_csv(index=False),
    "units.csv": lambda frame: "region,ads,staff,y\n,k,people,EUR\n" + frame.to_csv(index=False, header=False),
    "wrapped.csv": lambda frame: frame.rename(columns={"ads": "ads\n(k)"}).to_csv(index=False, lineterminator="\r\n"),
    "mixed-line-ends.csv": lambda frame: frame.to_csv(index=False).replace("\n", "\r\n", 20),
    "byte-order-marks.csv": lambda frame: "".join(
        "\ufeff" + part.to_csv(index=False) for part in (frame[:9], frame[9:])
    ),
    "long-cell.csv": lambda frame: frame.assign(region=["a, b\n" * 50_000, *frame.region[1:]]).to_csv(index=False),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_common_layouts_lose_no_rows(name):
    loaded = load_text(LAYOUTS[name](create_sales()), name)
    assert len(loaded.columns) == 4
    assert get_last_column(loaded) == create_sales().y.tolist()


def test_row_names_from_r_are_an_unnamed_column():
    loaded = load_text(create_sales().to_csv(sep=" ", index_label=False), "table.txt")
    assert loaded.table.unnamed == ["0"]
    assert get_last_column(loaded) == create_sales().y.tolist()


@pytest.mark.parametrize("seed", range(12))
def test_cells_are_unchanged_for_any_quoting_and_block_size(seed, monkeypatch):
    generator = np.random.default_rng(seed)
    monkeypatch.setattr(delimited, "BLOCK_SIZE", int(generator.choice([300, 2000, 10**6])))
    words = ["plain"] * 20 + ["a,b", "c;d", 'say "hi"', '5" pipe', "two\nlines", "it's", "größe", "back\\slash"]
    frame = pd.DataFrame({"a": generator.choice(words, 200), "n": range(200), "b": generator.choice(words, 200)})
    quoting = generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])

    loaded = load_text(frame.to_csv(index=False, sep=",;\t"[seed % 3], quoting=int(quoting)))

    assert get_cells(loaded) == frame.astype(str).T.values.tolist()


@pytest.mark.parametrize("row", [10_000, 14_999])
@pytest.mark.parametrize("line", ['0.5,"big pipe,yes', '0.5,pipe,"yes'])
def test_an_unclosed_quote_is_rejected(row, line):
    lines = [f"{index},valve,no" for index in range(15_000)]
    lines[row] = line
    with pytest.raises(DataError, match="unclosed quote"):
        load_text("x,kind,y\n" + "\n".join(lines))
    assert len(load_table("table.csv", quote="").rows) == 15_000


def test_unpaired_quotes_in_a_tab_separated_file_merge_no_rows():
    lines = [f"film number {index}\t{index % 2}\n" for index in range(5000)]
    lines[4010], lines[4040] = '"good film\t1\n', 'a record of 12"\t0\n'
    assert len(load_text("".join(lines[4000:]), "table.tsv").rows) == 1000
    with pytest.raises(DataError, match="unclosed quote"):
        load_text("".join(lines), "table.tsv")


def test_reader_options_describe_a_file():
    text = "junk\n# comment\na::b\n1::-7\n2::x # comment\n"
    loaded = load_text(text, skip=1, delim="::", comment="#", header=True)
    assert get_cells(loaded) == [["1", "2"], ["-7", "x"]]


@pytest.mark.parametrize(
    "options", [{"delim": '"'}, {"thousands": ","}, {"skip": -1}, {"quote": "ab"}, {"delimiter": ";"}]
)
def test_an_invalid_reader_option_is_named(options):
    with pytest.raises(DataError, match=next(iter(options))):
        io.validate_reader_options("table.csv", options)


@pytest.mark.parametrize("names", [["region", "staff", "ads", "y"], ["y", "ads", "staff", "region", "note"]])
def test_a_different_header_among_the_rows_is_rejected(names):
    frame = create_sales()
    with pytest.raises(DataError, match="different header in row 40"):
        load_text(frame[:40].to_csv(index=False) + frame[40:].assign(note="q")[names].to_csv(index=False))


@pytest.mark.parametrize("seed", range(10))
def test_flags_do_not_make_a_row_a_total(seed):
    frame = pd.DataFrame(np.random.default_rng(seed).random((300, 8)) < 0.2).astype(int).add_prefix("genre")
    frame.insert(0, "title", ["Alien", "Heat"] * 149 + ["Total Recall", "Wyoming"])
    assert not load_text(frame.to_csv(index=False)).skipped


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
def test_the_dialect_sample_may_end_inside_a_quoted_cell(separator):
    frame = create_sales().assign(region="some words, here\n" * 500 + "end")
    options = {"delim": "|"} if separator == "|" else {}  # the sniffer prefers the quoted commas to a pipe
    assert get_last_column(load_text(frame.to_csv(index=False, sep=separator), **options)) == frame.y.tolist()


def test_ditto_marks_merge_no_rows():
    lines = [f"{index},valve,no" for index in range(300)]
    lines[10], lines[12] = '10,",no', '12,",no'
    with pytest.raises(DataError, match="quote"):
        load_text("x,kind,y\n" + "\n".join(lines))
    assert len(load_table("table.csv", quote="").rows) == 300
    assert len(load_table("table.csv", quote='"').rows) == 298


def test_a_first_row_of_bounds_is_data():
    assert len(load_text("a,b\n<0.5,<0.2\n" + "1.5,2.5\n" * 50).rows) == 51


def test_the_header_of_savetxt_is_aligned_with_its_columns():
    np.savetxt("table.txt", np.arange(90).reshape(30, 3), fmt="%d", header="a y b")
    assert load_table("table.txt")["y"].to_pylist() == list(map(str, range(1, 90, 3)))


def test_a_named_range_index_is_a_column_in_parquet(monkeypatch):
    monkeypatch.setattr(io, "BATCH_ROWS", 25)
    frame = create_sales().set_axis(pd.RangeIndex(1700, 1820, 2, name="year"))
    frame.to_parquet("table.parquet")
    assert get_cells(load_table("table.parquet")) == get_cells(load_table(frame))


def test_a_merged_cell_applies_to_each_of_its_rows():
    frame = create_sales()
    frame.set_index(["region", "ads"]).to_excel("table.xlsx", startrow=2, startcol=1)
    assert load_table("table.xlsx")["region"].to_pylist() == frame.region.tolist()
    assert load_table("table.xlsx", legacy=True)["region"].null_count == 57


def test_a_stored_config_keeps_only_supported_reader_options():
    reader = {"sep": ";", "nullstr": "x", "thousands": ",", "hive_partitioning": False, "skip": 1}
    data = {"_target_": "mlplab.TableDataModule", "path": "table.csv", "missing": -7, "reader": reader}
    upgraded = upgrade_config({"score_at": "best", "data": data})["data"]
    assert upgraded["reader"] == {"delim": ";", "skip": 1}
    assert upgraded["missing"] == [-7, "x"]


def test_long_rows_are_rejected_and_short_rows_are_reported():
    text = create_sales().to_csv(index=False)
    with pytest.raises(DataError, match="5 in row 60"):
        load_text(text + "east,1,2,3,4\n")
    assert any("row 60" in message for message in load_text(text + "east,2\n").table.messages)


@pytest.mark.parametrize(("encoding", "words"), [("cp949", ["서울특별시", "부산광역시"]), ("utf-16", ["東京", "大阪"])])
def test_the_encoding_is_detected(encoding, words):
    Path("table.csv.gz").write_bytes(gzip.compress(create_sales().assign(region=words * 30).to_csv().encode(encoding)))
    assert load_table("table.csv.gz")["region"].to_pylist() == words * 30
    with pytest.raises(DataError, match="encoding"):
        load_table("table.csv.gz", encoding="utf-8")


def test_an_uncertain_encoding_must_be_named():
    create_sales().assign(region=["sí", "no"] * 30).to_csv("table.csv", index=False, encoding="cp1252")
    with pytest.raises(DataError, match="encoding:NAME"):
        load_table("table.csv")
    assert load_table("table.csv", encoding="cp1252")["region"][0].as_py() == "sí"


def test_the_first_visible_worksheet_is_the_default():
    workbook = openpyxl.Workbook()
    workbook.active.append(["hidden", "cells"])
    workbook.active.sheet_state = "hidden"
    workbook.create_chartsheet("Chart").add_chart(openpyxl.chart.BarChart())
    workbook.active = sheet = workbook.create_sheet("Data")
    sheet.append(["x", "y"])
    sheet.append([1, 2])
    workbook.save("table.xlsx")
    assert get_cells(load_table("table.xlsx")) == [["1"], ["2"]]


def test_a_parquet_directory_is_read_in_numeric_order_with_its_partitions():
    frame = create_sales()
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    for index in range(12):
        frame[5 * index : 5 * index + 5].to_parquet(f"parts/part.{index}.parquet")
    frame.to_parquet("partitioned", partition_cols=["region"])

    assert get_cells(load_table("parts")) == get_cells(load_table(frame))
    assert load_table("partitioned")["region"].to_pylist() == frame.region.tolist()


@pytest.mark.parametrize("convert", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, scipy.sparse.dok_matrix])
def test_a_sparse_matrix_is_read_as_the_dense_one(convert):
    dense = np.triu(np.arange(1.0, 13).reshape(4, 3))
    assert get_cells(load_table(convert(dense))) == dense.T.tolist()


def test_limits_are_named():
    with pytest.raises(DataError, match="50,000"):
        load_text(("1," * 50_001 + "1\n") * 3)
    with pytest.raises(DataError, match="500,000,000"):
        load_table(scipy.sparse.csr_matrix((10**6, 1000)))
