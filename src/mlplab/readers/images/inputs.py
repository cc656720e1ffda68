"""Read images for prediction and evaluation in bounded chunks, with the preprocessing used in training."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from mlplab.errors import DataError
from mlplab.files import expand_path
from mlplab.readers.chunks import Chunk
from mlplab.readers.images.backbone import load_saved_backbone
from mlplab.readers.images.decoding import (
    DecodingOptions,
    convert_to_pixels,
    decode_in_parallel,
    format_file_list,
    load_image,
)
from mlplab.readers.images.digit_normalization import is_light_on_dark
from mlplab.readers.images.discovery import LAYOUT_HELP, find_layout, validate_classes, walk_images
from mlplab.schema import Schema, get_input_shape

CHANNEL_COUNTS = (1, 3, 4)  # grayscale, RGB, RGBA


class ImageInput(NamedTuple):
    name: str | int
    source: str | Image.Image
    label: int | None = None


def read_inputs(sources: Any, schema: Schema) -> Iterator[Chunk]:
    """Read files, directories and PIL images, or one array. An in-memory image is named by its index."""
    if isinstance(sources, np.ndarray | torch.Tensor):
        return apply_backbone(read_array(sources, schema), schema)

    sources = [sources] if isinstance(sources, str | os.PathLike | Image.Image) else sources
    return apply_backbone(decode_inputs(expand_sources(sources, schema), schema), schema)


def read_labeled(path: str | Path, schema: Schema) -> Iterator[Chunk]:
    """Read class directories. If `path` has several splits, read its test split."""
    layout = find_layout(expand_path(path))
    if len(layout) > 1 and "test" not in layout:
        raise DataError(f"{path} has no test split. To evaluate another split, pass that split's directory.")

    directories = layout.get("test") or next(iter(layout.values()))
    if len(layout) > 1:
        print(f"Reading {next(iter(directories.values())).parent}", file=sys.stderr)

    classes = [name.replace("/", "_") for name in schema["classes"]]  # "T-shirt/top" is not a valid directory name
    validate_classes(directories, classes, "The model")
    if not any(any(walk_images(directory)) for directory in directories.values()):
        raise DataError(f"{path} has no images in its class directories.{LAYOUT_HELP}")

    labels = {directory: classes.index(name) for name, directory in directories.items()}
    inputs = (ImageInput(file, file, label) for directory, label in labels.items() for file in walk_images(directory))
    return apply_backbone(decode_inputs(inputs, schema), schema)


def apply_backbone(chunks: Iterator[Chunk], schema: Schema) -> Iterator[Chunk]:
    if "backbone" not in schema["reading"]:
        return chunks

    backbone = load_saved_backbone(schema["reading"]["backbone"])
    return (replace(chunk, inputs=backbone.compute_features(chunk.inputs), images=chunk.inputs) for chunk in chunks)


def expand_sources(sources: Iterable[Any], schema: Schema) -> Iterator[ImageInput]:
    for index, source in enumerate(sources):
        if isinstance(source, Image.Image):
            yield ImageInput(index, source)
        elif isinstance(source, np.ndarray | torch.Tensor):
            images = reshape_to_batch(source, get_input_shape(schema))
            if len(images) != 1:
                raise DataError(f"Input {index} holds {len(images)} images. Pass one array, or a list of images.")
            yield ImageInput(index, convert_to_image(images[0]))
        elif not isinstance(source, str | os.PathLike):
            raise DataError(f"Expected image files, directories, PIL images or an array, got {type(source).__name__}.")
        elif (path := expand_path(source)).is_dir():
            if not any(walk_images(path)):
                raise DataError(f"{path} contains no images.")
            yield from (ImageInput(file, file) for file in walk_images(path))
        elif path.exists():
            yield ImageInput(str(path), str(path))
        else:
            raise DataError(f"{path} does not exist.")


def decode_inputs(inputs: Iterable[ImageInput], schema: Schema) -> Iterator[Chunk]:
    options = DecodingOptions.from_reading(get_input_shape(schema), schema["reading"])
    lock = Lock()

    def decode_input(item: ImageInput) -> np.ndarray:
        if isinstance(item.source, Image.Image):
            with lock:  # the same lazily loaded image can occur twice
                item.source.load()
        return convert_to_pixels(load_image(item.source, options)[0], options)

    errors, has_decoded = [], False
    for batch in decode_in_parallel(decode_input, inputs, options.shape):
        errors += [f"{item.name}: {result}" for item, result in batch if isinstance(result, str)]
        if decoded := [(item.name, result, item.label) for item, result in batch if not isinstance(result, str)]:
            has_decoded = True
            names, images, labels = zip(*decoded)
            pixels = torch.from_numpy(np.stack(images)).contiguous()
            yield Chunk(list(names), pixels, None if labels[0] is None else torch.tensor(labels))

    if not has_decoded:
        raise DataError(format_file_list("No images could be read from {}:", errors, limit=20))
    if errors:
        print(format_file_list("Skipped {} that could not be read:", errors, len(errors)), file=sys.stderr)


def read_array(array: np.ndarray | torch.Tensor, schema: Schema) -> Iterator[Chunk]:
    """Yield chunks of `array`. Images that match the model's input are not quantized; the others are decoded."""
    images = reshape_to_batch(array, get_input_shape(schema))
    max_value = 255 if images.dtype == np.uint8 else 1
    has_input_shape = list(images.shape[1:]) == list(get_input_shape(schema))

    chunk_size = max(1, 2**20 // prod(images.shape[1:]))
    for start in range(0, len(images), chunk_size):
        batch = images[start : start + chunk_size]
        if has_input_shape and (not schema["reading"].get("ink") or is_light_on_dark(batch * (255 / max_value)).all()):
            pixels = torch.from_numpy(batch.astype(np.uint8 if max_value == 255 else np.float32, order="C"))
            yield Chunk(list(range(start, start + len(batch))), pixels)
        else:
            inputs = (ImageInput(index, convert_to_image(image)) for index, image in enumerate(batch, start))
            yield from decode_inputs(inputs, schema)


def reshape_to_batch(array: np.ndarray | torch.Tensor, shape: Sequence[int]) -> np.ndarray:
    """Return an [images, channels, height, width] view. The model's input `shape` resolves ambiguous layouts."""
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    validate_pixels(array)
    if array.ndim in (1, 2) and array.shape[-1] == prod(shape):
        return array.reshape(-1, *shape)

    has_input_size = list(array.shape[-2:]) == list(shape[1:])
    is_channels_last = array.ndim > 2 and array.shape[-1] in CHANNEL_COUNTS and not has_input_size
    images = array
    if array.ndim == 2 and (has_input_size or max(array.shape) <= 4 * min(array.shape)):  # one image, not flat rows
        return array[None, None]
    if array.ndim == 3:
        images = array[None] if is_channels_last or len(array) == shape[0] else array[:, None]

    if images.ndim == 4 and images.shape[1] in CHANNEL_COUNTS and not is_channels_last:
        return images
    if images.ndim == 4 and images.shape[3] in CHANNEL_COUNTS:
        return images.transpose(0, 3, 1, 2)
    raise DataError(
        f"Cannot interpret an array of shape {list(array.shape)} as images. Expected"
        f" [images, {', '.join(map(str, shape))}]; other sizes, channels last, a single image and rows of"
        f" {prod(shape)} values are also accepted."
    )


def validate_pixels(array: np.ndarray) -> None:
    if not array.size:
        raise DataError(f"The array of shape {list(array.shape)} is empty.")
    if array.dtype == np.uint8 or (array.dtype.kind in "fb" and -1e-3 <= array.min() <= array.max() <= 1.001):
        return

    value_range = f" from {array.min():g} to {array.max():g}" if array.dtype.kind in "fiu" else ""
    raise DataError(f"Pixels must be uint8 from 0 to 255, or floats from 0 to 1, got {array.dtype}{value_range}.")


def convert_to_image(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8:
        pixels = (pixels * 255.0).round().astype(np.uint8)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
