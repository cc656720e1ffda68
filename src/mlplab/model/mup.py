"""`model.parametrization=mup`: an initialization and learning rates whose optimum is independent of the width.

This is Table 3 of Yang et al. (2022), which needs no multiplier in the forward pass. Every dimension of a Linear layer
counts as a width, except the network's inputs and outputs. If all widths equal `base_width`, nothing changes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import ASGD, SGD

from mlplab.errors import ConfigError
from mlplab.model.mlp import find_linear_layers
from mlplab.model.muon import Muon, compute_update_scale


@torch.no_grad()
def rescale_parameters(net: nn.Module, base_width: int, init: str) -> None:
    """Relative to `base_width`, scale the weights' std as 1/√fan_in (the last as 1/fan_in), and keep the biases'."""
    layers = find_linear_layers(net)
    for layer, base_outputs, base_inputs in iterate_base_shapes(layers, base_width):
        input_ratio = layer.in_features / base_inputs
        divisor = input_ratio if layer is layers[-1] else input_ratio**0.5
        target_std = compute_init_std(init, base_outputs, base_inputs) / divisor
        layer.weight.mul_(target_std / compute_init_std(init, layer.out_features, layer.in_features))
        if layer.bias is not None:
            layer.bias.mul_(input_ratio**0.5)  # torch's default bias scales as 1/√fan_in


def compute_lr_multipliers(net: nn.Module, base_width: int, optimizer_class: Any) -> dict[Tensor, float]:
    """Return each parameter's learning-rate multiplier. Optimizers other than SGD and Muon use the rule for Adam."""
    if not isinstance(optimizer_class, type):
        raise ConfigError("model.parametrization=mup needs the optimizer class. Pass it, or a functools.partial of it.")

    layers = find_linear_layers(net)
    widths = {layer.out_features for layer in layers[:-1]}
    is_sgd = issubclass(optimizer_class, SGD | ASGD)  # its updates are proportional to the gradient, so to 1/fan_out

    multipliers: dict[Tensor, float] = {}
    for parameter in net.parameters():
        if parameter.ndim == 1 and len(parameter) in widths:  # biases and normalization gains
            multipliers[parameter] = len(parameter) / base_width if is_sgd else 1

    for layer, base_outputs, base_inputs in iterate_base_shapes(layers, base_width):
        output_ratio, input_ratio = layer.out_features / base_outputs, layer.in_features / base_inputs
        if issubclass(optimizer_class, Muon) and layer is not layers[-1]:  # spectral norm ∝ √(fan_out / fan_in)
            target_scale = compute_update_scale(base_outputs, base_inputs) * (output_ratio / input_ratio) ** 0.5
            multipliers[layer.weight] = target_scale / compute_update_scale(layer.out_features, layer.in_features)
        else:
            multipliers[layer.weight] = (output_ratio if is_sgd else 1) / input_ratio
        multipliers[layer.bias] = output_ratio if is_sgd else 1
    return multipliers


def iterate_base_shapes(layers: list[nn.Linear], base_width: int) -> Iterator[tuple[nn.Linear, int, int]]:
    """Yield each layer with its output and input sizes at `base_width`."""
    for layer in layers:
        outputs = layer.out_features if layer is layers[-1] else base_width
        inputs = layer.in_features if layer is layers[0] else base_width
        yield layer, outputs, inputs


def compute_init_std(init: str, outputs: int, inputs: int) -> float:
    """Return the standard deviation of `init` for a weight of this shape, up to a constant factor."""
    return {"glorot": inputs + outputs, "orthogonal": max(inputs, outputs)}.get(init, inputs) ** -0.5
