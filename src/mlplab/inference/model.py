"""TrainedModel, the object that `mlplab.load` returns."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule, LightningModule
from torch import Tensor

from mlplab.data.datamodule import TensorDataModule
from mlplab.data.loader import to_float
from mlplab.errors import ConfigError, DataError, RunError
from mlplab.files import expand_path
from mlplab.inference.calibration import fit_module_calibration, resolve_margins
from mlplab.inference.evaluation import Batches, Evaluation, evaluate_batches, evaluate_with_importance
from mlplab.inference.export import describe_graph, export_onnx, get_graph_input_shape
from mlplab.inference.prediction import BATCH_ROWS, Calibration, Columns, Predictor, create_predictor
from mlplab.inference.run_data import CPU, restore_data, setup_datamodule
from mlplab.model.mlp import ResidualBlock, find_linear_layers
from mlplab.readers.chunks import Chunk
from mlplab.runs.checkpoints import Checkpoint, count_parameters
from mlplab.runs.model_paths import PathLike
from mlplab.runs.run import Run
from mlplab.schema import Schema, get_output_signature
from mlplab.serialization import to_serializable

# By input kind. Each module defines `read_inputs` and `read_labeled`, and is imported on demand.
READER_MODULES = {
    "image": "mlplab.readers.images.inputs",
    "table": "mlplab.readers.table.inputs",
    "array": "mlplab.readers.arrays",
}


@dataclass(repr=False)
class TrainedModel:
    """A `source` argument is image files or directories, table files, a DataFrame or an array."""

    module: Any  # a LightningModule in eval mode, on the CPU
    stored_schema: Schema | None  # None if the training batches were not (inputs, targets)
    checkpoint: Path
    run: Run | None = None  # None for a checkpoint outside its run directory
    calibration: Calibration = field(default_factory=Calibration)
    embedded_checkpoint: Checkpoint | None = None  # of an ensemble member, which has no run directory
    evaluation_class: type[Evaluation] = Evaluation  # `mlplab.load` specifies a subclass that draws figures

    @property
    def schema(self) -> Schema:
        if self.stored_schema is None:
            raise RunError(
                f"{type(self.module).__name__} was not trained on (inputs, targets) batches, so mlplab cannot build"
                " its inputs. Call the module directly: mlplab.load(DIR).module."
            )
        return self.stored_schema

    @property
    def views(self) -> list[Schema]:
        """One schema per distinct input preprocessing. Only an ensemble can have several."""
        return [self.schema]

    @property
    def monitor(self) -> str | None:
        return self.run.config["monitor"] if self.run else None

    @property
    def predictor(self) -> Predictor:
        return create_predictor(self.module, self.schema, self.monitor, self.calibration).eval()

    @property
    def title(self) -> str:
        return type(self.module).__name__

    def predict(self, source: Any, top: int = 1, interval: float | None = None) -> pd.DataFrame:
        """Return one row per input: `input`, `prediction`, `confidence`, and the classes ranked 2 to `top`.

        For regression, a coverage level such as `interval=0.9` adds the bounds `low` and `high`.
        """
        batches = self.predictor.predict_chunks(self.read_chunks(source), top, self.get_margins(interval))
        frames = [pd.DataFrame(restore_label_types(columns, self.schema)) for columns in batches]
        frame = pd.concat(frames, ignore_index=True).infer_objects()
        if frame["input"].dtype.kind == "i":  # row indices, which skip a file's repeated headers
            frame.index = pd.Index(frame["input"].to_numpy())
        return copy_index(source, frame)

    def predict_array(self, source: Any) -> np.ndarray:
        """Return the output of the ONNX graph: probabilities, values or reconstructions."""
        predictor = self.predictor
        return torch.cat([predictor.predict_in_batches(chunk.inputs) for chunk in self.read_chunks(source)]).numpy()

    def probabilities(self, source: Any) -> pd.DataFrame:
        """Return one row per input, and one column per class or label."""
        predictor = self.predictor
        if not predictor.task.probability_labels:
            raise RunError("This model predicts numbers, so it has no probabilities. Use predict.")

        labels_by_name = dict(zip(self.schema["classes"], get_typed_labels(self.schema)[0]))
        columns = [labels_by_name.get(name, name) for name in predictor.task.probability_labels]
        frames = [
            pd.DataFrame(predictor.predict_in_batches(chunk.inputs).numpy(), chunk.names, columns)
            for chunk in self.read_chunks(source)
        ]
        return copy_index(source, pd.concat(frames).rename_axis("input"))

    def features(self, source: Any, layer: int = -1) -> np.ndarray:
        """Return the [rows, width] activations of the hidden layer with index `layer`."""
        batches = (batch for chunk in self.read_chunks(source) for batch in chunk.inputs.split(BATCH_ROWS))
        return torch.cat([compute_activations(self.module, to_float(batch), layer) for batch in batches]).numpy()

    def encode(self, source: Any) -> np.ndarray:
        """Return the float32 input of the ONNX graph. Without a backbone, this is also the module's input."""
        return torch.cat([to_float(chunk.raw_inputs) for chunk in self.read_chunks(source)]).numpy()

    def evaluate(self, data: Any = None, importance: bool = False) -> Evaluation:
        """Evaluate on the run's test split, or on `data`: a DataModule, a labeled source or (inputs, targets)."""
        messages: list[str] = []
        if data is None or isinstance(data, LightningDataModule):
            batches = self.load_test_batches(data)
        else:
            batches = self.read_labeled_batches(data, messages)

        if importance:
            evaluation = evaluate_with_importance(self.predictor, batches, self.views, self.monitor)
        else:
            evaluation = evaluate_batches(self.predictor, batches)
        evaluation.messages += messages
        return self.evaluation_class(**vars(evaluation))

    def export(self, path: PathLike) -> Path:
        """Write an ONNX graph that maps encoded inputs to probabilities or target values."""
        path = expand_path(path)
        if path.suffix != ".onnx":
            raise RunError(f"The export path must end in .onnx, got {path.name}.")
        export_onnx(self.predictor, self.views, path)
        return path

    def describe_graph(self) -> str:
        return describe_graph(self.predictor, self.views)

    def get_margins(self, level: float | None) -> Tensor | None:
        """Return each target's interval half-width for coverage `level`, or None if `level` is None."""
        if level is None:
            return None
        if not isinstance(level, float) or not 0 < level < 1:
            raise ConfigError(f"interval must be a coverage level between 0 and 1, such as 0.9, got {level!r}.")
        if self.predictor.task.probability_labels:
            raise ConfigError("interval is only for a regression model. For a classifier, use the confidence column.")

        calibration = self.calibration
        if not calibration and self.run and isinstance(self.module, LightningModule):  # an unfinished or old run
            data = setup_datamodule(restore_data(self.run), "fit")
            calibration = fit_module_calibration(self.module, self.schema, data)
        return resolve_margins(calibration, level)

    def read_source(self, source: Any, labeled: bool = False) -> Iterator[Chunk]:
        reader = import_module(READER_MODULES[self.schema["kind"]])
        return reader.read_labeled(source, self.schema) if labeled else reader.read_inputs(source, self.schema)

    def read_chunks(self, source: Any) -> Iterator[Chunk]:
        """Yield non-empty chunks of `source`, preprocessed as in training."""
        is_path_list = isinstance(source, list | tuple) and all(isinstance(item, str | os.PathLike) for item in source)
        sources = source if is_path_list and self.schema["kind"] != "image" else [source]
        row_count = 0
        for item in sources:
            for chunk in self.read_source(item):
                if len(sources) > 1:
                    chunk.names = [f"{os.fspath(item)}:{row}" for row in chunk.names]
                row_count += len(chunk.names)
                if len(chunk.names):
                    yield chunk
        if not row_count:
            raise DataError("The input is empty, so there is nothing to predict on.")

    def read_labeled_batches(self, source: Any, messages: list[str]) -> Iterator[Sequence[Tensor]]:
        """Yield batches to evaluate, and append the reader's messages to `messages`."""
        if not self.predictor.task.has_targets:
            yield from ([to_float(chunk.inputs)] * 2 for chunk in self.read_chunks(source))
            return
        for chunk in self.read_source(source, labeled=True):
            messages += chunk.messages
            yield to_batch(chunk)

    def load_test_batches(self, data: Any) -> Batches:
        if self.run and (data is None or isinstance(data, TensorDataModule)):
            data = restore_data(self.run, data, self.embedded_checkpoint)
        if data is None:
            raise RunError(f"{self.checkpoint} is outside its run, so its test split is unknown. Specify labeled data.")
        if not isinstance(data, TensorDataModule):
            return (batch[:2] for batch in setup_datamodule(data, "test").test_dataloader())

        actual, expected = (
            to_serializable({**schema, "targets": get_output_signature(schema)})
            for schema in (data.schema, self.schema)
        )
        for key in ("shape", "classes", "targets", "reading"):
            if actual[key] != expected[key]:
                raise DataError(f"The DataModule's schema differs from the model's in {key!r}. Specify labeled files.")
        if not len(data.examples.rows["test"]):
            raise DataError("This data has no test split. Specify labeled data: mlplab evaluate DIR DATA.")
        return data.batches("test", CPU)

    def __repr__(self) -> str:
        lines = [f"{self.title} with {count_parameters(self.module):,} parameters, from {self.checkpoint}"]
        if self.stored_schema:
            task = self.predictor.task
            lines.append(f"  input   {self.schema['kind']} of shape {get_graph_input_shape(self.views)}")
            lines.append(f"  output  {task.extra_repr() or type(task).__name__}")
        return "\n".join(lines)


def to_batch(chunk: Chunk) -> list[Tensor]:
    return [tensor for tensor in (chunk.inputs, chunk.targets, chunk.weights) if tensor is not None]


def copy_index(source: Any, frame: pd.DataFrame) -> pd.DataFrame:
    """If `source` is a DataFrame, return `frame` with its index, so that column assignment aligns."""
    return frame.set_axis(source.index) if isinstance(source, pd.DataFrame) else frame


def get_typed_labels(schema: Schema) -> list[list[Any]]:
    """Return each target's classes in the training column's type: numbers, booleans or strings."""
    targets, labels = schema["targets"], schema["reading"].get("labels")
    labels_by_target = labels if labels and len(targets) > 1 else [labels] * len(targets)
    return [typed_labels or target["classes"] for target, typed_labels in zip(targets, labels_by_target)]


def restore_label_types(columns: Columns, schema: Schema) -> Columns:
    """Return `columns` with each predicted class name replaced by its typed label."""
    columns = dict(columns)
    for target, labels in zip(schema["targets"], get_typed_labels(schema)):
        if labels == target["classes"]:
            continue
        keys = [key for key in columns if key.startswith("prediction")]
        if len(schema["targets"]) > 1:
            keys = [key for key in keys if key == f"prediction_{target['name']}"]

        labels_by_name = dict(zip(target["classes"], labels))
        for key in keys:
            columns[key] = np.array([labels_by_name.get(name, name) for name in columns[key]], object)
    return columns


@torch.no_grad()
def compute_activations(module: LightningModule, inputs: Tensor, layer: int) -> Tensor:
    """Return the output of residual block `layer` or, if there are no blocks, the input of the next linear layer."""
    activations: list[Tensor] = []
    blocks = [child for child in module.modules() if isinstance(child, ResidualBlock)]
    linears = [] if blocks else find_linear_layers(module)
    hooks = [block.register_forward_hook(lambda _, __, output: activations.append(output)) for block in blocks]
    hooks += [linear.register_forward_pre_hook(lambda _, args: activations.append(args[0])) for linear in linears]
    try:
        module(inputs)
    finally:
        for hook in hooks:
            hook.remove()

    hidden = activations if blocks else activations[1:]
    if not hidden:
        raise ConfigError("This model has no hidden layer, so it has no features. Use encode to get its inputs.")
    if not isinstance(layer, Integral) or not -len(hidden) <= layer < len(hidden):
        widths = [tensor.shape[-1] for tensor in hidden]
        raise ConfigError(f"layer must index the hidden layers {widths}, from 0 to {len(hidden) - 1}, got {layer!r}.")
    return hidden[layer]
