"""Training a LightningModule and a LightningDataModule that do not depend on mlplab."""

from pathlib import Path

import lightning
import pytest
import torch
from helpers import InterruptCallback, assert_same_training, load_raw_checkpoint, read_scalars
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, random_split

import mlplab

OVERRIDES = "trainer.max_epochs=4", "threads=1"
BATCH_FORMATS = {
    "dict": lambda x, y: {"x": x, "y": y, "name": "row"},
    "three tensors": lambda x, y: (x, y, torch.ones(())),
    "nested": lambda x, y: ({"x": x}, y),
    "pair": lambda x, y: (x, y),
}


class LinearDataModule(lightning.LightningDataModule):
    def __init__(self, batch_format="dict", batch_size=16, directory=Path("data")):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        points = torch.linspace(-1, 1, 80)[:, None]
        rows = [BATCH_FORMATS[self.hparams.batch_format](x, 3 * x[0]) for x in points]
        self.train, self.val, self.test = random_split(rows, [48, 16, 16])

    def train_dataloader(self):
        return DataLoader(self.train, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 16)

    def test_dataloader(self):
        return DataLoader(self.test, 16)


class RegressionModule(lightning.LightningModule):
    def __init__(self, lr=0.05, hidden=8, dropout=0.1):
        super().__init__()
        self.lr, self.seen_targets = lr, {"train": set(), "test": set()}
        self.net = nn.Sequential(nn.Linear(1, hidden), nn.Dropout(dropout), nn.Linear(hidden, 1))

    def compute_loss(self, batch, split):
        x, y = (batch["x"], batch["y"]) if isinstance(batch, dict) else batch[:2]
        loss = nn.functional.mse_loss(self.net(x["x"] if isinstance(x, dict) else x)[:, 0], y)
        self.log(f"{split}_loss", loss, batch_size=len(y))
        self.seen_targets.get(split, set()).update(y.tolist())
        return loss

    def training_step(self, batch, batch_idx):
        return self.compute_loss(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.compute_loss(batch, "val")

    def test_step(self, batch, batch_idx):
        self.compute_loss(batch, "test")
        self.log(
            "test_rows_trained_on", float(len(self.seen_targets["train"] & self.seen_targets["test"])), batch_size=1
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


@pytest.mark.parametrize("batch_format", BATCH_FORMATS)
def test_any_batch_format_trains_logs_and_loads(batch_format):
    run = mlplab.train(*OVERRIDES, "model.hidden=5", module=RegressionModule, data=LinearDataModule(batch_format))
    assert run.result["monitor"] == "val_loss"
    assert run.score == run.history["val_loss"].min() < run.history["val_loss"][0]
    assert [value for _, value in read_scalars(run, "val_loss")] == pytest.approx(run.history["val_loss"].tolist())
    assert run.metrics["test_rows_trained_on"] == 0
    module = mlplab.load(run.dir, module=RegressionModule).module
    assert (type(module), module.training, module.net[1].p) == (RegressionModule, False, 0.1)
    torch.testing.assert_close(module.state_dict(), load_raw_checkpoint(run, "best")["state_dict"])


@pytest.mark.parametrize("limit", ["seed=1", "+trainer.max_steps=12"])
def test_shuffling_loader_resumes_exactly(limit):
    python_arguments = {"module": RegressionModule, "data": LinearDataModule()}
    with pytest.raises(KeyboardInterrupt):
        mlplab.train(
            *OVERRIDES, limit, "hydra.run.dir=run", **python_arguments, callbacks=[InterruptCallback(2, midway=True)]
        )
    resumed = mlplab.resume("run", **python_arguments, callbacks=[InterruptCallback()])
    assert_same_training(resumed, mlplab.train(*OVERRIDES, limit, **python_arguments))


def test_data_override_applies_to_a_copy_of_the_hparams():
    data = LinearDataModule()
    assert mlplab.train(*OVERRIDES, "data.batch_size=24", module=RegressionModule, data=data).result["steps"] == 4 * 2
    assert data.hparams.batch_size == 16


def test_callbacks_use_the_inferred_monitor():
    class ScriptedAccuracyModule(RegressionModule):
        def validation_step(self, batch, batch_idx):
            self.log("Accuracy/val", [0.1, 0.5, 0.4, 0.3, 0.9][self.current_epoch], batch_size=1)

    callback_override = f"+callbacks.extra._target_={ModelCheckpoint.__module__}.ModelCheckpoint"
    settings = "trainer.max_epochs=5", "callbacks.early_stopping.patience=2", callback_override
    run = mlplab.train(*OVERRIDES, *settings, module=ScriptedAccuracyModule, data=LinearDataModule())
    assert (run.result["best_epoch"], run.result["epochs"]) == (1, 4)
    assert [path.name[:7] for path in (run.dir / "checkpoints/extra").iterdir()] == ["epoch=1"]


def test_command_line_sweep_ranks_by_the_inferred_monitor(cli):
    Path("custom.py").write_text(Path(__file__).read_text().replace("from helpers import", "# "))
    Path("conf/data").mkdir(parents=True)
    Path("conf/data/line.yaml").write_text("_target_: custom.LinearDataModule\nbatch_format: three tensors\n")
    grid = (
        "model._target_=custom.RegressionModule",
        "+model.lr=1e-6,0.05",
        "hydra.sweep.dir=sweep",
        "hydra.launcher.workers=1",
    )
    process = cli("train", "-m", "--config-dir", "conf", "data=line", *grid, *OVERRIDES)
    assert (process.returncode, "Warning" in process.stderr) == (0, False), process.stderr
    assert "ranked by val_loss (lower is better)" in process.stdout
    assert "Best configuration: model.lr=0.05" in process.stdout and "test_loss" in process.stdout


def test_inferred_monitor_mode_is_printed_once(capsys):
    class BrierScoreModule(RegressionModule):
        def validation_step(self, batch, batch_idx):
            self.log("val_brier_score", [0.3, 0.1, 0.2, 0.4][self.current_epoch], batch_size=1)

    assert mlplab.train(*OVERRIDES, module=BrierScoreModule, data=LinearDataModule()).result["best_epoch"] == 1
    assert "".join(capsys.readouterr()).count("mode=min from the name of monitor=val_brier_score") == 1
