"""Input layers that are computed from the training data and are not trained: standardization and projections."""

import copy
import math
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from mlplab.errors import ConfigError
from mlplab.schema import Schema
from mlplab.seeding import preserve_rng_state, seed_host_generators

MAX_SAMPLE_ROWS = 8192  # limits on the sample that a projection is fitted to
MAX_SAMPLE_VALUES = 2**25
MAX_AUGMENTED_EPOCHS = 8
WHITENING_POWER = -0.35  # a component is scaled by variance ** power; -0.5 would amplify noise
MIN_RELATIVE_VARIANCE = 1e-9  # relative to the first component; smaller variances are rounding error
DECORRELATION_RIDGE = 0.05  # limits the amplification of a missing value in one of two nearly identical columns
CLASSIFICATION_BOUND = 3  # soft-clipping bound, in standard deviations
REGRESSION_BOUND = 8  # larger, because a numeric target can be proportional to an outlier


class Standardize(nn.Module):
    """Flattens the inputs and standardizes each channel or feature with its training mean and standard deviation."""

    packable = True
    scale: Tensor
    shift: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.width = math.prod(schema["shape"])
        mean, std = (
            torch.tensor(values).repeat_interleave(self.width // len(values))
            for values in (schema["input_mean"], schema["input_std"])
        )
        self.register_buffer("scale", 1 / std, persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.addcmul(self.shift, inputs.flatten(1), self.scale)


class Projection(nn.Module):
    """Base class of a linear map from `input_width` to `width` features, which is fitted once before training."""

    setting: str  # the setting that enables the layer, for error messages
    centre: Tensor
    projection: Tensor

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.is_fitted = False
        self.register_buffer("centre", torch.zeros(input_width))
        self.register_buffer("projection", torch.zeros(input_width, width))
        self.register_load_state_dict_post_hook(update_fitted_flag)

    @torch.no_grad()
    def fit(self, data: Any) -> None:
        """Fit to the training batches of a DataModule, including its augmentation, or to the batches of a loader."""
        row_count = max(2 * self.width, min(MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES // len(self.centre)))
        with preserve_rng_state():
            seed_host_generators("whiten")  # the result must not depend on the trial's seed
            self.fit_sample(sample_training_inputs(data, row_count))
        self.is_fitted = True

    def fit_sample(self, sample: Tensor) -> None:
        """Compute `centre` and `projection` from `sample`, [rows, values], which may be modified in place."""
        raise NotImplementedError

    def validate_fitted(self) -> None:
        if self.training and not self.is_fitted:
            raise ConfigError(f"{self.setting} is not fitted. Call module.encode.fit(data), or use Trainer.fit.")


class Whiten(Projection):
    """`model.whiten`: projects the inputs onto their leading principal components, scaled to a mean variance of 1.

    The width is at most the number of input values. Components that the training rows do not span are zero.
    """

    packable = True
    setting = "model.whiten"

    def __init__(self, schema: Schema, component_count: int) -> None:
        if schema["kind"] == "table":
            raise ConfigError("model.whiten supports images and arrays, but the data is a table. Set it to null.")

        input_width = math.prod(schema["shape"])
        super().__init__(input_width, min(component_count, input_width))
        self.standardize = Standardize(schema)

    def forward(self, inputs: Tensor) -> Tensor:
        self.validate_fitted()
        return self.standardize(inputs).sub_(self.centre) @ self.projection

    def fit_sample(self, sample: Tensor) -> None:
        sample = sample.mul_(self.standardize.scale.cpu()).add_(self.standardize.shift.cpu())
        mean = sample.mean(0)
        directions, variances = compute_principal_components(sample.sub_(mean), self.width)

        scales = variances**WHITENING_POWER
        scales /= ((variances * scales**2).sum() / max(1, len(scales))).sqrt()
        self.centre.copy_(mean)
        self.projection.zero_()[:, : len(scales)] = directions * scales


class Decorrelate(Projection):
    """`model.decorrelate`: ZCA whitening of a table's numeric columns, and separately of their ranks, then clipping."""

    packable = True
    setting = "model.decorrelate"

    def __init__(self, numeric_count: int, rank_count: int, is_classification: bool) -> None:
        super().__init__(numeric_count + rank_count, numeric_count + rank_count)
        self.block_sizes = [numeric_count, rank_count]
        self.bound = CLASSIFICATION_BOUND if is_classification else REGRESSION_BOUND

    def forward(self, inputs: Tensor) -> Tensor:
        self.validate_fitted()
        decorrelated = (inputs - self.centre) @ self.projection
        return decorrelated * (1 + (decorrelated / self.bound).square()).rsqrt()

    def fit_sample(self, sample: Tensor) -> None:
        values = sample[:, : self.width].double()
        mean = values.mean(0)
        blocks = (values - mean).split(self.block_sizes, 1)
        self.centre.copy_(mean)
        self.projection.copy_(torch.block_diag(*map(compute_zca_matrix, blocks)))


class FitProjections(Callback):
    """Fits the projections under a user's own Trainer. mlplab's engines fit them before training starts."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and (data := getattr(trainer, "datamodule", None)):
            for layer in find_unfitted_projections(pl_module):
                layer.fit(data)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for layer in find_unfitted_projections(pl_module):  # Trainer.fit received a loader, not a DataModule
            layer.fit(trainer.train_dataloader)


def compute_principal_components(centered: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return up to `count` directions, [values, count], and their variances in descending order."""
    oversampled_count = min(count + count // 8 + 8, *centered.shape)  # randomized SVD is least exact for the last ones
    _, singular_values, directions = torch.svd_lowrank(centered, oversampled_count, niter=2)
    variances = singular_values[:count] ** 2 / len(centered)
    rank = int((variances > MIN_RELATIVE_VARIANCE * variances[0]).sum())
    return directions[:, :rank], variances[:rank]


def compute_zca_matrix(centered: Tensor) -> Tensor:
    """Return the inverse square root of the covariance, with a ridge that grows with the ratio of columns to rows."""
    row_count, column_count = centered.shape
    variances, directions = torch.linalg.eigh(centered.T @ centered / row_count)
    return directions * (variances + DECORRELATION_RIDGE + column_count / row_count).rsqrt() @ directions.T


def sample_training_inputs(data: Any, row_count: int) -> Tensor:
    """Return up to `row_count` flattened inputs. Augmented data differs by epoch, so it is read repeatedly."""
    epoch_count = 1 if getattr(data, "augment", None) is None else MAX_AUGMENTED_EPOCHS
    chunks = []
    for inputs, *_ in chain.from_iterable(repeat(get_sampling_loader(data), epoch_count)):
        chunks.append(inputs[:row_count].flatten(1).float().cpu())
        row_count -= len(chunks[-1])
        if not row_count:
            break
    return torch.cat(chunks)


def get_sampling_loader(data: Any) -> Iterable[Sequence[Tensor]]:
    """Return a training loader. That of a TensorDataModule is independent of the seed, batch size, device and rank."""
    if hasattr(data, "examples"):
        data = copy.copy(data)
        data.seed, data.batch_size, data.trainer = 0, 256, None
        data.augment = copy.deepcopy(data.augment)
    return data.train_dataloader() if hasattr(data, "train_dataloader") else data


def update_fitted_flag(layer: Any, incompatible_keys: object) -> None:
    layer.is_fitted = layer.is_fitted or bool(layer.projection.any())


def find_unfitted_projections(module: nn.Module) -> list[Projection]:
    return [layer for layer in module.modules() if isinstance(layer, Projection) and not layer.is_fitted]


def map_weight_to_inputs(weight: Tensor, module: nn.Module) -> Tensor:
    """If `module` whitens its inputs, map a first-layer `weight` from [units, components] to [units, input values]."""
    encoder = getattr(module, "encode", None)
    if isinstance(encoder, Whiten) and weight.shape[1] == encoder.width:
        return weight @ encoder.projection.T
    return weight
