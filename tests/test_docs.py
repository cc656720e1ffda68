"""Runs the manual's bash and python blocks on generated data, and checks its links and reproducible results."""

import json
import re
import shlex
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import timm
from PIL import Image

import mlplab
from mlplab import cli
from mlplab.config import overrides as override_parsing
from mlplab.files import get_cache_directory
from mlplab.launch.session import Session

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
EXPERIMENTS = sorted(path.stem for path in (ROOT / "conf" / "experiment").glob("*.yaml"))
BACKBONES = ["vit_small_patch14_dinov2.lvd142m", "mobilenetv3_large_100.ra_in1k"]


@pytest.fixture(autouse=True)
def single_thread(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # avoids thread contention with parallel tests


@pytest.fixture
def generated_data():
    generator = np.random.default_rng(0)

    write_photos(generator)
    write_customers(generator)
    write_mnist(generator)
    write_backbones()


def write_photos(generator):
    for class_index, directory in enumerate(["photos/cat", "photos/dog", "new-photos"]):
        Path(directory).mkdir(parents=True)

        for index in range(20):
            pixels = generator.integers(0, 100 + 70 * class_index, (40, 48, 3), np.uint8)
            Image.fromarray(pixels).save(f"{directory}/{index}.jpg")


def write_customers(generator, row_count=300):
    customers = {
        "customer_id": [f"C{index:04}" for index in range(row_count)],
        "age": generator.integers(18, 80, row_count),
        "plan": generator.choice(["basic", "plus", "pro"], row_count),
        "signup_date": pd.date_range("2024-01-01", periods=row_count),
        "region": generator.choice([f"region {letter}" for letter in "ABCDEFGHIJKL"], row_count),
        "spend": generator.gamma(2, 30, row_count).round(2),
        "churn": generator.choice(["yes", "no"], row_count),
    }
    pd.DataFrame(customers).to_csv("customers.csv", index=False)


def write_mnist(generator):
    directory = get_cache_directory() / "MNIST" / "raw"
    directory.mkdir(parents=True)

    for split, count in [("train", 5400), ("t10k", 50)]:
        images = struct.pack(">4I", 2051, count, 28, 28) + generator.bytes(count * 784)
        labels = struct.pack(">2I", 2049, count) + bytes(range(10)) * (count // 10)
        (directory / f"{split}-images-idx3-ubyte").write_bytes(images)
        (directory / f"{split}-labels-idx1-ubyte").write_bytes(labels)


def write_backbones():
    """Save a small fake of each backbone in the documented directory for offline use."""
    model_args = {"img_size": 168, "patch_size": 28, "embed_dim": 12, "depth": 1, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", **model_args)

    for name in BACKBONES:
        timm.models.save_for_hf(
            model, get_cache_directory() / "backbones" / name, model_args=model_args, safe_serialization=True
        )


@pytest.fixture
def short_training(in_process, monkeypatch):
    """Train in this process for two epochs, on the first two values of each swept key."""
    start, expand_override = Session.start, override_parsing.expand_override

    def start_with_epoch_limit(self, overrides, multirun):
        if not any(override.startswith("trainer.max_epochs=") for override in overrides):
            overrides = [*overrides, "trainer.max_epochs=2"]

        return start(self, overrides, multirun)

    def truncate_choices(override):
        limit = None if override.key_or_group == "data.fold" else 2  # an ensemble requires every fold
        return expand_override(override)[:limit]

    monkeypatch.setattr(Session, "start", start_with_epoch_limit)
    monkeypatch.setattr(override_parsing, "expand_override", truncate_choices)


def find_code_blocks(page):
    return re.findall(r"^```(bash|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def run_bash_block(block):
    for command in re.findall(r"^\S.*?<<'?EOF'?\n(?s:.*?)^EOF$|^\S.*", block.replace("\\\n", ""), re.M):
        if command.startswith("mlplab "):  # in this process, so that torch is imported once
            assert not cli.run_command(shlex.split(command, comments=True)[1:]), command
        elif command.startswith("make "):
            run_make_targets(shlex.split(command, comments=True)[1:])
        else:
            subprocess.run(["bash", "-ec", command], check=True)


def run_make_targets(targets):
    """Run only the mlplab commands in the recipes of `targets`, without installing."""
    dry_run = ["make", "--dry-run", "--assume-old=install", "--no-print-directory", "-C", ROOT, *targets]
    recipe = subprocess.run(dry_run, check=True, capture_output=True, text=True).stdout

    run_bash_block("\n".join(re.findall(r"^\.venv/bin/(mlplab .*)", recipe, re.M)))


def check_sweeps_page(variables):
    trials = pd.read_csv("outputs/first/results.csv")

    assert trials["status"].tolist() == ["finished"] * (8 + 4 + 3)
    assert (trials["seed"][8:12] == 2).all()
    assert (trials["optimizer.lr"][12:] == 0.1).all()


def check_tables_page(variables):
    predictions = mlplab.load(variables["run"].dir).predict(variables["frame"].head())

    assert {"prediction_churn", "confidence_churn", "prediction_long_stay"} <= set(predictions)
    assert pd.read_csv("churn.csv")["input"].tolist() == list(range(300))


def check_using_a_model_page(variables):
    intervals = pd.read_csv("spend.csv")
    targets = variables["customers"]["spend"]

    assert targets.between(intervals["low"], intervals["high"]).mean() == pytest.approx(0.9, abs=0.1)
    assert intervals["low"].min() >= 0
    assert variables["codes"].shape == (1797, 8)
    assert variables["reconstructions"].shape == (1797, 1, 8, 8)


PAGE_CHECKS = {
    "sweeps.md": check_sweeps_page,
    "tables.md": check_tables_page,
    "using-a-model.md": check_using_a_model_page,
}


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, generated_data, short_training, monkeypatch, tmp_path, subtests):
    script = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    monkeypatch.syspath_prepend(tmp_path)

    for language, block in find_code_blocks(page):
        if language == "bash":
            run_bash_block(block)
        elif "import onnxruntime" in block and not find_spec("onnxruntime"):
            with subtests.test("onnxruntime"):
                pytest.skip("onnxruntime is not installed")
        else:
            exec(compile(block, page.name, "exec"), vars(script))

    assert list(tmp_path.rglob("best.ckpt"))

    if page.name in PAGE_CHECKS:
        PAGE_CHECKS[page.name](vars(script))


def test_readme_leaderboard_matches_make_sweep(in_process):
    readme = (ROOT / "README.md").read_text("utf-8")
    rows = re.findall(r"(\[[\d,]+\]) +([\d.]+) +([\d.]+) ± ", readme)
    expected = {(hidden, float(lr)): float(accuracy) for hidden, lr, accuracy in rows}

    run_make_targets(["sweep"])
    (results_path,) = Path("outputs").rglob("results.csv")
    actual = pd.read_csv(results_path).groupby(["model.hidden", "optimizer.lr"])["val/acc"].mean()

    assert actual.to_dict() == pytest.approx(expected, abs=0.005)  # rounding differs between CPU types


@pytest.mark.parametrize("experiment", ["perceptron", "xor"])
def test_toy_experiments_match_the_results_page(experiment):
    page = (ROOT / "docs" / "results.md").read_text("utf-8")
    expected = re.search(rf"experiment={experiment}` \| acc (\S+) \| acc (\S+)", page).groups()

    metrics = mlplab.train(f"experiment={experiment}", "figures=false").metrics

    assert [metrics["val/acc"], metrics["test/acc"]] == pytest.approx([float(value) for value in expected])


def test_xor_requires_a_hidden_layer():
    perceptron = mlplab.train("experiment=perceptron", "data=xor", "figures=false")
    network = mlplab.train("experiment=xor", "figures=false")

    predictions = mlplab.load(network.dir).predict([[0, 0], [0, 1], [1, 0], [1, 1]])

    assert perceptron.metrics["val/acc"] <= 0.75
    assert perceptron.metrics["test/acc"] <= 0.75
    assert predictions["prediction"].astype(int).tolist() == [0, 1, 1, 0]


def read_prose(page):
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] != "code")

    return re.sub(r"^```.*?^```", "", text, flags=re.M | re.S)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", *NOTEBOOKS], ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / file if file else page

        assert target.exists(), file
        assert not anchor or anchor in list_anchors(target), f"{file}#{anchor}"


def test_help_fits_80_by_24_and_lists_every_experiment(capsys):
    cli.run_command(["--help"])
    lines = capsys.readouterr().out.splitlines()

    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert all(experiment in "".join(lines) for experiment in EXPERIMENTS)


def test_results_page_lists_every_experiment():
    page = (ROOT / "docs" / "results.md").read_text("utf-8")

    assert [experiment for experiment in EXPERIMENTS if f"experiment={experiment}" not in page] == []
