"""Decode image files to uint8 pixels, identically for training and prediction."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import batched
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np
from loky import cpu_count
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from mlplab.errors import DataError
from mlplab.readers.images.digit_normalization import normalize_drawing

MAX_PIXELS = 250_000_000  # per image; the largest phone cameras produce 200 million
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "HEIF", "TIFF", "PPM", "JPEG2000", "TGA")
HEIF_SIGNATURE = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1)", re.DOTALL)
MIN_OUTLINE_CONTRAST = 24  # gray levels between a visible outline pixel and the background
MAX_INVISIBLE_OUTLINE_FRACTION = 0.2


@dataclass(frozen=True)
class DecodingOptions:
    """Everything besides the file that determines its pixels."""

    shape: tuple[int, ...]  # channels, height, width
    drawing_style: str | None = None  # a key of digit_normalization.STYLES
    background_color: str | None = None
    max_pixel_value: float | None = None
    ignore_extra_bands: bool = False
    strict: bool = True  # False drops extra bands and skips out-of-range files, for schemas without those settings

    @classmethod
    def from_reading(cls, shape: Sequence[int], reading: Mapping[str, Any]) -> Self:
        return cls(
            tuple(shape),
            drawing_style=reading.get("ink"),
            background_color=reading.get("ground"),
            max_pixel_value=reading.get("max_pixel_value"),
            ignore_extra_bands=reading.get("ignore_extra_bands", False),
            strict="ignore_extra_bands" in reading,
        )


def open_file(path: str | Path) -> Image.Image:
    """Open an image lazily. Call this inside `configure_pillow`."""
    if not Path(path).is_file():
        raise ValueError("not a file, or a broken link")

    try:
        return Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        with Path(path).open("rb") as file:
            is_heif = HEIF_SIGNATURE.match(file.read(12))
        if is_heif and "HEIF" not in Image.OPEN:
            raise DataError(
                f"{path} is a HEIC image, which requires the package pi-heif. Run `pip install pi-heif` on a Python"
                " version that it supports, or convert the file to JPEG."
            ) from None
        raise ValueError("not an image, corrupt, or an unsupported pixel format") from None


def load_image(source: str | Image.Image, options: DecodingOptions) -> tuple[Image.Image, float | None]:
    """Return the EXIF-oriented 8-bit image, and its maximum sample if the source has 16- or 32-bit integers."""
    is_16_bit = False
    if isinstance(source, Image.Image):
        name, tags = getattr(source, "filename", "") or "The image", getattr(source, "tag_v2", {})
        image = ImageOps.exif_transpose(source)
    else:
        with open_file(source) as image:
            name, tags = source, getattr(image, "tag_v2", {})
            is_16_bit = bool(re.search(";16[BLN]", str(getattr(image, "tile", "")[:1])))  # in Pillow's raw mode
            draft_side = 512 if options.drawing_style else 2 * max(options.shape[1:])
            image.draft(None, (draft_side, draft_side))  # JPEG decodes several times faster at a reduced scale
            image.load()
            with suppress(Exception):  # corrupt metadata does not invalidate the pixels
                ImageOps.exif_transpose(image, in_place=True)

    if options.strict and has_extra_bands(image, tags):
        if not options.ignore_extra_bands:
            raise DataError(
                f"{name} has {tags[Tag.SamplesPerPixel]} bands, but only gray, color and alpha bands can be read."
                " Train with data.ignore_extra_bands=true to discard the others, or export the 3 that you need as RGB."
            )
        if image.mode == "RGBA" and Tag.ExtraSamples not in tags:
            image = image.convert("RGB")

    if image.mode.startswith(("I", "F")):
        is_12_bit = options.strict and tags.get(Tag.BitsPerSample) == (12,)
        return scale_to_8_bit(image, name, options, is_12_bit)

    if is_16_bit and options.max_pixel_value not in (None, 65535):
        raise DataError(
            f"data.max_pixel_value={options.max_pixel_value} cannot be applied to {name}: only the top 8 bits of a"
            " 16-bit color image are decoded. Rescale the files to the range [0, 65535], or convert them to 8 bits."
        )
    return image, int(np.asarray(image.convert("RGB")).max()) * 256 + 255 if is_16_bit else None


def has_extra_bands(image: Image.Image, tags: Mapping[int, Any]) -> bool:
    """Detect TIFF bands that Pillow discards, or reads as alpha although ExtraSamples does not declare them so."""
    is_undeclared_alpha = image.mode == "RGBA" and Tag.SamplesPerPixel in tags and Tag.ExtraSamples not in tags
    return is_undeclared_alpha or tags.get(Tag.SamplesPerPixel, 1) > len(image.getbands())


def scale_to_8_bit(
    image: Image.Image, name: str, options: DecodingOptions, is_12_bit: bool
) -> tuple[Image.Image, float | None]:
    """Return `image` rescaled to 8 bits (`Image.convert` would clip), and its maximum if the range is 16-bit."""
    values = np.asarray(image)
    max_value = options.max_pixel_value or (1 if image.mode == "F" else 4095 if is_12_bit else 65535)
    if not 0 <= values.min() <= values.max() <= max_value:
        reason = f"values from {values.min():g} to {values.max():g}, outside [0, {max_value:g}]"
        if options.strict:
            raise DataError(f"{name} has {reason}. Rescale the files, or train with a higher data.max_pixel_value.")
        raise ValueError(reason)

    scaled = Image.fromarray((values * np.float32(255 / max_value)).round().astype(np.uint8))
    if "transparency" in image.info:
        scaled.putalpha(Image.fromarray(values != image.info["transparency"]))
    return scaled, float(values.max()) if max_value == 65535 else None


def convert_to_pixels(image: Image.Image, options: DecodingOptions) -> np.ndarray:
    """Resize or normalize `image` to a uint8 array of `options.shape`."""
    channels, height, width = options.shape
    if options.drawing_style:
        return normalize_drawing(image, options.drawing_style, height)[None]

    image = flatten_alpha(image, options.background_color)
    image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3)
    return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB"))).transpose(2, 0, 1)


def flatten_alpha(image: Image.Image, background_color: str | None) -> Image.Image:
    """Return an L or RGB image, composited over `background_color` or else over a contrasting color."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        background = Image.new("RGBA", image.size, background_color or select_background_color(image))
        image = Image.alpha_composite(background, image)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def select_background_color(image: Image.Image) -> str:
    """Return the first of white, black and gray that keeps the outline of an RGBA image visible."""
    min_alpha, max_alpha = image.getchannel("A").getextrema()
    if min_alpha == max_alpha:
        return "white"

    pixels = np.asarray(image)
    is_opaque = pixels[..., 3] > (min_alpha + max_alpha) / 2  # type: ignore[operator]
    padded = np.pad(is_opaque, 1, "edge")
    is_interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    outline = pixels[is_opaque & ~is_interior, :3]

    if (outline.min(1) > 255 - MIN_OUTLINE_CONTRAST).mean() < MAX_INVISIBLE_OUTLINE_FRACTION:
        return "white"
    return "black" if (outline.max(1) < MIN_OUTLINE_CONTRAST).mean() < MAX_INVISIBLE_OUTLINE_FRACTION else "gray"


@contextmanager
def configure_pillow() -> Iterator[None]:
    """Register the decoders, enforce MAX_PIXELS and silence metadata warnings. Restore the last two on exit."""
    Image.init()
    with suppress(ImportError):  # `open_file` reports the missing package if a file requires it
        import pi_heif

        pi_heif.register_heif_opener()

    previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous_limit


def decode_in_parallel[Item](
    decode: Callable[[Item], Any], items: Iterable[Item], shape: Sequence[int]
) -> Iterator[list[tuple[Item, Any]]]:
    """Yield bounded batches of (item, result), in order. For an unreadable file, the result is the reason as a str."""

    def try_decode(item: Item) -> Any:
        try:
            return decode(item)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            return f"over the limit of {MAX_PIXELS:,} pixels"
        except (MemoryError, DataError):
            raise
        except Exception as error:  # decoders raise many exception types
            return getattr(error, "strerror", None) or str(error).strip() or type(error).__name__

    thread_count = min(16, cpu_count())
    batch_size = max(thread_count, min(256, 2**24 // prod(shape)))
    with ThreadPoolExecutor(thread_count) as pool:  # Pillow releases the GIL
        for batch in batched(items, batch_size):
            with configure_pillow():
                results = list(pool.map(try_decode, batch))
            yield list(zip(batch, results))


def format_file_list(template: str, lines: Sequence[str], limit: int = 3) -> str:
    """Insert the file count at the {} in `template`, and append the first `limit` lines."""
    remainder = [f"... and {len(lines) - limit:,} more"] if len(lines) > limit else []
    file_count = f"{len(lines):,} file{'s' * (len(lines) != 1)}"
    return "\n  ".join([template.replace("{}", file_count, 1), *lines[:limit], *remainder])
