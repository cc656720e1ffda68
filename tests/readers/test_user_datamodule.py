"""Overrides and schema inference for a DataModule instance that is passed from Python."""

import numpy as np
import pytest
import torch
from helpers import load_raw_checkpoint, train
from lightning import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader

import mlplab
from mlplab.config.build import build_data
from mlplab.errors import ConfigError
from mlplab.readers.user_datamodule import infer_schema


class RandomImageDataModule(mlplab.TensorDataModule):
    def __init__(self, classes=2, side=4, **options):
        super().__init__(**options)
        self.classes, self.shape = classes, (60, 1, side, side)

    def load(self):
        inputs = np.random.default_rng(0).random(self.shape)
        return mlplab.Examples(inputs, np.arange(60) % self.classes, kind="image")


class CountingAugmentation(nn.Module):
    row_count = 0

    def forward(self, images):
        CountingAugmentation.row_count += len(images)
        return images


class PlainDataModule(LightningDataModule):
    def __init__(self, example=None, batch_size=4):
        super().__init__()
        self.save_hyperparameters("batch_size")
        self.example = example

    def train_dataloader(self):
        return DataLoader([self.example] * 8, self.hparams.batch_size)


def test_reused_datamodule_is_loaded_again():
    data = RandomImageDataModule()
    assert len(data.schema["classes"]) == 2
    data.classes = 3
    assert len(build_data({}, data).schema["classes"]) == 3


def test_override_calls_the_constructor_and_keeps_modified_attributes():
    data = RandomImageDataModule(3, val_size=0.5)
    data.split_seed = 9
    changed = build_data({"side": 6}, data)
    assert changed.schema["shape"] == [1, 6, 6] and data.schema["shape"] == [1, 4, 4]
    assert (changed.classes, changed.val_size, changed.split_seed) == (3, 0.5, 9)
    assert build_data({"missing": "NA"}, mlplab.TableDataModule("t.csv", "y")).missing == ["NA"]
    with pytest.raises(ConfigError, match=r"data\.channels"):
        build_data({"channels": 2}, mlplab.ImageFolderDataModule("photos"))
    with pytest.raises(ConfigError, match="'side'"):
        build_data({"sied": 2}, data)


def test_override_updates_the_hparams_of_the_copy_only():
    data = PlainDataModule((torch.zeros(3), 1))
    assert len(build_data({"batch_size": 2}, data).train_dataloader()) == 4
    assert data.hparams.batch_size == 4


@pytest.mark.parametrize("example", [{"x": torch.zeros(3)}, (torch.zeros(3), 1, 2), torch.zeros(3), ("text", 1)])
def test_batches_that_are_not_pairs_have_no_schema(example):
    assert infer_schema(PlainDataModule(example)) is None


@pytest.mark.parametrize(
    ("overrides", "is_used"), [((), True), (("augment=none",), False), (("augment=elastic",), False)]
)
def test_instance_augmentation_is_used_unless_overridden(overrides, is_used):
    CountingAugmentation.row_count = 0
    train(
        "data=image_folder",
        "trainer.max_epochs=1",
        *overrides,
        data=RandomImageDataModule(augment=CountingAugmentation()),
    )
    assert bool(CountingAugmentation.row_count) == is_used


def test_init_from_accepts_new_classes_and_added_dropout_together():
    first = train("model.dropout=0", data=RandomImageDataModule(3))
    second = train(
        f"init_from={first.checkpoint('last')}", "model.dropout=0.5", "optimizer.lr=1e-9", data=RandomImageDataModule(4)
    )
    before, after = (
        [v for k, v in load_raw_checkpoint(run)["state_dict"].items() if "weight" in k] for run in (first, second)
    )
    assert torch.allclose(before[0], after[0], atol=1e-6) and len(after[-1]) == 4


@pytest.mark.parametrize("name", ["trainer", "prepare_data_per_node", "source_split", "load"])
def test_internal_attributes_cannot_be_overridden(name):
    with pytest.raises(ConfigError, match="There is no setting") as error:
        build_data({name: 1}, RandomImageDataModule())
    assert str(error.value).count(name) == 1 and "_log_hyperparams" not in str(error.value)


def test_class_indices_of_a_plain_datamodule_are_not_renumbered():
    assert infer_schema(PlainDataModule((torch.zeros(3), torch.tensor(2))))["classes"] == ["0", "1", "2"]
