"""Files whose data would be lost without a setting or a package: extra bands, bit depths, HEIC and transparency."""

import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from mlplab import ImageFolderDataModule
from mlplab.errors import DataError
from mlplab.readers.images.inputs import read_inputs

LEGACY_SCHEMA = {"kind": "image", "shape": [3, 8, 8], "reading": {}}


def write_dataset(write_file, shape, max_value=255, dtype=np.uint8, suffix="tif"):
    """Call `write_file(path, values)` for two classes of noise, and return the values in dataset order."""
    values = np.random.default_rng(0).integers(0, max_value + 1, (20, *shape)).astype(dtype)
    for index, image in enumerate(values):
        path = Path("images", str(index // 10), f"{index}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, image)
    return values


def write_with_pillow(path, values):
    Image.fromarray(values).save(path)


def write_tiff(path, content, band_count, bit_depth, extra_samples=None):
    """Write an uncompressed 8×8 TIFF with tags that Pillow does not produce."""
    tags = {256: 8, 257: 8, 258: bit_depth, 259: 1, 262: 1 if band_count < 3 else 2, 273: 8, 277: band_count}
    tags |= {278: 8, 279: len(content)} | ({} if extra_samples is None else {338: extra_samples})
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(content))
    path.write_bytes(header + content + struct.pack("<H", len(tags)) + entries + bytes(4))


def write_16_bit_color_png(path, values):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    content = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(content))


def create_datamodule(**options):
    return ImageFolderDataModule("images", image_size=8, **options)


def read_pixels(source, schema):
    return torch.cat([chunk.inputs for chunk in read_inputs(source, schema)])


def assert_pixels_match(data, expected):
    """Check training and prediction pixels against `expected`, which is in [0, 255]."""
    assert np.abs(data.examples.inputs.numpy() - expected).max() < 0.51
    assert torch.equal(read_pixels("images", data.schema), data.examples.inputs)


@pytest.mark.parametrize(("band_count", "extra_samples"), [(4, 0), (4, None), (2, 0)])
def test_extra_band_raises_unless_ignored(band_count, extra_samples):
    def write_file(path, values):
        write_tiff(path, values.tobytes(), band_count, 8, extra_samples)

    values = write_dataset(write_file, (8, 8, band_count))
    with pytest.raises(DataError, match=f"{band_count} bands.*data.ignore_extra_bands=true"):
        _ = create_datamodule().examples
    with pytest.raises(DataError, match="bands"):
        read_pixels("images", LEGACY_SCHEMA | {"reading": {"ignore_extra_bands": False}})

    assert_pixels_match(create_datamodule(ignore_extra_bands=True), values[..., :-1].transpose(0, 3, 1, 2))
    assert len(read_pixels("images", LEGACY_SCHEMA)) == 20


@pytest.mark.parametrize("band_count", [2, 3, 4])
def test_tiff_with_only_color_and_alpha_needs_no_setting(band_count):
    write_dataset(write_with_pillow, (8, 8, band_count))
    assert len(create_datamodule().examples.inputs) == 20


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("max_value", [1023, 4095, 16383])
def test_low_bit_depth_in_16_bit_files_requires_max_pixel_value(max_value, suffix):
    values = write_dataset(write_with_pillow, (8, 8), max_value, np.uint16, suffix)
    for _ in range(2):  # the second load uses the cache
        with pytest.raises(DataError, match=f"data.max_pixel_value={max_value} "):
            _ = create_datamodule().examples

    for setting in (max_value, 65535):
        assert_pixels_match(create_datamodule(max_pixel_value=setting), values[:, None] / setting * 255)


@pytest.mark.parametrize(("max_value", "dtype"), [(65535, np.uint16), (9, np.uint8)])
def test_full_range_16_bit_and_dark_8_bit_images_need_no_setting(max_value, dtype):
    values = write_dataset(write_with_pillow, (8, 8), max_value, dtype)
    assert_pixels_match(create_datamodule(), values[:, None] / np.iinfo(dtype).max * 255)


def test_declared_12_bit_tiff_uses_its_full_range():
    def write_file(path, values):
        write_tiff(path, bytes.fromhex("".join(f"{value:03x}" for value in values.ravel())), 1, 12)

    values = write_dataset(write_file, (8, 8), 4095, np.uint16)
    assert_pixels_match(create_datamodule(), values[:, None] / 4095 * 255)


def test_12_bit_data_in_16_bit_color_files_raises():
    write_dataset(write_16_bit_color_png, (8, 8, 3), 4095, np.uint16, "png")
    with pytest.raises(DataError, match=r"data\.max_pixel_value"):
        _ = create_datamodule().examples
    with pytest.raises(DataError, match="top 8 bits"):
        _ = create_datamodule(max_pixel_value=4095).examples


def test_out_of_range_file_raises_and_is_skipped_only_for_a_legacy_schema():
    write_dataset(write_with_pillow, (8, 8), 1, np.float32)
    write_with_pillow("images/0/bright.tif", np.full((8, 8), 2, np.float32))
    with pytest.raises(DataError, match=r"bright\.tif.*data\.max_pixel_value"):
        _ = create_datamodule().examples

    assert len(create_datamodule(max_pixel_value=2).examples.inputs) == 21
    assert len(read_pixels("images", LEGACY_SCHEMA)) == 20


@pytest.mark.parametrize("name", ["photo.HEIC", "photo.jpg"])
def test_heic_file_without_pi_heif_raises_in_training_and_prediction(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    write_dataset(write_with_pillow, (8, 8, 3), suffix="png")
    schema = create_datamodule().schema

    Path("images/0", name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(DataError, match=f"{name}.*pi-heif"):
        _ = create_datamodule().examples
    with pytest.raises(DataError, match=f"{name}.*pi-heif"):
        read_pixels("images", schema)


@pytest.mark.parametrize(
    "colors", [("white",) * 2, ("black",) * 2, ("white", "black"), ("white", "red"), ("gray",) * 2]
)
def test_shapes_of_any_color_are_visible_on_a_transparent_background(colors):
    image = Image.new("RGBA", (16, 16))
    for left, color in zip((1, 9), colors):
        ImageDraw.Draw(image).rectangle((left, 4, left + 5, 12), color)

    (pixels,) = read_pixels(image, {"shape": [3, 16, 16], "reading": {}}).int()
    assert all((pixels[:, 8, column] - pixels[:, 0, 0]).abs().max() > 100 for column in (3, 12))
