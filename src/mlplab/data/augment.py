"""Augmentation: modules that randomly transform each image of a [batch, channels, height, width] tensor in [0, 1]."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mlplab.errors import ConfigError, validate_choice

PADDING_MODES = {"nearest": "border", "reflect": "reflection", "constant": "zeros"}  # Keras name: torch name


class Warp(nn.Module):
    """Rotate, shift, shear, zoom, flip and elastically deform a batch on its device, in one resampling.

    `rotation` and `shear` are maximum angles in degrees, and lengths are fractions of the image side.
    `elastic` is the standard deviation of the displacement along each axis, and `smoothness` is that of its blur.
    `brightness`, `contrast` and `saturation` are passed to `ColorJitter`.
    """

    packable = True
    limits: Tensor

    def __init__(
        self,
        rotation: float = 0.0,
        shift: float = 0.0,
        shear: float = 0.0,
        zoom: float = 0.0,
        horizontal_flip: bool = False,
        vertical_flip: bool = False,
        fill: str = "nearest",
        elastic: float = 0.0,
        smoothness: float = 0.2,
        brightness: float = 0.0,
        contrast: float = 0.0,
        saturation: float = 0.0,
    ) -> None:
        super().__init__()
        validate_choice("augment.fill", fill, PADDING_MODES)
        validate_choice("augment.horizontal_flip", horizontal_flip, (True, False))
        validate_choice("augment.vertical_flip", vertical_flip, (True, False))
        for name, value, low, high, unit in [
            ("rotation", rotation, 0, 360, "degrees"),
            ("shear", shear, 0, 89, "degrees"),
            ("shift", shift, 0, 1, "a fraction of the side"),
            ("zoom", zoom, 0, 1, "a fraction of the side"),
            ("elastic", elastic, 0, 1, "a fraction of the side"),
            ("smoothness", smoothness, 0.01, 1, "a fraction of the side"),
            ("brightness", brightness, 0, 1, "a fraction of the pixel range"),
            ("contrast", contrast, 0, 1, "a relative change"),
            ("saturation", saturation, 0, 1, "a relative change"),
        ]:
            if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
                raise ConfigError(f"augment.{name} must be a number from {low} to {high} ({unit}), got {value!r}.")

        self.fill, self.elastic, self.smoothness = fill, elastic, smoothness
        angles, flips = [math.radians(rotation), math.radians(shear)], [horizontal_flip, vertical_flip]
        limits = torch.tensor([*angles, zoom, zoom, 2 * shift, 2 * shift, *flips])  # coordinates span -1 to 1
        self.register_buffer("limits", limits[:, None, None, None], persistent=False)
        color_limits = brightness, contrast, saturation
        self.color_jitter = ColorJitter(*color_limits) if any(color_limits) else None

    def forward(self, images: Tensor) -> Tensor:
        validate_images(images)
        count, _, height, width = images.shape
        device, aspect = images.device, height / width
        draws = torch.empty(8, count, 1, 1, device=device).uniform_(-1, 1) * self.limits
        (angle, shear), (shift_x, shift_y) = draws[:2], draws[4:6]
        zoom_x, zoom_y = torch.where(draws[6:] < 0, -1 - draws[2:4], 1 + draws[2:4])  # a flip is a negative zoom

        # The source coordinates of each output pixel: zoom, then shear, rotate and shift.
        x, y = compute_cell_centers(width, device), compute_cell_centers(height, device)
        scaled_x, scaled_y = zoom_x * x, zoom_y * y[:, None]  # [batch, 1, width], [batch, height, 1]
        x_terms = torch.stack([angle.cos() * scaled_x + shift_x, angle.sin() / aspect * scaled_x + shift_y], 1)
        y_terms = torch.stack([(angle + shear).sin() * -aspect * scaled_y, (angle + shear).cos() * scaled_y], 1)
        grid = x_terms + y_terms  # [batch, 2, height, width]
        if self.elastic:
            grid += self.sample_displacement(count, x, y)
        images = F.grid_sample(
            images, grid.permute(0, 2, 3, 1), padding_mode=PADDING_MODES[self.fill], align_corners=False
        )
        return self.color_jitter(images) if self.color_jitter else images

    def sample_displacement(self, count: int, x: Tensor, y: Tensor) -> Tensor:
        """Return Gaussian-blurred noise (Simard et al., 2003). The noise is sampled on a coarse grid, `knots`."""
        knots = compute_cell_centers(math.ceil(1.5 / self.smoothness), x.device)
        blur_x, blur_y = (((axis[:, None] - knots) ** 2 / (-8 * self.smoothness**2)).exp() for axis in (x, y))
        amplitude = 2 * self.elastic * math.sqrt(3 / math.pi) / (self.smoothness * len(knots))
        noise = torch.empty(count, 2, len(knots), len(knots), device=x.device).uniform_(-amplitude, amplitude)
        return (noise @ blur_y.T).mT.contiguous() @ blur_x.T  # two large matmuls instead of one per image


class ColorJitter(nn.Module):
    """Add an offset within ±`brightness`, and scale by factors within 1 ± `contrast` and 1 ± `saturation`."""

    packable = True
    limits: Tensor

    def __init__(self, brightness: float, contrast: float, saturation: float) -> None:
        super().__init__()
        limits = torch.tensor([brightness, contrast, saturation])
        self.register_buffer("limits", limits[:, None, None, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        draws = torch.empty(3, len(images), 1, 1, 1, device=images.device).uniform_(-1, 1) * self.limits
        brightness, contrast, saturation = draws[0], 1 + draws[1], 1 + draws[2]
        gray = images.mean(1, keepdim=True)
        level = gray.mean((2, 3), keepdim=True)

        # Saturation scales the distance from gray, and contrast the distance from the image's mean level.
        offset = torch.addcmul((1 - contrast) * level + brightness, gray, contrast * (1 - saturation))
        return torch.addcmul(offset, images, contrast * saturation).clamp_(0, 1)


class PerImage(nn.Module):
    """Apply torchvision's v2 transforms to each image separately, since they draw their parameters once per call."""

    packable = False  # the transforms have data-dependent control flow

    def __init__(self, transforms: Sequence[Callable[..., Any]] | Callable[..., Any]) -> None:
        from torchvision.transforms import v2

        super().__init__()
        steps = list(transforms) if isinstance(transforms, Sequence) else [transforms]
        if not steps or not all(map(callable, steps)):
            raise ConfigError("augment.transforms must be a list like [{_target_: torchvision.transforms.v2.AugMix}].")
        self.transform = v2.Compose(steps)

        class_names = {type(step).__name__ for step in flatten_transforms(self.transform)}
        if "Normalize" in class_names:
            raise ConfigError(
                "Remove Normalize from augment.transforms: it would change only the training images."
                " data.standardize normalizes every split."
            )
        if label_mixers := class_names & {"MixUp", "CutMix"}:
            raise ConfigError(f"{min(label_mixers)} mixes labels too, so call it in your module's training_step.")
        self.dtype = torch.uint8 if "JPEG" in class_names else torch.float32

    def forward(self, images: Tensor) -> Tensor:
        from torchvision.transforms.v2 import functional as V

        validate_images(images)
        results = []
        for image in V.to_dtype(images.cpu(), self.dtype, scale=True):  # the CPU is faster for single images
            try:
                result = V.to_dtype(V.to_image(self.transform(image)), torch.float32, scale=True)
                result = V.resize(result.as_subclass(Tensor), list(image.shape[1:]))  # undo a crop
                results.append((V.rgb_to_grayscale(result) if len(image) == 1 else result).expand_as(image))
            except (TypeError, ValueError, RuntimeError) as error:
                shape = list(image.shape)
                raise ConfigError(f"augment.transforms failed on an image of shape {shape}: {error}") from error
        return torch.stack(results).to(images.device)


def flatten_transforms(transform: Any) -> list[Any]:
    return [transform, *(step for inner in getattr(transform, "transforms", ()) for step in flatten_transforms(inner))]


def compute_cell_centers(count: int, device: torch.device) -> Tensor:
    """Return the centers of `count` equal cells from -1 to 1."""
    return torch.linspace(1 / count - 1, 1 - 1 / count, count, device=device)


def validate_images(inputs: Tensor) -> None:
    if inputs.ndim != 4:
        raise ConfigError(
            f"Augmentation needs images of shape [channels, height, width], got {list(inputs.shape[1:])}."
            " Use augment=none."
        )
