"""Parse, quote and normalize override strings, and expand sweep overrides such as `seed=0,1` into a grid."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice, product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from mlplab.errors import ConfigError

DIRECTORY_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
MAX_TRIALS = 20_000


@lru_cache(maxsize=4096)
def parse_override(text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        raise ConfigError(
            f"Cannot parse the override {text!r}: {str(error).splitlines()[0]}\nWrite key=value, and put it in quotes"
            ' if it has spaces or brackets: "model.hidden=[64, 64]"'
        ) from None


def get_override_key(text: str) -> str:
    """Return the dotted key or config group of an override, without any +, ++ or ~ prefix."""
    return parse_override(text).key_or_group


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the `hydra.*` overrides and the task overrides."""
    hydra_overrides = [text for text in overrides if parse_override(text).is_hydra_override()]
    return hydra_overrides, [text for text in overrides if text not in hydra_overrides]


def escape_interpolations(text: str) -> str:
    return text.replace("${", "\\${")


def unescape_interpolations(text: str) -> str:
    return text.replace("\\${", "${")


def quote_value(value: object) -> str:
    """Return `str(value)` quoted and escaped, so that Hydra parses it back unchanged."""
    return QuotedString(escape_interpolations(str(value)), Quote.single).with_quotes()


def normalize_overrides(overrides: Sequence[str]) -> list[str]:
    """Accept `+experiment=` and unquoted names, and make each of `DIRECTORY_KEYS` default to the other."""
    texts = [quote_if_needed(re.sub(r"^\+experiment=", "experiment=", text)) for text in overrides]
    directories = {key: value for key, _, value in (text.partition("=") for text in texts) if key in DIRECTORY_KEYS}
    unset_keys = [key for key in DIRECTORY_KEYS if key not in directories]
    return [f"{key}={value}" for value in directories.values() for key in unset_keys] + texts


def quote_if_needed(text: str) -> str:
    """Quote a value that Hydra's grammar rejects, such as `données (1).csv`, or a directory with commas."""
    key, _, value = text.partition("=")
    try:
        if not (parse_override(text).is_sweep_override() and key in DIRECTORY_KEYS):
            return text
    except ConfigError:
        if flat_list := re.fullmatch(r"\[([^][{}'\"]*)\]", value):
            return f"{key}=[{','.join(quote_value(name.strip()) for name in flat_list[1].split(','))}]"
        if not value or re.match(r"['\"[{]|(tag|choice|range|interval|glob)\(", value):
            raise
    return f"{key}={quote_value(value)}"


def get_sweep_dimensions(params: Mapping[str, Any] | None, arguments: Sequence[str]) -> list[Override]:
    """Return one override for each key. Command-line `arguments` take precedence over the sweeper's `params`."""
    texts = [f"{key}={'null' if value is None else value}" for key, value in (params or {}).items()]
    overrides = map(parse_override, [*texts, *arguments])
    return list({override.get_key_element(): override for override in overrides}.values())


def expand_grid(overrides: Sequence[Override]) -> list[list[str]]:
    """Return the Cartesian product of the overrides' values, in the order of Hydra's BasicSweeper."""
    axes = [expand_override(override) for override in overrides]
    validate_trial_count(math.prod(map(len, axes)))
    return [list(point) for point in product(*axes)]


def expand_override(override: Override) -> list[str]:
    """Return a `key=value` string for each value of `override`."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise ConfigError(f"A grid cannot cover {override.input_line}. List values, or add hydra/sweeper=tpe.")

    values = list(islice(override.sweep_string_iterator(), MAX_TRIALS + 1))
    if not values:
        raise ConfigError(f"{override.input_line} has no values.")
    return [f"{override.get_key_element()}={value}" for value in values]


def get_first_grid_point(overrides: Iterable[str]) -> list[str]:
    """Return the overrides of the first trial, using the lower bound of each interval."""
    point = []
    for override in map(parse_override, overrides):
        if override.is_interval_sweep():
            interval: Any = override.value()
            point.append(f"{override.get_key_element()}={interval.start:g}")
        else:
            point.append(expand_override(override)[0])
    return point


def validate_trial_count(trial_count: int) -> None:
    if trial_count > MAX_TRIALS:
        raise ConfigError(
            f"This sweep is over the limit of {MAX_TRIALS:,} trials. Sweep fewer values, or search them with"
            " hydra/sweeper=tpe."
        )
