import csv
import os
import signal
from pathlib import Path

import pytest
import torch
from helpers import TINY_OVERRIDES, assert_same_training, sweep, train

import mlplab
from mlplab.errors import RunError
from mlplab.runs.run import find_runs


def test_cli_sweep_writes_results_and_best_trial(cli, tmp_path):
    result = cli("train", "-m", *TINY_OVERRIDES, "figures=true", "optimizer.lr=1e-3,1e30,1e-2", "seed=0,1")
    assert (result.returncode, result.stderr) == (0, "")

    (directory,) = (tmp_path / "outputs").iterdir()
    assert f"tensorboard --logdir outputs/{directory.name}" in result.stdout
    assert "Best configuration: optimizer.lr=0.01" in result.stdout and result.stdout.count("test/acc") == 1

    with (directory / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows] == ["finished"] * 2 + ["diverged"] * 2 + ["finished"] * 2

    runs = find_runs(directory)
    assert runs[1].dir.name == "1_optimizer.lr=0.001,seed=1"
    assert sum((run.dir / "figures").is_dir() for run in runs) == 1

    best_run = mlplab.train("experiment=winner", config_dir=directory)
    assert best_run.metrics in [run.metrics for run in runs[4:]]


@pytest.mark.parametrize(
    "overrides", [["hydra/launcher=basic"], ["hydra/sweeper=basic"], ["hydra/launcher=basic", "hydra/sweeper=basic"]]
)
def test_basic_launcher_and_sweeper_are_supported(overrides):
    table = sweep(*overrides, "seed=0,1", "trainer.accelerator=cpu")
    runs = find_runs(table.attrs["dir"])
    assert [run.dir.name for run in runs] == ["0_seed=0", "1_seed=1"]
    assert_same_training(runs[1], train("seed=1", "trainer.accelerator=cpu"))
    assert mlplab.resume(table.attrs["dir"]).equals(table)


def test_exception_or_worker_crash_fails_only_its_trial():
    class FailingModule(mlplab.MLPModule):
        def on_train_epoch_end(self):
            if self.hparams.dropout == 0.1:
                raise ValueError("simulated failure")
            if self.hparams.dropout == 0.2:
                os.kill(os.getpid(), signal.SIGKILL)

    table = sweep("model.dropout=0,0.1,0.2,0.3", module=FailingModule)
    assert list(table.status) == ["finished", "failed", "failed", "finished"]

    _, raised, killed, _ = find_runs(table.attrs["dir"])
    assert raised.result["error"] == "ValueError: simulated failure"
    assert "on_train_epoch_end" in (raised.dir / "error.log").read_text()
    assert "exit code -9" in killed.result["error"]


def test_out_of_memory_trial_is_retried_in_a_smaller_pack():
    class OutOfMemoryModule(mlplab.MLPModule):
        """Runs out of memory if another trial is active, or if dropout is nonzero."""

        packable = True

        def validation_step(self, batch, batch_idx):
            from mlplab.runs.lock import is_locked

            if self.hparams.dropout or sum(map(is_locked, Path("sweep").glob("?_*"))) > 1:
                raise torch.OutOfMemoryError("CUDA out of memory")
            super().validation_step(batch, batch_idx)

    overrides = "hydra.sweep.dir=sweep", "hydra.launcher.workers=1", "hydra.launcher.pack_size=4"
    table = sweep(*overrides, "model.dropout=0,0.1", "seed=0,1", module=OutOfMemoryModule)
    assert list(table.status) == ["finished", "finished", "failed", "failed"]


def test_failed_trial_exits_nonzero_and_resume_retries_it(cli, tmp_path):
    source = "import mlplab\nclass CustomModule(mlplab.MLPModule):\n    def on_train_start(self):\n        assert {}\n"
    (tmp_path / "custom.py").write_text(source.format("not self.hparams.dropout"))
    result = cli(
        "train",
        "-m",
        *TINY_OVERRIDES,
        "model._target_=custom.CustomModule",
        "model.dropout=0,0.1",
        "hydra.sweep.dir=sweep",
    )
    assert result.returncode == 1 and "1 failed" in result.stdout and "Traceback" not in result.stderr

    (tmp_path / "custom.py").write_text(source.format("True"))
    assert cli("resume", "sweep").returncode == 0


def test_existing_run_is_never_overwritten(tmp_path):
    run = train("hydra.run.dir=existing")
    before = {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}
    for start_training, key in [(train, "hydra.run.dir"), (sweep, "hydra.sweep.dir")]:
        with pytest.raises(RunError, match="already contains a run"):
            start_training(f"{key}=existing", "seed=1")
    assert before == {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}


def test_cross_validation_keeps_the_test_split_fixed():
    folds = [mlplab.DigitsDataModule(folds=5, fold=fold).examples.rows for fold in range(5)]
    test = mlplab.DigitsDataModule().examples.rows["test"]
    assert all((rows["test"] == test).all() for rows in folds)
    assert sorted([*test, *(row for rows in folds for row in rows["val"])]) == list(range(1797))

    table = sweep("data.folds=3", "data.fold=range(3)", "hydra/launcher=basic")
    assert table["val/loss"].nunique() == 3


def test_ddp_shards_rows_and_matches_single_process_metrics(tmp_path):
    class RowLoggingModule(mlplab.MLPModule):
        def training_step(self, batch, batch_idx):
            if not self.current_epoch:
                with Path(f"rank{self.global_rank}.txt").open("a") as file:
                    file.writelines(f"{value}\n" for value in batch[0][:, 0].tolist())
            return super().training_step(batch, batch_idx)

    ddp = "trainer=ddp", "trainer.accelerator=cpu", "data=moons", "data.val_size=5", "model.norm=batch"
    table = sweep(*ddp, "seed=1,2", module=RowLoggingModule)
    assert list(table.status) == ["finished"] * 2

    first, second = (set(Path(f"rank{rank}.txt").read_text().split()[:100]) for rank in (0, 1))
    assert len(first) == len(second) == 100 and not first & second
    for run in find_runs(table.attrs["dir"]):
        model = mlplab.load(run, module=RowLoggingModule).module
        data = mlplab.ToyDataModule(**{key: value for key, value in run.config["data"].items() if key != "_target_"})
        for split in ("val", "test"):
            ((inputs, targets),) = data.batches(split)
            assert model.loss(model(inputs), targets).item() == pytest.approx(run.metrics[f"{split}/loss"], rel=1e-6)


def test_error_on_any_ddp_rank_is_reported():
    class RankOneFailingModule(mlplab.MLPModule):
        def on_train_epoch_start(self):
            assert not self.global_rank, "rank 1 failed"

    with pytest.raises(RunError, match="AssertionError: rank 1 failed"):
        train("trainer=ddp", "trainer.accelerator=cpu", module=RankOneFailingModule)
