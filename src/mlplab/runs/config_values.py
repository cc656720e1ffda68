"""Operations on a resolved config, which is a nested dict of built-in values."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def substitute_strings(
    pattern: str | re.Pattern[str], replacement: str | Callable[[re.Match[str]], str], value: Any
) -> Any:
    """Return a copy of `value` with `re.sub` applied to every string in it."""
    if isinstance(value, dict):
        return {key: substitute_strings(pattern, replacement, item) for key, item in value.items()}
    if isinstance(value, list):
        return [substitute_strings(pattern, replacement, item) for item in value]
    return re.sub(pattern, replacement, value) if isinstance(value, str) else value


def format_override(value: Any) -> str:
    """Return `value` in override syntax. The result also serves as a hashable form for comparing values."""
    if isinstance(value, list):
        return f"[{','.join(map(format_override, value))}]"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return str(value)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def has_variation(values: Iterable[Any]) -> bool:
    """Return whether `values` contains at least two distinct config values."""
    return len(set(map(format_override, values))) > 1


def has_variation_within(values: Iterable[Any], group_ids: Iterable[Any]) -> bool:
    """Return whether two of `values` differ although their entries in `group_ids` are equal."""
    pairs = set(zip(group_ids, map(format_override, values)))
    return len(pairs) > len({group_id for group_id, _ in pairs})


def get_sort_key(value: Any) -> tuple[int, list[float], str]:
    """Order numbers by magnitude, lists of numbers by length and then magnitude, and other values by name."""
    numbers = [item for item in (value if isinstance(value, list) else [value]) if is_number(item)]
    return len(numbers), numbers, format_override(value)
