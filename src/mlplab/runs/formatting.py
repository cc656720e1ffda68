"""Formatting of config values, metrics, counts and paths for display."""

from collections.abc import Iterable
from math import ceil, log10
from pathlib import Path
from typing import Any

from mlplab.runs.config_values import format_override

METRIC_WORDS = {"train": "training", "val": "validation", "acc": "accuracy", "r2": "R²", "lr": "learning rate"}
METRIC_WORDS |= {name: name.upper() for name in ("f1", "auroc", "rmse", "mae", "mse")}


def format_value(value: Any) -> str:
    """Return a config value on one line. A long float, as sampled by a search, is rounded."""
    text = format_override(value)
    return f"{value:.4g}" if isinstance(value, float) and len(text) > 8 else " ".join(text.split())


def format_metric(value: float, reference: float) -> str:
    """Format `value` with the number of decimals that suits the magnitude of `reference`."""
    significant_digits = 5 if abs(reference) > 1 else 4
    decimals = max(0, significant_digits - ceil(log10(abs(reference)))) if reference else 4
    return f"{value:.{decimals}f}" if abs(value) < 1e12 and decimals < 10 else f"{value:.4g}"


def format_interval(bounds: tuple[float, float] | None, reference: float) -> str:
    return " to ".join(format_metric(bound, reference) for bound in bounds or ())


def format_metric_name(name: str) -> str:
    """Return an axis label, such as "Validation accuracy" for val/acc."""
    return capitalize_first(" ".join(METRIC_WORDS.get(part, part) for part in name.split("/")))


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Iterable[str]) -> str:
    """Return "a, b and c"."""
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def format_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is inside it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
