"""The table of settings: what mlplab needs to know about each config key, beyond its default in conf/.

An entry in `SETTINGS` is required only for a new top-level key. Any other key without one gets the defaults of
`Setting`, and is validated by the class that receives it. This module imports neither torch nor Hydra.
"""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from mlplab.errors import ConfigError, suggest_choice, validate_choice
from mlplab.model.options import INITS, NORMS, PARAMETRIZATIONS, expand_activations
from mlplab.schema import infer_monitor_mode

Config = dict[str, Any]  # a composed config, or one of its sections, as plain values

MAX_LAYERS = 1000
MAX_WIDTH = 100_000
MAX_WEIGHTS = 2_000_000_000
MAX_INTEGER = 2**63 - 1
BUILTIN_MLP_TARGETS = ("mlplab.MLPModule", "mlplab.model.module.MLPModule")
SECTIONS = ("data", "augment", "model", "optimizer", "scheduler", "trainer", "callbacks")
LOGGING_KEY = re.compile(r"(trainer\.)?logger\b.*|(trainer|callbacks)\..*(dir|dirpath|folder|name)")
MISSING: Any = object()


class Rule(NamedTuple):
    """A predicate, and its description for error messages."""

    test: Callable[[Any], object]
    description: str


@dataclass(frozen=True)
class Setting:
    rule: Rule | None = None  # tests the value
    choices: Collection[object] = ()
    default: Any = MISSING  # for a top-level key that a user's root config may omit
    ineffective: Rule | None = None  # tests the whole config; if true, overriding this key is an error
    is_architecture: bool = False  # `init_from` inherits it, even if the source run did not override it
    is_graph_constant: bool = True  # trials that differ in it cannot reuse a CUDA graph
    defines_dataset: bool = False  # trials that differ in it are not ranked together
    affects_results: bool = True  # if false, it distinguishes trials in reports only when a sweep varies it
    can_be_secret: bool = True  # if false, a value from ${oc.env:...} is stored, because mlplab itself reads it


def create_integer_rule(low: int, high: int = MAX_INTEGER) -> Rule:
    bounds = f"from {low} to {high:,}" if high < MAX_INTEGER else f">= {low}"
    return Rule(lambda value: type(value) is int and low <= value <= high, f"an integer {bounds}")


def create_number_rule(test: Callable[[float], bool], bounds: str) -> Rule:
    return Rule(
        lambda value: type(value) in (int, float) and math.isfinite(value) and test(value), f"a number {bounds}"
    )


def allow_null(rule: Rule) -> Rule:
    return Rule(lambda value: value is None or rule.test(value), f"{rule.description}, or null")


def is_list_of(rule: Rule, values: Any) -> bool:
    return isinstance(values, list) and all(map(rule.test, values))


def is_device_selection(devices: Any) -> bool:
    if isinstance(devices, list):
        return devices != [] and is_list_of(create_integer_rule(0), devices)
    return devices in ("auto", -1) or bool(create_integer_rule(1, 64).test(devices))


def is_builtin_mlp(config: Config) -> bool:
    return config["model"].get("_target_") in BUILTIN_MLP_TARGETS


def is_linear_model(config: Config) -> bool:
    return is_builtin_mlp(config) and config["model"].get("hidden") == []


def has_builtin_data(config: Config) -> bool:
    return bool(re.fullmatch(r"mlplab\.\w+", str(config["data"].get("_target_"))))


def has_table_data(config: Config) -> bool:
    return config["data"].get("_target_") == "mlplab.TableDataModule"


def is_mirror_unsupported(config: Config) -> bool:
    data = config["data"]
    return bool(has_table_data(config) or data.get("backbone") or data.get("task") == "reconstruction")


BOOLEAN = Rule(lambda value: type(value) is bool, "true or false")
COUNT = create_integer_rule(1)
LIMIT = allow_null(Rule(lambda count: count == -1 or COUNT.test(count), COUNT.description))  # -1 is unlimited
FRACTION = create_number_rule(lambda value: 0 <= value < 1, "in [0, 1)")
POSITIVE = create_number_rule(lambda value: value > 0, "> 0")
NON_NEGATIVE = create_number_rule(lambda value: value >= 0, ">= 0")
SIZE = create_number_rule(
    lambda value: 0 <= value < 1 or (value > 0 and value % 1 == 0), "that is a fraction or a count"
)
MONITOR = Rule(lambda name: isinstance(name, str) and not name.startswith("test"), "a validation metric like val/acc")
BATCH_SIZE = Rule(lambda size: size == "auto" or COUNT.test(size), f"{COUNT.description}, auto")
DEVICES = Rule(is_device_selection, "auto, a count up to 64, or a list of GPU indices")
CLASS_WEIGHTS = Rule(
    lambda value: value == "balanced" or is_list_of(POSITIVE, value), "balanced, a list of numbers > 0"
)
WIDTHS = Rule(
    lambda widths: is_list_of(create_integer_rule(1, MAX_WIDTH), widths) and len(widths) <= MAX_LAYERS,
    f"a list of widths from 1 to {MAX_WIDTH:,}, such as [256,128]",
)

IF_LINEAR = Rule(is_linear_model, "without a hidden layer")
IF_LINEAR_MUON = Rule(
    lambda config: is_linear_model(config) and config["optimizer"].get("_target_") == "mlplab.model.muon.Muon",
    "under Muon without a hidden layer, where only optimizer.adam_lr applies",
)
IF_NOT_MUP = Rule(
    lambda config: is_builtin_mlp(config) and config["model"].get("parametrization") != "mup",
    "without model.parametrization=mup",
)
IF_NOT_PIXELS = Rule(
    lambda config: is_builtin_mlp(config) and is_mirror_unsupported(config),
    "on a table, with a backbone or in an autoencoder",
)
IF_NOT_TABLE = Rule(
    lambda config: is_builtin_mlp(config) and has_builtin_data(config) and not has_table_data(config),
    "on non-tabular data",
)
IF_FOLDS = Rule(
    lambda config: str(config["data"].get("_target_")).startswith("mlplab.") and config["data"].get("folds"),
    "with data.folds, where one fold is the validation set",
)
IF_NOT_CLIPPING = Rule(
    lambda config: not config["trainer"].get("gradient_clip_val"), "without trainer.gradient_clip_val"
)

# The rules and choices of `model.*` apply only to the built-in MLP.
SETTINGS = {
    "seed": Setting(create_integer_rule(0), is_graph_constant=False),
    "engine": Setting(choices=("auto", "packed", "lightning"), affects_results=False, can_be_secret=False),
    "monitor": Setting(allow_null(MONITOR), is_graph_constant=False, can_be_secret=False),
    "threads": Setting(allow_null(create_integer_rule(1, 1024)), affects_results=False),
    "tf32": Setting(BOOLEAN),
    "init_from": Setting(is_graph_constant=False, can_be_secret=False),
    "figures": Setting(BOOLEAN, is_graph_constant=False, affects_results=False),
    "score_at": Setting(choices=("best", "last", "loss"), default="best", is_graph_constant=False, can_be_secret=False),
    "diagnostics": Setting(BOOLEAN, default=False, is_graph_constant=False, affects_results=False),
    "ensemble": Setting(BOOLEAN, default=False, affects_results=False),
    # data
    "data.pattern": Setting(defines_dataset=True),
    "data.noise": Setting(defines_dataset=True),
    "data.samples": Setting(defines_dataset=True),
    "data.modulus": Setting(defines_dataset=True),
    "data.reader.sheet": Setting(defines_dataset=True),
    "data.path": Setting(defines_dataset=True, can_be_secret=False),
    "data.root": Setting(can_be_secret=False),
    "data._target_": Setting(defines_dataset=True),
    "data.target": Setting(defines_dataset=True),
    "data.task": Setting(defines_dataset=True, can_be_secret=False),
    "data.weight": Setting(defines_dataset=True),
    "data.positive": Setting(defines_dataset=True),
    "data.split_by_time": Setting(defines_dataset=True),
    "data.split_by_group": Setting(defines_dataset=True),
    "data.split_by_folder": Setting(defines_dataset=True),
    "data.folds": Setting(allow_null(create_integer_rule(2, 1000)), defines_dataset=True),
    "data.val_size": Setting(SIZE, ineffective=IF_FOLDS, defines_dataset=True),
    "data.test_size": Setting(SIZE, defines_dataset=True),
    "data.train_size": Setting(allow_null(Rule(lambda size: SIZE.test(size) and size > 0, SIZE.description))),
    "data.batch_size": Setting(allow_null(BATCH_SIZE)),
    "data.split_seed": Setting(create_integer_rule(0)),
    "data.label_noise": Setting(allow_null(create_number_rule(lambda value: 0 <= value <= 1, "in [0, 1]"))),
    "data.standardize": Setting(BOOLEAN),
    # augment
    "augment.rotation": Setting(is_graph_constant=False),
    "augment.shift": Setting(is_graph_constant=False),
    "augment.shear": Setting(is_graph_constant=False),
    "augment.zoom": Setting(is_graph_constant=False),
    "augment.horizontal_flip": Setting(is_graph_constant=False),
    "augment.vertical_flip": Setting(is_graph_constant=False),
    "augment.brightness": Setting(is_graph_constant=False),
    "augment.contrast": Setting(is_graph_constant=False),
    "augment.saturation": Setting(is_graph_constant=False),
    # model
    "model.width": Setting(allow_null(create_integer_rule(1, MAX_WIDTH))),
    "model.depth": Setting(allow_null(create_integer_rule(0, MAX_LAYERS))),
    "model.hidden": Setting(WIDTHS, is_architecture=True),
    "model.activation": Setting(ineffective=IF_LINEAR, is_architecture=True, can_be_secret=False),
    "model.norm": Setting(choices=NORMS, ineffective=IF_LINEAR, is_architecture=True, can_be_secret=False),
    "model.task": Setting(is_architecture=True, can_be_secret=False),
    "model.residual": Setting(BOOLEAN, is_architecture=True),
    "model.parametrization": Setting(choices=PARAMETRIZATIONS, is_architecture=True),
    "model.base_width": Setting(create_integer_rule(1, MAX_WIDTH), ineffective=IF_NOT_MUP, is_architecture=True),
    "model.whiten": Setting(allow_null(create_integer_rule(0, 4096)), is_architecture=True),
    "model.embedding": Setting(create_integer_rule(0, 1024), is_architecture=True),
    "model.bins": Setting(create_integer_rule(0, 1024), is_architecture=True),
    "model.input_scale": Setting(BOOLEAN, is_architecture=True),
    "model.decorrelate": Setting(BOOLEAN, ineffective=IF_NOT_TABLE, is_architecture=True),
    "model.init": Setting(choices=INITS, is_graph_constant=False, can_be_secret=False),
    "model.dropout": Setting(FRACTION, ineffective=IF_LINEAR),
    "model.input_noise": Setting(allow_null(NON_NEGATIVE)),
    # Also accepts a number, so that it can interpolate augment.horizontal_flip.
    "model.mirror": Setting(
        Rule(lambda value: isinstance(value, int | float), "true or false"), ineffective=IF_NOT_PIXELS
    ),
    "model.code_rate": Setting(allow_null(POSITIVE)),
    "model.ema": Setting(allow_null(FRACTION)),
    "model.label_smoothing": Setting(FRACTION),
    "model.class_weights": Setting(allow_null(CLASS_WEIGHTS), is_graph_constant=False),
    # optimizer
    "optimizer.lr": Setting(POSITIVE, ineffective=IF_LINEAR_MUON, is_graph_constant=False),
    "optimizer.adam_lr": Setting(is_graph_constant=False),
    "optimizer.weight_decay": Setting(NON_NEGATIVE),
    "optimizer.momentum": Setting(FRACTION),
    # scheduler
    "scheduler": Setting(is_graph_constant=False),
    "scheduler.interval": Setting(choices=("epoch", "step")),
    "scheduler.epochs": Setting(allow_null(COUNT)),
    "scheduler.warmup_epochs": Setting(NON_NEGATIVE),
    "scheduler.warmup_steps": Setting(SIZE),
    "scheduler.patience": Setting(create_integer_rule(0)),
    # trainer
    "trainer.max_epochs": Setting(LIMIT, is_graph_constant=False),
    "trainer.max_steps": Setting(LIMIT, is_graph_constant=False),
    "trainer.check_val_every_n_epoch": Setting(allow_null(COUNT), is_graph_constant=False),
    "trainer.limit_val_batches": Setting(Rule(lambda limit: limit != 0, "> 0, because validation selects the epoch")),
    "trainer.gradient_clip_val": Setting(allow_null(NON_NEGATIVE)),
    "trainer.gradient_clip_algorithm": Setting(
        choices=(None, "norm", "value"), ineffective=IF_NOT_CLIPPING, can_be_secret=False
    ),
    "trainer.accelerator": Setting(choices=("auto", "cpu", "gpu", "cuda", "mps"), can_be_secret=False),
    "trainer.precision": Setting(
        choices=("32-true", "auto", "bf16-mixed", "16-mixed", "bf16", 32), can_be_secret=False
    ),
    "trainer.devices": Setting(DEVICES, can_be_secret=False),
    "trainer.strategy": Setting(can_be_secret=False),
    "trainer.num_nodes": Setting(Rule(lambda count: count == 1, "1")),
    # callbacks
    "callbacks": Setting(is_graph_constant=False),
    "callbacks.early_stopping.patience": Setting(allow_null(create_integer_rule(0))),
    "callbacks.early_stopping.min_delta": Setting(NON_NEGATIVE),
}
DEFAULT_SETTING = Setting()
TOP_LEVEL_KEYS = tuple(dict.fromkeys([*(key for key in SETTINGS if "." not in key), *SECTIONS]))
ARCHITECTURE_KEYS = tuple(key for key, setting in SETTINGS.items() if setting.is_architecture)
DATASET_KEYS = tuple(key for key, setting in SETTINGS.items() if setting.defines_dataset)


def get_setting(config: Any, key: str, default: Any = None) -> Any:
    """Return the value at the dotted `key`."""
    for name in key.split("."):
        if not isinstance(config, dict) or name not in config:
            return default
        config = config[name]
    return config


def has_setting(config: Any, key: str) -> bool:
    return get_setting(config, key, MISSING) is not MISSING


@cache
def affects_results(key: str) -> bool:
    return SETTINGS.get(key, DEFAULT_SETTING).affects_results and not LOGGING_KEY.fullmatch(key)


def can_be_secret(key: str) -> bool:
    return SETTINGS.get(key, DEFAULT_SETTING).can_be_secret and not key.endswith("._target_")


def select_graph_settings(config: Config, prefix: str = "") -> Config:
    """Return `config` without the keys that a captured training step ignores or reads from tensors."""
    return {
        name: select_graph_settings(value, f"{prefix}{name}.") if isinstance(value, dict) else value
        for name, value in config.items()
        if SETTINGS.get(f"{prefix}{name}", DEFAULT_SETTING).is_graph_constant
    }


def get_graph_cache_key(config: Config) -> str:
    """Return a string that is equal for trials that may share CUDA graphs."""
    return json.dumps(select_graph_settings(config), sort_keys=True)


def normalize_top_level(config: Config) -> None:
    """Fill in the optional top-level keys, and raise ConfigError for missing, malformed or unused ones."""
    if "experiment" in config:
        raise ConfigError("An experiment file must begin with the line: # @package _global_")

    for key, value in config.items():
        if key in SECTIONS and isinstance(value, str):
            raise ConfigError(f"{key} is a config group. Select it in the defaults list: - override /{key}: {value}")
        if key not in TOP_LEVEL_KEYS and f"${{{key}" not in repr(config):
            raise ConfigError(f"The setting {key!r} is never used. {suggest_choice(key, TOP_LEVEL_KEYS)}")

    for section in ("augment", "scheduler", "callbacks"):
        config[section] = config.get(section) or {}

    for key in TOP_LEVEL_KEYS:
        value = config.setdefault(key, SETTINGS.get(key, DEFAULT_SETTING).default)
        if value is MISSING or (key in SECTIONS and not isinstance(value, dict)):
            raise ConfigError(f"The config must define {key!r}. See conf/config.yaml.")


def validate_setting(config: Config, key: str) -> None:
    setting, value = SETTINGS[key], get_setting(config, key, MISSING)
    if value is MISSING:
        return

    if setting.choices and not (key.startswith("model.") and is_class_reference(value)):
        validate_choice(key, value, setting.choices)
    if setting.rule and not setting.rule.test(value):
        raise ConfigError(f"{key} must be {setting.rule.description}, not {'null' if value is None else repr(value)}.")


def validate_settings(config: Config) -> None:
    """Raise ConfigError for any invalid value that can be detected without importing the config's classes."""
    for key in SETTINGS:
        if is_builtin_mlp(config) or not key.startswith("model."):
            validate_setting(config, key)

    if config["monitor"]:
        infer_monitor_mode(config["monitor"])

    data, model = config["data"], config["model"]
    if "folds" in data and data.get("fold", 0) not in range(data["folds"] or 1):
        raise ConfigError(f"data.fold={data['fold']} needs a larger data.folds. Fold indices start at 0.")

    if is_builtin_mlp(config):
        if count_hidden_weights(model) > MAX_WEIGHTS:
            raise ConfigError(f"model.hidden={model['hidden']} is over the limit of {MAX_WEIGHTS:,} weights.")
        if "activation" in model and not is_class_reference(model["activation"]):
            expand_activations(model["activation"], len(model.get("hidden", [])))


def validate_overrides_effective(keys: Iterable[str], configs: Sequence[Config]) -> None:
    """Raise ConfigError if an overridden key has no effect in any of `configs`. Disabling a setting is allowed."""
    for key in keys:
        condition = SETTINGS.get(key, DEFAULT_SETTING).ineffective
        if condition and any(get_setting(config, key) for config in configs) and all(map(condition.test, configs)):
            raise ConfigError(f"{key} has no effect {condition.description}. Remove the override.")


def count_hidden_weights(model: Config) -> int:
    """Return the number of weights between hidden layers, which does not depend on the data."""
    hidden = model.get("hidden", [])
    if model.get("residual") and hidden:
        return 2 * hidden[0] * sum(hidden)
    return sum(fan_in * fan_out for fan_in, fan_out in pairwise(hidden))


def is_class_reference(value: Any) -> bool:
    """Return whether `value` is, or contains, a `_target_` section or a dotted import path."""
    if isinstance(value, list):
        return any(map(is_class_reference, value))
    return isinstance(value, dict) or (isinstance(value, str) and "." in value)
