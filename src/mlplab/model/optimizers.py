"""Creates optimizers and learning-rate schedulers from configs that a checkpoint can store."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from mlplab.errors import ConfigError
from mlplab.model import mup
from mlplab.model.mlp import find_linear_layers
from mlplab.model.muon import Muon

# Either {"_target_": "torch.optim.SGD", "lr": 0.1}, or a callable such as partial(Lion, lr=1e-4).
OptimizerConfig = Mapping[str, Any] | Callable[..., Any]


class LinearDecay(LRScheduler):
    """Linear warmup to the base learning rate, then linear decay to zero at `epochs`.

    With `steps`, the scheduler steps after each batch and ends at `steps`. `warmup_steps` is a count or a fraction.
    """

    packable = True  # supported by `engine=packed`

    def __init__(
        self,
        optimizer: Optimizer,
        epochs: int | None = None,
        warmup_epochs: float = 0,
        warmup_steps: float = 0,
        steps: int | None = None,
        steps_per_epoch: int = 1,
    ) -> None:
        if warmup_epochs and warmup_steps:
            raise ConfigError("Set scheduler.warmup_epochs or scheduler.warmup_steps, not both.")

        self.length = steps or epochs or 1
        if warmup_steps < 1:
            warmup_steps *= self.length
        self.warmup = round(warmup_epochs * steps_per_epoch or warmup_steps)
        super().__init__(optimizer)

    def compute_decay(self, progress: float) -> float:
        return 1 - progress

    def compute_multiplier(self, step: int) -> float:
        """Return the fraction of the base learning rate after `step` scheduler steps."""
        if step < self.warmup:
            return (step + 1) / (self.warmup + 1)
        return self.compute_decay(min(1, (step - self.warmup) / max(1, self.length - self.warmup)))

    def get_lr(self) -> list[Any]:
        return [lr * self.compute_multiplier(self.last_epoch) for lr in self.base_lrs]


class CosineDecay(LinearDecay):
    packable = True

    def compute_decay(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


# A config can come from an untrusted checkpoint, so its `_target_` is looked up here and never imported.
KNOWN_CLASSES = {
    f"{module.__name__}.{name}": value
    for module in (torch.optim, lr_scheduler)
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, Optimizer | LRScheduler)
} | {f"{cls.__module__}.{cls.__name__}": cls for cls in (Muon, LinearDecay, CosineDecay)}


def resolve_factory(config: OptimizerConfig) -> Callable[..., Any]:
    if callable(config):
        return config

    arguments = dict(config)
    target = arguments.pop("_target_", "torch.optim.AdamW")
    if callable(target):
        return partial(target, **arguments)
    if target not in KNOWN_CLASSES:
        raise ConfigError(f"_target_={target!r} is not a built-in optimizer or scheduler. Pass the class itself.")
    return partial(KNOWN_CLASSES[target], **arguments)


def create_optimizer(
    config: OptimizerConfig, module: nn.Module, net: nn.Module, mup_base_width: int | None = None
) -> Optimizer:
    """Return an optimizer for all parameters of `module`. Muon and µP apply only to its submodule `net`.

    A layer sets per-parameter multipliers with attributes such as `rate_factors = {"scale": 6}` and
    `decay_factors = {"bias": 0}`. `weight_decay` is divided by the learning-rate multiplier, so that
    `lr * weight_decay` stays constant.
    """
    factory = resolve_factory(config)
    optimizer_class = getattr(factory, "func", factory)
    if isinstance(optimizer_class, type) and issubclass(optimizer_class, Muon):
        factory = partial(factory, matrices=[layer.weight for layer in find_linear_layers(net)][:-1])

    mup_multipliers = mup.compute_lr_multipliers(net, mup_base_width, optimizer_class) if mup_base_width else {}
    groups = group_parameters(module, mup_multipliers)
    if [group["multipliers"] for group in groups] == [(1, 1)]:
        return factory(module.parameters())

    optimizer = factory(groups)
    for group in optimizer.param_groups:
        lr_multiplier, decay_multiplier = group.pop("multipliers")
        group["lr"] = group["lr"] * lr_multiplier
        if "weight_decay" in group:
            group["weight_decay"] *= decay_multiplier / lr_multiplier
    return optimizer


def group_parameters(module: nn.Module, mup_multipliers: dict[Tensor, float]) -> list[dict[str, Any]]:
    """Group parameters by multiplier. A group with the base `lr` is first, because the first group's is logged."""
    groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
    for path, parameter in module.named_parameters():
        layer_path, _, name = path.rpartition(".")
        layer = module.get_submodule(layer_path)
        lr_multiplier = getattr(layer, "rate_factors", {}).get(name, 1) * mup_multipliers.get(parameter, 1)
        decay_multiplier = getattr(layer, "decay_factors", {}).get(name, 1)
        groups[lr_multiplier, decay_multiplier].append(parameter)
    return [{"params": groups[key], "multipliers": key} for key in sorted(groups, key=lambda key: key[0] != 1)]


def create_scheduler(
    config: OptimizerConfig, optimizer: Optimizer, module: LightningModule, monitor: str
) -> dict[str, Any]:
    """Return Lightning's `lr_scheduler` entry. The default `interval` is "step" for cyclic schedulers, else "epoch"."""
    interval = None
    if isinstance(config, Mapping):
        config = dict(config)
        interval = config.pop("interval", None)
    factory = partial(resolve_factory(config), optimizer)
    scheduler_class = factory.func if isinstance(factory.func, type) else object
    interval = interval or ("step" if issubclass(scheduler_class, OneCycleLR | CyclicLR) else "epoch")

    if issubclass(scheduler_class, LinearDecay):
        factory = partial(factory, **infer_schedule_length(factory.keywords, interval, module))
    elif issubclass(scheduler_class, OneCycleLR) and not factory.keywords.keys() & {"total_steps", "steps_per_epoch"}:
        factory = partial(factory, total_steps=module.trainer.estimated_stepping_batches)
    scheduler = factory(**expand_lr_arguments(factory.keywords, optimizer))

    if not isinstance(scheduler, ReduceLROnPlateau):
        return {"scheduler": scheduler, "interval": interval}
    if interval == "step":
        raise ConfigError("A plateau scheduler steps after validation and does not support scheduler.interval=step.")
    return {"scheduler": scheduler, "monitor": monitor}


def expand_lr_arguments(arguments: Mapping[str, Any], optimizer: Optimizer) -> dict[str, list[float]]:
    """Expand scalar `max_lr`, `base_lr` and `min_lr` to one value per group, keeping the ratios to the first group."""
    group_lrs = [group["lr"] for group in optimizer.param_groups]
    if len(set(group_lrs)) == 1 or not group_lrs[0]:
        return {}

    names = [name for name in ("max_lr", "base_lr", "min_lr") if isinstance(arguments.get(name), int | float)]
    return {name: [arguments[name] * lr / group_lrs[0] for lr in group_lrs] for name in names}


def infer_schedule_length(arguments: Mapping[str, Any], interval: str, module: LightningModule) -> dict[str, Any]:
    """Return the arguments of LinearDecay that depend on the Trainer and the size of the data."""
    epochs = arguments.get("epochs")
    if interval == "epoch" and arguments.get("warmup_steps"):
        raise ConfigError("scheduler.warmup_steps needs scheduler.interval=step. Otherwise, set warmup_epochs.")
    if interval == "epoch" and epochs:
        return {}

    trainer = module.trainer
    if math.isinf(trainer.num_training_batches):  # the loader is not set up yet
        trainer.fit_loop.setup_data()
    if math.isinf(trainer.num_training_batches):
        raise ConfigError("The scheduler needs the number of batches per epoch, but the training loader has no length.")

    steps = trainer.estimated_stepping_batches
    steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    if interval == "epoch":
        return {"epochs": math.ceil(steps / steps_per_epoch)}
    if epochs:
        steps = min(epochs * steps_per_epoch, trainer.max_steps if trainer.max_steps > 0 else math.inf)
    return {"steps": steps, "steps_per_epoch": steps_per_epoch}


def clip_parameter_gradients(
    module: LightningModule, optimizer: Optimizer, limit: float, algorithm: str | None
) -> None:
    """Clip by norm or by value. Lightning's clipping raises an error for a fused optimizer under mixed precision."""
    if isinstance(module.trainer, Trainer) and module.trainer.scaler and optimizer.defaults.get("fused"):
        module.trainer.scaler.unscale_(optimizer)  # a fused optimizer would unscale in its step, after clipping

    clip = nn.utils.clip_grad_value_ if algorithm == "value" else nn.utils.clip_grad_norm_
    clip(module.parameters(), limit)
