"""The multilayer perceptron, its residual variant, and their layers."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from mlplab.errors import validate_choice
from mlplab.model.options import ACTIVATIONS, INITS, NORMS, expand_activations

Activation = str | Callable[[], nn.Module]
Norm = str | Callable[[int], nn.Module] | None  # a class is called with the layer width


class SliceableSequential(nn.Sequential):
    """Supports `mlp[:2]`, for which nn.Sequential would call the subclass's constructor with the layers."""

    def __getitem__(self, index: int | slice) -> nn.Module:  # type: ignore[override]
        return nn.Sequential(*self)[index]


class MLP(SliceableSequential):
    """Linear → norm → activation → dropout for each hidden width, then a linear output layer.

    Maps [batch, inputs] to [batch, outputs]. The outputs are raw: the loss applies softmax or sigmoid.
    """

    packable = True

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: Sequence[int] = (256, 128),
        activation: Activation | Sequence[Activation] = "relu",
        dropout: float = 0.0,
        norm: Norm = None,
        init: str = "default",
    ) -> None:
        super().__init__()
        for width, layer_activation in zip(hidden, expand_activations(activation, len(hidden))):
            self.append(create_linear(inputs, width, init))
            self.extend(create_norm_layers(norm, width))
            self.append(create_activation(layer_activation))
            if dropout:
                self.append(Dropout(dropout))
            inputs = width

        self.append(create_linear(inputs, outputs, init))


class ResidualMLP(SliceableSequential):
    """A linear layer to a residual stream of width `hidden[0]`, one block per hidden width, a norm and a linear output.

    A block is norm → linear → activation → dropout → linear. `norm` defaults to LayerNorm.
    """

    packable = True

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: Sequence[int] = (256, 128),
        activation: Activation | Sequence[Activation] = "relu",
        dropout: float = 0.0,
        norm: Norm = None,
        init: str = "default",
    ) -> None:
        super().__init__()
        if not hidden:
            self.append(create_linear(inputs, outputs, init))
            return

        stream_width, norm = hidden[0], norm or "layer"
        self.append(create_linear(inputs, stream_width, init))
        for width, layer_activation in zip(hidden, expand_activations(activation, len(hidden))):
            block = ResidualBlock(*create_norm_layers(norm, stream_width))
            block.append(create_linear(stream_width, width, init))
            block.append(create_activation(layer_activation))
            if dropout:
                block.append(Dropout(dropout))
            block.append(create_linear(width, stream_width, init))
            self.append(block)

        self.extend(create_norm_layers(norm, stream_width))
        self.append(create_linear(stream_width, outputs, init))


class ResidualBlock(SliceableSequential):
    packable = True

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


class Dropout(nn.Dropout):
    """Draws the mask from uniform samples, which is over twice as fast on a CPU as Bernoulli sampling."""

    packable = True

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return inputs

        mask = torch.rand_like(inputs, dtype=torch.float32).ge_(self.p)
        return inputs * mask.div_(max(1 - self.p, 1e-9)).to(inputs.dtype)


def create_linear(inputs: int, outputs: int, init: str) -> nn.Linear:
    validate_choice("model.init", init, INITS)
    layer = nn.Linear(inputs, outputs)
    match init:
        case "default":
            return layer
        case "he":
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        case "glorot":
            nn.init.xavier_uniform_(layer.weight)
        case "lecun":
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        case "orthogonal":
            nn.init.orthogonal_(layer.weight)
        case "zeros":
            nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def create_norm_layers(norm: Norm, width: int) -> list[nn.Module]:
    """Return a list with the normalization layer, or an empty list if `norm` is None or "none"."""
    if callable(norm):
        return [norm(width)]

    validate_choice("model.norm", norm, NORMS)
    class_name = NORMS[norm]
    return [getattr(nn, class_name)(width)] if class_name else []


def create_activation(activation: Activation) -> nn.Module:
    return activation() if callable(activation) else getattr(nn, ACTIVATIONS[activation])()


def find_linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
