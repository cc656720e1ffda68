"""Convert a module's outputs to predictions, predictions to named columns, and columns to CSV."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import IO, Any, TypedDict

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, nn

from mlplab.data.loader import to_float
from mlplab.errors import ConfigError, RunError
from mlplab.files import escape_csv_formula
from mlplab.inference.links import build_confidence_columns, get_link
from mlplab.model.module import MLPModule
from mlplab.model.task import Task
from mlplab.model.tasks import TASKS, create_task
from mlplab.onednn import use_cpu_threads
from mlplab.readers.chunks import Chunk
from mlplab.runs.checkpoints import count_parameters
from mlplab.schema import Schema

BATCH_ROWS = 1024  # small enough for the activations to stay in the CPU cache
SMALL_MODEL_PARAMETERS = 2**18  # below this, parsing a table takes as long as predicting

type Columns = dict[str, np.ndarray]


class Calibration(TypedDict, total=False):
    """The result of calibration.py, as stored in checkpoints."""

    factors: Tensor  # inverse temperatures
    shift: Tensor  # the logit offset from class weights: it selects the class, but is removed from probabilities
    errors: Tensor  # [rows, targets] absolute validation errors on the task's interval scale; NaN if missing
    margins: dict[float, Tensor]  # interval half-widths by level; replaces `errors` in a checkpoint
    by_time: bool  # whether the data was split by time


class Predictor(nn.Module):
    """Maps inputs to calibrated predictions: probabilities, or values in the targets' units.

    `task` defines the metrics and columns. `output_task` converts raw outputs to predictions; it is a different
    object only if `module` is not an MLPModule. `loss` takes raw outputs, and is None if it cannot be computed.
    """

    def __init__(
        self, module: Any, schema: Schema, task: Task, output_task: Task, loss: Any, calibration: Calibration
    ) -> None:
        super().__init__()
        self.module: Any = module
        self.task, self.output_task, self.loss = task, output_task, loss
        self.input_kind, self.calibration = schema["kind"], calibration
        self.link: Any = get_link(task)
        # If a task overrides `predict`, its outputs need not be logits.
        self.has_logits = bool(self.link) and type(output_task).predict is TASKS[schema["task"]].predict

    def forward(self, inputs: Tensor) -> Tensor:
        return self.predict_calibrated(self.compute_outputs(inputs))

    def compute_outputs(self, inputs: Tensor) -> Tensor:
        if isinstance(self.module, MLPModule):
            return self.module.outputs_to_score(inputs)

        outputs = self.module(inputs)
        expected_width = self.output_task.outputs
        width = outputs[0].numel() if isinstance(outputs, Tensor) else None
        if width == expected_width:
            return outputs.reshape(-1, expected_width)
        if width == len(self.output_task.classes) == 2:  # a two-way softmax is the sigmoid of the logit difference
            return outputs[:, 1:] - outputs[:, :1]
        name = type(self.module).__name__
        raise RunError(f"{name}.forward must return a tensor of shape [batch, {expected_width}] to make predictions.")

    def predict_uncalibrated(self, outputs: Tensor) -> Tensor:
        """Return the predictions that metrics are computed from, as in training."""
        return self.output_task.predict(outputs)

    def apply_temperature(self, outputs: Tensor) -> Tensor:
        factors = self.calibration.get("factors")
        return outputs if factors is None else self.link.scale_logits(outputs, factors)

    def predict_calibrated(self, outputs: Tensor) -> Tensor:
        outputs, shift = self.apply_temperature(outputs), self.calibration.get("shift")
        return self.predict_uncalibrated(outputs if shift is None else outputs - shift)

    @torch.no_grad()
    def map_batches[Result](self, function: Callable[[Tensor], Result], inputs: Tensor) -> list[Result]:
        if len(inputs) <= BATCH_ROWS:
            return [function(to_float(inputs))]

        thread_count = torch.get_num_threads()
        if self.input_kind == "table" and count_parameters(self) < SMALL_MODEL_PARAMETERS:
            thread_count = max(1, thread_count - 1)  # leave one core to the reader thread
        with use_cpu_threads(thread_count):
            return [function(to_float(batch)) for batch in inputs.split(BATCH_ROWS)]

    def predict_in_batches(self, inputs: Tensor) -> Tensor:
        return torch.cat(self.map_batches(self, inputs))

    def predict_chunks(self, chunks: Iterable[Chunk], top: int = 1, margins: Tensor | None = None) -> Iterator[Columns]:
        """Yield an `input` column and the result of `predict_columns` for each batch."""
        if top < 1:
            raise ConfigError(f"top, the number of classes to list, must be 1 or more, got {top}.")
        if top > 1 and not self.task.classes:
            raise ConfigError(f"top={top} requires a binary or multiclass model. Omit it.")

        for chunk in chunks:
            batches = self.map_batches(lambda inputs: self.predict_columns(inputs, top, margins), chunk.inputs)
            for start, columns in zip(range(0, len(chunk.names), BATCH_ROWS), batches):
                yield {"input": np.asarray(chunk.names[start : start + BATCH_ROWS]), **columns}

    @torch.no_grad()
    def predict_columns(self, inputs: Tensor, top: int = 1, margins: Tensor | None = None) -> Columns:
        """Return the task's columns, the classes ranked 2 to `top`, and interval bounds if `margins` is specified."""
        outputs = self.compute_outputs(inputs)
        predictions = probabilities = self.predict_uncalibrated(self.apply_temperature(outputs))
        columns = self.task.columns(predictions, inputs)
        if "shift" in self.calibration:
            probabilities = self.predict_calibrated(outputs)
            columns |= build_confidence_columns(self.task, predictions, probabilities)
        if top > 1:
            columns |= build_rank_columns(self.task.classes, predictions, probabilities, top)
        if margins is not None:
            columns |= build_interval_columns(self.task, predictions, margins)
        return columns


def create_predictor(
    module: LightningModule, schema: Schema, monitor: str | None = None, calibration: Calibration | None = None
) -> Predictor:
    """Wrap `module`. If it is not an MLPModule, its outputs are interpreted as logits or unscaled target values."""
    if isinstance(module, MLPModule):
        return Predictor(module, schema, module.task, module.task, module.loss, calibration or {})

    targets: Any = [target | {"mean": 0.0, "std": 1.0} for target in schema["targets"]]
    output_task = create_task({**schema, "targets": targets, "input_mean": [0.0], "input_std": [1.0], "reading": {}})
    task = create_task(schema, monitor=monitor)
    return Predictor(module, schema, task, output_task, output_task.loss, calibration or {})


def join_views(views: Sequence[Tensor]) -> Tensor:
    """Flatten and concatenate the differently preprocessed versions of a batch that an ensemble's members take."""
    return views[0] if len(views) == 1 else torch.cat([to_float(view).flatten(1) for view in views], 1)


def get_joined_shape(shapes: Sequence[Sequence[int]]) -> list[int]:
    return list(shapes[0]) if len(shapes) == 1 else [sum(map(math.prod, shapes))]


def split_views(inputs: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Invert `join_views`."""
    if len(shapes) == 1:
        return [inputs]
    views = inputs.split([math.prod(shape) for shape in shapes], 1)
    return [view.reshape(-1, *shape) for view, shape in zip(views, shapes)]


def build_rank_columns(classes: Sequence[str], predictions: Tensor, probabilities: Tensor, top: int) -> Columns:
    columns: Columns = {}
    names, remaining = np.array(classes, object), predictions.clone()
    for rank in range(2, min(top, len(classes)) + 1):
        remaining.scatter_(1, remaining.argmax(1, keepdim=True), -1)
        indices = remaining.argmax(1)
        columns[f"prediction_{rank}"] = names[indices.numpy()]
        columns[f"confidence_{rank}"] = probabilities.gather(1, indices[:, None])[:, 0].numpy()
    return columns


def build_interval_columns(task: Task, predictions: Tensor, margins: Tensor) -> Columns:
    centers = task.to_interval_scale(predictions)
    lows, highs = task.from_interval_scale(centers - margins), task.from_interval_scale(centers + margins)

    # If none of n training targets was negative, clamping at 0 reduces coverage by at most 1 / (n + 1).
    floors = predictions.new_tensor([target.get("floor", -math.inf) for target in task.targets])
    lows = lows.maximum(predictions.minimum(floors))

    columns: Columns = {}
    suffixes = [f"_{target['name']}" for target in task.targets] if predictions.ndim > 1 else [""]
    for suffix, low, high in zip(suffixes, lows.reshape(len(lows), -1).T, highs.reshape(len(highs), -1).T):
        columns |= {f"low{suffix}": low.numpy(), f"high{suffix}": high.numpy()}
    return columns


def write_predictions_csv(file: IO[str], batches: Iterable[Mapping[str, np.ndarray]]) -> int:
    """Stream `batches` of columns to `file`, and return the row count.

    Arrow formats and joins the cells without the GIL, which the reader thread needs. Its CSV writer is not used
    because it quotes all text.
    """
    import pyarrow.compute as pc  # not at module level: training imports this module

    row_count = 0
    for columns in batches:
        if not row_count:
            file.write(",".join(map(format_text_cell, columns)) + "\n")
        lines = pc.binary_join_element_wise(*map(encode_csv_column, columns, columns.values()), b",")
        file.write(b"\n".join(lines.to_pylist()).decode(errors="surrogatepass") + "\n")
        row_count += len(lines)
    return row_count


def encode_csv_column(name: str, column: np.ndarray) -> Any:
    """Return the cells as a binary Arrow array, because a file name need not be valid Unicode."""
    import pyarrow as pa

    if column.dtype.kind in "OU":
        encode_cell = cache(lambda value: format_text_cell(value).encode(errors="surrogatepass"))
        return pa.array(list(map(encode_cell, column.tolist())), pa.binary())

    cells: Any
    if not name.startswith("confidence"):
        cells = column if column.dtype.kind == "i" and column.ndim == 1 else list(map(str, column.tolist()))
    elif np.isnan(column).all():
        cells = [""] * len(column)
    elif (np.abs(column) <= 1).all():
        cells = pa.array(column.astype(float)).cast(pa.decimal128(7, 6))  # a faster equivalent of the next branch
    else:
        cells = [f"{value:.6f}" for value in column.tolist()]
    return pa.array(cells).cast(pa.string()).cast(pa.binary())


def format_text_cell(value: object) -> str:
    text = escape_csv_formula(str(value))
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\r\n]', text) else text
