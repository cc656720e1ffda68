"""Rosenblatt's perceptron: one linear layer and a step function, updated only on misclassified examples."""

import torch
from torch import Tensor

from mlplab.errors import ConfigError
from mlplab.model.module import MLPModule
from mlplab.model.optimizers import OptimizerConfig
from mlplab.model.task import weighted
from mlplab.model.tasks import Binary, Multiclass, create_task
from mlplab.schema import Schema


class BinaryPerceptronTask(Binary):
    """One output z = w·x + b. The prediction is 1 where z > 0.

    The loss is (prediction − target)·z, whose gradient is (prediction − target)·x. An SGD step on one example is
    therefore Rosenblatt's rule: w ← w + lr·(target − prediction)·x.
    """

    packable = True
    output_activation = "step"

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        predictions = (outputs[:, 0] > 0).float()
        return weighted((predictions - targets) * outputs[:, 0], weights)

    def predict(self, outputs: Tensor) -> Tensor:
        predictions = (outputs > 0).float()
        return torch.cat([1 - predictions, predictions], 1)


class MulticlassPerceptronTask(Multiclass):
    """A misclassified x is added to the target class's weights and subtracted from the predicted class's."""

    packable = True
    output_activation = "argmax"

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        margins = outputs.gather(1, outputs.argmax(1, keepdim=True)) - outputs.gather(1, targets[:, None])
        return weighted(margins[:, 0], weights)

    def predict(self, outputs: Tensor) -> Tensor:
        return torch.zeros_like(outputs).float().scatter(1, outputs.argmax(1, keepdim=True), 1.0)


PERCEPTRON_TASKS = {"binary": BinaryPerceptronTask, "multiclass": MulticlassPerceptronTask}


class Perceptron(MLPModule):
    """A zero-initialized linear classifier. The default optimizer is SGD with lr=1 and no momentum."""

    packable = True

    def __init__(
        self,
        schema: Schema,
        optimizer: OptimizerConfig | None = None,
        scheduler: OptimizerConfig | None = None,
        monitor: str | None = None,
    ) -> None:
        if schema["task"] not in PERCEPTRON_TASKS:
            raise ConfigError("A perceptron only classifies. For linear regression, use model=mlp model.hidden=[].")

        optimizer = optimizer or {"_target_": "torch.optim.SGD", "lr": 1.0}
        super().__init__(
            schema, hidden=[], init="zeros", embedding=0, optimizer=optimizer, scheduler=scheduler, monitor=monitor
        )
        self.task = create_task(schema, PERCEPTRON_TASKS[schema["task"]], monitor)
