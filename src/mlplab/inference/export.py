"""Export a model as a single ONNX file."""

import copy
import json
import logging
import math
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from mlplab.errors import RunError
from mlplab.files import validate_overwrite, write_output
from mlplab.inference.prediction import Predictor, get_joined_shape, join_views, split_views
from mlplab.model.task import Task
from mlplab.model.tasks.regression import SkewedRegression
from mlplab.schema import Schema, get_input_shape

ONNX_SIGNATURE = "Takes input, float32 [batch, "  # starts every graph's doc string, and identifies our files
INPUT_DESCRIPTIONS = {
    "image": "pixels in [0, 1], channels first",
    "array": "unscaled values, as in the training data",
    "table": "encoded columns, from mlplab.load(DIR).encode(table)",
    "views": "the members' concatenated encodings, from mlplab.load(DIR).encode(inputs)",
}


def export_onnx(predictor: Predictor, views: Sequence[Schema], path: Path) -> None:
    if missing := [package for package in ("onnx", "onnxscript") if not find_spec(package)]:
        raise RunError(f"Export requires the onnx extra. Run: pip install {' '.join(missing)}")
    validate_overwrite(path, ONNX_SIGNATURE)

    graph: nn.Module = copy_for_export(predictor)
    if any("backbone" in view["reading"] for view in views):
        graph = nn.Sequential(Backbones(views), graph).eval()

    # The exporter warns about its own internals, and about operators that the model does not use.
    disabled_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                (torch.zeros(2, *get_graph_input_shape(views)),),
                input_names=["input"],
                output_names=[get_output_name(predictor)],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise RunError(f"torch cannot export {type(predictor.module).__name__} to ONNX: {cause}") from error
    finally:
        logging.disable(disabled_level)

    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    program.model.doc_string = describe_graph(predictor, views)
    program.model.metadata_props.update(build_metadata(predictor, views[0]))
    with write_output(path, ONNX_SIGNATURE) as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())


def copy_for_export(predictor: Predictor) -> Predictor:
    predictor = copy.deepcopy(predictor)
    for task in predictor.modules():
        for name in ("mean", "std"):  # the exporter would round a Python float to float32
            if isinstance(task, Task) and isinstance(vars(task).get(name), float):
                setattr(task, name, torch.tensor(vars(task)[name], dtype=torch.float64))
        if isinstance(task, SkewedRegression):  # the exact limit would reveal the largest training target
            task.max_log_ratio = math.ceil(task.max_log_ratio)
    return predictor


class Backbones(nn.Module):
    """Applies each view's pretrained backbone, if it has one, to that view's pixels."""

    def __init__(self, views: Sequence[Schema]) -> None:
        from mlplab.readers.images.backbone import load_saved_backbone

        super().__init__()
        records = [view["reading"].get("backbone") for view in views]
        self.shapes = [get_input_shape(view) for view in views]
        self.networks = nn.ModuleList(load_saved_backbone(record) if record else nn.Identity() for record in records)

    def forward(self, inputs: Tensor) -> Tensor:
        return join_views([network(view) for network, view in zip(self.networks, split_views(inputs, self.shapes))])


def get_graph_input_shape(views: Sequence[Schema]) -> list[int]:
    return get_joined_shape([get_input_shape(view) for view in views])


def get_output_name(predictor: Predictor) -> str:
    return "probabilities" if predictor.task.probability_labels else "prediction"


def describe_graph(predictor: Predictor, views: Sequence[Schema]) -> str:
    input_shape = ", ".join(map(str, get_graph_input_shape(views)))
    input_description = INPUT_DESCRIPTIONS[views[0]["kind"] if len(views) == 1 else "views"]

    output = predictor.predict_in_batches(torch.zeros(2, *get_joined_shape([view["shape"] for view in views])))
    output_shape = ", ".join(["batch", *map(str, output.shape[1:])])
    dtype = str(output.dtype).removeprefix("torch.")
    output_description = predictor.task.extra_repr() or type(predictor.task).__name__

    lines = [
        f"{ONNX_SIGNATURE}{input_shape}]: {input_description}.",
        f"Returns {get_output_name(predictor)}, {dtype} [{output_shape}]: {output_description}.",
    ]
    if "shift" in predictor.calibration:
        lines.append("To select the same class as mlplab, weight the probabilities by class_weights in the metadata.")
    return "\n".join(lines)


def build_metadata(predictor: Predictor, schema: Schema) -> dict[str, str]:
    """Describe the output only. The rest of `schema` contains training values, such as levels and quantiles."""
    shift = predictor.calibration.get("shift", torch.zeros(predictor.output_task.outputs))
    class_weights = predictor.predict_uncalibrated(shift[None])[0].tolist() if predictor.has_logits else []
    return {
        "task": schema["task"],
        "classes": json.dumps(schema["classes"]),
        "class_weights": json.dumps(class_weights),
        "targets": json.dumps([target["name"] for target in schema["targets"]]),
    }
