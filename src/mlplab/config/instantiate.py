"""Build objects from config sections, with suggestions for misspelled classes and arguments."""

import inspect
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from importlib import import_module
from itertools import takewhile
from typing import Any, NamedTuple

from hydra.utils import instantiate

from mlplab.config.hydra_internals import import_target
from mlplab.config.python_arguments import is_script_target
from mlplab.config.secrets import resolve_secrets
from mlplab.errors import ConfigError, suggest_choice
from mlplab.settings import Config

REQUIRED = inspect.Parameter.empty


class Parameters(NamedTuple):
    defaults: dict[str, Any]  # for each named parameter, its default or REQUIRED
    has_kwargs: bool


def resolve_target(section_key: str, target: str, name: str = "_target_") -> Callable[..., Any]:
    """Import `target`, which is the value of the setting `section_key.name`."""
    try:
        return import_target(target)
    except (ImportError, ValueError) as error:
        if is_script_target(target):
            argument = "module" if section_key == "model" else section_key.partition(".")[0]
            raise ConfigError(f"{target} was defined in Python. Pass it again, as {argument}=...") from None

        module_name, _, class_name = target.rpartition(".")
        try:
            class_names = [member for member in dir(import_module(module_name)) if member[0].isupper()]
            hint = suggest_choice(class_name, class_names)
        except Exception as cause:
            hint = f"{type(cause).__name__}: {cause}. Run from the directory that contains it, or install it."
        raise ConfigError(f"{section_key}.{name} cannot be {target!r}. {hint}") from error


@lru_cache
def inspect_parameters(factory: Callable[..., Any]) -> Parameters:
    """Return the keyword parameters of `factory`, following **kwargs through base classes up to LightningModule."""
    if isinstance(factory, partial):
        return inspect_parameters(factory.func)

    functions = [factory]
    if isinstance(factory, type):
        bases = takewhile(lambda base: base.__name__ not in ("LightningModule", "object"), factory.__mro__)
        functions = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]

    defaults: dict[str, Any] = {}
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) and parameter.name != "self":
                defaults.setdefault(parameter.name, parameter.default)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return Parameters(defaults, has_kwargs=False)

    if options_class := getattr(factory, "options_class", None):  # MLPModule's **options are this dataclass's fields
        return Parameters(inspect_parameters(options_class).defaults | defaults, has_kwargs=False)
    return Parameters(defaults, has_kwargs=bool(functions))


def accepts_argument(factory: Callable[..., Any], name: str) -> bool:
    defaults, has_kwargs = inspect_parameters(factory)
    return has_kwargs or name in defaults


def validate_arguments(section_key: str, factory: Callable[..., Any], names: Iterable[str]) -> None:
    for name in names:
        if not accepts_argument(factory, name):
            hint = suggest_choice(name, sorted(inspect_parameters(factory).defaults))
            raise ConfigError(f"There is no setting {section_key}.{name}. {hint}")


def instantiate_arguments(section: Config) -> dict[str, Any]:
    """Return a section's keyword arguments, with secrets resolved and nested `_target_` sections instantiated."""
    values = resolve_secrets(section)
    return {name: instantiate_value(value) for name, value in values.items() if not name.startswith("_")}


def instantiate_value(value: Any) -> Any:
    if isinstance(value, list):
        return [instantiate_value(item) for item in value]
    if isinstance(value, dict) and "_target_" in value:
        try:
            return instantiate(value, _convert_="all")
        except Exception as error:
            raise ConfigError(f"{value['_target_']} cannot be built: {error.__cause__ or error}") from error
    return value


def create_factory(section_key: str, section: Config, **defaults: Any) -> partial[Any]:
    """Bind the section's `_target_` to the section's arguments, and to those `defaults` that it accepts."""
    if "_target_" not in section:
        raise ConfigError(
            f"{section_key} has settings but no _target_. Select one: {section_key.partition('.')[0]}=..."
        )

    factory = resolve_target(section_key, section["_target_"])
    arguments = instantiate_arguments(section)
    validate_arguments(section_key, factory, arguments)

    accepted_defaults = {name: value for name, value in defaults.items() if accepts_argument(factory, name)}
    return partial(factory, **(accepted_defaults | arguments))
