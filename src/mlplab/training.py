"""One training run, from config to test metrics: build the data, the module and the callbacks, then fit and test.

`engine=lightning` calls `build_trial`, `build_trainer` and `fit_and_test` in this order. It passes in the callbacks and
the logger that write the run directory (see engine/trainer.py).
`engine=packed` also calls `build_trial`, and then uses its own loop in place of the Trainer.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities.model_helpers import is_overridden

from mlplab.config.build import DataCache, build_module
from mlplab.config.instantiate import create_factory, instantiate_arguments
from mlplab.config.python_arguments import PythonArguments, is_python_instance
from mlplab.config.secrets import resolve_secrets
from mlplab.data.datamodule import TensorDataModule
from mlplab.errors import ConfigError
from mlplab.runs.checkpoints import Checkpoint, read_checkpoint
from mlplab.runs.run import Run
from mlplab.schema import Schema, infer_monitor_mode
from mlplab.seeding import seed_host_generators
from mlplab.settings import Config

Metrics = dict[str, float]


@dataclass
class Trial:
    """The objects that one config describes."""

    config: Config
    data: Any  # a LightningDataModule
    schema: Schema | None  # None if the batches are not (inputs, targets)
    module: LightningModule
    monitor: str  # the name of the metric that selects the best epoch
    callbacks: list[Callback]
    init_checkpoint: Checkpoint | None  # loaded from `init_from`
    start_messages: list[str] = field(default_factory=list)  # printed before training
    end_messages: list[str] = field(default_factory=list)  # printed after training


def build_trial(run: Run, python_arguments: PythonArguments, data_cache: DataCache) -> Trial:
    """Instantiate `run.config`. `python_arguments` holds the objects that were passed to `mlplab.train`."""
    config = run.config
    init_checkpoint = read_checkpoint(Path(config["init_from"])) if config["init_from"] else None
    data = data_cache.get_trial_data(run, init_checkpoint)

    seed_host_generators("weights", config["seed"])
    module, default_monitor = build_module(run, data.schema, python_arguments)

    monitor = config["monitor"] or run.result.get("monitor") or default_monitor  # result: set on resume
    callbacks = build_callbacks(config["callbacks"], monitor, python_arguments)
    return Trial(config, data, data.schema, module, monitor, callbacks, init_checkpoint)


def build_trainer(trainer_config: Config, **defaults: Any) -> Trainer:
    """Return a Trainer. `defaults`, such as `callbacks` and `logger`, apply unless `trainer_config` sets them."""
    trainer_arguments = defaults | instantiate_arguments(resolve_secrets(trainer_config))
    trainer_arguments["max_steps"] = trainer_arguments.get("max_steps") or -1  # the Trainer's value for no limit
    return Trainer(**trainer_arguments)


def fit_and_test(
    trial: Trial, trainer: Trainer, ckpt_path: Path | None, load_best_weights: Callable[[], bool]
) -> Metrics:
    """Train, resuming from `ckpt_path` if it is set, and return the test metrics of the best epoch.

    `load_best_weights` returns False if there is no model to test, such as after divergence.
    """
    trainer.fit(trial.module, datamodule=trial.data, ckpt_path=ckpt_path, weights_only=True)

    if not load_best_weights():
        return {}
    return compute_test_metrics(trial, trainer)


def compute_test_metrics(trial: Trial, trainer: Trainer) -> Metrics:
    if not (is_overridden("test_step", trial.module) and is_overridden("test_dataloader", trial.data)):
        return {}
    if isinstance(trial.data, TensorDataModule) and len(trial.data.examples.rows["test"]) == 0:
        return {}

    metrics_per_loader = trainer.test(trial.module, datamodule=trial.data, verbose=False)
    return {name: value for metrics in metrics_per_loader for name, value in metrics.items()}


def build_callbacks(callbacks_config: Config, monitor: str, python_arguments: PythonArguments) -> list[Callback]:
    """Return the callbacks from the config, then those from Python, whose EarlyStopping takes precedence."""
    python_callbacks = [
        copy.deepcopy(callback) if python_arguments.sweeping or isinstance(callback, EarlyStopping) else callback
        for callback in python_arguments.get_callbacks(callbacks_config)
    ]
    config_callbacks = [
        build_callback(f"callbacks.{name}", section, monitor)
        for name, section in callbacks_config.items()
        if section and not is_python_instance(section)
    ]

    if any(isinstance(callback, EarlyStopping) for callback in python_callbacks):
        config_callbacks = [callback for callback in config_callbacks if type(callback) is not EarlyStopping]
    return config_callbacks + python_callbacks


def build_callback(key: str, section: Config, default_monitor: str) -> Callback:
    """Instantiate `section`. EarlyStopping and ModelCheckpoint use `default_monitor` unless it sets `monitor`."""
    factory = create_factory(key, section)
    if factory.func not in (EarlyStopping, ModelCheckpoint):
        return factory()

    if section.get("patience", 0) is None:
        if section.get("min_delta"):
            raise ConfigError(f"{key}.min_delta has no effect while {key}.patience is null. Set {key}.patience.")
        section = section | {"patience": math.inf}  # patience=null never stops

    monitor = section.get("monitor") or default_monitor
    mode = section.get("mode") or infer_monitor_mode(monitor)
    return create_factory(key, section, monitor=monitor, mode=mode, strict=monitor != default_monitor)()
