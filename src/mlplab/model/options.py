"""The optional settings of MLPModule. This module imports no torch, so that configs are validated quickly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlplab.errors import ConfigError, validate_choice

ClassWeights = str | Sequence[float] | None

# The values are class names in torch.nn.
ACTIVATIONS = {
    "relu": "ReLU",
    "leaky_relu": "LeakyReLU",
    "gelu": "GELU",
    "silu": "SiLU",
    "elu": "ELU",
    "selu": "SELU",
    "mish": "Mish",
    "softplus": "Softplus",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "identity": "Identity",
}
NORMS = {None: None, "none": None, "batch": "BatchNorm1d", "layer": "LayerNorm"}
INITS = ("default", "he", "glorot", "lecun", "orthogonal", "zeros")
PARAMETRIZATIONS = ("standard", "mup")


@dataclass(frozen=True)
class ModelOptions:
    """Each field is a keyword of MLPModule, an entry of its `hparams`, and the setting `model.<field>`."""

    # Loss
    label_smoothing: float = 0.0
    class_weights: ClassWeights = None  # "balanced", or one weight per class

    # Network and training
    residual: bool = False  # one pre-norm residual block per hidden width
    parametrization: str = "standard"  # or "mup"
    base_width: int = 256  # the width at which "mup" equals "standard"
    input_noise: float | None = None  # standard deviation of the Gaussian noise added to the features in training
    ema: float | None = None  # decay of an exponential moving average of the weights

    # Images and arrays
    whiten: int | None = None  # number of whitened principal components that replace the inputs
    mirror: bool = False  # average the outputs over a horizontal flip in evaluation and prediction

    # Tables
    embedding: int = 4  # learned features per numeric column
    bins: int = 0  # quantile bins of piecewise-linear features; 0 selects periodic features
    code_rate: float | None = None  # learning-rate multiplier of the category embeddings
    input_scale: bool = False  # learn a scale for each feature
    decorrelate: bool = False  # decorrelate the numeric columns and soft-clip their outliers

    def __post_init__(self) -> None:
        validate_choice("model.parametrization", self.parametrization, PARAMETRIZATIONS)

    @property
    def mup_base_width(self) -> int | None:
        return self.base_width if self.parametrization == "mup" else None


def expand_activations(activation: Any, layer_count: int) -> list[Any]:
    """Validate `activation` and return one name or class per hidden layer."""
    is_per_layer = isinstance(activation, Sequence) and not isinstance(activation, str)
    activations = list(activation) if is_per_layer else [activation]
    if is_per_layer and len(activations) != layer_count:
        raise ConfigError(
            f"model.activation lists {len(activations)} for {layer_count} hidden layers. Specify one activation, or one"
            " per layer."
        )

    for name in activations:
        if name == "step":
            raise ConfigError(
                "model.activation=step cannot train a hidden layer, because its gradient is zero. Use sigmoid, or"
                " experiment=perceptron for a single layer with a step function."
            )
        if not callable(name):
            validate_choice("model.activation", name, ACTIVATIONS)
    return activations if is_per_layer else activations * layer_count
