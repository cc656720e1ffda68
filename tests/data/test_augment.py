import math

import pytest
import torch
from hydra.utils import instantiate
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torchvision.transforms import v2

from mlplab import DigitsDataModule
from mlplab.data.augment import PerImage, Warp
from mlplab.errors import ConfigError

STRONG_OPTIONS = {"rotation": 180, "shift": 0.5, "shear": 45, "zoom": 0.5, "horizontal_flip": True, "elastic": 0.1}
STRONG_OPTIONS |= {"brightness": 0.3, "contrast": 1, "saturation": 1}


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def get_source_coordinates(warp, height=32, width=32, count=500):
    """Return the source (x, y) of each output pixel relative to the center, as [count, 2, height, width]."""
    x, y = (torch.arange(side) - (side - 1) / 2 for side in (width, height))
    return warp(torch.stack(torch.meshgrid(x, y, indexing="xy")).expand(count, -1, -1, -1))


def get_source_gradients(warp, height=32, width=32):
    """Return the source displacement (x, y) for one output pixel right, and for one down."""
    coordinates = get_source_coordinates(warp, height, width)[:, :, height // 2 :, width // 2 :]
    return (coordinates[..., 0, 1] - coordinates[..., 0, 0]).T, (coordinates[..., 1, 0] - coordinates[..., 0, 0]).T


def get_range(values):
    return [values.min().item(), values.max().item()]


@pytest.mark.parametrize("augment", [Warp(**STRONG_OPTIONS), PerImage([v2.RandomAffine(180, interpolation=2)])])
def test_each_image_gets_its_own_random_draw(augment):
    outputs = augment(torch.rand(1, 3, 16, 16).repeat(64, 1, 1, 1))
    assert len(outputs.unique(dim=0)) == 64


def test_only_training_is_augmented():
    plain, augmented = DigitsDataModule(), DigitsDataModule(augment=Warp(**STRONG_OPTIONS))
    for split in ("val", "val", "test", "train"):
        (before, labels), (after, same_labels) = (next(iter(data.batches(split))) for data in (plain, augmented))
        assert torch.equal(labels, same_labels)
        assert torch.equal(before, after) == (split != "train")


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.tuples(st.integers(1, 3), st.sampled_from([1, 3]), st.integers(1, 20), st.integers(1, 20)))
def test_shape_is_preserved_and_the_default_is_the_identity(shape):
    images = torch.rand(shape)
    torch.testing.assert_close(Warp()(images), images)
    warped = Warp(**STRONG_OPTIONS)(images)
    assert warped.shape == shape and warped.min() >= 0 and warped.max() <= 1 + 1e-6


def test_rotation_is_in_degrees_and_rigid_on_a_wide_image():
    right, down = get_source_gradients(Warp(rotation=20), 20, 60)
    assert get_range(torch.atan2(right[1], right[0]).rad2deg()) == pytest.approx([-20, 20], abs=0.5)
    torch.testing.assert_close(torch.stack([-right[1], right[0]]), down, atol=1e-4, rtol=0)
    assert get_range(right.norm(dim=0)) == pytest.approx([1, 1], abs=1e-4)


def test_shear_is_in_degrees():
    right, down = get_source_gradients(Warp(shear=10))
    assert get_range(down[0].asin().rad2deg()) == pytest.approx([-10, 10], abs=0.3)
    assert get_range(right[0]) == pytest.approx([1, 1], abs=1e-4)


def test_zoom_is_independent_for_width_and_height():
    right, down = get_source_gradients(Warp(zoom=0.2))
    assert get_range(right[0]) == pytest.approx([0.8, 1.2], abs=0.01)
    assert abs(torch.corrcoef(torch.stack([right[0], down[1]]))[0, 1]) < 0.15


def test_shift_is_a_fraction_of_each_side():
    x, y = get_source_coordinates(Warp(shift=0.2), 21, 41)[:, :, 10, 20].T
    assert get_range(x / 41) + get_range(y / 21) == pytest.approx([-0.2, 0.2] * 2, abs=0.01)


@pytest.mark.parametrize(("option", "axis"), [("horizontal_flip", 3), ("vertical_flip", 2)])
def test_a_flip_mirrors_about_half_of_the_images(option, axis):
    images = torch.rand(400, 1, 4, 4)
    outputs = Warp(**{option: True})(images)
    same, flipped = (((outputs - other).abs().amax((1, 2, 3)) < 1e-5).sum() for other in (images, images.flip(axis)))
    assert same + flipped == 400 and 160 < flipped < 240


def test_fill_selects_the_padding_mode():
    images = torch.full((200, 1, 16, 16), 0.5)
    images[..., [0, -1]] = 1
    means = [Warp(shift=0.4, fill=fill)(images).mean() for fill in ("constant", "reflect", "nearest")]
    assert means[0] < 0.45 < means[1] < 0.6 < means[2]


@pytest.mark.parametrize("side", [28, 64])
def test_elastic_deformation_has_the_specified_deviation_and_smoothness(side):
    displacements = (
        get_source_coordinates(Warp(elastic=0.038, smoothness=0.196), side, side)
        - get_source_coordinates(Warp(), side, side, 1)
    ) / side
    left, right = (
        displacements[:, :, side // 2, side * 3 // 8].flatten(),
        displacements[:, :, side // 2, side * 5 // 8].flatten(),
    )
    assert left.std() == pytest.approx(0.038, rel=0.08)
    assert torch.corrcoef(torch.stack([left, right]))[0, 1] == pytest.approx(
        math.exp(-((0.125 / 0.196) ** 2)), abs=0.07
    )


def test_each_color_setting_changes_only_its_own_quantity():
    images = (0.4 + 0.2 * torch.rand(1, 3, 8, 8)).expand(1000, -1, -1, -1)

    def measure_colors(batch):
        gray = batch.mean(1)
        contrast, chroma = gray.std((1, 2)), (batch - gray[:, None]).std((1, 2, 3))
        return {"brightness": gray.mean((1, 2)), "contrast": contrast, "saturation": chroma / contrast}

    before = measure_colors(images)
    for setting in before:
        for name, after in measure_colors(Warp(**{setting: 0.3})(images)).items():
            change = after - before[name] if name == "brightness" else after / before[name] - 1
            assert get_range(change) == pytest.approx([-0.3, 0.3] if name == setting else [0, 0], abs=0.01)


def test_warp_is_capturable_without_host_synchronization():
    images = torch.empty(4, 3, 8, 12, device="meta")
    assert Warp(**STRONG_OPTIONS).to("meta")(images).shape == images.shape
    assert PerImage.packable is False


@pytest.mark.parametrize(
    "setting", [{"fill": "neerest"}, {"shift": 4}, {"contrast": 2}, {"zoom": [0.8, 1.2]}, {"vertical_flip": 0.5}]
)
def test_invalid_setting_is_named(setting):
    with pytest.raises(ConfigError, match=f"augment.{next(iter(setting))}"):
        Warp(**setting)


@pytest.mark.parametrize("augment", [Warp(), PerImage([v2.Identity()])])
def test_non_image_inputs_are_rejected(augment):
    with pytest.raises(ConfigError, match="augment=none"):
        augment(torch.rand(8, 2))


def test_string_instead_of_a_module_is_rejected():
    with pytest.raises(ConfigError, match="augment=affine"):
        DigitsDataModule(augment="affine").train_dataloader()


@pytest.mark.filterwarnings("ignore:The image decoding and encoding")  # inside v2.JPEG
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "transforms",
    [
        [v2.ToImage(), v2.RandomResizedCrop(40), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)],
        [v2.ToPILImage(), v2.TrivialAugmentWide()],
        [v2.Grayscale(3), v2.RandomErasing(1)],
        [v2.Grayscale(1)],
        v2.Compose([v2.RandomApply([v2.JPEG((20, 90))]), v2.RandAugment()]),
    ],
)
def test_torchvision_pipelines_preserve_the_shape_and_the_range(transforms, channels):
    images = torch.rand(8, channels, 16, 16)
    outputs = PerImage(transforms)(images)
    assert type(outputs) is torch.Tensor and outputs.shape == images.shape and outputs.dtype == torch.float32
    assert outputs.min() >= -1e-5 and 0.5 < outputs.max() <= 1 + 1e-5


def test_unsupported_transforms_are_rejected():
    with pytest.raises(ConfigError, match=r"data\.standardize"):
        PerImage([v2.Compose([v2.Normalize([0.5], [0.5])])])
    with pytest.raises(ConfigError, match="mixes labels"):
        PerImage([v2.MixUp(num_classes=2)])
    with pytest.raises(ConfigError, match=r"failed on an image of shape \[1, 8, 8\]"):
        PerImage([v2.RandomCrop(32)])(torch.rand(2, 1, 8, 8))


def test_builtin_torchvision_config_augments_each_image(pytestconfig):
    augment = instantiate(OmegaConf.load(pytestconfig.rootpath / "conf/augment/torchvision.yaml"))
    assert len(augment(torch.rand(1, 3, 16, 16).repeat(8, 1, 1, 1)).unique(dim=0)) == 8
