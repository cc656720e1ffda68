"""Decoding and prediction inputs: file formats, arrays and drawings."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from mlplab import DigitsDataModule, ImageFolderDataModule, MNISTDataModule
from mlplab.data.loader import to_float
from mlplab.errors import DataError
from mlplab.readers.images.inputs import read_inputs, read_labeled

RGB_SCHEMA = {"shape": [3, 16, 16], "reading": {}, "classes": ["a", "b", "c"]}
GRAY_SCHEMA = {"shape": [1, 16, 16], "reading": {}}
MNIST_SCHEMA = {"shape": [1, 28, 28], "reading": {"ink": "MNIST"}}


def read_pixels(sources, schema=RGB_SCHEMA):
    return torch.cat([to_float(chunk.inputs) for chunk in read_inputs(sources, schema)])


def compute_distance(first, second):
    return (first - second).abs().mean().item()


def create_photo(seed=0, size=(120, 80)):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC)


def save_image(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def draw_seven(background="white", foreground="black", size=(300, 300), corner=(80, 50), scale=20, width=20):
    image = Image.new("RGBA", size, background)
    points = [(corner[0] + x * scale, corner[1] + y * scale) for x, y in [(0, 0), (7, 0), (2, 10)]]
    ImageDraw.Draw(image).line(points, foreground, width, joint="curve")
    return image


def test_prediction_and_training_decode_identical_oriented_pixels():
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(create_photo(), "photos/a/1.jpg", quality=95)
    save_image(create_photo().rotate(90, expand=True), "photos/a/2.jpg", quality=95, exif=exif)
    save_image(create_photo(1), "photos/b/3.png")
    save_image(create_photo(2), "photos/b/4.png")
    data = ImageFolderDataModule("photos", image_size=16, test_size=0)
    inputs = read_pixels(["photos"], data.schema)
    assert torch.equal(inputs, to_float(data.examples.inputs))
    assert compute_distance(inputs[0], inputs[1]) < 0.01
    with Image.open("photos/a/2.jpg") as opened:
        assert all(compute_distance(image, inputs[0]) < 0.01 for image in read_pixels([opened] * 4))
        assert opened.size == (80, 120)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_grayscale_is_scaled_without_clipping(suffix):
    files = [
        save_image(Image.fromarray(np.full((9, 9), value, np.uint16)), f"{value}.{suffix}") for value in (16384, 49152)
    ]
    assert read_pixels(files).mean((1, 2, 3)).tolist() == pytest.approx([0.25, 0.75], abs=0.005)


def test_downsampling_is_antialiased():
    checkerboard = Image.fromarray(np.indices((333, 333)).sum(0) % 2 == 0)
    assert (read_pixels([checkerboard]) - 0.5).abs().max() < 0.02


def test_fully_transparent_image_is_white():
    assert read_pixels([Image.new("RGBA", (9, 9), (255, 0, 0, 0))]).min() == 1


def test_published_format_variants_decode_correctly(real_data_directory, capsys):
    pytest.importorskip("pi_heif")
    directory = real_data_directory / "image-variants"
    (chunk,) = read_inputs([directory], RGB_SCHEMA)
    images = {Path(name).name: to_float(image) for name, image in zip(chunk.names, chunk.inputs)}
    assert len(images) == len(list(directory.glob("*/*"))) and not capsys.readouterr().err
    equal_pairs = [(name, name.replace("basi", "basn")) for name in images if name.startswith("basi")]
    equal_pairs += [(name, "hopper.ppm") for name in images if name.startswith("hopper.")]
    equal_pairs += [("Portrait_1.jpg", f"Portrait_{orientation}.jpg") for orientation in (3, 6)]
    equal_pairs += [("pil_sample_rgb.jpg", name) for name in ("pil_sample_cmyk.jpg", "tiff_strip_cmyk_jpeg.tif")]
    equal_pairs += [("tbrn2c08.png", name) for name in ("tbbn2c16.png", "tbbn3p08.png", "tp1n3p08.png")]
    assert [pair for pair in equal_pairs if compute_distance(images[pair[0]], images[pair[1]]) > 0.02] == []
    for name in ("basn0g16.png", "16_bit_binary.pgm"):
        assert 0.4 < images[name].mean() < 0.6


def test_unreadable_and_oversized_files_are_skipped_and_reported(capsys):
    save_image(create_photo(), "new/good.png")
    Path("new/text.jpg").write_text("<html>")
    content = Path("new/good.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 16000, 16000) + content[24:29]
    Path("new/huge.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    assert len(read_pixels(["new"])) == 1
    message = capsys.readouterr().err
    assert all(fragment in message for fragment in ("2 files", "text.jpg", "huge.png: over the limit of 250,000,000"))
    with pytest.raises(DataError, match=r"(?s)No images could be read.*text\.jpg"):
        read_pixels(["new/text.jpg"])


@pytest.mark.parametrize(("sources", "cause"), [(["no.png"], "not exist"), (["."], "no images"), ([], "No images")])
def test_empty_input_raises(sources, cause):
    with pytest.raises(DataError, match=cause):
        read_pixels(sources)


def test_directories_are_read_recursively_in_natural_order():
    for name in ("10.png", "2.png", "deep/1.png", "._2.png", "__MACOSX/2.png"):
        save_image(create_photo(), f"new/{name}")
    (chunk,) = read_inputs(["new", create_photo()], RGB_SCHEMA)
    assert chunk.names == [*(str(Path("new", name)) for name in ("2.png", "10.png", "deep/1.png")), 1]


def test_inputs_are_consumed_in_bounded_chunks():
    images = iter([create_photo(size=(4, 4))] * 5000)
    first = next(read_inputs(images, RGB_SCHEMA))
    assert len(first.names) + len(list(images)) == 5000 and len(first.names) < 1000


def test_labels_of_the_test_split_match_by_name():
    for directory in ("train/a", "train/b", "val/c"):
        save_image(create_photo(), f"photos/{directory}/1.png")
    with pytest.raises(DataError, match="no test split"):
        read_labeled("photos", RGB_SCHEMA)
    assert next(read_labeled("photos/val", RGB_SCHEMA)).targets.tolist() == [2]
    save_image(create_photo(), "photos/test/b/1.png")
    assert next(read_labeled("photos", RGB_SCHEMA)).targets.tolist() == [1]
    assert next(read_labeled("photos/train", RGB_SCHEMA)).targets.tolist() == [0, 1]
    save_image(create_photo(), "photos/test/zebra/1.png")
    with pytest.raises(DataError, match="no class 'zebra'"):
        read_labeled("photos", RGB_SCHEMA)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 5), st.sampled_from([1, 3]), st.integers(5, 12), st.integers(5, 12))
def test_all_array_layouts_give_equal_inputs(count, channels, height, width):
    schema = {"shape": [channels, height, width], "reading": {}}
    pixels = np.random.default_rng(0).integers(0, 256, (count, channels, height, width), np.uint8)
    batches = [pixels, pixels.transpose(0, 2, 3, 1), pixels.reshape(count, -1)] + [pixels[:, 0]] * (channels == 1)
    for batch in batches:
        for array in (batch, batch / 255, torch.tensor(batch), torch.tensor(batch / 255, requires_grad=True)):
            torch.testing.assert_close(read_pixels(array, schema), torch.tensor(pixels) / 255)
            torch.testing.assert_close(read_pixels(array[0], schema), torch.tensor(pixels[:1]) / 255)


@pytest.mark.parametrize("schema", [RGB_SCHEMA, GRAY_SCHEMA, MNIST_SCHEMA])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_resized_array_matches_its_image(schema, mode):
    image = create_photo().convert(mode)
    assert torch.equal(read_pixels(np.asarray(image), schema), read_pixels([image], schema))
    assert torch.equal(read_pixels([np.asarray(image) / 255] * 2, schema), read_pixels([image] * 2, schema))


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.full((2, 16, 16), 200.0), "got float64 from 200"),
        (np.full((2, 16, 16), np.nan), "from nan"),
        (np.ones((2, 16, 16), np.int64), "got int64"),
        (np.zeros((5, 255)), r"\[5, 255\].*rows of 256"),
        (np.zeros((2, 7, 16, 16)), "Cannot interpret"),
        (np.zeros((0, 16, 16)), "empty"),
    ],
)
def test_invalid_array_raises(array, cause):
    with pytest.raises(DataError, match=cause):
        read_pixels(array, GRAY_SCHEMA)


@pytest.mark.parametrize(
    "drawing",
    [
        draw_seven("black", "white"),
        draw_seven((0, 0, 0, 0), "black"),
        draw_seven((0, 0, 0, 0), "white"),
        draw_seven((200, 190, 170), "blue").convert("RGB"),
        draw_seven(size=(900, 500), corner=(780, 30), scale=6, width=6),
        draw_seven(width=2),
        ImageOps.expand(draw_seven().convert("RGB"), 3, "black"),
        draw_seven(size=(3000, 2200), scale=100, width=100, corner=(300, 300)),
    ],
)
def test_drawing_is_normalized_like_mnist(drawing):
    drawing.putpixel((5, 290), drawing.getpixel((150, 50)))  # an isolated foreground pixel
    (image,), (expected,) = read_pixels([drawing, draw_seven()], MNIST_SCHEMA)
    assert (image > 0.2).any(1).sum() in (19, 20) and image.max() == 1
    assert torch.cosine_similarity(image.flatten(), expected.flatten(), 0) > 0.75
    assert [(image.sum(axis) @ torch.arange(28.0) / image.sum()).round() for axis in (0, 1)] == [14, 14]


def test_uniform_drawing_is_all_zeros():
    assert read_pixels([Image.new("RGB", (50, 50), "white"), Image.new("RGBA", (50, 50))], MNIST_SCHEMA).max() == 0


def test_digits_images_are_unchanged():
    data = DigitsDataModule()
    images = [Image.fromarray(image[0].numpy()) for image in data.examples.inputs]
    for sources in (images, data.examples.inputs):
        assert torch.equal(read_pixels(sources, data.schema), to_float(data.examples.inputs))


def test_mnist_images_are_unchanged_and_recovered_after_inversion_and_resizing(real_data_directory):
    pixels = MNISTDataModule(real_data_directory / "MNIST/..").examples.inputs[:3000]
    assert torch.equal(read_pixels(pixels, MNIST_SCHEMA), to_float(pixels))
    inverted = [ImageOps.invert(Image.fromarray(image[0].numpy())).resize((150, 150)) for image in pixels[:100]]
    assert compute_distance(read_pixels(inverted, MNIST_SCHEMA), to_float(pixels[:100])) < 0.03
