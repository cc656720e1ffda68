"""The settings that a run inherits from its `init_from` source."""

from collections.abc import Sequence
from pathlib import Path

from mlplab.config.compose import Composer, convert_omegaconf_errors
from mlplab.config.jobs import Job, get_overridden_keys, use_hydra_config
from mlplab.config.overrides import get_first_grid_point, get_override_key, parse_override, quote_value
from mlplab.runs.model_paths import find_checkpoint
from mlplab.runs.run import find_checkpoint_run, read_yaml
from mlplab.settings import ARCHITECTURE_KEYS, BUILTIN_MLP_TARGETS, Config, get_setting


def inherit_overrides(overrides: Sequence[str], composer: Composer, is_sweep: bool) -> tuple[list[str], Composer]:
    """Return `overrides` preceded by the inherited ones, and a composer that finds the source run's config files.

    If the source differs between the trials of a sweep, the planner adds each trial's inherited overrides instead.
    """
    if not should_inherit(overrides):
        return list(overrides), composer

    checkpoint = find_source_checkpoint(get_first_grid_point(map(composer.expand_glob, overrides)), composer)
    if run := find_checkpoint_run(checkpoint):
        composer = composer.copy_with_stored_sources(read_yaml(run.hydra_file)["hydra"])

    if is_sweep and is_source_swept(overrides):
        return list(overrides), composer
    return [*get_inherited_overrides(checkpoint, overrides), *overrides], composer


def resolve_init_checkpoint(job: Job) -> Job:
    """Replace `init_from` with the path of a checkpoint file, because the best trial of a sweep can change."""
    if job.config["init_from"] is None:
        return job

    checkpoint = find_checkpoint(job.config["init_from"]).absolute()
    job.config["init_from"] = str(checkpoint)

    # The weights depend on this input transform, so it is inherited even with `experiment=`.
    if "decorrelate" in job.config["model"] and "model.decorrelate" not in get_overridden_keys(job.hydra):
        run = find_checkpoint_run(checkpoint)
        source_model = run.config["model"] if run else read_hyperparameters(checkpoint)
        job.config["model"]["decorrelate"] = source_model.get("decorrelate") is True
    return job


def find_override(overrides: Sequence[str], key: str) -> str:
    """Return the last override of `key`, or an empty string."""
    return next((text for text in reversed(overrides) if get_override_key(text) == key), "")


def should_inherit(overrides: Sequence[str]) -> bool:
    """Return whether `overrides` set `init_from` without `experiment`, with which it loads only the weights."""
    text = find_override(overrides, "init_from")
    if not text or find_override(overrides, "experiment"):
        return False
    return parse_override(get_first_grid_point([text])[0]).value() is not None


def is_source_swept(overrides: Sequence[str]) -> bool:
    text = find_override(overrides, "init_from")
    return bool(text) and ("${" in text or parse_override(text).is_sweep_override())


def find_source_checkpoint(overrides: Sequence[str], composer: Composer) -> Path:
    """Return the checkpoint that `init_from` refers to in the `overrides` of a single job."""
    path = str(parse_override(find_override(overrides, "init_from")).value())
    if "${" in path:
        config = composer.compose_sweep(overrides)  # accepts keys that exist only in the source run's groups
        with use_hydra_config(config), convert_omegaconf_errors():
            path = str(config.init_from)
    return find_checkpoint(path).absolute()


def get_inherited_overrides(checkpoint: Path, overrides: Sequence[str]) -> list[str]:
    """Return the source's overrides, except for the keys and config groups that `overrides` replace."""
    replaced = {*map(get_override_key, overrides), "threads"}
    if "data" in replaced:
        replaced |= {"experiment", "augment"}
    if "recipe" in replaced:  # otherwise the source's architecture would override the recipe's
        replaced.add("model")

    inherited = {}
    for text in read_source_overrides(checkpoint):
        key = get_override_key(text)
        is_group_replaced = key.partition(".")[0] in replaced and key != "data.split_seed"
        if key not in replaced and not is_group_replaced:
            inherited[key] = text
    return list(inherited.values())


def read_source_overrides(checkpoint: Path) -> list[str]:
    """Return overrides that reproduce the checkpoint's run, or only its architecture if it is outside a run."""
    run = find_checkpoint_run(checkpoint)
    if run is None:
        return format_architecture_overrides(read_hyperparameters(checkpoint))

    overrides = list(run.overrides)
    if (split_seed := get_setting(run.config, "data.split_seed")) is not None:
        overrides.append(f"++data.split_seed={split_seed}")
    if path := get_setting(run.config, "data.path"):
        overrides.append(f"data.path={quote_value(path)}")  # absolute, unlike the original override

    model = run.config["model"]
    architecture = format_architecture_overrides(model)
    if model["_target_"] not in BUILTIN_MLP_TARGETS and "schema" not in read_hyperparameters(checkpoint):
        return architecture + overrides  # a plain LightningModule may have its own `width` and `depth` parameters
    return [text for text in overrides if get_override_key(text) not in ("model.width", "model.depth")] + architecture


def format_architecture_overrides(model: Config) -> list[str]:
    overrides = []
    for key in ARCHITECTURE_KEYS:
        name = key.removeprefix("model.")
        if name in model and "{" not in repr(model[name]):  # skips `_target_` sections
            overrides.append(f"++{key}={'null' if model[name] is None else model[name]}")
    return overrides


def read_hyperparameters(checkpoint: Path) -> Config:
    from mlplab.runs.checkpoints import read_checkpoint  # imports torch

    return read_checkpoint(checkpoint).get("hyper_parameters", {})
