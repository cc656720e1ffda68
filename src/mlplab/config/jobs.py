"""Create jobs. A job is one trial's resolved, validated config and its output directory."""

import copy
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from mlplab.config.compose import Composer, convert_omegaconf_errors, format_trial_name, to_dict
from mlplab.config.hydra_internals import format_override_dirname
from mlplab.config.module_settings import SHAPE_ARGUMENTS, remove_mlp_defaults
from mlplab.config.overrides import escape_interpolations, get_override_key, parse_override, unescape_interpolations
from mlplab.config.python_arguments import PythonArguments
from mlplab.config.secrets import mask_secrets
from mlplab.errors import ConfigError
from mlplab.files import expand_path
from mlplab.settings import MISSING, Config, get_setting, normalize_top_level, validate_setting, validate_settings

PATH_KEYS = ("data.path", "data.backbone", "init_from")
DEFAULT_SWEEP_SUBDIR = "${mlplab.trial_folder:${hydra.job.num},${hydra.job.override_dirname}}"

Change = tuple[tuple[str, ...], Any, Any]  # key path, stored value, current value; column names may contain dots


@dataclass
class Job:
    dir: Path
    config: Config
    hydra: Config  # the `hydra` section, unresolved


@dataclass
class ConfigDiff:
    """The changes to the config files since a sweep started. Jobs that are created on resume revert them."""

    changes: list[Change] = field(default_factory=list)
    stored_choices: Config = field(default_factory=dict)  # the selected option of each config group
    current_choices: Config = field(default_factory=dict)

    @classmethod
    def from_configs(cls, stored: Config, current: Config) -> "ConfigDiff":
        """Compare a stored config with the same config composed now. Both include the `hydra` section."""
        changes = list(find_changes(stored | {"hydra": None}, current | {"hydra": None}))
        return cls(changes, stored["hydra"]["runtime"]["choices"], current["hydra"]["runtime"]["choices"])

    def revert(self, config: Config, hydra: Config, overridden_keys: Collection[str]) -> None:
        """Restore the stored values in `config`, except under `overridden_keys` and groups that the job changes."""
        if not self.changes:
            return

        choices = hydra["runtime"]["choices"]
        excluded = [
            key for key in overridden_keys if key not in choices or choices[key] != self.stored_choices.get(key)
        ]
        excluded += [group for group in choices if choices[group] != self.current_choices.get(group)]

        for path, stored, current in self.changes:
            parent, name = get_parent_section(config, path), path[-1]
            if is_under_any(".".join(path), excluded) or parent is None or parent.get(name, MISSING) != current:
                continue
            if stored is not MISSING:
                parent[name] = copy.deepcopy(stored)
            elif parent is not config:  # a new top-level key is required by the installed version
                del parent[name]

        restored = {group: option for group, option in self.stored_choices.items() if group not in excluded}
        hydra["runtime"] = hydra["runtime"] | {"choices": choices | restored}


def find_changes(stored: Config, current: Config, path: tuple[str, ...] = ()) -> Iterator[Change]:
    for name in stored | current:
        old, new = stored.get(name, MISSING), current.get(name, MISSING)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from find_changes(old, new, (*path, name))
        elif old != new:
            yield (*path, name), old, new


class JobFactory:
    """Creates the jobs of a sweep.

    Hydra composition can take longer than training a trial. Where the result is identical, the factory composes
    once for each combination of config groups, and sets each job's values in a copy.
    """

    def __init__(
        self,
        composer: Composer,
        sweep_config: DictConfig,
        python_arguments: PythonArguments,
        diff: ConfigDiff | None = None,
    ) -> None:
        self.composer = composer
        self.sweep_config = sweep_config
        self.python_arguments = python_arguments
        self.diff = diff or ConfigDiff()
        self.directory = Path(sweep_config.hydra.sweep.dir)
        self.sweep_hydra = to_dict(sweep_config.hydra)
        self.base_configs: dict[tuple[str, ...], tuple[Config, Config]] = {}

    def create_job(self, number: int, overrides: Sequence[str], inherited: Sequence[str] = ()) -> Job:
        """Return job `number`. Its `overrides` name its directory, and take precedence over the `inherited` ones."""
        return self.create_from_base(number, overrides, inherited) or self.create_with_hydra(
            number, overrides, inherited
        )

    def create_with_hydra(self, number: int, overrides: Sequence[str], inherited: Sequence[str] = ()) -> Job:
        composed = self.compose([*inherited, *overrides])
        OmegaConf.copy_cache(self.sweep_config, composed)  # all jobs get the same ${now:...}

        job = composed.hydra.job
        job.id = job.num = number
        job.override_dirname = escape_interpolations(format_override_dirname(overrides, job.config.override_dirname))
        with use_hydra_config(composed), convert_omegaconf_errors():
            directory = self.directory / str(composed.hydra.sweep.subdir)
        return create_job(composed, directory, self.python_arguments, self.diff)

    def create_from_base(self, number: int, overrides: Sequence[str], inherited: Sequence[str] = ()) -> Job | None:
        """Return None if the result could differ from that of `create_with_hydra`."""
        task_overrides = [*inherited, *overrides]
        value_overrides = [text for text in task_overrides if self.is_value_override(text)]
        base_overrides = tuple(text for text in task_overrides if text not in value_overrides)
        base_config, hydra = self.compose_base(base_overrides)

        # Under a deleted or merged section, the order of the overrides matters.
        modified_sections = [
            get_override_key(text) for text in base_overrides if not self.composer.is_group_override(text)
        ]
        config = copy.deepcopy(base_config)
        for text in value_overrides:
            key = get_override_key(text)
            path = key.split(".")
            parent, name = get_parent_section(config, path), path[-1]
            if parent is None or isinstance(parent.get(name), dict) or is_under_any(key, modified_sections):
                return None
            if name not in parent and not text.startswith("+"):
                return None
            parent[name] = parse_override(text).value()

        dirname = format_override_dirname(overrides, hydra["job"]["config"]["override_dirname"])
        directory = self.directory / format_trial_name(number, dirname)
        hydra = hydra | {
            "overrides": {"hydra": self.sweep_hydra["overrides"]["hydra"], "task": task_overrides},
            "job": hydra["job"]
            | {"id": str(number), "num": number, "override_dirname": escape_interpolations(dirname)},
            "runtime": hydra["runtime"] | {"output_dir": escape_interpolations(str(directory))},
        }
        self.diff.revert(config, hydra, get_overridden_keys(hydra))

        text = repr(config)
        if hydra["sweep"]["subdir"] != DEFAULT_SWEEP_SUBDIR or "${hydra" in text or "${now" in text:
            return None
        return Job(directory, resolve_config(config, hydra, self.python_arguments), hydra)

    def compose_base(self, overrides: tuple[str, ...]) -> tuple[Config, Config]:
        """Return the cached task config and `hydra` section for `overrides`. Callers must not modify them."""
        if overrides not in self.base_configs:
            config = to_dict(self.compose(overrides))
            self.base_configs[overrides] = config, config.pop("hydra")
        return self.base_configs[overrides]

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        composed = self.composer.compose([*self.sweep_hydra["overrides"]["hydra"], *overrides])
        composed.hydra.runtime.cwd = self.sweep_hydra["runtime"]["cwd"]  # the base of relative paths, also on resume
        if "module_arguments" not in self.sweep_hydra["runtime"]:  # see `remove_mlp_defaults`
            composed.hydra.runtime.module_arguments = None
        return composed

    def is_value_override(self, text: str) -> bool:
        override = parse_override(text)
        if override.is_delete() or override.package or override.is_hydra_override():
            return False
        return not self.composer.is_group_override(text) and not isinstance(override.value(), dict)


def create_job(
    composed: DictConfig, directory: Path, python_arguments: PythonArguments, diff: ConfigDiff | None = None
) -> Job:
    """Return the job for a config that Hydra composed, after reverting `diff`."""
    composed.hydra.runtime.output_dir = escape_interpolations(str(directory))
    config = to_dict(composed)
    hydra = config.pop("hydra")
    if diff:
        diff.revert(config, hydra, get_overridden_keys(hydra))

    with use_hydra_config(composed):
        return Job(directory, resolve_config(config, hydra, python_arguments, composed), hydra)


def resolve_config(
    config: Config, hydra: Config, python_arguments: PythonArguments, composed: DictConfig | None = None
) -> Config:
    """Return the validated config with its interpolations, derived settings and absolute paths resolved."""
    overridden_keys = get_overridden_keys(hydra)
    normalize_top_level(config)
    python_arguments.update_config(config, overridden_keys)

    # A default max_epochs must not end training before an overridden max_steps.
    overrides_only_steps = "trainer.max_steps" in overridden_keys and "trainer.max_epochs" not in overridden_keys
    if overrides_only_steps and config["trainer"].get("max_steps") not in (None, -1):
        config["trainer"]["max_epochs"] = None

    config = resolve_interpolations(config, hydra, composed)
    resolve_hidden_sizes(config, overridden_keys)
    remove_mlp_defaults(config, hydra, python_arguments.modules.get(config["model"].get("_target_")))
    validate_settings(config)

    working_directory = Path(unescape_interpolations(hydra["runtime"]["cwd"]))
    for key in PATH_KEYS:
        if path := resolve_path_setting(key, get_setting(config, key), working_directory):
            section_key, _, name = key.rpartition(".")
            section = config[section_key] if section_key else config
            section[name] = path
    return config


def resolve_interpolations(config: Config, hydra: Config, composed: DictConfig | None) -> Config:
    """Resolve all interpolations except secrets. `${hydra...}` and `${now:...}` require `composed`."""
    text = repr(config)
    if "${" not in text and "???" not in text:
        return config

    unresolved = OmegaConf.create(config | ({"hydra": hydra} if composed else {}))
    if composed:
        OmegaConf.copy_cache(composed, unresolved)

    with convert_omegaconf_errors():
        resolved = {key: unresolved[key] for key in config}
        for key, value in resolved.items():
            if OmegaConf.is_config(value):
                resolved[key] = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        return mask_secrets(resolved, unresolved) if "oc.env" in text or "${hydra" in text else resolved


def resolve_hidden_sizes(config: Config, overridden_keys: Sequence[str]) -> None:
    """Set `model.hidden` from `model.width` and `model.depth`. If one is null, it is taken from `model.hidden`."""
    model = config["model"]
    if not isinstance(model.get("hidden"), list):
        return

    shape_keys = ("model.hidden", "model.width", "model.depth")
    overridden = [key.removeprefix("model.") for key in overridden_keys if key in shape_keys]
    if "hidden" in overridden:  # takes precedence over a width or depth from a file
        model |= {name: None for name in SHAPE_ARGUMENTS if name in model and name not in overridden}

    width, depth = model.get("width"), model.get("depth")
    if width is None and depth is None:
        return
    if width is not None and depth is not None and overridden[-1:] == ["hidden"]:
        raise ConfigError("model.hidden would have no effect with both model.width and model.depth. Remove one.")

    validate_setting(config, "model.width")
    validate_setting(config, "model.depth")
    width = width or (model["hidden"] or [256])[0]
    model["hidden"] = [width] * (len(model["hidden"]) if depth is None else depth)


def resolve_path_setting(key: str, value: Any, working_directory: Path) -> str | None:
    """Return `value` as an absolute path, or None if the setting is not a path."""
    if key not in PATH_KEYS or value is None:
        return None

    path = working_directory / expand_path(str(value))
    if key == "data.backbone" and not (isinstance(value, str) and value and path.is_dir()):  # a model hub name
        return None
    return os.path.normpath(path)


def get_overridden_keys(hydra: Config) -> list[str]:
    return [get_override_key(text) for text in hydra["overrides"]["task"]]


def get_parent_section(config: Config, path: Sequence[str]) -> Config | None:
    """Return the section that contains the key at `path`, or None if there is no such section."""
    section: Any = config
    for name in path[:-1]:
        section = section.get(name) if isinstance(section, dict) else None
    return section if isinstance(section, dict) else None


def is_under_any(key: str, section_keys: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{section_key}.") for section_key in section_keys)


@contextmanager
def use_hydra_config(composed: DictConfig) -> Iterator[None]:
    """Temporarily point the process-wide `${hydra:...}` resolver at `composed`."""
    previous = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(composed)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = previous
        OmegaConf.set_readonly(composed.hydra, False)
