"""Resolve and reserve the output directory of a run or sweep, without overwriting an existing one."""

import copy
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError

from mlplab.config.compose import convert_omegaconf_errors
from mlplab.config.jobs import use_hydra_config
from mlplab.config.python_arguments import PythonArguments
from mlplab.errors import ConfigError, RunError, UserError
from mlplab.files import expand_path
from mlplab.runs.lock import lock_directory
from mlplab.runs.run import PLAN_FILE, STUDY_FILE, SWEEP_FILE, find_runs

OUTPUT_NAMES = (SWEEP_FILE, STUDY_FILE, "result.json", "results.csv", "checkpoints", "figures")


def resolve_output_directory(
    config: DictConfig, key: str, python_arguments: PythonArguments, swept_keys: Sequence[str] = ()
) -> Path:
    """Return the absolute path at `key`, which must not interpolate any of `swept_keys`."""
    config_copy = copy.deepcopy(config)
    if python_arguments.data is not None:  # the name refers to this instance, not to the selected data group
        config_copy.hydra.runtime.choices.data = type(python_arguments.data).__name__
    for swept_key in swept_keys:
        with suppress(Exception):  # an invalid key is reported when the jobs are composed
            OmegaConf.update(config_copy, swept_key, "???", merge=False, force_add=True)

    with use_hydra_config(config_copy), convert_omegaconf_errors():
        try:
            path = OmegaConf.select(config_copy, key, throw_on_missing=True)
        except InterpolationToMissingValueError:
            raise ConfigError(
                f"{key} refers to a value that is swept or missing. Use hydra.sweep.subdir to name the trials."
            ) from None

    OmegaConf.copy_cache(config_copy, config)  # ${now:...} must be the same in the path and in the config
    return expand_path(str(path)).absolute()


@contextmanager
def reserve_directory(directory: Path, key: str, write_config: Callable[[], object]) -> Iterator[None]:
    """Reserve `directory` by calling `write_config` under a lock. Roll back on a UserError before any training."""
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    validate_unused(directory, key)
    directory.mkdir(parents=True, exist_ok=True)
    existing_paths = {directory, *directory.iterdir()}

    with lock_directory(directory):
        validate_unused(directory, key)  # another process may have reserved it since the first check
        write_config()

    try:
        yield
    except UserError:
        runs = find_runs(directory)
        if not any(run.result for run in runs):
            for run in runs:
                shutil.rmtree(run.dir / ".hydra")
            for name in (SWEEP_FILE, STUDY_FILE, PLAN_FILE, ".lock"):
                (directory / name).unlink(missing_ok=True)
            for path in [*({run.dir for run in runs} - existing_paths), *created_directories]:
                with suppress(OSError):
                    path.rmdir()
        raise


def validate_unused(directory: Path, key: str) -> None:
    if directory.is_file():
        raise RunError(f"{directory} is a file. Set {key} to a new directory.")
    if any((directory / name).exists() for name in OUTPUT_NAMES) or find_runs(directory):
        raise RunError(f"{directory} already contains a run. Use `mlplab resume`, or set {key} to a new directory.")
