"""Keep strings from environment variables, such as API tokens, out of stored configs and messages.

A job's config stores the reference `${oc.env:NAME}`, which is resolved again when an object is instantiated.
"""

import os
import re
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mlplab.errors import ConfigError
from mlplab.runs.config_values import substitute_strings
from mlplab.settings import Config, can_be_secret

ENV_REFERENCE = re.compile(r"\$\{oc\.env:([^{}]+)\}")
PLACEHOLDER = re.compile(r"ENV__(.+?)__VNE")  # plain text, so that it passes through other interpolations unchanged


def resolve_secrets(value: Any) -> Any:
    """Return a copy of a section or value with each environment reference replaced by the variable's value."""
    return substitute_strings(ENV_REFERENCE, lambda match: read_variable(match[1]), value)


def read_variable(name: str) -> str:
    if name not in os.environ:
        raise ConfigError(f"This run reads the environment variable {name}, whose value is never saved. Set it again.")
    return os.environ[name]


def has_secret(value: Any) -> bool:
    return ENV_REFERENCE.search(repr(value)) is not None


def redact_secrets(text: str, config: Config) -> str:
    """Replace the values of the config's secrets in `text` with their references."""
    for name in set(ENV_REFERENCE.findall(repr(config))):
        if value := os.environ.get(name):
            text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", f"${{oc.env:{name}}}", text)
    return text


def mask_secrets(resolved: Config, unresolved: DictConfig) -> Config:
    """Return `resolved` with references in place of the strings that came from the environment.

    They are located by resolving `unresolved` again, with `oc.env` replaced by a resolver that returns placeholders.
    """
    OmegaConf.register_new_resolver("mlplab.placeholder", format_placeholder, replace=True)
    text = re.sub(r"(?<!\\)(\$\{\s*)oc\.env(?=\s*:)", r"\1mlplab.placeholder", OmegaConf.to_yaml(unresolved))
    placeholders = OmegaConf.create(text)
    OmegaConf.copy_cache(unresolved, placeholders)

    def mask_value(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: mask_value(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [mask_value(f"{key}.{index}", item) for index, item in enumerate(value)]
        if not isinstance(value, str) or not can_be_secret(re.sub(r"\.\d+$", "", key)):
            return value

        try:
            reference = PLACEHOLDER.sub(r"${oc.env:\1}", str(OmegaConf.select(placeholders, key)))
        except OmegaConfBaseException:  # the variable only selected a key, as in ${paths.${oc.env:SITE}}
            return value
        return reference if has_secret(reference) and resolve_secrets(reference) == value else value

    return {key: mask_value(key, value) for key, value in resolved.items()}


def format_placeholder(name: str, default: Any = None) -> Any:
    return f"ENV__{name}__VNE" if name in os.environ else default
