"""Build the DataModule and the LightningModule of a run, for training and for loading."""

import copy
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, LightningModule
from torch import nn

from mlplab.config.inheritance import read_source_overrides
from mlplab.config.instantiate import (
    REQUIRED,
    accepts_argument,
    create_factory,
    inspect_parameters,
    instantiate_arguments,
    resolve_target,
    validate_arguments,
)
from mlplab.config.module_settings import (
    GROUP_ARGUMENTS,
    SHAPE_ARGUMENTS,
    accepts_schema,
    get_mlp_argument_names,
    is_ignored_argument,
    list_override_arguments,
)
from mlplab.config.python_arguments import ModuleFactory, PythonArguments
from mlplab.data.datamodule import TensorDataModule
from mlplab.errors import ConfigError, DataError, RunError
from mlplab.legacy import records as migration
from mlplab.model.module import MLPModule
from mlplab.model.optimizers import KNOWN_CLASSES, OptimizerConfig, resolve_factory
from mlplab.model.tasks import create_task
from mlplab.readers.user_datamodule import copy_with_overrides, infer_schema, set_parameter
from mlplab.runs.checkpoints import Checkpoint, get_schema, read_run_checkpoint
from mlplab.runs.run import FORMAT_VERSION, Run, is_run
from mlplab.runs.split_record import SplitRecord, get_split_record
from mlplab.schema import Schema, dump_json, infer_monitor_mode
from mlplab.seeding import seed_host_generators
from mlplab.settings import Config

MAX_CACHE_BYTES = 2**30
SHARED_PROPERTIES = ("schema", "fingerprint", "targets_fingerprint", "val_fingerprint")
UNKNOWN_ROWS_MESSAGE = (
    "init_from cannot know which rows this checkpoint trained on, because they are recorded only in its run directory"
    " (rows.npz). If this data contains any of them, the validation and test metrics will be optimistic."
)
CLASS_ARGUMENTS = ("activation", "norm", "task")  # accept a class as well as a name
OMITTED_IF_NULL = (*SHAPE_ARGUMENTS, "task", "input_noise")  # so that a subclass's own default applies

DataFactory = Callable[[], Any]  # returns a DataModule that has not loaded its data


class DataCache:
    """An LRU cache of loaded DataModules, whose tensors are shared between trials."""

    def __init__(self, python_arguments: PythonArguments) -> None:
        self.python_arguments = python_arguments
        self.loaded: dict[str, Any] = {}  # least recently used first

    def get_trial_data(self, run: Run, init_checkpoint: Checkpoint | None) -> Any:
        """Return a shallow copy of the shared DataModule, with the run's seed, batch size and augmentation."""
        data = copy.copy(self.get_shared_data(run, init_checkpoint))
        if isinstance(data, TensorDataModule):
            data.seed = run.config["seed"]
        if "batch_size" in run.config["data"]:
            set_parameter(data, "batch_size", run.config["data"]["batch_size"])
        set_augmentation(data, run)
        return data

    def get_shared_data(self, run: Run, init_checkpoint: Checkpoint | None) -> Any:
        key = json.dumps([run.config["data"] | {"batch_size": None}, run.config["init_from"]], sort_keys=True)
        data = self.loaded.pop(key, None)
        if data is None or has_data_changed(data, run):
            data = self.load_data(run, init_checkpoint)

        self.loaded[key] = data
        while len(self.loaded) > 1 and sum(map(estimate_bytes, self.loaded.values())) > MAX_CACHE_BYTES:
            del self.loaded[next(iter(self.loaded))]
        return data

    def load_data(self, run: Run, init_checkpoint: Checkpoint | None) -> Any:
        section = run.config["data"]
        create_data = partial(build_data, section, self.python_arguments.get_data(section))
        data = create_data()

        if isinstance(data, TensorDataModule):
            if init_checkpoint or run.result or run.initial_format < FORMAT_VERSION:
                data = build_stored_data(run, read_run_checkpoint(run), create_data, init_checkpoint)
            for name in SHARED_PROPERTIES:  # cached now, so that the copies do not recompute them
                getattr(data, name)
            data.split_record = get_split_record(data)
            if init_checkpoint and data.source_split is None and data.stored_split is None:
                data.examples.notes.append(UNKNOWN_ROWS_MESSAGE)
        else:
            data.prepare_data()
            data.setup("fit")
            data.schema = getattr(data, "schema", None) or infer_schema(data)

        if has_data_changed(data, run) and not migration.has_obsolete_fingerprint(run):
            raise RunError(
                f"The data ({section.get('path') or section['_target_']}) has changed since this run started. Restore"
                " it, or start a new run with init_from."
            )
        return data


def build_data(section: Config, instance: Any = None) -> Any:
    """Build the DataModule of the `data` section, or apply the section's values to a copy of `instance`."""
    seed_host_generators("data")  # if `load` draws random numbers, every worker must get the same ones
    if instance is not None:
        data_class: Any = type(instance)
        defaults, has_kwargs = inspect_parameters(data_class)
        return copy_with_overrides(instance, instantiate_arguments(section), () if has_kwargs else frozenset(defaults))

    data = create_factory("data", section)()
    if not isinstance(data, LightningDataModule):
        raise ConfigError(f"The data must be a LightningDataModule, not {type(data).__name__}.")
    return data


def rebuild_data(section: Config) -> Any:
    """Build a stored run's data without any Python arguments."""
    return build_data(section, PythonArguments().get_data(section))


def build_stored_data(
    run: Run, checkpoint: Checkpoint, create_data: DataFactory, source: Checkpoint | None = None
) -> TensorDataModule:
    """Return the data with the split of `run`, or else with one that does not leak the rows of `source`.

    `checkpoint` belongs to `run`, and is empty if the run has saved none. `source` is its `init_from` checkpoint.
    """
    schema = get_schema(checkpoint)
    record = SplitRecord.load(run.rows_file) if checkpoint else None
    if record is None:
        schema, record = migration.recover_record(run, checkpoint, source, create_data)

    row_indices = record.row_indices if record else migration.recover_row_indices(run, create_data)
    source_record = None
    if source and record is None:
        source_record = load_source_record(Path(run.config["init_from"]), source, create_data)
    if source and source_record:
        migration.upgrade_source_record(source_record, source, create_data)

    data = create_data()  # last, so that its `load` runs with freshly seeded generators
    data.stored_split, data.source_split = record, source_record
    data.inherited_schema = schema or get_schema(source or {})
    if schema:
        data.schema = schema
    if row_indices is not None:
        migration.apply_row_indices(data, row_indices)
    return data


def load_source_record(path: Path, source: Checkpoint, create_data: DataFactory) -> SplitRecord | None:
    """Return the rows of the `init_from` checkpoint at `path`, or None if it is outside its run."""
    if record := migration.unpack_record(source):
        return record

    run = next((Run(directory) for directory in path.resolve().parents[:3] if is_run(directory)), None)
    if run is None:
        return None

    checkpoint = read_run_checkpoint(run)
    schema, run_schema = get_schema(source), get_schema(checkpoint)
    if schema and run_schema and dump_json(schema) != dump_json(run_schema):  # it was copied into another run
        return None

    return (
        SplitRecord.load(run.rows_file)
        or migration.unpack_record(checkpoint)
        or migration.recover_source_record(run, schema or run_schema, create_data, rebuild_data)
    )


def has_data_changed(data: Any, run: Run) -> bool:
    """Return whether the rows or the split differ from those that `run` started with."""
    return run.result.get("data") not in (None, getattr(data, "fingerprint", None))


def set_augmentation(data: Any, run: Run) -> None:
    """Apply the `augment` section. A DataModule keeps its own augmentation unless `augment` is overridden."""
    if getattr(data, "augment", None) is not None:
        if not any(text.lstrip("+~").startswith("augment") for text in run.overrides):
            data.augment = copy.deepcopy(data.augment)  # trials must not share its state
            return
        if isinstance(data, TensorDataModule):
            data.augment = None

    if run.config["augment"]:
        if not isinstance(data, TensorDataModule) or (
            data.schema["kind"] != "image" and len(data.schema["shape"]) != 3
        ):
            raise ConfigError("Augmentation needs a TensorDataModule of images. For this data, set augment=none.")
        data.augment = create_factory("augment", run.config["augment"])()


def estimate_bytes(data: LightningDataModule) -> int:
    return data.examples.inputs.nbytes if isinstance(data, TensorDataModule) else MAX_CACHE_BYTES // 2


def build_module(run: Run, schema: Schema | None, python_arguments: PythonArguments) -> tuple[LightningModule, str]:
    """Return the run's untrained module, and the name of the monitored metric."""
    section = run.config["model"]
    factory = python_arguments.get_module_factory(section) or resolve_target("model", section["_target_"])
    arguments, monitor = get_module_arguments(factory, run, schema)
    validate_module_overrides(factory, run)

    module = instantiate_module(factory, arguments)
    validate_module(module, run.config)
    return module, monitor


def instantiate_module(factory: ModuleFactory, arguments: dict[str, Any]) -> LightningModule:
    validate_arguments("model", factory, arguments)
    module = copy.deepcopy(factory)(**arguments)  # a partial may contain layers, which trials must not share
    if not isinstance(module, LightningModule):
        raise ConfigError(f"{type(module).__name__} is not a LightningModule. Return it from MLPModule.build_net.")
    return module


def get_module_arguments(
    factory: ModuleFactory, run: Run, schema: Schema | None, training: bool = True
) -> tuple[dict[str, Any], str]:
    """Return the keyword arguments for `factory`, and the monitor. Without `training`, the optimizer is None."""
    config = run.config
    bound_arguments = getattr(factory, "keywords", {})
    defaults = inspect_parameters(factory).defaults
    if schema is None and defaults.get("schema") is REQUIRED and "schema" not in bound_arguments:
        raise DataError(
            f"{config['model']['_target_']} needs batches of (inputs, targets). For other batch formats, write a"
            " custom LightningModule."
        )

    arguments = instantiate_arguments(select_model_settings(factory, config["model"]))
    task = (arguments | bound_arguments).get("task") if accepts_schema(factory) else None
    monitor = config["monitor"] or (create_task(schema, task).monitor if schema else "val/loss")

    def should_supply(name: str) -> bool:
        if name in arguments:
            return False
        if accepts_schema(factory):
            return accepts_argument(factory, name)
        return name in defaults and (defaults[name] is REQUIRED or defaults[name] is None or bool(config.get(name)))

    for name, value in {"schema": schema, "monitor": monitor}.items():
        if should_supply(name):
            arguments[name] = value
    for group in filter(should_supply, GROUP_ARGUMENTS):
        arguments[group] = build_group_argument(factory, group, config[group], monitor) if training else None
    return {name: value for name, value in arguments.items() if name not in bound_arguments}, monitor


def select_model_settings(factory: ModuleFactory, section: Config) -> Config:
    """Return the `model` section without the MLP's settings that `factory` does not accept."""
    omitted = {name for name in get_mlp_argument_names() if not accepts_argument(factory, name)}
    if not accepts_schema(factory):
        return {name: value for name, value in section.items() if name not in omitted}

    omitted |= {name for name in SHAPE_ARGUMENTS if name not in inspect_parameters(factory).defaults}
    omitted |= {name for name in OMITTED_IF_NULL if section.get(name) is None}
    return {name: resolve_class_argument(name, value) for name, value in section.items() if name not in omitted}


def resolve_class_argument(name: str, value: Any) -> Any:
    """Resolve a dotted path or `_target_` to a factory, because the module creates one instance for each layer."""
    if name not in CLASS_ARGUMENTS:
        return value
    if isinstance(value, list):
        return [resolve_class_argument(name, item) for item in value]
    if isinstance(value, str) and "." in value:
        return resolve_target("model", value, name)
    return value | {"_partial_": True} if isinstance(value, dict) and "_target_" in value else value


def build_group_argument(
    module_factory: ModuleFactory, group: str, section: Config, monitor: str
) -> OptimizerConfig | None:
    """Return the `optimizer` or `scheduler` argument. A plain LightningModule always receives a callable."""
    if not section:
        return None

    section = dict(section)
    if "_target_" in section and not accepts_argument(resolve_target(group, section["_target_"]), "fused"):
        section.pop("fused", None)

    is_scheduler = group == "scheduler"
    interval = {"interval": section.pop("interval")} if is_scheduler and section.get("interval") else {}
    defaults = {"mode": infer_monitor_mode(monitor)} if is_scheduler else {}
    factory = create_factory(group, section, **defaults)

    # Known classes are described by plain values, which a checkpoint can store.
    if section["_target_"] in KNOWN_CLASSES:
        values = {"_target_": section["_target_"], **factory.keywords}
        return values | interval if accepts_schema(module_factory) else resolve_factory(values)
    return {"_target_": factory, **interval} if interval and accepts_schema(module_factory) else factory


def validate_module_overrides(factory: ModuleFactory, run: Run) -> None:
    """Raise ConfigError for an override that `factory` ignores, unless it was inherited through `init_from`."""
    ignored = [
        (text, name)
        for text in run.overrides
        for name in list_override_arguments(text)
        if is_ignored_argument(factory, name)
    ]
    source = run.config["init_from"]
    inherited = [text.lstrip("+") for text in read_source_overrides(Path(source))] if ignored and source else []

    for text, name in ignored:
        if text.lstrip("+") not in inherited:
            target = run.config["model"]["_target_"]
            raise ConfigError(f"{text} would have no effect: {target} fixes or does not accept {name!r}.")


def validate_module(module: LightningModule, config: Config) -> None:
    """Raise ConfigError if `module` cannot train on the run's batches."""
    if config["data"].get("batch_size") == 1 and any(isinstance(layer, nn.BatchNorm1d) for layer in module.modules()):
        raise ConfigError("Batch norm cannot train with data.batch_size=1. Increase it, or use layer norm.")

    if isinstance(module, MLPModule) and module.schema.get("weighted"):
        for owner in (type(module), type(module.task)):
            if not accepts_argument(owner.loss, "weights"):
                raise ConfigError(
                    f"The rows have weights, so define {owner.__name__}.loss(outputs, targets, weights=None)."
                )
