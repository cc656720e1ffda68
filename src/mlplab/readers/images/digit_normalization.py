"""Normalize a drawing to the conventions of MNIST-like datasets: a light, centered foreground on black."""

from typing import NamedTuple

import numpy as np
from PIL import Image


class DrawingStyle(NamedTuple):
    """The geometry of a dataset's images. Lengths are fractions of the image side."""

    height: float
    width: float
    stroke_width: float  # 0 for photographs
    center_of_mass: float  # 0 centers the bounding box instead
    foreground_threshold: float  # a fraction of the maximum intensity


STYLES = {
    "MNIST": DrawingStyle(20 / 28, 20 / 28, 0.085, 0.5, 0.3),
    "digits": DrawingStyle(1, 5 / 8, 0.17, 0.45, 0.3),
    "FashionMNIST": DrawingStyle(1, 1, 0, 0, 0.06),
}


def normalize_drawing(image: Image.Image, style_name: str, side: int) -> np.ndarray:
    """Return `image` as uint8 [side, side] in style `style_name`. A light-on-dark image of that size is unchanged."""
    if max(image.size) > 2048:
        image = image.convert("RGBA").reduce(max(image.size) // 1024)
    gray, style = convert_to_grayscale(image), STYLES[style_name]
    if is_light_on_dark(gray) and gray.shape == (side, side):
        return gray.round().astype(np.uint8)

    canvas = np.zeros((side, side), np.uint8)
    gray = crop_border(gray) if style.stroke_width else gray
    foreground = (gray - estimate_background(gray)) * (1 if is_light_on_dark(gray) else -1)
    if foreground.max() < 8:
        return canvas
    foreground = extract_foreground(foreground / foreground.max(), style)

    if style_name == "digits":  # this dataset's digits fill the height regardless of their aspect ratio
        width = max(1, round(side * style.width * min(1, 1.5 * foreground.shape[1] / foreground.shape[0])))
        height = side
    else:
        scale = side * min(style.height / foreground.shape[0], style.width / foreground.shape[1])
        height, width = (max(1, round(length * scale)) for length in foreground.shape)
    resized = np.asarray(Image.fromarray(foreground).resize((width, height), Image.Resampling.HAMMING)).clip(0)

    top, left = (side - height) // 2, (side - width) // 2
    if style.center_of_mass:
        centroid = (np.average(coordinates, weights=resized) for coordinates in np.indices(resized.shape))
        top, left = (round(side * style.center_of_mass - coordinate) for coordinate in centroid)
        top, left = min(max(top, 0), side - height), min(max(left, 0), side - width)
    canvas[top : top + height, left : left + width] = (resized * 255 / resized.max()).round()
    return canvas


def estimate_background(gray: np.ndarray) -> np.ndarray:
    """Return the median of the corners of [..., height, width]."""
    rows, columns = (np.r_[: 1 + side // 32, -1 - side // 32 : 0] for side in gray.shape[-2:])
    return np.median(gray[..., rows[:, None], columns], axis=(-2, -1))


def is_light_on_dark(gray: np.ndarray) -> np.ndarray:
    """Return whether each image in `gray` ([..., height, width], range [0, 255]) has a dark background."""
    background = estimate_background(gray)
    return (background < 64) | (background - gray.min((-2, -1)) < gray.max((-2, -1)) - background)


def convert_to_grayscale(image: Image.Image) -> np.ndarray:
    """Return float32 [height, width], with transparency composited over a contrasting background."""
    if not image.has_transparency_data:
        return np.asarray(image.convert("RGB").convert("L"), np.float32)

    gray, alpha = np.asarray(image.convert("RGBA").convert("LA"), np.float32).transpose(2, 0, 1)
    opaque = gray[alpha > alpha.max() / 2]
    if not opaque.size:
        return alpha

    includes_background = opaque.size > gray.size / 2 and np.ptp(opaque) > 64
    background = np.median(opaque) if includes_background else 255 * (opaque.mean() < 128)
    return background + (gray - background) * alpha / 255


def crop_border(gray: np.ndarray) -> np.ndarray:
    """Remove a thin border, as in a screenshot of a canvas, which would otherwise count as foreground."""
    for _ in range(min(gray.shape) // 25):
        border = np.concatenate([gray[0], gray[-1], gray[:, 0], gray[:, -1]])
        if (abs(border - np.median(gray)) > 32).mean() < 0.9:
            break
        gray = gray[1:-1, 1:-1]
    return gray


def extract_foreground(intensity: np.ndarray, style: DrawingStyle) -> np.ndarray:
    """Remove small connected components, crop to the bounding box, and dilate thin strokes."""
    from scipy import ndimage

    components, _ = ndimage.label(intensity > style.foreground_threshold, np.ones((3, 3)))
    sizes = np.bincount(components.ravel())
    sizes[0] = 0
    mask = (sizes > sizes.max() / 30)[components]
    box = ndimage.find_objects(mask.view(np.uint8))[0]
    foreground = (intensity * ndimage.binary_dilation(mask))[box].clip(0).astype(np.float32)

    perimeter = np.hypot(*np.gradient(np.pad(mask[box], 2).astype(np.float32))).sum()
    stroke_width = 2 * mask.sum() / perimeter
    expected_width = style.stroke_width * max(foreground.shape) / style.height
    if stroke_width < 0.7 * expected_width:
        radius = round((expected_width - stroke_width) / 2)
        foreground = ndimage.maximum_filter(np.pad(foreground, radius), 2 * radius + 1)
    return foreground
