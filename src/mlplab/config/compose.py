"""Hydra composition, with short error messages and the resolvers that name output directories."""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Glob
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from mlplab.config.hydra_internals import ConfigLoader, apply_overrides
from mlplab.config.module_settings import list_file_arguments
from mlplab.config.overrides import get_override_key, parse_override, quote_value, split_overrides
from mlplab.errors import ConfigError, suggest_choice
from mlplab.files import expand_path, get_builtin_config_directory
from mlplab.settings import Config


class Composer:
    """Composes configs from `config_path` (default: conf/). Files in `config_dirs` take precedence."""

    def __init__(
        self, config_dirs: Sequence[str] = (), config_path: str | None = None, name: str | None = None
    ) -> None:
        if not version.base_at_least("1.2"):
            version.setbase("1.3")
        setup_globals()
        OmegaConf.register_new_resolver("mlplab.new_folder", generate_output_path, replace=True)
        OmegaConf.register_new_resolver("mlplab.trial_folder", format_trial_name, replace=True)

        directories = [expand_path(directory).absolute() for directory in config_dirs]
        for directory in directories:
            if not directory.is_dir():
                raise ConfigError(f"The config directory {directory} does not exist.")

        self.config_dirs = list(config_dirs)
        self.config_path = config_path
        self.name = name or "config"
        self.loader = ConfigLoader(expand_path(config_path or get_builtin_config_directory()).absolute(), directories)

    def copy_with_stored_sources(self, hydra: Config) -> "Composer":
        """Return a composer that also searches the directories of a stored `hydra` section, if they still exist."""
        sources = [source for source in hydra["runtime"]["config_sources"] if Path(source["path"]).is_dir()]
        config_dirs = [source["path"] for source in sources if source["provider"] == "command-line"]
        config_path = next((source["path"] for source in sources if source["provider"] == "main"), None)
        return Composer([*self.config_dirs, *config_dirs], self.config_path or config_path, hydra["job"]["config_name"])

    def is_group_override(self, text: str) -> bool:
        """Return whether an override selects a file from a config group, as `optimizer=sgd` does."""
        override = parse_override(text)
        return self.loader.is_group(override.key_or_group) and not isinstance(override.value(), dict)

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """Return the unresolved config of a single job."""
        for text in overrides:
            if parse_override(text).is_sweep_override():
                raise ConfigError(f"{text} has several values. Sweep with -m or mlplab.sweep.")
        return self.load_config(overrides, RunMode.RUN)

    def compose_sweep(self, overrides: Sequence[str]) -> DictConfig:
        """Return the sweep-level config, which has the groups and values common to all jobs."""
        _, task_overrides = split_overrides(overrides)
        swept = [text for text in task_overrides if parse_override(text).is_sweep_override()]
        values = [text for text in task_overrides if text not in swept and not self.is_group_override(text)]
        config = self.load_config([text for text in overrides if text not in (*swept, *values)], RunMode.MULTIRUN)

        for text in values:
            with suppress(HydraException):  # the key may belong to a swept group; each job validates it again
                apply_overrides([text], config)

        config.hydra.overrides.task = [self.expand_glob(text) for text in task_overrides]
        for key, space in (to_dict(config.hydra.sweeper).get("params") or {}).items():
            if str(space).startswith("glob("):
                config.hydra.sweeper.params[key] = self.expand_glob(f"{key}={space}").partition("=")[2]
        return config

    def expand_glob(self, text: str) -> str:
        """Replace `group=glob(...)` with the matching options, so that files added later do not change the sweep."""
        override = parse_override(text)
        pattern = override.value()
        if not isinstance(pattern, Glob):
            return text

        names = pattern.filter(self.loader.get_group_options(override.key_or_group, ObjectType.CONFIG))
        if not names:
            raise ConfigError(f"{text} matches no file. `mlplab train --help` lists the groups and their files.")

        options = [name if name.isidentifier() else quote_value(name) for name in names]
        return f"{override.get_key_element()}=choice({','.join(options)})"

    def load_config(self, overrides: Sequence[str], mode: RunMode) -> DictConfig:
        try:
            config = self.loader.load_configuration(self.name, list(overrides), mode)
        except MissingConfigException as error:
            if not error.options:
                raise ConfigError(str(error).splitlines()[0]) from None
            group, _, option = (error.missing_cfg_file or "").rpartition("/")
            raise ConfigError(f"There is no {group}={option}. {suggest_choice(option, error.options)}") from None
        except YAMLError as error:
            raise ConfigError(f"A config file is not valid YAML: {error}") from None
        except HydraException as error:
            self.validate_override_keys(overrides, mode)
            raise ConfigError(format_hydra_error(error)) from None

        with open_dict(config.hydra.runtime):
            config.hydra.runtime.module_arguments = list_file_arguments(self.loader.merged_files)
        return config

    def validate_override_keys(self, overrides: Sequence[str], mode: RunMode) -> None:
        """Raise ConfigError, with a suggestion, for the first override whose key does not exist."""
        group_overrides = [text for text in overrides if self.is_group_override(text)]
        if len(group_overrides) == len(overrides):
            return

        config = self.load_config(group_overrides, mode)
        choices = config.hydra.runtime.choices
        known_keys = [*iterate_keys(to_dict(config)), *choices]
        for text in overrides:
            key = get_override_key(text)
            if text.startswith("+"):
                known_keys.append(key)
            elif key not in known_keys:
                hint = self.suggest_group_option(text, choices) or suggest_key(text, known_keys)
                raise ConfigError(f"There is no setting {key!r}. {hint}") from None

    def suggest_group_option(self, text: str, choices: Any) -> str | None:
        """Name another option of the same group that defines the key, such as optimizer=sgd for momentum."""
        key = get_override_key(text)
        group, _, name = key.partition(".")
        if group not in choices:
            return None

        for option in self.loader.get_group_options(group, ObjectType.CONFIG):
            if {name, key} & set(iterate_keys(to_dict(self.loader.read_file(f"{group}/{option}")))):
                advice = f"Add {group}={option}." if choices[group] == "none" else suggest_adding(text)
                return f"It is defined by {group}={option}, but not by {group}={choices[group]}. {advice}"
        return None


def suggest_key(text: str, known_keys: list[str]) -> str:
    key = get_override_key(text)
    candidates = [known for known in known_keys if known.startswith("hydra") == key.startswith("hydra")]
    suffix_matches = [known for known in candidates if known.endswith((f".{key}", f"_{key}"))]  # lr -> optimizer.lr
    hint = suggest_choice(suffix_matches[0] if suffix_matches else key, candidates)

    if key.rpartition(".")[0] in known_keys and not get_close_matches(key, candidates, cutoff=0.9):
        return f"{hint} {suggest_adding(text)}"
    return hint


def suggest_adding(text: str) -> str:
    return f"If the class accepts this argument, add it with: +{text}"


def iterate_keys(config: Config, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every section and value."""
    for name, value in config.items():
        yield f"{prefix}{name}"
        if isinstance(value, dict):
            yield from iterate_keys(value, f"{prefix}{name}.")


def to_dict(config: DictConfig) -> Config:
    """Convert to plain values without resolving interpolations."""
    return cast(Config, OmegaConf.to_container(config))


def format_hydra_error(error: BaseException) -> str:
    cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
    return f"{str(error).strip()}{cause}".lstrip(": ")


@contextmanager
def convert_omegaconf_errors() -> Iterator[None]:
    """Re-raise interpolation and missing-value errors as ConfigError."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} has no default. Set it: {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def generate_output_path(experiment: str | None, data: str | None) -> str:
    """Return a unique path in outputs/, next to the nearest pyproject.toml or else in the working directory."""
    cwd = Path.cwd()
    project = next((parent for parent in (cwd, *cwd.parents) if (parent / "pyproject.toml").is_file()), cwd)
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{experiment or data or 'sweep'}_{secrets.token_hex(2)}"
    return str(project / "outputs" / slugify(name))


def format_trial_name(job_number: int, override_dirname: str) -> str:
    """Return a trial's directory name: its job number and swept values, with long floats rounded."""
    rounded = re.sub(r"(?<==)\d+\.\d{7,}(e-\d+)?", lambda match: f"{float(match[0]):.4g}", override_dirname)
    return slugify(f"{job_number}_{rounded}".rstrip("_"))


def slugify(text: str) -> str:
    """Return `text` as a file name of at most 150 bytes."""
    text = re.sub(r"[+'\" ]", "", text)
    text = re.sub(r"[^\w.,=\[\]-]+", "-", text)
    return text.encode()[:150].decode(errors="ignore")
