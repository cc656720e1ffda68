"""The `mlplab` command: its entry point, help text and argument parsers."""

import atexit
import gc
import pkgutil
import signal
import sys
import textwrap
import warnings
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from mlplab.engine.memory import retain_freed_memory
from mlplab.errors import ConfigError, UserError, suggest_choice
from mlplab.files import expand_path, get_builtin_config_directory, is_disk_full
from mlplab.launch.signals import StopSignalHandler, ignore_broken_pipes, redirect_to_devnull

HELP = """\
mlplab train [OVERRIDES]          train one run: data=mnist optimizer.lr=3e-3
mlplab train -m OVERRIDES         run a sweep: optimizer.lr=1e-3,3e-3 seed=0,1
mlplab resume DIR [OVERRIDES]     resume training, or extend a sweep: seed=2,3
mlplab report DIR... [--x KEY]    write the leaderboard and report, or a figure
mlplab ensemble DIR               combine a sweep's trials into DIR/ensemble
mlplab evaluate DIR [DATA]        compute metrics on the test split or on DATA
mlplab predict DIR INPUT...       predict on images, directories or tables
mlplab export DIR --output FILE   export the model to ONNX

{config_groups}

All settings: mlplab train --cfg job      Options: mlplab COMMAND --help"""

MODEL_HELP = "a run, ensemble, checkpoint or sweep (its best trial, or its ensemble if ensemble=true)"
INFO_CHOICES = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def main() -> NoReturn:
    sys.path.append(str(Path.cwd()))  # so that `_target_` can refer to the user's modules
    gc.set_threshold(100_000)  # collections during torch's import and at exit would take over a second
    atexit.register(skip_final_collection)
    retain_freed_memory()
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    if sys.argv[1:2] in (["train"], ["resume"]):
        ignore_broken_pipes()

    signal_handler = StopSignalHandler()
    try:
        exit_code = run_command(sys.argv[1:])
        sys.stdout.flush()
        signal_handler.close()
    except BaseException as error:
        signal_handler.close()
        exit_code = report_error(error, signal_handler.first_signal)
    sys.exit(exit_code)


def skip_final_collection() -> None:
    """Skip garbage collection at exit, and hide nanobind's resulting leak report. Other exit handlers run earlier."""
    gc.freeze()
    sys.stderr.flush()
    redirect_to_devnull(sys.stderr)


def report_error(error: BaseException, stop_signal: int | None) -> int:
    """Print an expected `error` without a traceback and return the exit code. Re-raise any other."""
    notes = getattr(error, "__notes__", ())

    if stop_signal or isinstance(error, KeyboardInterrupt):  # an interrupted import can raise any exception
        print("\nInterrupted.", *notes, file=sys.stderr)
        return 128 + (stop_signal or signal.SIGINT)
    if isinstance(error, BrokenPipeError):
        redirect_to_devnull(sys.stdout)
        return 1
    if not isinstance(error, UserError | OSError):
        raise error

    hint = " Free some disk space." if is_disk_full(error) else ""
    print(f"Error: {error}{hint}", *notes, sep="\n", file=sys.stderr)
    return 1


def run_command(argv: list[str]) -> int:
    """Parse `argv`, run the command and return its exit code."""
    command, *command_argv = argv or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(format_version() if command == "--version" else format_help())
        return 0
    if command in ("-sc", "--shell-completion"):  # Hydra's shell hook passes no subcommand
        command, command_argv = "train", argv

    parsers = create_parsers()
    if command not in parsers:
        raise ConfigError(f"Unknown command {command!r}. {suggest_choice(command, parsers)}")

    args, unknown = parsers[command].parse_known_intermixed_args(command_argv)
    if unknown:
        is_override = "=" in unknown[0] and not unknown[0].startswith("-")
        hint = "Only train and resume accept overrides." if is_override else "See --help."
        raise ConfigError(f"mlplab {command} does not accept {unknown[0]!r}. {hint}")

    args.parsers = parsers
    handler = pkgutil.resolve_name(f"mlplab.cli.{args.handler}")  # imported last, to keep --help fast
    return handler(args) or 0


def format_help() -> str:
    lines = []
    for group in ("experiment", "data", "augment", "optimizer", "scheduler"):
        options = ", ".join(sorted(path.stem for path in (get_builtin_config_directory() / group).glob("*.yaml")))
        lines.append(textwrap.fill(f"{group + '=':<12}{options}", 80, subsequent_indent=" " * 12))
    return HELP.format(config_groups="\n".join(lines))


def format_version() -> str:
    from importlib.metadata import version

    return f"mlplab {version('mlplab')}"


def create_parsers() -> dict[str, ArgumentParser]:
    parsers: dict[str, ArgumentParser] = {}

    def add_command(name: str, handler: str, description: str, **options: Any) -> Callable[..., Any]:
        parsers[name] = ArgumentParser(f"mlplab {name}", description=description, **options)
        parsers[name].set_defaults(handler=handler)
        return parsers[name].add_argument

    # These are Hydra's flags. Its own parser cannot be built on Python 3.14.
    usage = "%(prog)s [-m] [OVERRIDES]"
    add = add_command("train", "training:run_train", "Train a run or a sweep.", usage=usage, add_help=False)
    add("overrides", nargs="*", help="key=value, with dots for nested keys")
    add("--multirun", "-m", action="store_true", help="Sweep over listed values, such as seed=0,1,2")
    add("--run", "-r", action="store_true", help="Train a single run (the default)")
    add("--config-dir", "-cd", help="A directory of config files that take precedence over the built-in ones")
    add("--config-path", "-cp", help="A directory that replaces conf/")
    add("--config-name", "-cn", help="A file that replaces config.yaml")
    add("--cfg", "-c", choices=("job", "hydra", "all"), help="Print the config and exit [job|hydra|all]")
    add("--resolve", action="store_true", help="With --cfg, resolve interpolations")
    add("--package", "-p", help="With --cfg, print only this section")
    add("--info", "-i", nargs="?", const="all", choices=INFO_CHOICES, help=f"Debug output [{'|'.join(INFO_CHOICES)}]")
    add("--shell-completion", "-sc", action="store_true", help='Tab completion: eval "$(mlplab -sc install=bash)"')
    add("--help", "-h", action="store_true", help="List the config groups and experiments")
    add("--hydra-help", action="store_true", help="List these flags")
    add("--version", action="store_true", help="Print Hydra's version")

    add = add_command("resume", "training:run_resume", "Resume a run or a sweep, or extend a sweep.")
    add("directory", metavar="DIR", type=expand_path, help="a run or sweep directory")
    add("overrides", metavar="OVERRIDES", nargs="*", default=[], help="repeat each trial with these values: seed=3,4")

    add = add_command("report", "analysis:run_report", "Write the leaderboard and report.html, a figure or a table.")
    add("directories", metavar="DIR", nargs="+", type=expand_path, help="a run, a sweep or a directory of them")
    add("--x", metavar="KEY", help="the figure's x-axis: a swept key, epoch or parameters")
    add("--y", metavar="METRIC", help="one or more metrics, such as train/acc,val/acc (default: the monitor)")
    add("--by", metavar="KEY", help="draw one line per value; with two keys (a,b), one panel per value of b")
    add("--output", metavar="FILE", type=expand_path, help="html, pdf, png, tex, md or csv (default: DIR/report.html)")

    add = add_command("ensemble", "analysis:run_ensemble", "Combine a sweep's trials into a model in DIR/ensemble.")
    add("directory", metavar="DIR", type=expand_path, help="a sweep directory")

    add = add_command("evaluate", "analysis:run_evaluate", "Compute metrics on the test split or on labeled data.")
    add("model", metavar="DIR", help=MODEL_HELP)
    add("data", metavar="DATA", nargs="?", type=expand_path, help="class directories, or a table with the target")
    add("--output", metavar="FILE.json", type=expand_path, help="also write the metrics to this file")
    add("--importance", action="store_true", help="also compute each column's permutation importance")
    add("--figures", metavar="DIR", type=expand_path, help="directory for figures (default: the model's evaluation/)")

    add = add_command("predict", "analysis:run_predict", "Predict on images or tables.")
    add("model", metavar="DIR", help=MODEL_HELP)
    add("inputs", metavar="INPUT", nargs="+", type=Path, help="image files and directories, or tables")
    add("--output", metavar="FILE.csv", type=expand_path, help="the output file (default: stdout)")
    add("--top", metavar="K", type=int, default=1, help="list the K most probable classes")
    add("--interval", metavar="LEVEL", type=float, help="add a prediction interval with this coverage, such as 0.9")
    add("--picture", metavar="FILE.png", type=expand_path, help="plot the first images with their predictions")

    add = add_command("export", "analysis:run_export", "Export a model to ONNX.")
    add("model", metavar="DIR", help=MODEL_HELP)
    add("--output", metavar="FILE.onnx", type=expand_path, required=True, help="the output file")

    return parsers
