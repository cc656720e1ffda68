"""Select and save the figures of a finished run, of `mlplab predict --picture` and of `mlplab evaluate`."""

import copy
import io
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from mlplab.data.datamodule import TensorDataModule
from mlplab.data.loader import to_float
from mlplab.errors import RunError
from mlplab.files import escape_csv_formula, expand_path, write_atomically, write_output
from mlplab.inference.evaluation import Evaluation
from mlplab.inference.prediction import Predictor, create_predictor
from mlplab.inference.run_data import load_split, subsample_evenly
from mlplab.model.encoders import map_weight_to_inputs
from mlplab.model.mlp import ResidualBlock, find_linear_layers
from mlplab.model.module import MLPModule
from mlplab.plot_style import truncate_label, use_plot_style
from mlplab.readers.chunks import Chunk
from mlplab.reports import run_plots
from mlplab.reports.run_plots import DiagramLayer
from mlplab.runs.checkpoints import count_parameters
from mlplab.runs.model_paths import PathLike
from mlplab.runs.tensorboard import EventWriter
from mlplab.schema import Schema, get_input_shape

MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 10_000, 2**24
MAX_DIAGRAM_LAYERS = 12
MAX_PICTURE_IMAGES = 40

# Only files that contain their signature are overwritten.
PICTURE_SIGNATURE = "mlplab predict"
EVALUATION_SIGNATURE = "mlplab evaluate"
IMPORTANCE_SIGNATURE = "column,importance,std\n"


def save_run_figures(run_directory: Path, module: LightningModule, data: LightningDataModule) -> None:
    """Write each applicable figure to figures/ and to TensorBoard. `module` must be on the CPU, in eval mode."""
    events = EventWriter(run_directory, name="figures")
    with use_plot_style(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        for name, figure in generate_figures(module, data):
            png = encode_png(figure)
            with write_atomically(run_directory / "figures" / f"{name}.png") as temporary:
                temporary.write_bytes(png)
            events.add_image(f"figures/{name}", png, *figure.canvas.get_width_height())


def generate_figures(module: LightningModule, data: Any) -> Iterator[tuple[str, Figure]]:
    """Yield (name, figure) for the network's figures, and then for those of `Task.figures`."""
    schema: Schema | None = getattr(module, "schema", None) or getattr(data, "schema", None)
    if not schema:
        return
    sample = ValidationSample(create_predictor(module, schema), schema, data)
    try:
        sample.predictor(sample.inputs[:2])
    except (NotImplementedError, RunError):  # a custom module whose forward is missing or returns no predictions
        return

    first_linear, layers = trace_layers(module, sample.inputs[:2])
    if first_linear:
        yield "network", plot_module(module, first_linear.in_features, layers, schema)
        weight = map_weight_to_inputs(first_linear.weight, module)
        if sample.inputs.ndim == 4 and weight.shape[1] == sample.inputs[0].numel():
            yield "weights", run_plots.plot_weights(weight, schema, is_output_layer=len(layers) == 1)
    if sample.has_images and isinstance(data, TensorDataModule) and data.augment is not None:
        yield "augmented", plot_augmentations(data, data.augment)
    if sample.predictions.isfinite().all():
        yield from ((name, figure) for name, figure in sample.predictor.task.figures(sample) if figure)


def trace_layers(network: nn.Module, inputs: Tensor) -> tuple[nn.Linear | None, list[DiagramLayer]]:
    """Run `network`. Return the first linear layer that executes, and a DiagramLayer for each, in execution order."""
    linears: list[nn.Linear] = []
    layers: list[DiagramLayer] = []

    def record_call(module: nn.Module, *_: object) -> None:
        if isinstance(module, nn.Linear):
            linears.append(module)
            layers.append(DiagramLayer(module.out_features, []))
        elif isinstance(module, ResidualBlock):
            layers[-1].skip_length = len(find_linear_layers(module))
            layers[-1].labels.append("+ skip")
        elif layers and not isinstance(module, nn.Identity):
            probability = f" {module.p:g}" if isinstance(module, nn.Dropout) else ""
            layers[-1].labels.append(type(module).__name__.removesuffix("1d") + probability)

    traced = [child for child in network.modules() if isinstance(child, ResidualBlock) or not list(child.children())]
    hooks = [child.register_forward_hook(record_call) for child in traced]
    try:
        network(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return next(iter(linears), None), layers


def plot_module(module: nn.Module, input_width: int, layers: list[DiagramLayer], schema: Schema) -> Figure:
    input_labels = ["input"]
    if input_width != math.prod(schema["shape"]):
        input_labels.append(f"encoded from {math.prod(schema['shape']):,}")
    elif len(schema["shape"]) > 1:
        input_labels.append("×".join(map(str, schema["shape"])))
    if "backbone" in schema["reading"]:
        input_labels.append("frozen features")

    layers = [DiagramLayer(input_width, input_labels), *layers]
    for layer in layers:
        del layer.labels[3:]
    if isinstance(module, MLPModule):
        layers[-1].labels.append(module.task.output_activation)

    if len(layers) > MAX_DIAGRAM_LAYERS:
        head, tail = (8, 4) if any(layer.skip_length for layer in layers) else (9, 2)  # splits no residual block
        layers[head:-tail] = [DiagramLayer(0, [f"{len(layers) - head - tail} more", "layers"])]
    title = f"{truncate_label(type(module).__name__, 30)}, {count_parameters(module):,} parameters"
    return run_plots.plot_network(title, layers)


def plot_augmentations(data: TensorDataModule, augment: nn.Module) -> Figure:
    pixels = data.examples.inputs if data.examples.images is None else data.examples.images
    rows = torch.as_tensor(data.examples.rows["train"])
    originals = to_float(pixels[rows[subsample_evenly(len(rows), 6)]])

    torch.default_generator.manual_seed(0)
    augment = copy.deepcopy(augment).cpu().train()
    images = torch.stack([originals, *(augment(originals.clone()) for _ in range(9))], 1).flatten(0, 1)
    if originals.min() >= 0 and originals.max() <= 1:
        images = images.clamp(0, 1)
    return run_plots.plot_image_grid("Training images (left column) and random augmentations", images, 10, size=84)


class ValidationSample:
    """The argument of `Task.figures`: validation `inputs`, `targets` and `predictions`, and standard plots of them.

    A `plot_*` method returns None if its plot does not apply.
    """

    def __init__(self, predictor: Predictor, schema: Schema, data: Any) -> None:
        self.predictor, self.schema = predictor, schema
        max_rows = min(MAX_SAMPLE_ROWS, max(2, MAX_SAMPLE_VALUES // math.prod(schema["shape"])))
        split = load_split(data, "val", max_rows)
        self.rows, self.inputs, self.targets = split.rows, to_float(split.inputs), split.targets

        self.names = data.examples.names if isinstance(data, TensorDataModule) else ()
        self.backbone_inputs = data.examples.images if isinstance(data, TensorDataModule) else None
        self.has_images = self.inputs.ndim == 4 or self.backbone_inputs is not None

    @cached_property
    def predictions(self) -> Tensor:
        return self.predictor.predict_in_batches(self.inputs)

    @property
    def labels(self) -> Tensor:
        return self.targets.flatten().long()

    def axes(self, title: str) -> tuple[Figure, Axes]:
        """Return an empty figure and its Axes, for a custom plot."""
        return run_plots.create_axes(title, 4.4, 4.4, left=1, bottom=0.6, right=0.4)

    def plot_decision_boundary(self) -> Figure | None:
        layout = self.schema["reading"].get("layout")
        if self.inputs.shape[1:] != (2,) or (layout and layout["numbers"] + layout["flags"] != 2):
            return None
        return run_plots.plot_decision_boundary(self.predictor, self.inputs, self.labels, self.schema)

    def plot_confusion(self) -> Figure:
        return run_plots.plot_confusion(self.predictions.argmax(1), self.labels, self.schema["classes"])

    def plot_mistakes(self) -> Figure | None:
        all_confidences, predicted_labels = self.predictions.max(1)
        errors = (predicted_labels != self.labels).nonzero()[:, 0]
        if not len(errors):
            return None
        shown = errors[all_confidences[errors].argsort(descending=True, stable=True)][: 24 if self.has_images else 12]

        title = f"Most confident errors ({len(errors):,} in {len(self.labels):,} validation examples)"
        confidences = all_confidences[shown].tolist()
        names = [str(self.names[row] if len(self.names) else row) for row in self.rows[shown].tolist()]
        predicted = [self.schema["classes"][label] for label in predicted_labels[shown]]
        actual = [self.schema["classes"][label] for label in self.labels[shown]]
        if not self.has_images:
            rows = zip(names, map(truncate_label, actual), map(truncate_label, predicted))
            labels = ["row {}: actual {}, predicted {}".format(*row) for row in rows]
            return run_plots.plot_error_confidences(title, labels, confidences)

        captions = [[f"actual {name}" for name in actual]]
        if len(self.names):
            captions.append(names)
        images = self.inputs[shown] if self.backbone_inputs is None else self.backbone_inputs[self.rows[shown]]
        return run_plots.plot_image_predictions(title, to_float(images), predicted, confidences, captions)

    def plot_predicted_vs_actual(self, names: list[str]) -> Figure | None:
        if self.predictions.numel() != self.targets.numel():
            return None
        shape = len(self.targets), -1
        return run_plots.plot_predicted_vs_actual(self.predictions.reshape(shape), self.targets.reshape(shape), names)

    def plot_label_confusions(self, is_positive: Tensor, names: list[str], class_pairs: list[list[str]]) -> Figure:
        return run_plots.plot_label_confusions(self.predictions > 0.5, is_positive, names, class_pairs)

    def plot_reconstructions(self) -> Figure:
        are_images = self.inputs.ndim == 4
        shown = subsample_evenly(len(self.inputs), 20 if are_images else 6)
        inputs, reconstructions = self.inputs[shown], self.predictions[shown]
        if not are_images:
            return run_plots.plot_reconstructed_rows(inputs, reconstructions)

        images = torch.stack([inputs, reconstructions.clamp(*inputs.aminmax())], 1).flatten(0, 1)
        captions = [["input", "reconstruction"] * len(inputs)]
        return run_plots.plot_image_grid("Validation inputs and their reconstructions", images, captions=captions)


def plot_first_predictions(
    chunks: Iterator[Chunk], predictor: Predictor, schema: Schema, path: Path
) -> Iterator[Chunk]:
    """Yield `chunks` unchanged, then save the first preprocessed images and their predictions to `path`."""
    names: list[str] = []
    images: list[Tensor] = []
    inputs: list[Tensor] = []
    shape = get_input_shape(schema)
    for chunk in chunks:
        count = MAX_PICTURE_IMAGES - len(names)
        first_view = chunk.raw_inputs[:count].flatten(1)[:, : math.prod(shape)]  # an ensemble may have several views
        images += [to_float(image).view(shape) for image in first_view]
        inputs += [to_float(row) for row in chunk.inputs[:count]]
        names += [Path(str(name)).name for name in chunk.names[:count]]
        yield chunk

    columns = predictor.predict_columns(torch.stack(inputs))
    key, values = next(iter(columns.items()))
    predictions = [value if isinstance(value, str) else f"{value:.5g}" for value in values.tolist()]
    confidence_column = columns.get(key.replace("prediction", "confidence")) if key.startswith("prediction") else None
    confidences = [math.nan] * len(names) if confidence_column is None else confidence_column.tolist()
    with use_plot_style():
        title = f"The {key} of each image"
        figure = run_plots.plot_image_predictions(title, torch.stack(images), predictions, confidences, [names])
    save_png(figure, path, PICTURE_SIGNATURE)


class EvaluationWithFigures(Evaluation):
    """The result of `mlplab.load(...).evaluate()`."""

    def figures(self) -> dict[str, Figure]:
        return plot_evaluation(self)

    def save(self, folder: PathLike) -> list[Path]:
        return save_evaluation(self, folder)


def plot_evaluation(evaluation: Evaluation) -> dict[str, Figure]:
    figures = {}
    if evaluation.reliability is not None:
        figures["reliability"] = run_plots.plot_reliability(evaluation.reliability)
    if evaluation.importance is not None:
        figures["importance"] = run_plots.plot_importance(evaluation.importance)
    return figures


def save_evaluation(evaluation: Evaluation, directory: PathLike) -> list[Path]:
    """Write the figures as PNG files and any importance table as CSV. Return the paths."""
    paths = []
    for name, figure in plot_evaluation(evaluation).items():
        paths.append(expand_path(directory) / f"{name}.png")
        save_png(figure, paths[-1], EVALUATION_SIGNATURE)

    if evaluation.importance is not None:
        paths.append(expand_path(directory) / "importance.csv")
        with write_output(paths[-1], IMPORTANCE_SIGNATURE) as temporary:
            evaluation.importance.rename(index=escape_csv_formula).to_csv(temporary, lineterminator="\n")
    return paths


def save_png(figure: Figure, path: Path, signature: str) -> None:
    with use_plot_style(), write_output(path, signature) as temporary:
        temporary.write_bytes(encode_png(figure, metadata={"Software": signature}))


def encode_png(figure: Figure, metadata: dict[str, str] | None = None) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi="figure", metadata=metadata, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()
