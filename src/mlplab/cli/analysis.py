"""The commands that read finished runs. Each imports its own dependencies, since `report` must not import torch."""

import csv
import json
import math
import re
import sys
from argparse import Namespace
from pathlib import Path

from mlplab.errors import RunError
from mlplab.files import Signature, validate_overwrite, write_output
from mlplab.runs.formatting import format_count, format_path
from mlplab.runs.run import is_run, is_sweep

PREDICTIONS_HEADER = re.compile(r"input(,(prediction|confidence|low|high|rmse)(_[^,]+)?)+")


def run_report(args: Namespace) -> None:
    from mlplab.reports.command import run_report_command

    print(run_report_command(args.directories, args.x, args.y, args.by, args.output))


def run_ensemble(args: Namespace) -> None:
    from mlplab.config.build import DataCache
    from mlplab.config.python_arguments import PythonArguments
    from mlplab.inference.ensemble_selection import create_ensemble
    from mlplab.reports.leaderboard import format_ensemble_comparison

    directory = args.directory.resolve()
    create_ensemble(directory, DataCache(PythonArguments()))
    print(format_ensemble_comparison(directory))


def run_evaluate(args: Namespace) -> None:
    validate_output_path(args.output, ".json", [args.data] if args.data else [], is_metrics_file)

    from mlplab.inference.loading import load_model
    from mlplab.reports.run_figures import save_evaluation

    model = load_model(args.model)
    evaluation = model.evaluate(args.data, args.importance)
    print(evaluation)

    training_path = model.run and model.run.config["data"].get("path")
    if args.data and training_path and args.data.resolve().is_relative_to(Path(training_path).resolve()):
        print("\nThis data is from the run's data.path. Metrics on training and validation examples are optimistic.")

    if args.output:
        metrics = {name: value if math.isfinite(value) else None for name, value in evaluation.scores.items()}
        with write_output(args.output, is_metrics_file) as path:
            path.write_text(json.dumps(metrics, indent=1) + "\n", encoding="utf-8")

    directory = args.figures or (model.run.dir if model.run else model.checkpoint.parent) / "evaluation"
    try:
        if paths := save_evaluation(evaluation, directory):
            print(f"\nWrote {', '.join(map(format_path, paths))}")
    except OSError as error:  # not fatal, so that a model in a read-only directory can be evaluated
        print(f"\nCannot write figures to {directory}: {error.strerror}. Set --figures DIR.", file=sys.stderr)


def run_predict(args: Namespace) -> None:
    validate_output_path(args.output, ".csv", args.inputs, is_predictions_file)
    if args.picture:
        from mlplab.reports.run_figures import PICTURE_SIGNATURE, plot_first_predictions

        validate_output_path(args.picture, ".png", args.inputs, PICTURE_SIGNATURE)

    from mlplab.inference.loading import load_model
    from mlplab.inference.prediction import write_predictions_csv

    model = load_model(args.model)
    chunks = model.read_chunks(args.inputs)

    if args.picture:
        if model.schema["kind"] != "image":
            raise RunError("--picture requires an image model.")
        chunks = plot_first_predictions(chunks, model.predictor, model.schema, args.picture)

    tables = model.predictor.predict_chunks(chunks, args.top, model.get_margins(args.interval))
    if not args.output:
        write_predictions_csv(sys.stdout, tables)
        return

    with (
        write_output(args.output, is_predictions_file) as path,
        path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        row_count = write_predictions_csv(file, tables)
    print(f"Wrote {format_count(row_count, 'prediction')} to {args.output}")


def run_export(args: Namespace) -> None:
    from mlplab.inference.export import ONNX_SIGNATURE
    from mlplab.inference.loading import load_model

    validate_output_path(args.output, ".onnx", [], ONNX_SIGNATURE)

    model = load_model(args.model)
    print(f"Wrote {model.export(args.output)}\n{model.describe_graph()}")


def is_predictions_file(path: Path) -> bool:
    """Return whether `path` has the header that `predict` writes, and no additional cells."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        header = file.readline().strip()
        column_count = header.count(",") + 1
        return bool(PREDICTIONS_HEADER.fullmatch(header)) and all(len(row) == column_count for row in csv.reader(file))


def is_metrics_file(path: Path) -> bool:
    try:
        metrics = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(metrics, dict) and all(name.startswith("test/") for name in metrics)


def validate_output_path(path: Path | None, suffix: str, inputs: list[Path], signature: Signature = "") -> None:
    """Raise RunError if `path` lacks `suffix`, or if writing it would destroy a file that is not such an output."""
    if path is None:
        return

    if path.suffix != suffix or path.is_dir():
        raise RunError(f"Expected a file name that ends in {suffix}, not {path}.")
    if path.exists() and any(source.exists() and source.samefile(path) for source in inputs):
        raise RunError(f"{path} is one of the inputs. Choose another name.")

    directory = path.resolve().parent
    if (path.name == "result.json" and is_run(directory)) or (path.name == "results.csv" and is_sweep(directory)):
        raise RunError(f"{path} belongs to a run. Choose another name.")

    validate_overwrite(path, signature)
