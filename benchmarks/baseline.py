"""A conventional Lightning template: per-sample transforms, a DataLoader and the default Trainer.

python benchmarks/baseline.py DATA_DIRECTORY LEARNING_RATES SEEDS

Trains the reference trial sequentially for each combination of the comma-separated learning rates and seeds.
"""

import itertools
import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, random_split
from torchmetrics.classification import MulticlassAccuracy
from torchvision import datasets, transforms


class Classifier(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
        self.network = nn.Sequential(nn.Flatten(), *layers)
        self.accuracy = nn.ModuleDict(
            {f"{split}/acc": MulticlassAccuracy(10, average="micro") for split in ("train", "val", "test")}
        )

    def run_step(self, split, batch):
        logits = self.network(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        accuracy = self.accuracy[f"{split}/acc"]
        accuracy.update(logits, batch[1])
        self.log_dict({f"{split}/loss": loss, f"{split}/acc": accuracy}, on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.run_step("train", batch)

    def validation_step(self, batch, batch_idx):
        self.run_step("val", batch)

    def test_step(self, batch, batch_idx):
        self.run_step("test", batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def run_trial(data_directory, lr, seed):
    L.seed_everything(seed, verbose=False)
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.1307, 0.3081)])
    dataset = datasets.MNIST(data_directory, train=True, transform=transform, download=True)
    test = datasets.MNIST(data_directory, train=False, transform=transform, download=True)
    train, val = random_split(dataset, [len(dataset) * 11 // 12, len(dataset) // 12], torch.Generator().manual_seed(0))

    checkpoint = L.pytorch.callbacks.ModelCheckpoint(monitor="val/acc", mode="max", save_last=True)
    trainer = L.Trainer(max_epochs=10, devices=1, callbacks=[checkpoint], enable_progress_bar=False)
    trainer.fit(Classifier(lr), DataLoader(train, 128, shuffle=True), DataLoader(val, 128))
    return trainer.test(dataloaders=DataLoader(test, 128), ckpt_path="best", verbose=False)[0]["test/acc"]


if __name__ == "__main__":
    data_directory, learning_rates, seeds = sys.argv[1:]
    grid = itertools.product(learning_rates.split(","), seeds.split(","))
    accuracies = [run_trial(data_directory, float(lr), int(seed)) for lr, seed in grid]
    print("test/acc", max(accuracies))
