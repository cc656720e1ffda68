"""MNIST and Fashion-MNIST. The test split is the official one, and validation is drawn from the rest."""

import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import datasets

from mlplab.data.datamodule import TensorDataModule
from mlplab.data.examples import Examples
from mlplab.errors import DataError
from mlplab.files import expand_path, get_cache_directory

FILE_NAMES = [f"{split}-{kind}-ubyte" for kind in ("images-idx3", "labels-idx1") for split in ("train", "t10k")]


class MNISTDataModule(TensorDataModule):
    """`path` is the directory that contains `MNIST/raw/`. The default is the cache directory."""

    name = "MNIST"
    classes: tuple[str, ...] = tuple("0123456789")

    def __init__(self, path: str | Path | None = None, val_size: float = 5000, **options: Any) -> None:
        super().__init__(val_size=val_size, **options)
        self.path = path

    def load(self) -> Examples:
        directory = expand_path(self.path or get_cache_directory()) / self.name / "raw"
        if not all((directory / name).is_file() or (directory / f"{name}.gz").is_file() for name in FILE_NAMES):
            self.download_files(directory)

        train_images, test_images, train_labels, test_labels = (read_idx(directory / name) for name in FILE_NAMES)
        if len(train_images) != len(train_labels) or len(test_images) != len(test_labels):
            raise DataError(f"The images and labels in {directory} differ in count. Delete them and run again.")

        images, labels = torch.cat([train_images, test_images]), torch.cat([train_labels, test_labels])
        train, test = np.split(np.arange(len(labels)), [len(train_labels)])
        rows = self.split(train, labels.numpy(), test=test)
        return Examples(images[:, None], labels, self.classes, rows, kind="image", reading={"ink": self.name})

    def download_files(self, directory: Path) -> None:
        """Move each file into `directory` atomically, so that concurrent runs need no lock."""
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=directory, prefix=".download.") as temporary:
                dataset = getattr(datasets, self.name)(temporary, download=True)
                for name in FILE_NAMES:
                    Path(dataset.raw_folder, name).replace(directory / name)
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"{self.name} is not in {directory}, and the download failed. Put these files there, or set data.path"
                f" to a directory that contains {self.name}/raw/:\n" + "\n".join(f"  {name}.gz" for name in FILE_NAMES)
            ) from error


class FashionMNISTDataModule(MNISTDataModule):
    name = "FashionMNIST"
    classes = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


def read_idx(path: Path) -> Tensor:
    """Read `path`, or else its .gz, which is extracted elsewhere because the directory may be read-only."""
    parse = datasets.mnist.read_image_file if "images" in path.name else datasets.mnist.read_label_file
    source = path if path.is_file() else path.with_name(f"{path.name}.gz")
    try:
        if source == path:
            return parse(path)
        with TemporaryDirectory() as temporary:
            datasets.utils.extract_archive(source, temporary)
            return parse(Path(temporary, path.name))
    except (OSError, EOFError, zlib.error, AssertionError, RuntimeError, TypeError, ValueError) as error:
        if getattr(error, "errno", None):  # an OS error, such as a full disk or a missing permission
            raise DataError(f"Cannot read {source}: {error}") from error
        raise DataError(f"{source} is corrupt or truncated. Delete it and run again.") from error
