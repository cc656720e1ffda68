"""The built-in tasks, and the selection of a task for a schema."""

import inspect
from collections.abc import Callable
from typing import Any

from mlplab.errors import ConfigError, validate_choice
from mlplab.model.options import ModelOptions
from mlplab.model.task import Task
from mlplab.model.tasks.binary import Binary
from mlplab.model.tasks.multiclass import Multiclass
from mlplab.model.tasks.reconstruction import Reconstruction
from mlplab.model.tasks.regression import Regression
from mlplab.model.tasks.several import Multilabel, Multiregression
from mlplab.schema import Schema

TASKS: dict[str, type[Task]] = {
    "multiclass": Multiclass,
    "binary": Binary,
    "regression": Regression,
    "multilabel": Multilabel,
    "multiregression": Multiregression,
    "reconstruction": Reconstruction,
}
TaskFactory = Callable[..., Task]


def create_task(
    schema: Schema, factory: TaskFactory | None = None, monitor: str | None = None, options: ModelOptions | None = None
) -> Task:
    """Create the task of `factory`, or the built-in task for `schema`, and make it compute the `monitor` metric."""
    factory = factory or TASKS[schema["task"]]
    if not callable(factory):
        raise ConfigError(f"model.task is a class, such as my_tasks.Poisson, not {factory!r}. Did you mean data.task?")

    arguments: dict[str, Any] = {}
    if options and options.label_smoothing:
        arguments["label_smoothing"] = options.label_smoothing
    if options and options.class_weights is not None:
        arguments["class_weights"] = options.class_weights
    try:
        inspect.signature(factory).bind_partial(**arguments)
    except TypeError:
        settings = " and ".join(f"model.{name}" for name in arguments)
        raise ConfigError(f"This {schema['task']} task does not support {settings}. Remove the setting.") from None

    task = factory(schema, **arguments)
    if not isinstance(task, Task):
        raise ConfigError(f"model.task must extend mlplab.Task, but {type(task).__name__} does not.")
    if monitor:
        enable_monitored_metric(task, monitor)
    return task


def enable_monitored_metric(task: Task, monitor: str) -> None:
    """Add the metric of `monitor` to `task.metric_names`. An unknown name is ignored, since user code may log it."""
    name = monitor.removeprefix("val/")
    is_known = name in task.metrics or any(name in task_class.metrics for task_class in TASKS.values())
    if is_known and name not in task.metric_names:
        validate_choice("monitor", monitor, [f"val/{metric}" for metric in task.metrics] or ["val/loss"])
        task.metric_names.append(name)
