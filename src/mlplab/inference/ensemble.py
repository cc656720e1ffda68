"""A weighted average of trained models, and its checkpoint, which is independent of the sweep's directory.

Members may preprocess an input differently, as folds do when they scale a table. Each distinct preprocessing is a
*view*, and the ensemble's input is the concatenation of all views.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from mlplab.data.loader import BatchLoader
from mlplab.errors import DataError, RunError
from mlplab.files import write_atomically
from mlplab.inference.calibration import remove_row_data, save_errors, summarize_errors
from mlplab.inference.evaluation import Batches, Evaluation
from mlplab.inference.model import TrainedModel, to_batch
from mlplab.inference.prediction import BATCH_ROWS, Calibration, Predictor, join_views, split_views
from mlplab.inference.run_data import intersect_rows
from mlplab.model.tasks import create_task
from mlplab.readers.chunks import Chunk
from mlplab.runs.checkpoints import read_checkpoint, write_checkpoint
from mlplab.runs.model_paths import ENSEMBLE_SUMMARY
from mlplab.runs.run import FORMAT_VERSION, Run, to_json
from mlplab.runs.split_record import SplitRecord
from mlplab.runs.upgrade import upgrade_checkpoint, upgrade_config
from mlplab.schema import Schema

MAX_CHUNK_VALUES = 2**23
TRAINING_STATE_KEYS = ("optimizer_states", "lr_schedulers", "loops", "callbacks", "training_state_dict", "pruning")


def predict_member(member: Predictor, inputs: Tensor) -> Tensor:
    """Return the values to average: predictions, or raw outputs if the task has no metric other than its loss."""
    return member(inputs) if member.task.metric_names else member.compute_outputs(inputs)


def register_view(views: list[Schema], schema: Schema) -> int:
    """Return the index of the view with the same preprocessing as `schema`, appending `schema` if there is none."""
    for index, view in enumerate(views):
        if (view["kind"], view["shape"], view["reading"]) == (schema["kind"], schema["shape"], schema["reading"]):
            return index
    views.append(schema)
    return len(views) - 1


class WeightedAverage(nn.Module):
    """Maps joined views to the weighted mean of `predict_member`."""

    def __init__(self, members: Sequence[TrainedModel], weights: Sequence[float]) -> None:
        super().__init__()
        views: list[Schema] = []
        self.view_indices = [register_view(views, member.schema) for member in members]
        self.view_shapes = [view["shape"] for view in views]
        self.members: Any = nn.ModuleList(member.predictor for member in members)
        self.weights = list(weights)

    def forward(self, inputs: Tensor) -> Tensor:
        views = split_views(inputs, self.view_shapes)
        first, *others = map(predict_member, self.members, [views[index] for index in self.view_indices])
        # Average offsets from the first member: export rounds the weights, and a target's mean may far exceed its std.
        return sum(((other - first) * weight for other, weight in zip(others, self.weights[1:])), first)


class EnsemblePredictor(Predictor):
    """For classification, the outputs are logits with the temperature applied. Otherwise they are the average."""

    def __init__(self, average: WeightedAverage, schema: Schema, calibration: Calibration) -> None:
        first = average.members[0]
        loss: Any
        if first.link:
            output_task = create_task(schema)
            loss = output_task.loss
        else:
            output_task = first.output_task
            loss = None if first.task.metric_names else first.loss  # a loss cannot be computed from predictions
        super().__init__(average, schema, first.task, output_task, loss, calibration)

    def compute_outputs(self, inputs: Tensor) -> Tensor:
        return self.convert_to_outputs(self.module(inputs))

    def convert_to_outputs(self, average: Tensor) -> Tensor:
        if not self.link:
            return average
        logits = self.link.scale_logits(self.link.to_logits(average), self.calibration["factors"])
        return logits + self.calibration.get("shift", 0)

    def predict_uncalibrated(self, outputs: Tensor) -> Tensor:
        return outputs if self.loss is None else self.output_task.predict(outputs)

    def apply_temperature(self, outputs: Tensor) -> Tensor:
        return outputs


@dataclass(repr=False)
class EnsembleModel(TrainedModel):
    """The weighted average of `members`. Its `schema` and `run` are those of the first member."""

    members: list[TrainedModel] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)

    @classmethod
    def from_members(
        cls, members: list[TrainedModel], weights: list[float], calibration: Calibration, path: Path
    ) -> "EnsembleModel":
        first, module = members[0], WeightedAverage(members, weights).eval()
        return cls(module, first.schema, path, first.run, calibration, None, first.evaluation_class, members, weights)

    @property
    def view_members(self) -> list[TrainedModel]:
        """The first member of each view."""
        indices = self.module.view_indices
        return [self.members[indices.index(view)] for view in dict.fromkeys(indices)]

    @property
    def views(self) -> list[Schema]:
        return [member.schema for member in self.view_members]

    @property
    def predictor(self) -> EnsemblePredictor:
        return EnsemblePredictor(self.module, self.schema, self.calibration).eval()

    @property
    def title(self) -> str:
        return f"Ensemble of {len(self.members)}"

    def evaluate(self, data: Any = None, importance: bool = False) -> Evaluation:
        evaluation = super().evaluate(data, importance)
        if self.predictor.has_logits:
            evaluation.messages.append("Unlike a single run's loss, an ensemble's loss uses calibrated probabilities.")
        return evaluation

    def features(self, source: Any, layer: int = -1) -> np.ndarray:
        raise RunError("An ensemble has no shared hidden layers. Use a member: model.members[0].features(...).")

    def read_source(self, source: Any, labeled: bool = False) -> Iterator[Chunk]:
        if len(self.views) > 1 and isinstance(source, Iterator):
            source = list(source)
        return join_chunks([member.read_source(source, labeled) for member in self.view_members])

    def load_test_batches(self, data: Any) -> Batches:
        loaders: list[Any] = [member.load_test_batches(data) for member in self.view_members]
        if len(loaders) > 1 and all(isinstance(loader, BatchLoader) for loader in loaders):
            rows = intersect_rows([loader.rows for loader in loaders])  # excludes rows that any member trained on
            loaders = [map(loader.gather, rows.split(BATCH_ROWS)) for loader in loaders]
        return map(to_batch, join_chunks([to_chunks(loader) for loader in loaders]))


def to_chunks(batches: Any) -> Iterator[Chunk]:
    start = 0
    for batch in batches:
        end = start + len(batch[0])
        yield Chunk(range(start, end), *batch)
        start = end


def join_chunks(streams: Sequence[Iterable[Chunk]]) -> Iterator[Chunk]:
    """Join the views of one source row by row. Chunk lengths may differ between `streams`."""
    if len(streams) == 1:
        yield from streams[0]
        return

    iterators = [(chunk for chunk in stream if len(chunk.names)) for stream in streams]
    chunks: list[Any] = [next(iterator, None) for iterator in iterators]
    while all(chunks):
        row_width = sum(chunk.inputs[0].numel() + chunk.raw_inputs[0].numel() for chunk in chunks)
        row_count = min(max(1, MAX_CHUNK_VALUES // row_width), *(len(chunk.names) for chunk in chunks))
        heads = [slice_chunk(chunk, slice(row_count)) for chunk in chunks]
        if not all(have_same_rows(head, heads[0]) for head in heads):
            break

        joined = replace(heads[0], inputs=join_views([head.inputs for head in heads]), messages=chunks[0].messages)
        if any(head.images is not None for head in heads):
            joined.images = join_views([head.raw_inputs for head in heads])
        yield joined

        tails = [slice_chunk(chunk, slice(row_count, None)) for chunk in chunks]
        chunks = [tail if len(tail.names) else next(iterator, None) for tail, iterator in zip(tails, iterators)]
    if any(chunks):
        raise DataError("The ensemble's members read different rows from this input. Use a single member.")


def slice_chunk(chunk: Chunk, rows: slice) -> Chunk:
    fields = {name: value for name, value in vars(chunk).items() if name != "messages" and value is not None}
    return Chunk(**{name: value[rows] for name, value in fields.items()})


def have_same_rows(first: Chunk, second: Chunk) -> bool:
    if list(first.names) != list(second.names):
        return False
    return first.targets is None or second.targets is None or first.targets.allclose(second.targets, equal_nan=True)


class MemberRun(Run):
    """A Run that is read from an ensemble checkpoint, because the trial's directory may no longer exist."""

    def __init__(self, ensemble_directory: Path, stored: dict[str, Any]) -> None:
        super().__init__(ensemble_directory)
        self.config = upgrade_config(stored["config"])
        self.result, self.overrides = stored["result"], stored["overrides"]
        self.embedded_checkpoint = upgrade_checkpoint(stored["checkpoint"])
        self.initial_format = FORMAT_VERSION  # the ensemble stores each split in the current format

    @property
    def rows_file(self) -> Path:
        return get_rows_file(self.dir, self)


def get_rows_file(ensemble_directory: Path, run: Run) -> Path:
    """Return the path of a member's split record. Members with the same data fingerprint use the same file."""
    return ensemble_directory / "rows" / f"{run.result.get('data')}.npz"


def write_ensemble(model: EnsembleModel, records: list[SplitRecord | None], summary: dict[str, Any]) -> None:
    """Write the checkpoint, the summary and each member's split record. Other files in the directory are kept."""
    runs: list[Any] = [member.run for member in model.members]
    directory = model.checkpoint.parent
    for path, record in {get_rows_file(directory, run): record for run, record in zip(runs, records)}.items():
        if record:
            record.save(path)
    save_errors(model.calibration, directory)

    calibration = summarize_errors(model.calibration)
    stored = {"members": [*map(serialize_member, runs)], "weights": model.weights, "calibration": calibration}
    members = [{"trial": run.dir.name, "weight": weight} for run, weight in zip(runs, model.weights)]
    with write_atomically(directory / ENSEMBLE_SUMMARY) as temporary:
        temporary.write_text(to_json({"format": FORMAT_VERSION, **summary, "members": members}), encoding="utf-8")
        write_checkpoint({"state_dict": {}, "mlplab": {"format": FORMAT_VERSION}, "ensemble": stored}, model.checkpoint)


def serialize_member(run: Run) -> dict[str, Any]:
    checkpoint = remove_row_data(read_checkpoint(run.checkpoint()))
    checkpoint = {key: value for key, value in checkpoint.items() if key not in TRAINING_STATE_KEYS}
    checkpoint["mlplab"]["history"] = []
    result = {key: value for key, value in run.result.items() if key != "history"}
    return {"config": run.config, "overrides": run.overrides, "result": result, "checkpoint": checkpoint}
