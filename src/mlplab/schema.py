"""The schema, which describes the data to the model, and the optimization direction of metrics.

Every checkpoint stores the schema, so it contains only built-in types.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

from mlplab.errors import ConfigError, suggest_choice

InputKind = Literal["image", "table", "array"]

TASK_NAMES = ("multiclass", "binary", "regression", "multilabel", "multiregression", "reconstruction")
NUMERIC_TASKS = ("regression", "multiregression")
RANK_LIMIT = 3**0.5  # a table's ranks are uniform in ±RANK_LIMIT, which gives them unit variance

MINIMIZED_METRICS = {"loss", "error", "mse", "rmse", "mae", "mape", "nll"}
MAXIMIZED_METRICS = {"acc", "accuracy", "f1", "auroc", "auc", "r2", "precision", "recall"}
OTHER_MINIMIZED = {"brier", "logloss", "perplexity", "ppl", "err", "ece", "wer", "cer", "crps", "msle", "rmsle"}
OTHER_MINIMIZED |= {"smape", "bce", "ce", "kl", "fid", "deviance", "hinge", "pinball", "regret"}
OTHER_MAXIMIZED = {"dice", "iou", "miou", "auprc", "mcc", "kappa", "psnr", "ssim", "bleu", "ndcg", "reward"}


class Target(TypedDict):
    """A target column. The statistics are computed on the training rows, using the row weights."""

    name: str
    classes: list[str]  # empty for a numeric target
    counts: list[float]  # per class
    positive: int  # index of the positive class of a binary target
    mean: float
    std: float
    floor: NotRequired[float]  # lower limit of prediction intervals: 0 if the target was never negative
    ceiling: NotRequired[float]  # upper limit of predictions; only a skewed target, such as a price, has one


class Schema(TypedDict):
    kind: InputKind
    task: str  # one of TASK_NAMES
    shape: list[int]  # of one input
    input_mean: list[float]  # per channel, per feature, or a single value
    input_std: list[float]
    targets: list[Target]  # empty for reconstruction
    classes: list[str]  # empty unless there is a single class target
    weighted: NotRequired[bool]  # whether batches include row weights
    reading: dict[str, Any]  # the options with which a reader converts new files to inputs


def get_input_shape(schema: Mapping[str, Any]) -> list[int]:
    """Return the shape of one user input. With a backbone, this is the image shape, not the feature shape."""
    return schema["reading"].get("backbone", schema)["shape"]


def supports_flip(schema: Schema) -> bool:
    """Return whether the inputs are images whose targets are unchanged by a horizontal flip."""
    return len(schema["shape"]) == 3 and schema["task"] != "reconstruction"


def get_output_signature(schema: Schema) -> list[Any]:
    """Return the meaning of the outputs. Schemas with equal signatures can use the same output layer."""
    targets = schema["targets"]
    columns = [(target["name"], target["positive"]) for target in targets] if len(targets) > 1 else []
    return [schema["task"], [target["classes"] for target in targets], columns]


def infer_monitor_mode(monitor: str) -> Literal["min", "max"]:
    """Return the optimization direction of `monitor`, from the last recognized word of its name.

    Common metric names take precedence and "score" comes last, so loss_dice and brier_score are minimized.
    """
    words = re.findall("[a-z0-9]+", monitor.lower())
    if "neg" in words and words[-1] == "score":  # scikit-learn's negated errors
        return "max"

    word_sets = [(MINIMIZED_METRICS, MAXIMIZED_METRICS), (OTHER_MINIMIZED, OTHER_MAXIMIZED), (set(), {"score"})]
    for minimized, maximized in word_sets:
        if matches := [word for word in words if word in minimized or word in maximized]:
            return "min" if matches[-1] in minimized else "max"

    builtin_monitors = [f"val/{name}" for name in ("acc", "f1", "auroc", "rmse", "mae", "r2", "loss")]
    raise ConfigError(
        f"Cannot infer the optimization direction of monitor={monitor!r}. Use the suffix '_score' (maximize) or"
        f" '_error' (minimize). {suggest_choice(monitor, builtin_monitors)}"
    )


def get_metric_sign(monitor: str) -> int:
    """Return 1 if `monitor` is maximized, and -1 if it is minimized."""
    return 1 if infer_monitor_mode(monitor) == "max" else -1


def dump_json(value: Any) -> str:
    return json.dumps(value, default=lambda array: array.tolist())


def normalize_json(value: Any) -> Any:
    """Return `value` after a JSON round trip, which converts tuples and arrays to lists."""
    return json.loads(dump_json(value))
