import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import sweep, train
from hypothesis import given
from hypothesis import strategies as st
from lightning import LightningDataModule
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset, random_split

import mlplab
from mlplab.errors import RunError
from mlplab.inference.ensemble import join_chunks
from mlplab.inference.ensemble_selection import select_greedily
from mlplab.readers.chunks import Chunk
from mlplab.reports.command import run_report_command
from mlplab.runs.model_paths import find_checkpoint
from mlplab.runs.run import find_runs

TABLE = "data=table", "data.path=customers.csv", "data.drop=[]"


def write_customers(rows=240):
    generator = np.random.default_rng(0)
    age, plan = generator.normal(40, 10, rows), generator.choice(["basic", "plus"], rows)
    spend = 1e6 + 9 * age + 50 * (plan == "plus") + generator.normal(0, 30, rows)
    noise = generator.normal(0, 5, (2, rows))
    table = pd.DataFrame({"age": age, "plan": plan, "spend": spend, "left": age + noise[0] > 40})
    table["late"] = np.where(age + noise[1] > 45, "yes", "no")
    table.to_csv("customers.csv", index=False)
    return table


def train_trials(*variants, common=(), **objects):
    """Train one run per variant into all/, which can be ensembled like a sweep without starting workers."""
    first = len(find_runs(Path("all")))
    for index, overrides in enumerate(variants, first):
        train(*common, *overrides.split(), f"hydra.run.dir=all/{index}", **objects)
    return "all"


def read_summary():
    return json.loads(Path("all/ensemble/ensemble.json").read_text())


def read_test_metrics():
    return pytest.approx({key: value for key, value in read_summary()["metrics"].items() if "test/" in key}, rel=1e-5)


def assert_graph_agrees(model, source):
    session = pytest.importorskip("onnxruntime").InferenceSession(model.export("model.onnx"))
    (outputs,) = session.run(None, {"input": model.encode(source)})
    assert np.allclose(outputs, model.predict_array(source), rtol=0, atol=2e-3)


def test_folds_are_bagged_and_the_ensemble_loads_without_its_sweep():
    table = write_customers()
    folds = [f"data.fold={fold} seed={seed}" for seed in (0, 1) for fold in (0, 1)]
    original = mlplab.ensemble(train_trials(*folds, common=[*TABLE, "data.target=spend", "data.folds=2"]))
    weights = {member["trial"]: member["weight"] for member in read_summary()["members"]}
    assert weights.get("0") == weights.get("1") and weights.get("2") == weights.get("3")
    assert sum(weights.values()) == pytest.approx(1) and len(find_runs(Path("all"))) == 4
    expected = sum(mlplab.load(f"all/{name}").predict_array(table) * weight for name, weight in weights.items())
    assert (
        original.evaluate().scores == read_test_metrics()
        and read_summary()["rows"] + original.evaluate().example_count == 240
    )

    best_rmse = min(np.mean([run.score for run in find_runs(Path("all"))[start : start + 2]]) for start in (0, 2))
    assert read_summary()["metrics"]["val/rmse"] <= best_rmse * 1.001

    shutil.move("all/ensemble", "moved")
    shutil.rmtree("all")
    model = mlplab.load("moved")
    assert np.allclose(model.predict("customers.csv").prediction, expected, rtol=0, atol=1e-4)
    assert model.evaluate().scores == original.evaluate().scores and model.evaluate(table).example_count == 240
    assert_graph_agrees(model, table)


@pytest.mark.parametrize("data", ["data.target=left", "data.target=[left,late]", "data.target=[age,spend]"])
def test_ensemble_supports_each_task(data):
    table = write_customers()
    model = mlplab.ensemble(train_trials("seed=0", "seed=1", common=[*TABLE, data]))
    assert list(model.predict(table)) == list(mlplab.load("all/0").predict(table))
    assert model.evaluate().scores == read_test_metrics()


def test_sweep_with_ensemble_true_resolves_to_its_ensemble():
    directory = Path(sweep("data=moons", "seed=0,1", "ensemble=true").attrs["dir"])
    assert mlplab.load(directory).checkpoint == directory / "ensemble" / "ensemble.ckpt"
    assert find_checkpoint(directory).name == "best.ckpt"
    with pytest.raises(RunError, match="cannot be trained further"):
        train("data=moons", f"init_from={directory}/ensemble")


def test_plain_datamodule_reproduces_its_training_split():
    class RandomSplitData(LightningDataModule):
        def setup(self, stage):
            inputs = torch.randn(120, 4)
            self.splits = random_split(TensorDataset(inputs, (inputs.sum(1) > 0).long()), [60, 30, 30])

        def train_dataloader(self):
            return DataLoader(self.splits[0], 30)

        def val_dataloader(self):
            return DataLoader(self.splits[1], 30)

        def test_dataloader(self):
            return DataLoader(self.splits[2], 30)

    model = mlplab.ensemble(train_trials("seed=0", "seed=1", data=RandomSplitData()), data=RandomSplitData())
    assert model.evaluate(RandomSplitData()).scores == read_test_metrics()
    member = model.members[0]
    assert member.evaluate(RandomSplitData())["test/loss"] == pytest.approx(member.run.metrics["test/loss"])


def test_members_with_different_columns_are_evaluated_on_common_test_rows():
    table = write_customers(600)
    table.loc[:79, ["age", "plan", "spend", "left", "late"]] = table.iloc[80:160].to_numpy()
    table.assign(noise=np.random.default_rng(0).random(600)).to_csv("customers.csv", index=False)
    directory = train_trials("data.drop=[]", "data.drop=[noise]", common=[*TABLE[:2], "data.target=spend"])
    original, members = mlplab.ensemble(directory), [mlplab.load(f"all/{index}") for index in (0, 1)]
    assert original.evaluate().scores == read_test_metrics()

    first_rows, second_rows = (set(member.load_test_batches(None).rows.tolist()) for member in members)
    both = type(original).from_members(members, [0.5, 0.5], {}, Path("unsaved"))
    assert first_rows != second_rows and both.evaluate().example_count == len(first_rows & second_rows)


def test_ensemble_supports_autoencoders():
    model = mlplab.ensemble(train_trials("seed=0", "seed=1", common=["data.task=reconstruction"]))
    assert read_summary()["metrics"]["val/rmse"] <= min(run.score for run in find_runs(Path("all"))) + 1e-6
    assert model.evaluate().scores == read_test_metrics()


def test_members_can_use_different_image_sizes():
    generator = np.random.default_rng(0)
    for index in range(60):
        Path(f"photos/{index % 3}").mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 200, (12, 12, 3)) + 20 * (np.arange(3) == index % 3)
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{index % 3}/{index}.png")
    common = ["data=image_folder", "data.path=photos", "data.folds=2"]
    runs = find_runs(Path(train_trials("data.image_size=4", "data.image_size=6", common=common)))
    members = [mlplab.load(run) for run in runs]
    model = type(mlplab.ensemble("all")).from_members(members, [0.5, 0.5], {"factors": torch.ones(1)}, Path("unsaved"))
    assert np.allclose(
        model.probabilities("photos"), sum(member.probabilities("photos") for member in members) / 2, atol=1e-5
    )
    assert model.evaluate("photos").example_count == 60
    assert_graph_agrees(model, "photos")


def test_weights_are_independent_of_test_labels():
    class Flipped(mlplab.ToyDataModule):
        flip = False

        def load(self):
            examples = super().load()
            examples.rows = {"train": np.arange(0, 300, 3), "val": np.arange(1, 300, 3), "test": np.arange(2, 300, 3)}
            examples.targets[2:300:3] ^= self.flip
            return examples

    summaries = []
    for Flipped.flip in (False, True):
        mlplab.ensemble(train_trials("seed=0", "seed=1", "optimizer.lr=0.1", data=Flipped()), data=Flipped())
        summaries.append(read_summary())
        shutil.rmtree("all")
    assert summaries[0]["members"] == summaries[1]["members"]
    assert summaries[0]["metrics"]["test/acc"] == pytest.approx(1 - summaries[1]["metrics"]["test/acc"])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("data.split_seed=1", "test rows.*data.split_seed is 0 vs. 1|split_seed is 1"),
        ("data.noise=0.4", "noise"),
    ],
)
def test_trials_on_different_data_raise_and_name_the_setting(other, message):
    with pytest.raises(RunError, match=message):
        mlplab.ensemble(train_trials("seed=0", other, common=["data=moons"]))
    assert not Path("all/ensemble").exists()


def test_report_flags_an_outdated_ensemble_until_it_is_rebuilt():
    mlplab.ensemble(train_trials("optimizer.lr=1e-5", "optimizer.lr=1e-4", common=["data=moons"]))
    Path("all/ensemble/notes.txt").write_text("mine")
    train_trials("data=moons optimizer.lr=0.1")
    assert "mlplab ensemble all" in run_report_command([Path("all")])
    mlplab.ensemble("all")
    text = run_report_command([Path("all")])
    assert "of 3 trials" in text and "optimistic" in text and "mlplab ensemble" not in text
    assert "optimistic" in Path("all/report.html").read_text() and Path("all/ensemble/notes.txt").exists()
    assert read_summary()["members"][0]["trial"] == "2"
    assert mlplab.load("all").checkpoint == Path("all/2/checkpoints/best.ckpt")
    with pytest.raises(RunError, match="is a single run"):
        mlplab.ensemble("all/2")


@given(st.integers(0, 1000), st.integers(1, 4))
def test_greedy_weights_sum_to_one_and_are_no_worse_than_the_best_candidate(seed, count):
    errors = torch.randn(count, 20, generator=torch.Generator().manual_seed(seed))
    weights = select_greedily(list(errors), torch.linalg.norm)
    assert sum(weights.values()) == pytest.approx(1)
    assert sum(errors[index] * weight for index, weight in weights.items()).norm() <= errors.norm(dim=1).min() + 1e-4


@given(st.lists(st.integers(1, 12), min_size=2, max_size=3))
def test_join_chunks_aligns_chunks_of_different_lengths(sizes):
    rows = torch.arange(10.0)[:, None]
    streams = [[Chunk(batch[:, 0].tolist(), batch) for batch in rows.split(size)] for size in sizes]
    assert torch.equal(torch.cat([chunk.inputs for chunk in join_chunks(streams)]), rows.expand(10, len(sizes)))
