from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from graph_helpers import SMALL_OVERRIDES, get_graph_statuses, train_eagerly, train_packed
from helpers import InterruptCallback, assert_same_training, load_raw_checkpoint, train
from lightning import Trainer
from torch.utils.data import DataLoader, TensorDataset

import mlplab
from mlplab.data.augment import Warp
from mlplab.errors import ConfigError
from mlplab.model.encoders import WHITENING_POWER, Whiten

TRAINER_OPTIONS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
WHITEN_OVERRIDES = "model.whiten=12", "augment=affine", "data.train_size=200"


class ArrayData(mlplab.TensorDataModule):
    """The last ten rows are the validation split, and the others are the training split."""

    def __init__(self, inputs, **options):
        super().__init__(**options)
        self.inputs = inputs

    def load(self):
        rows = np.arange(len(self.inputs))
        splits = {"train": rows[:-10], "val": rows[-10:], "test": rows[:0]}
        return mlplab.Examples(self.inputs, torch.as_tensor(rows % 2), ["a", "b"], splits)


def create_correlated_inputs(rows, *shape):
    """Return random inputs with geometrically decaying principal variances."""
    random, values = np.random.default_rng(0), int(np.prod(shape))
    directions, _ = np.linalg.qr(random.normal(size=(values, values)))
    inputs = 3 + random.normal(size=(rows, values)) * 0.8 ** np.arange(values) @ directions
    return torch.tensor(inputs).float().reshape(rows, *shape)


def fit_whitening(data, count):
    layer = Whiten(data.schema, count)
    layer.fit(data)
    return layer


def spy_on_fit():
    return patch.object(Whiten, "fit", autospec=True, side_effect=Whiten.fit)


def test_whitening_matches_pca_of_the_training_rows():
    inputs = create_correlated_inputs(310, 40)
    inputs[-10:] += 5  # this would be the first component if validation rows were used
    rows = inputs.double().numpy()
    rows = (rows - rows[:-10].mean(0)) / rows[:-10].std(0)
    variances, directions = (part[..., ::-1][..., :6] for part in np.linalg.eigh(np.cov(rows[:-10].T, bias=True)))
    expected = rows @ directions * variances**WHITENING_POWER
    expected /= np.sqrt(expected[:-10].var(0).mean())

    components = fit_whitening(ArrayData(inputs), 6)(inputs).numpy()
    np.testing.assert_allclose(components * np.sign((components * expected).sum(0)), expected, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize(
    ("rows", "shape", "width", "rank"), [(5, (3, 2, 2), 8, 4), (30, (1, 2, 2), 4, 4), (30, (1, 1, 1), 1, 1)]
)
def test_component_count_is_limited_by_rows_and_input_size(rows, shape, width, rank):
    inputs = create_correlated_inputs(rows + 10, *shape)
    components = fit_whitening(ArrayData(inputs), 8)(inputs)
    assert components.shape == (rows + 10, width)
    assert components[:, :rank].std(0).min() > 0.1 and components.abs().max() < 20 and not components[:, rank:].any()


def test_grayscale_rgb_images_have_no_spurious_components():
    inputs = create_correlated_inputs(60, 1, 2, 2).repeat(1, 3, 1, 1)
    assert fit_whitening(ArrayData(inputs), 12).projection.any(0).sum() == 4


def test_whitening_is_fitted_on_augmented_inputs():
    inputs = torch.zeros(40, 1, 1, 2)
    inputs[..., 0] = torch.linspace(0, 1, 40)[:, None, None]
    assert fit_whitening(ArrayData(inputs), 2).projection.any(0).tolist() == [True, False]
    assert fit_whitening(ArrayData(inputs, augment=Warp(horizontal_flip=True)), 2).projection.any(0).all()


def test_whitening_matches_between_engines():
    settings = *WHITEN_OVERRIDES, "model.ema=0.9", "model.dropout=0.1", "trainer.precision=bf16-mixed"
    assert_same_training(*(train(*settings, f"engine={engine}") for engine in ("packed", "lightning")))


def test_sweep_fits_once_and_matches_single_runs(gpu):
    with spy_on_fit() as fit:
        runs = train_packed(*SMALL_OVERRIDES, "model.whiten=12", "augment=affine", "seed=0,1")
    assert fit.call_count == 1 and get_graph_statuses(runs) == ["captured", "reused"]
    assert_same_training(runs[1], train_eagerly(runs[1]))


def test_projection_depends_on_fold_but_not_batch_size():
    with spy_on_fit() as fit:
        runs = train_packed(
            *SMALL_OVERRIDES[:4], *WHITEN_OVERRIDES, "data.folds=2", "data.fold=0,1", "data.batch_size=50,200"
        )
    first, same, other, _ = (load_raw_checkpoint(run)["state_dict"]["encode.projection"] for run in runs)
    assert fit.call_count == 2 and torch.equal(first, same) and not torch.equal(first, other)


def test_whitened_run_resumes_exactly():
    with pytest.raises(KeyboardInterrupt):
        train(*WHITEN_OVERRIDES, "hydra.run.dir=interrupted", callbacks=[InterruptCallback(2)])
    assert_same_training(mlplab.resume("interrupted", callbacks=[InterruptCallback()]), train(*WHITEN_OVERRIDES))


@pytest.mark.slow
def test_load_init_from_and_export_keep_the_projection():
    run = train(*WHITEN_OVERRIDES, "figures=true")
    with spy_on_fit() as fit:
        model = mlplab.load(run.checkpoint("best"))
        continued = train(f"init_from={run.dir}", "data.train_size=300", "augment=none")
    assert not fit.called and (run.dir / "figures" / "weights.png").exists()
    assert torch.equal(
        load_raw_checkpoint(continued)["state_dict"]["encode.projection"], model.module.encode.projection
    )

    session = pytest.importorskip("onnxruntime").InferenceSession(model.export("model.onnx"))
    pixels = mlplab.DigitsDataModule().examples.inputs[:50].numpy()
    assert np.allclose(
        session.run(None, {"input": pixels / np.float32(255)})[0], model.probabilities(pixels), atol=1e-5
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use_loader", [False, True])
def test_lightning_trainer_fits_the_projection(use_loader):
    inputs = create_correlated_inputs(110, 10)
    data = ArrayData(inputs)
    module = mlplab.MLPModule(data.schema, hidden=[4], whiten=3, ema=0.9)
    with pytest.raises(ConfigError, match="is not fitted"):
        module(inputs)
    loader = DataLoader(TensorDataset(inputs[:100], data.examples.targets[:100]), batch_size=50)
    Trainer(max_epochs=1, accelerator="cpu", **TRAINER_OPTIONS).fit(module, loader if use_loader else data)
    torch.testing.assert_close(module.encode(inputs).abs(), fit_whitening(data, 3)(inputs).abs(), atol=1e-3, rtol=0)


def test_whitening_a_table_raises():
    Path("rows.csv").write_text("x,y\n" + "".join(f"{row * 0.37},{'ab'[row % 2]}\n" for row in range(40)))
    with pytest.raises(ConfigError, match="images and arrays"):
        train("data=table", "data.path=rows.csv", "data.target=y", "model.whiten=2")
