"""The overrides and the dataset of the reference trial."""

import shutil

TRIAL_OVERRIDES = "data=mnist", "model.hidden=[256,128]", "optimizer=adamw", "trainer.max_epochs=10"
REFERENCE_OVERRIDES = *TRIAL_OVERRIDES, "data.path=data"
LEARNING_RATES = "3e-4,1e-3,2e-3,3e-3"


def fetch_mnist(source_directory, data_directory):
    """Copy MNIST from `source_directory` to `data_directory`, or download it. The peers need it decompressed."""
    from torchvision.datasets import MNIST

    for source in source_directory.glob("*MNIST/raw/*") if source_directory else ():
        destination = data_directory / source.relative_to(source_directory)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)
    MNIST(data_directory, download=True)
