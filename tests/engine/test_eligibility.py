from functools import partial

import pytest
import torch
from helpers import assert_same_training, sweep, train
from lightning import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mlplab
from mlplab.errors import ConfigError
from mlplab.runs.run import find_runs


class PackableModule(mlplab.MLPModule):
    packable = True

    def loss(self, outputs, targets):
        return super().loss(outputs, targets) + 0.01 * outputs.square().mean()


class UndeclaredSubclass(PackableModule):
    pass


class ModuleWithHook(mlplab.MLPModule):
    packable = True

    def on_train_epoch_start(self):
        pass


class Swish(nn.Module):
    def forward(self, inputs):
        return inputs * inputs.sigmoid()


class EverySecondStep(mlplab.MLPModule):
    packable = True

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 5), "interval": "step", "frequency": 2}
        ]


@pytest.mark.parametrize(
    "overrides, objects, reason",
    [
        (["+trainer.accumulate_grad_batches=2"], {}, "trainer.accumulate_grad_batches=2"),
        (["optimizer._target_=torch.optim.NAdam"], {}, "NAdam"),
        (["+callbacks.extra._target_=lightning.pytorch.callbacks.ModelCheckpoint"], {}, "ModelCheckpoint"),
        (["+callbacks.rates._target_=lightning.pytorch.callbacks.LearningRateMonitor"], {}, "LearningRateMonitor"),
        ([], {"callbacks": [Callback()]}, "the callback Callback"),
        ([], {"module": UndeclaredSubclass}, "UndeclaredSubclass does not declare `packable = True`"),
        ([], {"module": ModuleWithHook}, "ModuleWithHook.on_train_epoch_start"),
        ([], {"module": partial(mlplab.MLPModule, activation=Swish)}, "Swish does not declare"),
        ([], {"module": EverySecondStep}, "StepLR does not step once per epoch"),
    ],
)
def test_an_ineligible_trial_runs_on_the_trainer_and_prints_the_reason(overrides, objects, reason, capsys):
    run = train(*overrides, **objects)
    assert (run.status, run.result["engine"]) == ("finished", "lightning")
    assert run.metrics["test/loss"] > 0 and run.result["epochs"] == 3
    assert reason in capsys.readouterr().out
    with pytest.raises(ConfigError, match="cannot be packed"):
        train(*overrides, "engine=packed", **objects)


def test_a_class_that_a_fork_adds_to_the_package_must_declare_packable(monkeypatch, capsys):
    monkeypatch.setattr(Swish, "__module__", "mlplab.model.mlp")
    monkeypatch.setattr("mlplab.model.mlp.Swish", Swish, raising=False)
    assert train(module=partial(mlplab.MLPModule, activation=Swish)).result["engine"] == "lightning"
    assert "Swish does not declare `packable = True`" in capsys.readouterr().out


@pytest.mark.parametrize("size", [1, 64])
def test_logged_metrics_are_weighted_as_on_the_trainer(gpu, size):
    class Logging(mlplab.MLPModule):
        packable = True

        def training_step(self, batch, batch_idx):
            self.log("train/input_mean", batch[0].mean(), on_step=False, on_epoch=True, batch_size=size)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("val/cpu_tensor", torch.tensor(0.25), batch_size=size)
            super().validation_step(batch, batch_idx)

    packed, stock = (train(f"engine={engine}", module=Logging).history for engine in ("packed", "lightning"))
    assert list(packed["train/input_mean"]) == pytest.approx(list(stock["train/input_mean"]), rel=1e-6)
    assert list(packed["val/cpu_tensor"]) == [0.25] * 3


def test_a_packable_subclass_is_packed_and_matches_the_trainer():
    packed = train("trainer.accelerator=cpu", module=PackableModule)
    assert packed.result["engine"] == "packed"
    assert_same_training(packed, train("trainer.accelerator=cpu", module=UndeclaredSubclass))
    assert packed.result["history"] != train().result["history"]


@pytest.mark.parametrize(
    "operation, message",
    [
        (lambda self, loss, index: loss * loss.item(), "reads a tensor's value"),
        (lambda self, loss, index: loss if loss > 0 else -loss, "reads a tensor's value"),
        (lambda self, loss, index: loss[None][loss[None] > 0].sum(), "indexing by a mask"),
        (lambda self, loss, index: loss * (self.current_epoch + 1), "current_epoch"),
        (lambda self, loss, index: loss * (self.global_step + 1), "global_step"),
        (lambda self, loss, index: loss / self.trainer.max_epochs, "max_epochs"),
        (lambda self, loss, index: loss * torch.tensor(2.0), "makes a tensor from Python values"),
        (lambda self, loss, index: loss * (index % 2), "batch_idx"),
    ],
)
def test_an_unsupported_operation_raises_on_the_cpu_too(operation, message):
    class UnsafeModule(mlplab.MLPModule):
        packable = True

        def training_step(self, batch, batch_idx):
            return operation(self, super().training_step(batch, batch_idx), batch_idx)

    with pytest.raises(ConfigError, match=f"UnsafeModule is packed, but .*{message}"):
        train(module=UnsafeModule)


def test_plain_lightning_classes_train():
    class Plain(LightningModule):
        def __init__(self, schema):
            super().__init__()
            self.layer = nn.Linear(schema["shape"][0], len(schema["classes"]))

        def training_step(self, batch, _):
            return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

        def validation_step(self, batch, _):
            self.log("val/acc", (self.layer(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    class Loaders(LightningDataModule):
        def setup(self, stage):
            inputs = torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
            self.rows = TensorDataset(inputs, inputs.argmax(1))

        def train_dataloader(self):
            return DataLoader(self.rows, 16, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.rows, 100)

    assert mlplab.train("trainer.max_epochs=3", module=Plain, data=Loaders()).metrics["val/acc"] > 0.9
    with pytest.raises(ConfigError, match="would have no effect"):
        mlplab.train("optimizer.lr=1", module=Plain, data=Loaders())
    assert train("figures=true", "optimizer.lr=0.05", data=Loaders).metrics["val/acc"] > 0.9


def test_packable_flags_of_local_classes_reach_a_worker():
    class Declared(mlplab.MLPModule):
        packable = True

    class Undeclared(Declared):
        pass

    table = sweep("trainer.max_epochs=1", "hydra.launcher.workers=1", module=[Declared, Undeclared])
    assert [run.result["engine"] for run in find_runs(table.attrs["dir"])] == ["packed", "lightning"]
