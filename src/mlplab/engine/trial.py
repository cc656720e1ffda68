"""Preparing a trial for either engine: `training.build_trial`, then precision, warm start and input projections."""

import json

import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from torch import Tensor, nn
from torch.optim import Optimizer

from mlplab import training
from mlplab.config.build import DataCache
from mlplab.config.python_arguments import PythonArguments
from mlplab.data.datamodule import TensorDataModule
from mlplab.errors import ConfigError
from mlplab.model.encoders import find_unfitted_projections
from mlplab.model.muon import has_native_bfloat16
from mlplab.onednn import use_cpu_threads
from mlplab.runs.checkpoints import Checkpoint, clone_state, get_schema
from mlplab.runs.run import Run
from mlplab.schema import get_output_signature
from mlplab.settings import ARCHITECTURE_KEYS, Config
from mlplab.training import Trial

MAX_PROJECTION_CACHE_BYTES = 2**28


class TrialBuilder:
    """Builds trials, caching the data sets and the fitted projections that they have in common."""

    def __init__(self, python_arguments: PythonArguments) -> None:
        self.python_arguments = python_arguments
        self.data_cache = DataCache(python_arguments)
        self.projection_cache: dict[str, dict[str, Tensor]] = {}  # state dicts, least recently used first

    def build(self, run: Run, device: torch.device | None = None) -> Trial:
        trial = training.build_trial(run, self.python_arguments, self.data_cache)
        trial.config = resolve_precision(run, device or torch.device("cpu"))
        if isinstance(trial.data, TensorDataModule):
            trial.start_messages += trial.data.examples.notes

        if trial.init_checkpoint:
            load_initial_weights(trial, trial.init_checkpoint)
        self.fit_projections(trial)
        return trial

    def fit_projections(self, trial: Trial) -> None:
        """Fit the layers of `model.whiten` and `model.decorrelate`, except those that `init_from` has loaded."""
        cache = self.projection_cache
        data_key = trial.config["data"] | {"batch_size": None}
        augment_key = trial.config["augment"], type(getattr(trial.data, "augment", None)).__name__

        for index, layer in enumerate(find_unfitted_projections(trial.module)):
            key = json.dumps([data_key, augment_key, index, type(layer).__name__, layer.width], sort_keys=True)
            if key in cache:
                cache[key] = cache.pop(key)
                layer.load_state_dict(cache[key])
                layer.is_fitted = True
            else:
                with use_cpu_threads(threads=1):  # rounding must not depend on the previous trial's thread count
                    layer.fit(trial.data)
                cache[key] = {name: tensor.clone() for name, tensor in layer.state_dict().items()}

        while (
            len(cache) > 1 and sum(state["projection"].nbytes for state in cache.values()) > MAX_PROJECTION_CACHE_BYTES
        ):
            del cache[next(iter(cache))]


def resolve_precision(run: Run, device: torch.device) -> Config:
    """Return `run.config` with `trainer.precision=auto` resolved. A resumed run keeps its recorded precision."""
    trainer_config = run.config["trainer"]
    if trainer_config.get("precision") != "auto":
        return run.config

    fastest = "bf16-mixed" if has_native_bfloat16(device) else "32-true"
    return run.config | {"trainer": trainer_config | {"precision": run.result.get("precision", fastest)}}


def load_initial_weights(trial: Trial, checkpoint: Checkpoint) -> None:
    """Load the weights of `checkpoint`, except the output layer if the classes or targets have changed."""
    module, schema, saved_schema = trial.module, trial.schema, get_schema(checkpoint)
    if saved_schema and schema and saved_schema["shape"] != schema["shape"]:
        raise ConfigError(
            f"init_from takes inputs of shape {saved_schema['shape']}, but the data has {schema['shape']}."
        )

    state, saved_state = module.state_dict(), checkpoint["state_dict"]
    if len(saved_state) != len(state):
        raise create_architecture_error(checkpoint, module)
    if saved_state.keys() != state.keys():  # adding or removing dropout renumbers the layers, but keeps their order
        saved_state = dict(zip(state, saved_state.values()))

    if saved_schema and schema and get_output_signature(saved_schema) != get_output_signature(schema):
        output_layer = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)][-1]
        saved_state = saved_state | {name: state[name] for name in state if name.startswith(f"{output_layer}.")}
        checkpoint["optimizer_states"] = []
        trial.start_messages.append("The classes or targets differ from init_from: the output layer is reinitialized.")

    if any(getattr(saved_state[name], "shape", ()) != getattr(state[name], "shape", ()) for name in state):
        raise create_architecture_error(checkpoint, module)
    module.load_state_dict(saved_state)


def create_architecture_error(checkpoint: Checkpoint, module: LightningModule) -> ConfigError:
    hparams = checkpoint.get("hyper_parameters", {})
    names = [name for name in hparams if f"model.{name}" in ARCHITECTURE_KEYS]
    changed_names = [name for name in names if hparams[name] != module.hparams.get(name)]

    message = "The layers of init_from do not match this model."
    if settings := ", ".join(f"model.{name}={hparams[name]}" for name in changed_names or names):
        message += f" It was trained with {settings}."
    return ConfigError(message)


def load_optimizer_state(optimizer: Optimizer, checkpoint: Checkpoint) -> None:
    """Load the per-parameter state, such as Adam's moments, if it is compatible. Hyperparameters are not loaded."""
    if not checkpoint.get("optimizer_states"):
        return
    current, saved = optimizer.state_dict(), checkpoint["optimizer_states"][0]
    if get_optimizer_signature(saved) != get_optimizer_signature(current):
        return

    # Groups of equal size can hold different parameters, and a fused optimizer does not check shapes.
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, moments in saved["state"].items():
        if any(getattr(moment, "ndim", 0) and moment.shape != parameters[index].shape for moment in moments.values()):
            return
    optimizer.load_state_dict(current | {"state": clone_state(saved["state"])})


def get_optimizer_signature(state_dict: Checkpoint) -> tuple[set[str], bool, list[int]]:
    """Return the hyperparameter names, whether momentum is enabled, and the size of each parameter group."""
    groups = state_dict["param_groups"]
    group_sizes = [len(group["params"]) for group in groups]
    return groups[0].keys() - {"initial_lr"}, bool(groups[0].get("momentum")), group_sizes


def get_end_messages(trial: Trial, epoch_count: int = 0) -> list[str]:
    """Return `trial.end_messages`, plus the reason for early stopping if `epoch_count` is below `max_epochs`."""
    messages = list(trial.end_messages)
    if epoch_count == trial.config["trainer"].get("max_epochs"):
        return messages

    for callback in trial.callbacks:
        if isinstance(callback, EarlyStopping) and (reason := describe_stopping_reason(callback)):
            messages.append(f"Stopped early: {callback.monitor} {reason}.")
    return messages


def describe_stopping_reason(callback: EarlyStopping) -> str | None:
    return {
        EarlyStoppingReason.PATIENCE_EXHAUSTED: f"did not improve for patience={callback.patience} validations",
        EarlyStoppingReason.STOPPING_THRESHOLD: f"reached stopping_threshold={callback.stopping_threshold}",
        EarlyStoppingReason.DIVERGENCE_THRESHOLD: f"reached divergence_threshold={callback.divergence_threshold}",
    }.get(callback.stopping_reason)
