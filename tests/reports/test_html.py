import json
import re
from base64 import b64decode
from xml.etree import ElementTree

import pytest
from fake_trials import add_trial
from PIL import Image

from mlplab.errors import RunError
from mlplab.reports.best_trial import write_best_experiments
from mlplab.reports.command import run_report_command
from mlplab.reports.tables import write_results


def write_report(directories, output=None):
    text = run_report_command(directories, output=output)
    return text.rpartition("\n\nReport: ")[0], output or directories[0] / "report.html"


def get_chart_texts(page):
    charts = [b64decode(chart) for chart in re.findall(r'svg\+xml;base64,([^"]+)', page)]
    return {text.strip() for chart in charts for text in ElementTree.fromstring(chart).itertext()}


def test_report_is_complete_and_self_contained(tmp_path):
    runs = [
        add_trial(score + seed * noise, f"model.hidden=[{width}]", f"optimizer.lr={lr}", f"seed={seed}")
        for width, lr, score, noise in [(8, 0.1, 0.5, 0.01), (16, 0.1, 0.91, -0.01), (16, 0.2, 0.9, 0.02)]
        for seed in range(3)
    ]
    add_trial(0.1, "model.hidden=[8]", "optimizer.lr=0.2", status="diverged", error="Loss is NaN.")
    (runs[-1].dir / "figures").mkdir()
    Image.new("L", (4, 4)).save(runs[-1].dir / "figures" / "confusion_matrix.png")

    text, path = write_report([tmp_path / "sweep"])
    page = path.read_text(encoding="utf-8")
    assert path == tmp_path / "sweep" / "report.html"
    assert "Best configuration: model.hidden=[16] optimizer.lr=0.2" in text
    for part in ["0.8703 to 0.9697", 'class="badge">tied', "0.1110", "Loss is NaN.", "confusion matrix"]:
        assert part in page
    assert {"epoch", "parameters", "[16]", "0.2"} <= get_chart_texts(page)
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert (runs[-1].dir / "experiment" / "winner.yaml").is_file()


def test_user_text_is_escaped(tmp_path):
    for score, name in [(0.9, "<b>x</b>"), (0.8, r"$\frac$ 猫")]:
        add_trial(score, f"model.norm='{name}'")
    add_trial(0.7, "model.norm=plain")
    add_trial(0.1, "model.norm=x", status="failed", error="<script>alert(1)</script>")
    page = write_report([tmp_path / "sweep"])[1].read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "<b>x" not in page
    assert {"<b>x</b>", r"$\frac$ 猫"} <= get_chart_texts(page)


def test_search_uses_a_continuous_axis(tmp_path):
    for n in range(30):
        add_trial(
            0.9 - abs(n - 15) / 100, f"optimizer.lr={1.2345e-4 * 1.3**n:.9f}", hydra={"sweeper": {"n_trials": 30}}
        )
    page = write_report([tmp_path / "sweep"])[1].read_text(encoding="utf-8")
    assert len(get_chart_texts(page)) < 45  # not a tick for each value
    assert "vary between points" in page
    assert "10 more" in page


def test_multiple_directories_are_pooled_and_the_experiment_is_saved_in_the_best_trial(tmp_path):
    runs = [add_trial(0.8, "seed=0", directory="all/a"), add_trial(0.9, "seed=1", directory="all/b")]
    a, b = (run.dir.parent for run in runs)
    text, path = write_report([a, b, a], tmp_path / "new" / "both.html")
    assert "0.8500 ± 0.0707" in text
    assert path.is_file()
    assert [file.parents[1] for file in tmp_path.rglob("winner.yaml")] == [runs[1].dir]
    assert write_report([tmp_path / "all"])[0] == text


def test_sweep_without_finished_trials_has_a_report(tmp_path):
    run = add_trial(0.9)
    (run.dir / ".hydra" / "overrides.yaml").write_text("[]")
    (run.dir / "result.json").unlink()
    text, path = write_report([tmp_path / "sweep"])
    assert "0 of 1 trial finished" in text
    assert "1 unfinished" in path.read_text(encoding="utf-8")


def test_model_below_the_baseline_is_flagged():
    assert "no better than" in write_report([add_trial(0.1).dir])[1].read_text(encoding="utf-8")


def test_invalid_paths_raise_and_overwrite_nothing(tmp_path):
    run = add_trial(0.9)
    (tmp_path / "empty").mkdir()
    for directory, output, message in [
        (tmp_path / "absent", None, "not a directory"),
        (tmp_path / "empty", None, "no runs"),
        (run.dir, run.dir / "result.json", r"ends in \.html"),
        (run.dir, run.dir / "result.json" / "x.html", "Cannot write"),
    ]:
        with pytest.raises(RunError, match=message):
            write_report([directory], output)
    assert run.score == 0.9


def test_reproduction_command_stays_valid_after_more_trials(tmp_path):
    add_trial(0.9, "data.target=age", "model.dropout=0.25", directory="all/b")
    first = write_report([tmp_path / "all"], tmp_path / "first.html")[1].read_text(encoding="utf-8")
    (directory,) = re.findall(r"--config-dir (\S+) experiment=winner<", first)
    before = (tmp_path / directory / "experiment" / "winner.yaml").read_text()
    add_trial(0.9, "data.target=plan", directory="all/a")
    add_trial(0.99, "data.target=age", "model.dropout=0.5", directory="all/b")
    write_report([tmp_path / "all"])
    assert (tmp_path / directory / "experiment" / "winner.yaml").read_text() == before
    assert "dropout: 0.25" in before


def test_only_mlplab_outputs_are_overwritten():
    run = add_trial(0.9)
    sweep = run.dir.parent
    user_files = [sweep / "experiment/winner.yaml", run.dir / "experiment/winner.yaml", sweep / "results.csv"]
    outputs = [sweep / f"user.{suffix}" for suffix in ("html", "pdf", "png", "tex", "md", "csv")]
    for path in user_files + outputs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user content")
    write_best_experiments(sweep, [run])
    write_results(sweep, [run])
    for _ in range(2):
        assert "--config-dir" not in write_report([sweep])[1].read_text(encoding="utf-8")
        run_report_command([sweep], output=sweep / "new.md")
    for path in outputs:
        with pytest.raises(RunError, match="not a recognized"):
            run_report_command([sweep], output=path)
    assert {path.read_text() for path in user_files + outputs} == {"user content"}


def test_unfinished_search_is_labeled(tmp_path):
    for lr in (1, 2):
        add_trial(0.8 + lr / 100, f"optimizer.lr={lr}", hydra={"sweeper": {"n_trials": 64}})
    page = write_report([tmp_path / "sweep"])[1].read_text(encoding="utf-8")
    assert "Best configuration so far" in page
    assert "2 of 64 trials finished" in page


def test_custom_metric_names_are_supported(tmp_path):
    for lr in (1, 2):
        scores = {"valid_nll": 1 / lr}
        result = {"monitor": "valid_nll", "metrics": scores | {"test_nll": 0.75}, "history": [scores], "baseline": {}}
        add_trial(0, f"optimizer.lr={lr}", **result)
    text, path = write_report([tmp_path / "sweep"])
    assert "Best configuration: optimizer.lr=2" in text
    assert "test_nll   0.7500" in text
    assert "baseline" not in path.read_text(encoding="utf-8")


def test_ensemble_metrics_and_members_are_shown():
    runs = [add_trial(0.9, f"seed={seed}") for seed in (0, 1)]
    sweep, names = runs[0].dir.parent, [run.dir.name for run in runs]
    summary = {
        "metrics": {"val/acc": 0.95, "test/acc": 0.9321},
        "intervals": {"test/acc": [0.9, 0.96]},
        "trials": names,
        "members": [{"trial": names[0], "weight": 0.75}, {"trial": names[1], "weight": 0.25}],
    }
    (sweep / "ensemble").mkdir()
    (sweep / "ensemble" / "ensemble.json").write_text(json.dumps(summary))

    page = write_report([sweep])[1].read_text(encoding="utf-8")

    assert all(part in page for part in ["0.9321", "0.9000 to 0.9600", "75.0%", "optimistic"])
