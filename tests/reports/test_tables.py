import csv
import subprocess
import sys

from fake_trials import add_trial

from mlplab.reports.tables import build_results_frame, write_results


def test_results_csv_has_one_row_per_trial_and_escapes_formulas():
    runs = [
        add_trial(0.9, "data.target='=1+1'", "model.hidden=[8,4]", "model.dropout=0.5"),
        add_trial(0.8, "data.target=größe", "model.hidden=[]", "model.dropout=0.5", status="failed", metrics={}),
    ]
    write_results(directory := runs[0].dir.parent, runs)
    with (directory / "results.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [
            ["data.target", "model.hidden", "status", "val/acc", "test/acc", "best_epoch", "dir"],
            ["'=1+1", "[8,4]", "finished", "0.9", str(0.9 - 0.0123), "1", "0_trial"],
            ["größe", "[]", "failed", "", "", "1", "1_trial"],
        ]


def test_results_frame_is_typed_and_groupby_keeps_all_trials():
    runs = [
        add_trial(0.5 + seed / 4, f"model.hidden={hidden}", f"model.norm={norm}", f"optimizer.lr={lr}", f"seed={seed}")
        for hidden, norm, lr in [("[8]", "null", 0.1), ("[8,4]", "batch", 0.2)]
        for seed in (0, 1)
    ]
    frame = build_results_frame(runs)
    assert frame.groupby("model.hidden")["val/acc"].mean().to_dict() == {"[8]": 0.625, "[8,4]": 0.625}
    assert frame.groupby("model.norm").size().to_dict() == {"null": 2, "batch": 2}
    assert [frame[key].dtype.kind for key in ("optimizer.lr", "seed", "val/acc", "best_epoch")] == list("fifi")


def test_reporting_imports_neither_torch_nor_pandas():
    directory = add_trial(0.9).dir.parent
    code = f"""
import sys, pathlib
from mlplab.reports import command, tables
directory = pathlib.Path({str(directory)!r})
tables.write_results(directory, command.collect_runs([directory]))
tables.write_ranks(command.collect_runs([directory]))
command.run_report_command([directory])
command.run_report_command([directory], output=directory / "figure.pdf")
print(sorted({{"torch", "pandas"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
