"""The LightningModule: encoder, network, loss, metrics and optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from mlplab.model import mup
from mlplab.model.ema import ModelEma
from mlplab.model.encoders import FitProjections, Standardize, Whiten, find_unfitted_projections
from mlplab.model.metrics import PredictionAccumulator
from mlplab.model.mlp import MLP, Activation, Norm, ResidualMLP
from mlplab.model.optimizers import OptimizerConfig, clip_parameter_gradients, create_optimizer, create_scheduler
from mlplab.model.options import ModelOptions
from mlplab.model.tabular import TabularEncoder
from mlplab.model.tasks import TaskFactory, create_task
from mlplab.model.tasks.regression import SkewedRegression
from mlplab.schema import Schema, supports_flip
from mlplab.serialization import split_serializable

Batch = Sequence[Tensor]  # (inputs, targets), or (inputs, targets, weights) if the rows are weighted


class MLPModule(LightningModule):
    """An MLP for the data that `schema` describes: `MLPModule(datamodule.schema, hidden=[256])`.

    `**options` are the fields of `ModelOptions`, such as `label_smoothing` and `ema`. Every argument is stored in
    `self.hparams`. To extend the class, override `build_net` or `loss`.
    """

    packable = True  # safe to capture in a CUDA graph; a subclass must declare it again
    options_class = ModelOptions

    def __init__(
        self,
        schema: Schema,
        hidden: Sequence[int] = (256, 128),
        activation: Activation | Sequence[Activation] = "relu",
        dropout: float = 0.0,
        norm: Norm = None,
        init: str = "default",
        *,
        task: TaskFactory | None = None,
        optimizer: OptimizerConfig | None = None,
        scheduler: OptimizerConfig | None = None,
        monitor: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.schema = schema
        self.model_options = self.options_class(**options)
        self.save_hyperparameters(logger=False, ignore="schema")  # avoids a deep copy of a table's large schema
        # Add the defaults of the omitted options, and `schema` by reference.
        self.hparams.update({**vars(self.model_options), **self.hparams, "schema": schema})

        self.task = create_task(schema, task or select_skewed_task(self), monitor, self.model_options)
        self.monitor = monitor or self.task.monitor
        self.prediction_accumulator = PredictionAccumulator()

        self.encode = build_encoder(schema, self.model_options)  # an nn.Module
        self.net = self.build_net(self.encode.width, self.task.outputs)
        if base_width := self.model_options.mup_base_width:
            mup.rescale_parameters(self.net, base_width, init)

    def build_net(self, inputs: int, outputs: int) -> nn.Module:
        """Return a network that maps [batch, inputs] to [batch, outputs]."""
        net_class = ResidualMLP if self.hparams["residual"] else MLP
        arguments = {name: self.hparams[name] for name in ("hidden", "activation", "dropout", "norm", "init")}
        return net_class(inputs, outputs, **arguments)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return raw outputs, [batch, outputs]. Images are [batch, channels, height, width], with values in [0, 1]."""
        features = self.encode(inputs)
        if self.training and self.model_options.input_noise:
            features = features + self.model_options.input_noise * torch.randn_like(features)
        return self.net(features)

    def outputs_to_score(self, inputs: Tensor) -> Tensor:
        """Return the outputs for evaluation and prediction. With `mirror`, average them over a horizontal flip."""
        if self.model_options.mirror and supports_flip(self.schema):
            return (self(inputs) + self(inputs.flip(-1))) / 2
        return self(inputs)

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is None:  # a custom task may have no `weights` parameter
            return self.task.loss(outputs, targets)
        return self.task.loss(outputs, targets, weights)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        inputs, targets, *weights = self.task.squeeze_targets(batch)
        outputs = self(inputs)
        loss = self.loss(outputs, targets, *weights)

        metrics = {"loss": loss, **self.task.compute_train_metrics(outputs, targets, *weights)}
        for name, value in metrics.items():
            self.log(f"train/{name}", value, on_step=False, on_epoch=True, batch_size=len(inputs), sync_dist=True)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.evaluate_batch(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.evaluate_batch(batch, "test")

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        return self.task.predict(self.outputs_to_score(batch[0]))

    def evaluate_batch(self, batch: Batch, split: str) -> None:
        inputs, targets, *weights = self.task.squeeze_targets(batch)
        with torch.autocast(self.device.type, enabled=False):  # full precision, as in predict and export
            outputs = self.outputs_to_score(inputs)
            loss = self.loss(outputs, targets, *weights)
            self.prediction_accumulator.add(split, self.task, self.task.predict(outputs), targets, *weights)

        self.log(f"{split}/loss", loss, batch_size=len(inputs), sync_dist=True)
        for name in self.task.metric_names:
            metric = self.prediction_accumulator.get_metric(name)
            self.log(f"{split}/{name}", metric, batch_size=len(inputs), metric_attribute="prediction_accumulator")

    def configure_optimizers(self) -> Any:
        optimizer = create_optimizer(self.hparams["optimizer"] or {}, self, self.net, self.model_options.mup_base_width)
        if not self.hparams["scheduler"]:
            return optimizer

        scheduler = create_scheduler(self.hparams["scheduler"], optimizer, self, self.monitor)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def configure_callbacks(self) -> list[Callback]:
        callbacks: list[Callback] = []
        if find_unfitted_projections(self):
            callbacks.append(FitProjections())
        if self.hparams["ema"]:
            callbacks.append(ModelEma(self.hparams["ema"]))
        return callbacks

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if gradient_clip_val:
            clip_parameter_gradients(self, optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Omit hyperparameters such as classes and functions, so that the file loads with `weights_only=True`."""
        hparams, checkpoint["unsaved_hyper_parameters"] = split_serializable({**self.hparams, "schema": None})
        checkpoint["hyper_parameters"] = hparams | {"schema": self.schema}
        checkpoint["mlplab"] = {"module": f"{type(self).__module__}.{type(self).__name__}"}


def build_encoder(schema: Schema, options: ModelOptions) -> Standardize | Whiten | TabularEncoder:
    """Return the layer that maps a batch of inputs to [batch, width] features."""
    if options.whiten:
        return Whiten(schema, options.whiten)
    if schema["kind"] == "table":
        is_classification = any(target["classes"] for target in schema["targets"])
        return TabularEncoder(schema["reading"]["layout"], options, is_classification)
    return Standardize(schema)


def select_skewed_task(module: MLPModule) -> TaskFactory | None:
    """Return SkewedRegression if the target is skewed and `module` uses the task's loss.

    A custom `loss` or `training_step` compares the outputs with standardized targets, so it keeps Regression.
    """
    schema, module_class = module.schema, type(module)
    is_skewed = schema["task"] == "regression" and "ceiling" in schema["targets"][0]  # only set for a skewed target
    uses_task_loss = module_class.loss is MLPModule.loss and module_class.training_step is MLPModule.training_step
    return SkewedRegression if is_skewed and uses_task_loss else None
