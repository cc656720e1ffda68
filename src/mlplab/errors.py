"""Errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Base class. The message states the cause and the likely fix."""

    def _render_traceback_(self) -> list[str]:
        """IPython hook that replaces the traceback in notebooks."""
        return [f"{type(self).__name__}: {self}"]


class ConfigError(UserError):
    """A setting is unknown or has an invalid value."""


class DataError(UserError):
    """The data cannot be found or parsed."""


class RunError(UserError):
    """A run directory or checkpoint does not support the requested operation."""


def format_error(error: BaseException) -> str:
    if is_out_of_memory(error):
        return "Out of memory. Reduce model.hidden or data.batch_size."
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


def is_out_of_memory(error: BaseException) -> bool:
    # torch raises a plain RuntimeError when a CPU allocation fails.
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


def suggest_choice(value: object, choices: Iterable[object]) -> str:
    """Return a sentence that names the choice closest to `value`, or lists the first 20 if none is close."""
    names = {str(name).lower(): str(name) for name in choices}
    if matches := get_close_matches(str(value).lower(), names, n=1):
        return f"Did you mean {names[matches[0]]!r}?"
    return f"Choose from: {', '.join(list(names.values())[:20])}{', ...' if len(names) > 20 else '.'}"


def validate_choice(key: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        names = ["null" if choice is None else choice for choice in choices]
        raise ConfigError(f"{key} cannot be {value!r}. {suggest_choice(value, names)}")
