"""The `module=`, `data=` and `callbacks=` arguments of the Python API, which replace config sections.

A config cannot store an object, so the section stores the object's class name and a marker that it is not importable.
"""

import io
import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cloudpickle

from mlplab.config.overrides import quote_value
from mlplab.errors import ConfigError
from mlplab.settings import Config

ModuleFactory = Callable[..., Any]  # a LightningModule class, or a partial of one

INSTANCE_MARKER = "_from_python_"  # a key in the section of a DataModule or callback instance
SCRIPT_PREFIX = "__main__."  # of a class that is defined in a script or notebook
PARTIAL_PREFIX = f"{SCRIPT_PREFIX}partial_"  # not importable, because importing the class would lose the arguments

# An instance of one of these classes selects the config group that has the matching model defaults.
DATA_GROUPS = {"TableDataModule": "table", "ImageFolderDataModule": "image_folder", "MNISTDataModule": "mnist"}


class PackableFlagPickler(cloudpickle.Pickler):
    """Records each class's own `packable` flag, which cloudpickle omits if a base class has the same value."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.flags: list[tuple[type, bool]] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and "packable" in vars(obj):
            self.flags.append((obj, vars(obj)["packable"]))
        return super().reducer_override(obj)


@dataclass
class PythonArguments:
    modules: dict[str, ModuleFactory] = field(default_factory=dict)  # keyed by `model._target_`
    data: Any = None
    callbacks: Sequence[Any] = ()
    sweeping: bool = False  # each trial of a sweep gets copies of the callbacks; a single run uses the originals

    def __getstate__(self) -> bytes:
        """Serialize for a worker process. The bytes are never read from a stored run."""
        pickler = PackableFlagPickler(file := io.BytesIO())
        pickler.dump(vars(self))
        pickler.dump(pickler.flags.copy())
        return file.getvalue()

    def __setstate__(self, state: bytes) -> None:
        unpickler = pickle.Unpickler(io.BytesIO(state))
        vars(self).update(unpickler.load())
        for cls, flag in unpickler.load():
            cls.packable = flag

    @classmethod
    def create(cls, module: Any, data: Any, callbacks: Any) -> "PythonArguments":
        """`module` and `callbacks` may each be one object or a sequence. `data` may be an instance or a class."""
        modules: dict[str, ModuleFactory] = {}
        for factory in to_sequence(module):
            if hasattr(factory, "training_step") and not isinstance(factory, type):
                raise ConfigError(f"Pass the class, module={type(factory).__name__}: each trial builds an instance.")
            name = get_target_name(factory)
            modules[f"{name}_{len(modules)}" if name in modules else name] = factory
        return cls(modules, data() if isinstance(data, type) else data, to_sequence(callbacks))

    def build_overrides(self, overrides: Sequence[str]) -> list[str]:
        """Return `overrides`, preceded by those that select the data group and the modules."""
        overrides = self.force_add_overrides(overrides)
        generated = []

        groups = [DATA_GROUPS[base.__name__] for base in type(self.data).__mro__ if base.__name__ in DATA_GROUPS]
        if groups and not any(text.startswith(("data=", "experiment=")) for text in overrides):
            generated.append(f"data={groups[0]}")
        if self.modules:
            targets = [quote_value(name) if "<" in name else name for name in self.modules]
            generated.append(f"model._target_={','.join(targets)}")
        return generated + overrides

    def force_add_overrides(self, overrides: Sequence[str]) -> list[str]:
        """Prefix ++ to overrides of the replaced sections, whose keys need not be in any config file."""
        for text in overrides:
            if not isinstance(text, str):
                raise ConfigError(f"An override is a string such as 'seed=1', not {text!r}. Unpack a list with *.")

        is_replaced = {"data.": self.data is not None, "model.": bool(self.modules)}
        prefixes = tuple(prefix for prefix in is_replaced if is_replaced[prefix])
        return [f"++{text}" if text.startswith(prefixes) else text for text in overrides]

    def update_config(self, config: Config, overridden_keys: Collection[str]) -> None:
        """Record the instances in `config`. The data section keeps only its overridden values."""
        if self.data is not None:
            values = {name: value for name, value in config["data"].items() if f"data.{name}" in overridden_keys}
            config["data"] = values | {"_target_": get_target_name(self.data), INSTANCE_MARKER: True}
        for index, callback in enumerate(self.callbacks):
            config["callbacks"][f"passed_{index}"] = {"_target_": get_target_name(callback), INSTANCE_MARKER: True}

    def get_module_factory(self, section: Config) -> ModuleFactory | None:
        """Return the factory for the `model` section, or None if its `_target_` must be imported."""
        return self.modules.get(section["_target_"])

    def get_data(self, section: Config) -> Any:
        """Return the DataModule for the `data` section, or None if it must be built from the section."""
        if not is_python_instance(section):
            return None
        if self.data is None:
            raise ConfigError(f"The data, a {section['_target_']}, was passed from Python. Pass it again, as data=...")
        return self.data

    def get_callbacks(self, sections: Config) -> Sequence[Any]:
        """Return the callback instances. Raise ConfigError if `sections` records more than were passed."""
        recorded = [section["_target_"] for section in sections.values() if is_python_instance(section)]
        if missing := recorded[len(self.callbacks) :]:
            raise ConfigError(f"The callback {missing[0]} was passed from Python. Pass it again, as callbacks=[...]")
        return self.callbacks


def to_sequence(value: Any) -> Sequence[Any]:
    if value is None:
        return []
    return value if isinstance(value, Sequence) else [value]


def get_target_name(value: Any) -> str:
    """Return the `_target_` under which a class, instance or partial is recorded."""
    if isinstance(value, partial):
        return f"{PARTIAL_PREFIX}{getattr(value.func, '__name__', 'module')}"
    definition = value if hasattr(value, "__qualname__") else type(value)
    return f"{definition.__module__}.{definition.__name__}"


def is_python_instance(section: Config | None) -> bool:
    return bool(section and section.get(INSTANCE_MARKER))


def is_partial_target(target: str) -> bool:
    return target.startswith(PARTIAL_PREFIX)


def is_script_target(target: str) -> bool:
    return target.startswith(SCRIPT_PREFIX)


def requires_python_arguments(config: Any) -> bool:
    """Return whether any part of a config or section cannot be built from the command line."""
    if not isinstance(config, dict):
        return False
    if is_python_instance(config) or is_script_target(str(config.get("_target_"))):
        return True
    return any(map(requires_python_arguments, config.values()))
