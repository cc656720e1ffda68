"""`mlplab train`, including Hydra's flags such as --cfg and --info, and `mlplab resume`."""

import io
import os
import re
import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import hydra
from hydra.core.object_type import ObjectType
from omegaconf import DictConfig, OmegaConf

from mlplab.config.compose import Composer, convert_omegaconf_errors
from mlplab.config.hydra_internals import run_shell_completion
from mlplab.config.inheritance import inherit_overrides
from mlplab.config.jobs import use_hydra_config
from mlplab.config.overrides import get_first_grid_point, normalize_overrides
from mlplab.config.secrets import mask_secrets, redact_secrets
from mlplab.errors import ConfigError, UserError
from mlplab.files import can_overwrite
from mlplab.launch.session import Session
from mlplab.runs.formatting import format_path
from mlplab.runs.run import Run


def run_train(args: Namespace) -> int:
    composer = Composer([args.config_dir] if args.config_dir else [], args.config_path, args.config_name)
    if args.resolve and not args.cfg:
        raise ConfigError("--resolve requires --cfg, as in --cfg job --resolve.")

    if args.help:
        print(format_train_help(composer))
    elif args.version:
        print(f"Hydra {hydra.__version__}")
    elif args.hydra_help:
        composer.loader.create_application().hydra_help(composer.name, args.parsers["train"], args)
    elif args.shell_completion:
        complete_command_line(args, composer)
    elif args.cfg or args.info:
        print_config(args, composer)
    else:
        session = Session(composer)
        with add_resume_hint(session):
            runs = session.start(args.overrides, args.multirun or None)
        return print_summary(session, runs)
    return 0


def run_resume(args: Namespace) -> int:
    session = Session()
    with add_resume_hint(session):
        runs = session.resume(args.directory, args.overrides)
    return print_summary(session, runs)


@contextmanager
def add_resume_hint(session: Session) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if session.output_directory and not isinstance(error, UserError):
            error.add_note(f"To resume: mlplab resume {shlex.quote(format_path(session.output_directory))}")
        raise


def print_summary(session: Session, runs: list[Run]) -> int:
    """Print the leaderboard and follow-up commands, and return the exit code."""
    from mlplab.reports.best_trial import EXPERIMENT_SIGNATURE
    from mlplab.reports.leaderboard import summarize_runs

    directory = session.output_directory
    assert directory
    quoted_directory = shlex.quote(format_path(directory))

    statuses = {run.status for run in runs}
    is_incomplete = bool(statuses & {"failed", "interrupted"})

    print(summarize_runs(runs), end="\n\n")
    if is_incomplete:
        print(f"Resume:       mlplab resume {quoted_directory}")
    print(f"Curves:       tensorboard --logdir {quoted_directory}")
    if session.is_sweep and "finished" in statuses:
        experiment_path = directory / "experiment" / "winner.yaml"
        if can_overwrite(experiment_path, EXPERIMENT_SIGNATURE):  # otherwise the file is the user's
            print(f"Retrain best: mlplab train experiment=winner --config-dir {quoted_directory}")
        print(f"Report:       mlplab report {quoted_directory}")

    return 0 if "finished" in statuses and not is_incomplete else 1


def print_config(args: Namespace, composer: Composer) -> None:
    """Handle --cfg and --info. For a sweep, use its first trial."""
    overrides = normalize_overrides(args.overrides)
    if args.multirun:
        overrides = get_first_grid_point(map(composer.expand_glob, overrides))
    overrides, composer = inherit_overrides(overrides, composer, is_sweep=False)
    config = composer.compose(overrides)  # raises clearer errors than Hydra's application

    application = composer.loader.create_application()
    if args.info:
        application.show_info(args.info, composer.name, overrides)
        return

    with use_hydra_config(config), convert_omegaconf_errors():
        with redirect_stdout(io.StringIO()) as output:
            application.show_cfg(composer.name, overrides, args.cfg, args.package, args.resolve)
        print(redact_secrets(output.getvalue(), get_secret_references(config) if args.resolve else {}), end="")


def get_secret_references(config: DictConfig) -> dict[str, Any]:
    """Return the job config as a run would store it, with a reference for each secret, or {} if it has none."""
    job_config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    if "oc.env" not in repr(job_config):
        return {}
    return mask_secrets(OmegaConf.to_container(job_config, resolve=True), job_config)  # type: ignore[arg-type]


def complete_command_line(args: Namespace, composer: Composer) -> None:
    """Install or uninstall tab completion, or print the completions of $COMP_LINE."""
    if not re.fullmatch(r"(install|uninstall|query)=(bash|fish|zsh)", " ".join(args.overrides)):
        raise ConfigError('To install tab completion, specify bash, zsh or fish: eval "$(mlplab -sc install=bash)"')

    _, _, line = os.environ.get("COMP_LINE", "").partition(" ")
    command, separator, remainder = line.lstrip().partition(" ")
    is_query = args.overrides[0].startswith("query")

    if is_query and not separator:
        print(*(name for name in args.parsers if name.startswith(command)), sep="\n")
    elif not is_query or command == "train":  # the other commands take paths, which the shell completes
        parse_arguments = args.parsers["train"].parse_intermixed_args
        run_shell_completion(composer.loader, composer.name, args.overrides, remainder, parse_arguments)


def format_train_help(composer: Composer) -> str:
    loader = composer.loader
    lines = ["mlplab train [-m] [key=value ...]     -m sweeps over listed values: seed=0,1,2", ""]

    for group in [*sorted(set(loader.list_groups("")) - {"hydra", "experiment"}), "hydra/launcher", "hydra/sweeper"]:
        lines.append(f"{group + '=':<16}{', '.join(loader.get_group_options(group, ObjectType.CONFIG))}")

    lines += ["", "experiment="]
    for name in loader.get_group_options("experiment", ObjectType.CONFIG):
        lines.append(f"  {name:<18}{read_experiment_description(composer, name)}")

    lines += ["", "All settings: mlplab train --cfg job     Flags: mlplab train --hydra-help"]
    return "\n".join(lines)


def read_experiment_description(composer: Composer, name: str) -> str:
    """Return the comment at the top of the experiment's file."""
    for source in composer.loader.get_sources():
        if (path := Path(source.path) / "experiment" / f"{name}.yaml").is_file():
            comments = [line for line in path.read_text("utf-8").splitlines()[:2] if line.startswith("# ")]
            return next((line[2:] for line in comments if "@package" not in line), "")
    return ""
