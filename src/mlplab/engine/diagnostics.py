"""`diagnostics=true`: per-layer statistics in TensorBoard. Computing them does not affect training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from mlplab.data.datamodule import TensorDataModule
from mlplab.engine.process_state import use_eval_mode
from mlplab.model.module import MLPModule
from mlplab.runs.tensorboard import EventWriter
from mlplab.training import Trial

MAX_SAMPLE_ROWS = 512
HISTOGRAM_BINS = 30
DEAD_UNIT_RANGE = 1e-6  # a unit is dead if max - min of its activations is at most this


class Diagnostics:
    def __init__(self, trial: Trial, resumed_weights: dict[str, Tensor] | None) -> None:
        self.trial = trial
        self.previous_weights = {
            name: (resumed_weights or {}).get(name, weight).detach().cpu().clone()
            for name, weight in self.get_weight_matrices()
        }

    def get_weight_matrices(self) -> list[tuple[str, Tensor]]:
        parameters = self.trial.module.named_parameters()
        return [(name, weight) for name, weight in parameters if not nn.parameter.is_lazy(weight) and weight.ndim > 1]

    def write(self, events: EventWriter, epoch: int) -> None:
        """Write statistics of the weights, their change since the last call, the gradients and the activations."""
        gradients, activations = self.compute_gradients_and_activations()
        scalars, histograms = {}, {}

        for name, parameter in self.get_weight_matrices():
            layer = name.removesuffix(".weight")
            weight = parameter.detach().cpu().clone()
            scalars[f"weight_norm/{layer}"] = weight.norm()
            scalars[f"update_norm/{layer}"] = (weight - self.previous_weights.get(name, weight)).norm()
            histograms[f"weights/{layer}"] = self.previous_weights[name] = weight
            if (gradient := gradients.get(name)) is not None:
                scalars[f"gradient_norm/{layer}"] = gradient.norm()
                histograms[f"gradients/{layer}"] = gradient

        for layer, values in activations.items():
            scalars[f"dead_units/{layer}"] = (values.amax(0) - values.amin(0) <= DEAD_UNIT_RANGE).float().mean()
            histograms[f"activations/{layer}"] = values

        events.add_scalars({f"diagnostics_{tag}": float(value) for tag, value in scalars.items()}, epoch)
        for tag, values in histograms.items():
            write_histogram(events, f"diagnostics_{tag}", values, epoch)

    @torch.enable_grad()
    def compute_gradients_and_activations(self) -> tuple[dict[str, Tensor | None], dict[str, Tensor]]:
        """Return gradients and activations for a fixed sample of training rows, in eval mode with a forked RNG."""
        module, data = self.trial.module, self.trial.data
        trainable = {name: weight for name, weight in self.get_weight_matrices() if weight.requires_grad}
        if not (trainable and isinstance(module, MLPModule) and isinstance(data, TensorDataModule)):
            return {}, {}

        loader = data.batches("train", module.device)
        inputs, *targets_and_weights = loader.gather(loader.rows[:: len(loader.rows) // MAX_SAMPLE_ROWS + 1])
        with (
            use_eval_mode(module, list(module.modules())),
            torch.random.fork_rng([module.device] if module.device.type == "cuda" else []),
            capture_activations(module) as activations,
        ):
            loss = module.loss(module(inputs), *targets_and_weights)

        gradients = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
        return dict(zip(trainable, gradients)), activations


@contextmanager
def capture_activations(module: MLPModule) -> Iterator[dict[str, Tensor]]:
    """Collect the activations of each hidden layer, defined as the input of the next linear layer."""
    activations: dict[str, Tensor] = {}
    called_layers: list[str] = []

    def capture_input(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if called_layers:
            activations[called_layers[-1]] = inputs[0].detach()
        called_layers.append(name)

    with ExitStack() as hooks:
        for name, layer in module.net.named_modules(prefix="net"):
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(partial(capture_input, name)))
        yield activations


def write_histogram(events: EventWriter, tag: str, values: Tensor, epoch: int) -> None:
    values = values[values.isfinite()].double().cpu()
    if not len(values):
        return

    counts, edges = values.histogram(HISTOGRAM_BINS)
    totals = {"num": len(values), "sum": float(values.sum()), "sum_squares": float(values.square().sum())}
    bins = {"bucket": [0, *counts.tolist()], "bucket_limit": edges.tolist()}
    events.add_histogram(tag, {"min": float(values.min()), "max": float(values.max()), **totals, **bins}, epoch)
