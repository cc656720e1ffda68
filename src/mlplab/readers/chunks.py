"""The unit in which the readers yield new inputs for a trained model."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass
class Chunk:
    """A bounded number of rows. The tensors are as in `Examples`."""

    names: Sequence[str | int]  # a path or a row index for each input
    inputs: Tensor
    targets: Tensor | None = None
    weights: Tensor | None = None
    messages: Sequence[str] = ()  # for the user, such as which rows were skipped
    images: Tensor | None = None

    @property
    def raw_inputs(self) -> Tensor:
        """The inputs before any backbone."""
        return self.inputs if self.images is None else self.images
