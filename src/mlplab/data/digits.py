"""The 1,797 handwritten 8×8 digits packaged with scikit-learn (Alpaydin and Kaynak, UCI)."""

import torch

from mlplab.data.datamodule import TensorDataModule
from mlplab.data.examples import Examples


class DigitsDataModule(TensorDataModule):
    def load(self) -> Examples:
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = torch.from_numpy(digits.images * 255 / 16).round().to(torch.uint8)
        return Examples(pixels[:, None], torch.from_numpy(digits.target), kind="image", reading={"ink": "digits"})
