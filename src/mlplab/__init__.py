"""Train and sweep multilayer perceptrons with PyTorch Lightning and Hydra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlplab.api import ensemble as ensemble
    from mlplab.api import load as load
    from mlplab.api import resume as resume
    from mlplab.api import sweep as sweep
    from mlplab.api import train as train
    from mlplab.data.datamodule import TensorDataModule as TensorDataModule
    from mlplab.data.examples import Examples as Examples
    from mlplab.model.mlp import MLP as MLP
    from mlplab.model.module import MLPModule as MLPModule
    from mlplab.model.task import Task as Task
    from mlplab.reports.command import report as report

# Imported on first access, so that `mlplab --help` does not spend seconds importing Lightning.
_EXPORT_MODULES = {
    "train": "api",
    "sweep": "api",
    "resume": "api",
    "load": "api",
    "ensemble": "api",
    "report": "reports.command",
    "Run": "runs.run",
    "UserError": "errors",
    "MLP": "model.mlp",
    "MLPModule": "model.module",
    "Task": "model.task",
    "Examples": "data.examples",
    "TensorDataModule": "data.datamodule",
    "DigitsDataModule": "data.digits",
    "MNISTDataModule": "data.mnist",
    "FashionMNISTDataModule": "data.mnist",
    "ImageFolderDataModule": "readers.images.datamodule",
    "TableDataModule": "readers.table.datamodule",
    "ToyDataModule": "data.toys",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'mlplab' has no attribute {name!r}")
    return getattr(import_module(f"mlplab.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
