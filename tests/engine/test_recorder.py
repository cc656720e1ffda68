"""The files of a run, and resuming from them."""

import json
import shutil
from collections import deque
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import BOTH_ENGINES, assert_same_training, expect_interrupt_at, load_raw_checkpoint, read_scalars, train

import mlplab
from mlplab.runs.checkpoints import read_checkpoint, write_checkpoint
from mlplab.runs.run import FORMAT_VERSION, Run


class TwoPeaksModule(mlplab.MLPModule):
    """Logs val/peak_score=1 for the third and the sixth validation batch, and 0 otherwise."""

    packable = True

    def __init__(self, schema, **settings):
        super().__init__(schema, **settings)
        self.register_buffer("validation_count", torch.zeros(()))

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.validation_count += 1
        self.log("val/peak_score", ((self.validation_count == 3) | (self.validation_count == 6)).float())

    def test_step(self, batch, batch_idx):
        self.log("test/validation_count", self.validation_count.clone())


@BOTH_ENGINES
def test_metrics_come_from_the_best_epoch_with_ties_broken_by_loss(engine):
    run = train(engine, "trainer.max_epochs=10", "monitor=val/peak_score", module=TwoPeaksModule)
    assert run.result["best_epoch"] == load_raw_checkpoint(run, "best")["epoch"] == 5
    assert run.metrics["test/validation_count"] == 6
    assert run.metrics["val/acc"] == run.history["val/acc"][5]
    assert load_raw_checkpoint(run, "last")["epoch"] == 9


def test_sanity_check_does_not_affect_training():
    assert_same_training(
        train("+trainer.num_sanity_val_steps=2", "trainer.accelerator=cpu"), train("trainer.accelerator=cpu")
    )


@BOTH_ENGINES
def test_run_directory_has_the_documented_files(engine):
    run = train(engine)
    files = {str(path.relative_to(run.dir)) for path in run.dir.rglob("*") if path.is_file()} - {".lock"}
    (events,) = (name for name in files if name.startswith("events.out.tfevents."))
    hydra = {f".hydra/{name}.yaml" for name in ("config", "hydra", "overrides")}
    checkpoints = {"checkpoints/best.ckpt", "checkpoints/last.ckpt"}
    assert files == {events, "config.tfevents", "result.json", "rows.npz", *checkpoints, *hydra}
    result = json.loads((run.dir / "result.json").read_text())
    assert (result["format"], result["status"], result["error"]) == (FORMAT_VERSION, "finished", None)
    assert set(result["metrics"]) == {"train/loss", "train/acc", "val/loss", "val/acc", "test/loss", "test/acc"}
    assert result["versions"]["torch"] in torch.__version__
    assert result["baseline"]["val/acc"] == pytest.approx(0.1, abs=0.01)


@BOTH_ENGINES
@pytest.mark.parametrize("interrupt_epoch", [2, 5])
def test_interrupted_run_resumes_exactly_in_a_moved_directory(engine, interrupt_epoch, tmp_path):
    settings = [engine, "model.dropout=0.2", "augment=affine", "trainer.max_epochs=7", "trainer.accelerator=cpu"]
    settings += ["scheduler=plateau", "scheduler.patience=0", "optimizer.lr=0.2"]
    with expect_interrupt_at(interrupt_epoch):
        train(*settings, "hydra.run.dir=before")
    assert (Run(tmp_path / "before").status, Run(tmp_path / "before").result["epochs"]) == (
        "interrupted",
        interrupt_epoch,
    )
    shutil.move("before", "after")
    resumed, uninterrupted = mlplab.resume("after"), train(*settings)
    assert_same_training(resumed, uninterrupted)
    assert read_scalars(resumed, "val/acc") == read_scalars(uninterrupted, "val/acc")


@BOTH_ENGINES
def test_finished_run_without_result_file_does_not_train_further(engine):
    run = train(
        engine, "callbacks.early_stopping.patience=1", "callbacks.early_stopping.min_delta=1", "trainer.max_epochs=9"
    )
    before = run.result
    (run.dir / "result.json").unlink()
    after = mlplab.resume(run).result
    assert (after["epochs"], after["metrics"]) == (2, before["metrics"])


@BOTH_ENGINES
@pytest.mark.parametrize("name", ["best", "last"])
@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:999])])
def test_missing_or_corrupt_checkpoint_is_recreated(engine, name, corrupt_file):
    run = train(engine, "trainer.max_epochs=7", "data.batch_size=700", "monitor=val/peak_score", module=TwoPeaksModule)
    shutil.copytree(run.dir, "damaged")
    corrupt_file(Run(Path("damaged")).checkpoint(name))
    Path("damaged/result.json").unlink()
    assert_same_training(mlplab.resume("damaged", module=TwoPeaksModule), run)


def test_checkpoint_omits_values_that_need_pickle():
    plain_values = {"path": Path("a"), "lr": np.float32(0.5), "counts": np.arange(2), "nested": [{"at": (Path("b"),)}]}
    pickled_values = {"ratio": Fraction(1, 2), "recent": [deque()], "function": print}
    written = {
        "state_dict": {},
        "hyper_parameters": plain_values | pickled_values,
        "callbacks": {"A": plain_values, "B": pickled_values},
        "extra": pickled_values,
    }
    write_checkpoint(written, Path("model.ckpt"))
    loaded = read_checkpoint(Path("model.ckpt"))
    for stored in (loaded["hyper_parameters"], loaded["callbacks"]["A"]):
        assert stored.pop("counts").tolist() == [0, 1]
        assert stored == {"path": "a", "lr": 0.5, "nested": [{"at": ("b",)}]}
    assert loaded["unsaved_hyper_parameters"] == [*pickled_values]
    assert (loaded["unsaved_callbacks"], loaded["unsaved_entries"]) == (["B"], ["extra"])
