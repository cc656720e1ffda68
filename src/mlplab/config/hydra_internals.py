"""All uses of Hydra's private API. pyproject.toml pins Hydra to the minor version that this was tested with."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra._internal.utils import _locate, create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import ConfigCompositionException
from hydra.plugins.completion_plugin import DefaultCompletionPlugin
from hydra.plugins.config_source import ConfigResult
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from mlplab.config.overrides import escape_interpolations, get_override_key, parse_override, split_overrides


class CachingRepository(ConfigRepository):
    """Reads each config file once, so that editing a file does not affect a running sweep."""

    def __init__(self, search_path: Any) -> None:
        super().__init__(search_path)
        self.files: dict[str, ConfigResult] = {}

    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path not in self.files and (file := super().load_config(config_path)):
            self.files[config_path] = file
        return copy.deepcopy(self.files.get(config_path))

    def __deepcopy__(self, memo: dict[int, Any]) -> "CachingRepository":
        return copy.copy(self)  # Hydra copies the repository for each composition; the copies must share `files`


class ConfigLoader(ConfigLoaderImpl):
    """Hydra's config loader. Files in `config_dirs` take precedence over those in `config_path`."""

    def __init__(self, config_path: Path, config_dirs: Sequence[Path]) -> None:
        search_path = create_config_search_path(str(config_path))
        for directory in config_dirs:
            search_path.prepend("command-line", f"file://{directory}", SearchPathQuery("main"))

        super().__init__(search_path)
        self.repository = CachingRepository(search_path)
        self.is_group_cache: dict[str, bool] = {}
        self.merged_files: list[tuple[str, ConfigResult]] = []  # of the latest composition, with their names

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *args: Any, **kwargs: Any
    ) -> DictConfig:
        self.merged_files = []
        forced_overrides = [self.force_add(text) for text in overrides]
        config = super().load_configuration(config_name, forced_overrides, run_mode, *args, **kwargs)

        hydra = config.hydra
        hydra_overrides, task_overrides = split_overrides(overrides)
        hydra.overrides.hydra, hydra.overrides.task = hydra_overrides, task_overrides

        # Hydra stores these values verbatim, although they may contain `${` or a secret.
        dirname = format_override_dirname(task_overrides, hydra.job.config.override_dirname)
        hydra.job.override_dirname = escape_interpolations(dirname)
        hydra.runtime.cwd = escape_interpolations(str(Path.cwd()))
        for name in hydra.job.env_copy:
            hydra.job.env_set[name] = f"${{oc.env:{name}}}"
        return config

    def _load_single_config(self, default: Any, repo: Any) -> ConfigResult:
        file = super()._load_single_config(default, repo)
        self.merged_files.append((default.config_path, file))
        return file

    def force_add(self, text: str) -> str:
        """Convert `+key=value` to `++key=value`, so that a command keeps working once the key has a default."""
        adds_value = parse_override(text).is_add() and not self.is_group(get_override_key(text))
        return f"+{text}" if adds_value else text

    def is_group(self, key: str) -> bool:
        if key not in self.is_group_cache:
            self.is_group_cache[key] = self.repository.group_exists(key)
        return self.is_group_cache[key]

    def read_file(self, name: str) -> Any:
        """Return the content of one config file, such as optimizer/sgd."""
        file = self.repository.load_config(name)
        return file.config if file else None

    def create_application(self) -> Hydra:
        """Return the object that implements Hydra's own flags, such as --cfg and --info."""
        return Hydra("train", self)


def import_target(target: str) -> Any:
    """Import the object at a dotted path. Raise ImportError or ValueError on failure."""
    return _locate(target)


def apply_overrides(overrides: Sequence[str], config: DictConfig) -> None:
    """Set or delete values in a composed config, adding any missing keys."""
    forced_overrides = [text if text.startswith("~") else f"++{text.lstrip('+')}" for text in overrides]
    ConfigLoaderImpl._apply_overrides_to_config([*map(parse_override, forced_overrides)], config)


def format_override_dirname(overrides: Sequence[str], options: Any) -> str:
    """Return `hydra.job.override_dirname`. `options` is `hydra.job.config.override_dirname`."""
    return get_overrides_dirname([*map(parse_override, overrides)], **options)


def run_shell_completion(
    loader: ConfigLoader, config_name: str, request: list[str], line: str, parse_flags: Callable[..., Any]
) -> None:
    """Implement --shell-completion. Hydra's own query builds an ArgumentParser that Python 3.14 rejects."""
    if not request[0].startswith("query="):
        loader.create_application().shell_completion(config_name, request)
        return

    flags = parse_flags(line.split())
    word = flags.overrides.pop() if flags.overrides and not line.endswith(" ") else ""
    plugin = DefaultCompletionPlugin(loader)

    prefix, filename = plugin._get_filename(word)
    if filename is not None:
        matches = [f"{prefix}{path}" for path in plugin.complete_files(filename)]
    else:
        matches, is_exact = plugin._query_config_groups(word, config_name, flags.overrides)
        if not is_exact:
            mode = RunMode.MULTIRUN if flags.multirun else RunMode.RUN
            with suppress(ConfigCompositionException):
                matches += plugin._get_matches(loader.load_configuration(config_name, flags.overrides, mode), word)

    print(*sorted(set(matches)), sep="\n" if request[0] == "query=fish" else " ")


def create_plugin_context(loader: ConfigLoader, config: DictConfig) -> HydraContext:
    """Return the context for setting up launchers and sweepers, with the callbacks of `hydra.callbacks`."""
    return HydraContext(loader, Callbacks(config))


def create_job_return(overrides: Sequence[str], directory: Path, metric: float | None) -> JobReturn:
    return JobReturn(overrides, working_dir=str(directory), status=JobStatus.COMPLETED, _return_value=metric)


def get_job_error(job: JobReturn) -> BaseException | None:
    return None if job.status == JobStatus.COMPLETED else job._return_value
