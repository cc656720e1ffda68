"""Decide which settings apply to a custom module class.

The defaults in conf/model, conf/optimizer and conf/scheduler are tuned for the MLP. A plain LightningModule (one with
no `schema` parameter) keeps its own defaults, so its config retains only the settings that were set explicitly.
"""

from collections.abc import Sequence

from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig

from mlplab.config.hydra_internals import import_target
from mlplab.config.instantiate import REQUIRED, accepts_argument, inspect_parameters
from mlplab.config.overrides import parse_override
from mlplab.config.python_arguments import ModuleFactory
from mlplab.errors import ConfigError
from mlplab.files import get_builtin_config_directory
from mlplab.settings import BUILTIN_MLP_TARGETS, Config

GROUP_ARGUMENTS = ("optimizer", "scheduler")  # config groups that are each one argument of the module
SHAPE_ARGUMENTS = ("width", "depth")  # converted to `hidden`, unless the class has parameters of these names


def list_file_arguments(files: Sequence[tuple[str, ConfigResult]]) -> dict[str, list[str]]:
    """Return the module arguments that built-in experiments set ("shipped"), and that the user's files set ("own")."""
    arguments: dict[str, list[str]] = {"shipped": [], "own": []}
    for name, file in files:
        is_builtin = file.provider == "main" and (get_builtin_config_directory() / name).with_suffix(".yaml").is_file()
        if name.startswith(("optimizer/", "scheduler/", "hydra/")) or not isinstance(file.config, DictConfig):
            continue
        if is_builtin and name.startswith(("model/mlp", "data/")):
            continue

        content = dict(file.config.items_ex(resolve=False))
        names = list(content["model"]) if isinstance(content.get("model"), DictConfig) else []
        selected = [entry.group.lstrip("/") for entry in file.defaults_list or [] if entry.is_override()]  # type: ignore[attr-defined]
        names += [group for group in GROUP_ARGUMENTS if group in content or group in selected]
        arguments["shipped" if is_builtin else "own"] += names
    return arguments


def list_override_arguments(text: str) -> list[str]:
    """Return the module arguments that an override sets: `hidden` for model.hidden, `optimizer` for optimizer.lr."""
    override = parse_override(text)
    section, *names = override.key_or_group.split(".")
    if override.is_delete() or section not in ("model", *GROUP_ARGUMENTS):
        return []
    if section in GROUP_ARGUMENTS:
        return [section]

    value = override.value()
    return names[:1] or (list(value) if isinstance(value, dict) else [])


def remove_mlp_defaults(config: Config, hydra: Config, factory: ModuleFactory | None) -> None:
    """If the module is a plain LightningModule, remove from `config` every setting that it will not receive."""
    model = config["model"]
    file_arguments = hydra["runtime"].get("module_arguments")
    if not file_arguments:  # a stored sweep whose earlier trials received the MLP's defaults
        return

    factory = factory or import_custom_module(str(model.get("_target_")))
    if factory is None or accepts_schema(factory):
        return

    overridden = {name for text in hydra["overrides"]["task"] for name in list_override_arguments(text)}
    for name in file_arguments["own"]:
        key, is_set = (
            (name, config[name]) if name in GROUP_ARGUMENTS else (f"model.{name}", model.get(name) is not None)
        )
        if is_set and name not in overridden and is_ignored_argument(factory, name):
            raise ConfigError(
                f"A config file sets {key}, which would have no effect: {model['_target_']} fixes or does not accept"
                f" {name!r}. Remove it from the file."
            )

    defaults = inspect_parameters(factory).defaults
    kept = {*overridden, *file_arguments["own"], *file_arguments["shipped"]}
    if any(name in kept and model.get(name) is not None and name not in defaults for name in SHAPE_ARGUMENTS):
        kept.add("hidden")
    kept |= {name for name, default in defaults.items() if default is REQUIRED}
    kept |= {group for group in GROUP_ARGUMENTS if defaults.get(group, REQUIRED) is None}

    # `build_module` reports ignored overrides, because it can tell which ones `init_from` inherited.
    for name in [name for name in model if not name.startswith("_")]:
        if is_ignored_argument(factory, name) or (name not in kept and name in get_mlp_argument_names()):
            del model[name]
    for group in GROUP_ARGUMENTS:
        if is_ignored_argument(factory, group) or group not in kept or group in model:
            config[group] = {}


def is_ignored_argument(factory: ModuleFactory, name: str) -> bool:
    """Return whether `factory` binds `name` in a partial, or does not accept this argument of the MLP."""
    defaults = inspect_parameters(factory).defaults
    if name in getattr(factory, "keywords", {}):
        return True
    if name in SHAPE_ARGUMENTS and name not in defaults:
        return is_ignored_argument(factory, "hidden")
    if name in GROUP_ARGUMENTS and not accepts_schema(factory):
        return name not in defaults
    return name in get_mlp_argument_names() and not accepts_argument(factory, name)


def get_mlp_argument_names() -> set[str]:
    from mlplab.model.module import MLPModule

    return {*inspect_parameters(MLPModule).defaults, *SHAPE_ARGUMENTS}


def accepts_schema(factory: ModuleFactory) -> bool:
    return "schema" in inspect_parameters(factory).defaults


def import_custom_module(target: str) -> ModuleFactory | None:
    """Return None for a built-in class, to avoid importing torch, and for an invalid target, which fails later."""
    if target in (*BUILTIN_MLP_TARGETS, "mlplab.model.perceptron.Perceptron"):
        return None
    try:
        factory = import_target(target)
    except (ImportError, ValueError):
        return None
    return factory if callable(factory) else None
