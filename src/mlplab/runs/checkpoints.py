"""Checkpoints, which are Lightning files that load with `weights_only=True`, and the weights that they store."""

import io
import pickle
from collections.abc import Collection
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize, prune

from mlplab.errors import RunError
from mlplab.files import write_atomically
from mlplab.runs.run import FORMAT_VERSION, Run
from mlplab.runs.upgrade import upgrade_checkpoint
from mlplab.schema import Schema
from mlplab.serialization import SCALAR_TYPES, split_serializable

Checkpoint = dict[str, Any]
Weights = dict[str, Any]

INDEPENDENT_SECTIONS = "hyper_parameters", "datamodule_hyper_parameters", "callbacks"  # serialized entry by entry


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise RunError(f"There is no checkpoint at {path}.") from None
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, LookupError, ValueError) as error:
        raise RunError(
            f"{path} is damaged, is not a checkpoint, or contains pickled code, which is never loaded."
        ) from error

    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise RunError(f"{path} is not a Lightning checkpoint. Specify a run's checkpoints/best.ckpt.")
    if checkpoint.get("mlplab", {}).get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise RunError(f"{path} was written by a newer mlplab. Upgrade to open it.")
    return upgrade_checkpoint(checkpoint)


def read_run_checkpoint(run: Run) -> Checkpoint:
    """Return the last checkpoint of `run` if it is readable, else the best one, else an empty dict."""
    for name in ("last", "best"):
        with suppress(RunError):
            return read_checkpoint(run.checkpoint(name))
    return {}


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    write_serialized_checkpoint(serialize_checkpoint(checkpoint), path)


def write_serialized_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write the result of `serialize_checkpoint`. This makes no CUDA call, so it can run in another thread."""
    with write_atomically(path) as temporary:
        try:
            torch.save(checkpoint, temporary)
        except RuntimeError:  # torch's writer hides the cause; Python's raises an OSError such as ENOSPC
            torch.save(checkpoint, content := io.BytesIO())
            temporary.write_bytes(content.getbuffer())


def serialize_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Convert to built-in values and CPU tensors. Other entries are omitted and listed under `unsaved_<section>`."""
    top_level = {key: value for key, value in checkpoint.items() if key not in INDEPENDENT_SECTIONS}
    omitted = {}
    serialized, omitted["entries"] = split_serializable(top_level)
    for section in INDEPENDENT_SECTIONS:
        if section in checkpoint:
            serialized[section], omitted[section] = split_serializable(checkpoint[section])

    for section, names in omitted.items():
        if names:
            serialized[f"unsaved_{section}"] = [*serialized.get(f"unsaved_{section}", []), *names]
    return serialized


def clone_state(value: Any) -> Any:
    """Return a copy of nested containers, with their tensors and arrays cloned."""
    if type(value) in SCALAR_TYPES:
        return value
    if isinstance(value, Tensor):
        return (value.detach() if value.requires_grad else value).clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: clone_state(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(clone_state(item) for item in value)
    return value


def get_schema(checkpoint: Checkpoint) -> Schema | None:
    return checkpoint.get("hyper_parameters", {}).get("schema") or checkpoint.get("mlplab", {}).get("schema")


def get_training_weights(checkpoint: Checkpoint) -> Any:
    """Return the weights from which training resumes. With an EMA, `state_dict` contains the averaged ones instead."""
    return checkpoint.get("training_state_dict", checkpoint["state_dict"])


def copy_weights(module: nn.Module, original_names: Collection[str]) -> Weights:
    """Return a copy of the module's effective weights under `original_names`, plus any that were added later.

    torch.compile, pruning and parametrizations rename `state_dict` entries, which a new module could not load.
    """
    remaining = {strip_compile_prefix(name): value for name, value in module.state_dict().items()}
    weights = {}
    for original_name in original_names:
        name = strip_compile_prefix(original_name)
        if name in remaining:
            weights[original_name] = remaining.pop(name)
        elif wrapper_names := find_wrapper_names(name, remaining):
            weights[original_name] = attrgetter(name)(module)  # the layer computes it from the wrapper's entries
            remaining = {key: value for key, value in remaining.items() if key not in wrapper_names}
    return clone_state(weights | remaining)


def load_weights(module: nn.Module, weights: Weights) -> None:
    """Load the result of `copy_weights`, first removing any pruning or parametrization that renamed an entry."""
    weights = {strip_compile_prefix(name): value for name, value in weights.items()}
    for name in weights.keys() - map(strip_compile_prefix, module.state_dict()):
        layer_name, _, tensor_name = name.rpartition(".")
        for remove_wrapper in (parametrize.remove_parametrizations, prune.remove, nn.utils.remove_weight_norm):
            with suppress(ValueError, AttributeError):  # the tensor has another type of wrapper
                remove_wrapper(module.get_submodule(layer_name), tensor_name)

    current_names = {strip_compile_prefix(name): name for name in module.state_dict()}
    module.load_state_dict({current_names.get(name, name): value for name, value in weights.items()})


def strip_compile_prefix(name: str) -> str:
    return name.replace("_orig_mod.", "")


def find_wrapper_names(name: str, current_names: Collection[str]) -> list[str]:
    """Return the entries that replaced `name`, such as weight_orig and weight_mask for weight."""
    layer_name, dot, tensor_name = name.rpartition(".")
    prefixes = f"{name}_", f"{layer_name}{dot}parametrizations.{tensor_name}."
    return [current_name for current_name in current_names if current_name.startswith(prefixes)]


def count_parameters(module: nn.Module) -> int:
    """Return the number of parameters, excluding those of uninitialized lazy layers."""
    return sum(parameter.numel() for parameter in module.parameters() if not is_lazy(parameter))


def are_weights_equal(first: Weights, second: Weights) -> bool:
    names = [name for name, value in first.items() if isinstance(value, Tensor)]
    return first.keys() == second.keys() and all(torch.equal(first[name].cpu(), second[name].cpu()) for name in names)


def get_pruning_state(module: nn.Module) -> Weights:
    """Return the masks and unmasked weights of torch.nn.utils.prune, which are needed to resume training."""
    state = module.state_dict()
    names = [name.removesuffix("_orig") for name in state if name.endswith("_orig")]
    return {key: state[key] for name in names if f"{name}_mask" in state for key in (f"{name}_orig", f"{name}_mask")}


def load_pruning_state(module: nn.Module, state: Weights) -> None:
    for name in sorted(state.keys() - module.state_dict().keys()):
        if name.endswith("_mask"):
            layer_name, _, tensor_name = name.removesuffix("_mask").rpartition(".")
            prune.identity(module.get_submodule(layer_name), tensor_name)
    module.load_state_dict(state, strict=False)
