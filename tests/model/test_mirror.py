from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_training, train
from PIL import Image

import mlplab
from mlplab.errors import ConfigError
from mlplab.reports.run_figures import generate_figures

IMAGE_OVERRIDES = "data=image_folder", "data.path=noise", "data.image_size=8", "model.whiten=8", "model.hidden=[16]"
IMAGES = torch.rand(5, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def noise_images(isolate_directories):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)):
        Path(f"noise/{index % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"noise/{index % 3}/{index}.png")


@pytest.mark.parametrize(
    ("overrides", "is_invariant"),
    [
        (["augment=photos"], True),
        (["augment=none", "model.mirror=true"], True),
        (["augment=photos", "model.mirror=false"], False),
        (["augment=affine"], False),
        (["augment=none"], False),
    ],
)
def test_predictions_are_flip_invariant_only_with_mirror(overrides, is_invariant):
    predictor = mlplab.load(train(*IMAGE_OVERRIDES, *overrides).dir).predictor
    assert torch.allclose(predictor(IMAGES), predictor(IMAGES.flip(3))) == is_invariant


def test_mirror_metrics_match_between_engines_and_evaluate():
    packed, lightning = (
        train(*IMAGE_OVERRIDES, "augment=photos", f"engine={engine}") for engine in ("packed", "lightning")
    )
    assert_same_training(packed, lightning)
    model = mlplab.load(packed.dir)
    assert model.evaluate().scores["test/loss"] == pytest.approx(packed.metrics["test/loss"])
    assert model.features("noise").shape == (60, 16)


def test_reconstruction_ignores_mirror():
    module = mlplab.load(train(*IMAGE_OVERRIDES, "augment=photos", "data.task=reconstruction").dir).module
    assert torch.equal(module.outputs_to_score(IMAGES), module(IMAGES))


def test_ineffective_mirror_override_raises():
    with pytest.raises(ConfigError, match=r"model\.mirror has no effect"):
        train(*IMAGE_OVERRIDES, "data.task=reconstruction", "model.mirror=true")


@torch.no_grad()
def test_mirror_does_not_change_the_network_diagram():
    data = mlplab.ImageFolderDataModule("noise", image_size=8)
    figures = [
        dict(generate_figures(mlplab.MLPModule(data.schema, mirror=mirror).eval(), data)) for mirror in (False, True)
    ]
    default, mirrored = ([text.get_text() for text in by_name["network"].axes[0].texts] for by_name in figures)
    assert default and default == mirrored
