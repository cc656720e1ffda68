"""Run and sweep directories. This module does not import torch, so that reports start quickly."""

import json
import os
import platform
import re
import subprocess
import zipfile
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from mlplab.errors import RunError
from mlplab.files import write_text
from mlplab.runs.upgrade import parse_config_format, upgrade_config, upgrade_result
from mlplab.settings import get_setting

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 3
TERMINAL_STATUSES = ("finished", "diverged", "pruned")  # `mlplab resume` continues a run with any other status
REPEAT_KEYS = ("data.split_seed", "data.fold", "seed")  # trials that differ only in these keys are repeats
SWEEP_FILE = "multirun.yaml"
STUDY_FILE = "study.log"
PLAN_FILE = ".plan.json"
JOB_NUMBER_PATTERN = re.compile(rb"\n  job:\n(?:    .*\n)*?    num: (\d+)\n")


@dataclass
class Run:
    """The output directory of one trial. Each file is read on first access and then cached."""

    dir: Path

    @cached_property
    def config(self) -> dict[str, Any]:
        """The trial's config, with interpolations resolved."""
        path = self.dir / ".hydra" / "config.yaml"
        config = read_yaml(path)
        if not isinstance(config, dict) or not {"data", "model", "trainer"} <= config.keys():
            raise RunError(f"{path} is truncated. Restore it from a backup.")
        return upgrade_config(config)

    @cached_property
    def initial_format(self) -> int:
        """The format version in which the run or its sweep was created. Resuming does not change it."""
        with (self.dir / ".hydra" / "config.yaml").open("rb") as file:
            return parse_config_format(file.readline())

    @cached_property
    def overrides(self) -> list[str]:
        return self.result.get("overrides") or read_yaml(self.dir / ".hydra" / "overrides.yaml")

    @cached_property
    def number(self) -> int | None:
        """Hydra's job number: the trial's index in its sweep, or None for a single run."""
        content = self.hydra_file.read_bytes() if self.hydra_file.is_file() else b""
        if match := JOB_NUMBER_PATTERN.search(content):  # parsing the YAML would slow down a large sweep
            return int(match[1])

        number = get_setting(read_yaml(self.hydra_file), "hydra.job.num")
        return number if isinstance(number, int) else None

    @cached_property
    def result(self) -> dict[str, Any]:
        """The content of result.json. It is empty until the trial starts."""
        path = self.dir / "result.json"
        try:
            result = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise RunError(f"{path} is damaged. Delete it, and `mlplab resume` will write it again.") from error

        if result.get("format", FORMAT_VERSION) > FORMAT_VERSION:
            raise RunError(f"{self.dir} was written by a newer mlplab. Upgrade to open it.")
        return upgrade_result(result)

    @property
    def status(self) -> str:
        return self.result.get("status", "interrupted")

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics at the best epoch."""
        return self.result.get("metrics", {})

    @property
    def score(self) -> float | None:
        """The value of the monitored metric at the best epoch."""
        return self.metrics.get(self.result.get("monitor", ""))

    @property
    def history(self) -> "pd.DataFrame":
        """The logged metrics, with one row per validated epoch."""
        import pandas as pd

        history = pd.DataFrame(self.result.get("history") or {"epoch": []}, dtype=float)
        return history.astype({"epoch": int}).set_index("epoch")

    @property
    def hydra_file(self) -> Path:
        return self.dir / ".hydra" / "hydra.yaml"

    @property
    def rows_file(self) -> Path:
        """The file with the hash and split of each data row, which checkpoints omit."""
        return self.dir / "rows.npz"

    @property
    def pruning_thresholds_file(self) -> Path:
        """The file with a search's pruning threshold for each epoch of this trial."""
        return self.dir / ".hydra" / "cutoffs.json"

    def checkpoint(self, name: str = "best") -> Path:
        """Return the path of the checkpoint `name`: "best" or "last"."""
        return self.dir / "checkpoints" / f"{name}.ckpt"

    def needs_training(self) -> bool:
        """Return whether the trial is unfinished, or its best checkpoint is missing or truncated."""
        if self.status not in TERMINAL_STATUSES:
            return True
        # A checkpoint is a zip file. Its index is at the end, so is_zipfile detects truncation.
        return self.result.get("best_epoch") is not None and not zipfile.is_zipfile(self.checkpoint())

    def reload(self) -> "Run":
        """Return a new Run for the same directory, without the cached file contents."""
        return Run(self.dir)

    def write_failure(self, error: str) -> None:
        defaults = {"format": FORMAT_VERSION, "engine": None, "overrides": self.overrides, "best_epoch": None}
        self.write_result({**defaults, "metrics": {}, **self.reload().result, "status": "failed", "error": error})

    def write_result(self, result: dict[str, Any]) -> None:
        write_text(self.dir / "result.json", to_json(result))
        vars(self).pop("result", None)  # invalidates the cached property

    def __fspath__(self) -> str:
        return str(self.dir)

    def __repr__(self) -> str:
        metrics = "".join(f"\n  {name:<12}{value:.5g}" for name, value in self.metrics.items() if value is not None)
        best_epoch = f", best at epoch {self.result['best_epoch']}" if metrics else ""
        error = f"\n  {self.result['error']}" if self.result.get("error") else ""
        return f"Run {self.status}{best_epoch}, in {self.dir}{error}{metrics}"


def create_run(directory: Path, config: dict[str, Any], hydra: dict[str, Any], sibling: Run | None = None) -> Run:
    """Write the files that Hydra writes for a job. config.yaml is written last, because it marks a run directory.

    Its first line states the format version. A trial that is added to a sweep inherits the version of `sibling`.
    """
    header = f"# mlplab format {sibling.initial_format if sibling else FORMAT_VERSION}\n"
    write_text(directory / ".hydra" / "overrides.yaml", to_yaml(hydra["overrides"]["task"]))
    write_text(directory / ".hydra" / "hydra.yaml", to_yaml({"hydra": hydra}))
    write_text(directory / ".hydra" / "config.yaml", header + to_yaml(config))
    return Run(directory)


def is_run(directory: Path) -> bool:
    return (directory / ".hydra" / "config.yaml").is_file()


def is_sweep(directory: Path) -> bool:
    return (directory / SWEEP_FILE).is_file()


def find_runs(directory: Path) -> list[Run]:
    """Return the run in `directory` itself, or else all runs below it."""
    runs = []
    for parent, children, _ in os.walk(directory):
        if is_run(Path(parent)):
            runs.append(Run(Path(parent)))
            children.clear()
        children.sort(key=lambda name: (len(name.partition("_")[0]), name))  # 9_ before 10_
    return runs


def find_checkpoint_run(checkpoint: Path) -> Run | None:
    """Return the run whose directory contains `checkpoint`, if any."""
    directory = checkpoint.parent.parent
    return Run(directory) if is_run(directory) else None


def read_sweep_config(directory: Path) -> dict[str, Any]:
    """Return the `hydra` section of a sweep's config, or an empty dict if `directory` is not a sweep."""
    return read_yaml(directory / SWEEP_FILE).get("hydra", {}) if is_sweep(directory) else {}


def read_plan(directory: Path) -> dict[str, Any]:
    path = directory / PLAN_FILE
    return json.loads(path.read_bytes()) if path.is_file() else {}


def read_planned_trial_count(directory: Path) -> int | None:
    """Return the number of trials that the sweep will have when complete, if it was recorded."""
    return read_plan(directory).get("trials")


@cache
def get_package_versions() -> dict[str, str]:
    packages = "mlplab", "torch", "lightning", "torchmetrics", "hydra-core"
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def get_git_commit() -> str | None:
    """Return the working directory's commit hash, with the suffix -dirty if tracked files have changed."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


class ConfigDumper(yaml.CSafeDumper):
    """Writes YAML that PyYAML and OmegaConf parse identically: no aliases, and strings such as "1e3" are quoted."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


ConfigDumper.add_multi_representer(Enum, lambda dumper, member: dumper.represent_str(member.name))
ConfigDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_yaml(path: Path) -> Any:
    try:
        content = yaml.load(path.read_bytes(), yaml.CSafeLoader)
    except (yaml.YAMLError, FileNotFoundError):
        content = None

    if not isinstance(content, dict | list):
        raise RunError(f"{path} is missing, empty or not valid YAML. Restore it from a backup.")
    return content


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=ConfigDumper, sort_keys=False, allow_unicode=True)


def to_json(content: dict[str, Any]) -> str:
    """Return standard JSON with one top-level key per line. NaN and infinity become null."""
    content = json.loads(json.dumps(content), parse_constant=lambda _: None)
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"
