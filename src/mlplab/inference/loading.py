"""Load a run, a sweep, an ensemble or a checkpoint. A class named only in a checkpoint is never imported."""

import pkgutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import LightningModule

from mlplab.config.build import get_module_arguments, instantiate_module
from mlplab.config.instantiate import accepts_argument
from mlplab.config.python_arguments import (
    ModuleFactory,
    PythonArguments,
    get_target_name,
    is_partial_target,
    is_script_target,
)
from mlplab.errors import RunError
from mlplab.inference.calibration import restore_errors
from mlplab.inference.ensemble import EnsembleModel, MemberRun
from mlplab.inference.evaluation import Evaluation
from mlplab.inference.model import TrainedModel
from mlplab.model.module import MLPModule
from mlplab.model.perceptron import Perceptron
from mlplab.runs.checkpoints import Checkpoint, get_schema, load_weights, read_checkpoint
from mlplab.runs.model_paths import PathLike, find_model_file
from mlplab.runs.run import Run, is_run
from mlplab.seeding import preserve_rng_state

BUILTIN_MODULES = {get_target_name(cls): cls for cls in (MLPModule, Perceptron)}
TRAINING_ARGUMENTS = ("optimizer", "scheduler")


def load_model(path: PathLike, module: Any = None, evaluation_class: type[Evaluation] = Evaluation) -> TrainedModel:
    """Load the model at `path`. `module` is its class or factory, required if the run's config cannot import it."""
    path = find_model_file(path)
    checkpoint = read_checkpoint(path)
    if "ensemble" not in checkpoint:
        directory = path.resolve().parent
        run = Run(directory.parent) if directory.name == "checkpoints" and is_run(directory.parent) else None
        return replace(restore_model(path, checkpoint, run, module), evaluation_class=evaluation_class)

    stored, python_arguments = checkpoint["ensemble"], PythonArguments.create(module, None, ())
    members = []
    for stored_member in stored["members"]:
        run = MemberRun(path.parent, stored_member)
        member = restore_model(path, run.embedded_checkpoint, run, get_member_factory(run, python_arguments))
        members.append(replace(member, embedded_checkpoint=run.embedded_checkpoint, evaluation_class=evaluation_class))
    calibration = restore_errors(stored["calibration"], path.parent)
    return EnsembleModel.from_members(members, stored["weights"], calibration, path)


def get_member_factory(run: Run, python_arguments: PythonArguments) -> ModuleFactory | None:
    """Return the module factory for an ensemble member. A single one applies to all; several are matched by name."""
    factories = list(python_arguments.modules.values())
    return factories[0] if len(factories) == 1 else python_arguments.get_module_factory(run.config["model"])


def restore_model(path: Path, checkpoint: Checkpoint, run: Run | None, factory: ModuleFactory | None) -> TrainedModel:
    schema = get_schema(checkpoint)
    if not schema and "mlplab" not in checkpoint:
        raise RunError(f"{path} has no data schema. Specify a checkpoint of an mlplab run.")

    module = restore_module(path, checkpoint, run, factory)
    calibration = checkpoint.get("mlplab", {}).get("calibration", {})
    return TrainedModel(module, schema, path, run, restore_errors(calibration, run.dir) if run else calibration)


def restore_module(
    path: Path, checkpoint: Checkpoint, run: Run | None, factory: ModuleFactory | None
) -> LightningModule:
    """Return the checkpoint's module with its weights, in eval mode."""
    target = run.config["model"]["_target_"] if run else checkpoint.get("mlplab", {}).get("module", "")
    factory = factory or (import_class(target) if run else BUILTIN_MODULES.get(target))
    if factory is None:
        raise RunError(
            f"Cannot import {target or 'the module class'} for {path}. Pass it: mlplab.load(DIR, module=MyModule)."
            " On the command line, the run's model._target_ must be importable from the working directory."
        )
    if not run or is_partial_target(target):  # otherwise, the config or the class defines any callable arguments
        validate_unsaved_arguments(path, checkpoint, factory)

    try:
        with preserve_rng_state():
            module = instantiate_module(factory, get_saved_arguments(factory, checkpoint, run))
            module.configure_model()
            if checkpoint["state_dict"].keys() - module.state_dict().keys():  # it may create layers in `setup`
                module.setup("fit")
            module.on_load_checkpoint(checkpoint)
            load_weights(module, checkpoint["state_dict"])
    except (TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise RunError(f"{path} does not match this class. Use {target} as defined in training. ({cause})") from error
    return module.eval()


def import_class(target: str) -> Any:
    """Return the class that `target` names, or None if it cannot be imported."""
    if not is_script_target(target):  # a class in a script or notebook may have been redefined since training
        with suppress(ImportError, AttributeError, ValueError):
            return pkgutil.resolve_name(target)
    return None


def validate_unsaved_arguments(path: Path, checkpoint: Checkpoint, factory: ModuleFactory) -> None:
    """Raise if an argument that the checkpoint could not store would fall back to its default."""
    for name in checkpoint.get("unsaved_hyper_parameters", []):
        if accepts_argument(factory, name) and name not in (*TRAINING_ARGUMENTS, *getattr(factory, "keywords", {})):
            raise RunError(
                f"{path} was trained with a Python object for {name!r}, which a checkpoint cannot store. Pass it"
                f" again: mlplab.load(DIR, module=functools.partial(MyModule, {name}=...))."
            )


def get_saved_arguments(factory: ModuleFactory, checkpoint: Checkpoint, run: Run | None) -> dict[str, Any]:
    """Return the constructor arguments from the run's config, overridden by the checkpoint's hyperparameters."""
    schema = get_schema(checkpoint)
    if run:
        arguments, _ = get_module_arguments(factory, run, schema, training=False)
    else:
        arguments = {"schema": schema, **dict.fromkeys(TRAINING_ARGUMENTS)}
    arguments |= checkpoint.get("hyper_parameters", {})
    if arguments.get("task") is None:  # as in training, so that a subclass's default applies
        arguments.pop("task", None)
    return {name: value for name, value in arguments.items() if accepts_argument(factory, name)}
