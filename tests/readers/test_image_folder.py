"""Discovery of splits and classes, and the pixel cache."""

import os
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mlplab import ImageFolderDataModule
from mlplab.errors import ConfigError, DataError
from mlplab.files import get_cache_directory
from mlplab.readers.images.cache import PixelCache


def write_image(path):
    """Write noise seeded by `path`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(zlib.crc32(str(path).encode()))
    Image.fromarray(generator.integers(0, 256, (9, 12, 3), np.uint8)).save(path)


def write_classes(*directories, count=10):
    for directory in directories:
        for index in range(count):
            write_image(f"photos/{directory}/{index}.bmp")


def create_datamodule(path="photos", **options):
    return ImageFolderDataModule(path, **{"image_size": 8} | options)


def get_split_sizes(data):
    return [len(data.examples.rows[split]) for split in ("train", "val", "test")]


def get_messages(data):
    return "\n".join(data.examples.notes)


def get_pixel_set(data, split):
    return {image.numpy().tobytes() for image in data.examples.inputs[data.examples.rows[split]]}


@pytest.fixture
def decoded_paths(monkeypatch):
    """The relative paths passed to PixelCache.decode_file."""
    paths, decode_file = [], PixelCache.decode_file
    monkeypatch.setattr(PixelCache, "decode_file", lambda cache, path: paths.append(path) or decode_file(cache, path))
    return paths


def test_drawn_splits_are_stratified_and_depend_on_split_seed():
    write_classes("cat", count=40)
    write_classes("dog", count=20)
    data = create_datamodule(val_size=0.2, test_size=0.1)
    counts = {split: data.examples.targets[rows].bincount().tolist() for split, rows in data.examples.rows.items()}
    assert counts == {"train": [28, 14], "val": [8, 4], "test": [4, 2]}
    assert get_pixel_set(data, "val") == get_pixel_set(create_datamodule(val_size=0.2, test_size=0.1), "val")
    assert get_pixel_set(data, "val") != get_pixel_set(
        create_datamodule(val_size=0.2, test_size=0.1, split_seed=1), "val"
    )


def test_split_is_independent_of_image_size_and_channels():
    write_classes("cat", "dog")
    small, wide = create_datamodule(), create_datamodule(image_size=[4, 6], channels=1)
    assert wide.schema["shape"] == [1, 4, 6]
    assert small.fingerprint == wide.fingerprint


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("Training", "Validation", "Testing"),
        ("dataset/training_set", "dataset/valid", "dataset/test_set"),
        ("seg_train/seg_train", "dev", "TEST DATA"),
    ],
)
def test_common_split_names_are_recognized(names):
    for name, count in zip(names, (4, 3, 2)):
        write_classes(f"{name}/cat", f"{name}/dog", count=count)
    assert get_split_sizes(create_datamodule()) == [8, 6, 4]


def test_predefined_validation_split_is_not_used_for_testing():
    write_classes("train/cat", "train/dog", "val/cat", "val/dog")
    data = create_datamodule()
    assert get_split_sizes(data) == [17, 20, 3]
    assert not get_pixel_set(data, "test") & (get_pixel_set(data, "val") | get_pixel_set(data, "train"))
    assert "3 for test (drawn from the training images)" in get_messages(data)
    assert get_split_sizes(create_datamodule(test_size=0)) == [20, 20, 0]


def test_unlabeled_test_directory_is_ignored_and_reported():
    write_classes("train/cat", "train/dog", "test")
    assert sum(get_split_sizes(create_datamodule())) == 20
    assert "Ignored 10 files" in get_messages(create_datamodule())


@pytest.mark.parametrize("classes", [["bus", "train"], ["invalid", "valid"], [str(index) for index in range(12)]])
def test_classes_are_in_natural_sort_order(classes):
    write_classes(*classes, count=4)
    assert create_datamodule().schema["classes"] == classes


def test_labels_match_by_name_when_validation_lacks_a_class():
    colors = {"a": (255, 0, 0), "b": (0, 255, 0), "c": (0, 0, 255)}
    for directory in ("train/a", "train/b", "train/c", "val/b", "val/c"):
        Path("photos", directory).mkdir(parents=True)
        for index in range(4):
            Image.new("RGB", (8, 8), colors[directory[-1]]).save(f"photos/{directory}/{index}.png")
    data = create_datamodule()
    assert get_split_sizes(data)[:2] == [12, 8]
    assert torch.equal(data.examples.inputs[:, :, 0, 0].argmax(1), data.examples.targets)
    assert "metrics will be optimistic" in get_messages(data)
    write_classes("val/d")
    with pytest.raises(DataError, match="no class 'd'"):
        get_split_sizes(create_datamodule())


def test_hidden_files_and_link_cycles_are_ignored():
    write_classes("cat", "dog")
    expected = create_datamodule().fingerprint
    for ignored_path in (
        ".ipynb_checkpoints/x.png",
        "cat/.ipynb_checkpoints/x.png",
        "cat/._x.png",
        "__MACOSX/cat/x.png",
    ):
        write_image(f"photos/{ignored_path}")
    Path("photos/dog/Thumbs.db").write_bytes(b"metadata")
    Path("photos/dog/loop").symlink_to("..")
    assert create_datamodule().fingerprint == expected
    assert "Ignored" not in get_messages(create_datamodule())


def test_linked_and_nested_directories_are_read():
    write_classes("cat/indoors", "cat/outdoors")
    write_image("elsewhere/1.PNG")
    Path("photos/dog").symlink_to(Path("elsewhere").absolute())
    assert create_datamodule().examples.targets.bincount().tolist() == [20, 1]


@pytest.mark.parametrize("options", [{"split_seed": 0}, {"split_seed": 1}, {"folds": 3, "fold": 1}])
def test_identical_files_share_a_split(options):
    write_classes("cat", "dog")
    for name in ("cat", "dog"):
        shutil.copytree(f"photos/{name}", f"photos/{name}/copies")
    train, val, test = (get_pixel_set(create_datamodule(**options), split) for split in ("train", "val", "test"))
    assert val and test and len(train) + len(val) + len(test) == 20


def test_identical_files_are_excluded_from_the_earlier_predefined_split():
    write_classes(*(f"{split}/{name}" for split in ("train", "val", "test") for name in ("cat", "dog")), count=3)
    for source, copy in [("test/cat", "train/cat"), ("test/dog", "val/dog"), ("val/dog", "train/dog")]:
        shutil.copy(f"photos/{source}/0.bmp", f"photos/{copy}/copy.bmp")
    assert get_split_sizes(create_datamodule()) == [6, 6, 6]
    assert "Excluded 2 files from training" in get_messages(create_datamodule())


def test_identical_files_with_different_labels_are_reported():
    write_classes("cat", "dog")
    shutil.copy("photos/cat/0.bmp", "photos/dog/copy.bmp")
    assert f"{Path('dog/copy.bmp')}, {Path('cat/0.bmp')}" in get_messages(create_datamodule())


def test_unreadable_files_are_reported_on_every_run():
    write_classes("cat", "dog")
    Path("photos/cat/empty.jpg").touch()
    Path("photos/cat/cut.bmp").write_bytes(Path("photos/cat/0.bmp").read_bytes()[:100])
    Path("photos/dog/link.png").symlink_to("nowhere")
    for data in (create_datamodule(), create_datamodule()):
        assert sum(get_split_sizes(data)) == 20
        assert all(
            fragment in get_messages(data) for fragment in ("Skipped 3 files", "empty.jpg", "cut.bmp", "link.png")
        )


@pytest.mark.parametrize(
    ("directories", "cause"),
    [
        ([], "not a directory"),
        (["."], "no class directories"),
        (["cat"], "only one class"),
        (["train", "test"], "no class directories with images"),
        (["test/cat", "val/cat"], "no train/"),
        (["train/cat", "train/dog", "holdout/cat"], "splits or classes"),
    ],
)
def test_invalid_layout_error_shows_the_expected_layout(directories, cause):
    write_classes(*directories, count=2)
    with pytest.raises(DataError, match=f"(?s){cause}.*photos/train/cat/1.jpg"):
        get_split_sizes(create_datamodule())


def test_empty_class_raises():
    write_classes("cat", "dog")
    Path("photos/bird").mkdir()
    with pytest.raises(DataError, match=r"(?s)bird has no readable images.*photos/cat/1\.jpg"):
        get_split_sizes(create_datamodule())


@pytest.mark.parametrize(
    "options",
    [
        {"image_size": 0},
        {"image_size": "32x32"},
        {"image_size": 1e9},
        {"channels": 2},
        {"max_pixel_value": 0},
        {"max_pixel_value": "12bit"},
        {"ignore_extra_bands": "x"},
    ],
)
def test_invalid_setting_raises(options):
    with pytest.raises(ConfigError, match=f"data.{next(iter(options))}"):
        create_datamodule(**options)


def test_saved_schema_determines_shape_and_class_order():
    write_classes("cat", "dog")
    data = create_datamodule()
    data.inherited_schema = create_datamodule(image_size=5, channels=1).schema | {"classes": ["dog", "cat"]}
    assert data.schema["shape"] == [1, 5, 5] and data.schema["classes"] == ["dog", "cat"]
    assert data.examples.targets.tolist() == [1] * 10 + [0] * 10


def test_cache_is_rebuilt_after_an_edit_and_keeps_one_version(decoded_paths):
    write_classes("cat", "dog")
    first = create_datamodule()
    before = first.examples.inputs.clone()
    assert (
        len(decoded_paths) == 20 and create_datamodule().fingerprint == first.fingerprint and len(decoded_paths) == 20
    )

    edited, stats = Path("photos/dog/3.bmp"), Path("photos/dog/3.bmp").stat()
    write_image("other.bmp")
    edited.write_bytes(Path("other.bmp").read_bytes())
    os.utime(edited, ns=(stats.st_atime_ns, stats.st_mtime_ns))  # restore mtime; the size is unchanged
    changed = create_datamodule()
    assert changed.fingerprint != first.fingerprint
    assert len(list(get_cache_directory().rglob("*.uint8"))) == 1
    assert torch.equal(first.examples.inputs, before)  # an existing mapping is unaffected
    assert torch.equal(changed.examples.inputs, create_datamodule(shutil.copytree("photos", "fresh")).examples.inputs)


def test_fingerprint_is_independent_of_path_and_mtime():
    write_classes("cat", "dog")
    before = create_datamodule().fingerprint
    os.utime("photos/cat/0.bmp", (0, 0))
    assert create_datamodule().fingerprint == before
    assert create_datamodule(shutil.move("photos", "moved")).fingerprint == before


def test_concurrent_runs_decode_once(decoded_paths):
    write_classes("cat", "dog", count=50)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: create_datamodule().examples.inputs, range(3))
    assert len(decoded_paths) == 100 and all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("pattern", ["*.uint8", "index.json"])
def test_corrupt_cache_is_rebuilt(pattern):
    write_classes("cat", "dog")
    before = create_datamodule().examples.inputs.clone()
    os.truncate(next(get_cache_directory().rglob(pattern)), 10)
    assert torch.equal(create_datamodule().examples.inputs, before)


def test_unwritable_cache_error_names_the_environment_variable(monkeypatch):
    write_classes("cat", "dog")
    monkeypatch.setenv("MLPLAB_CACHE", "photos/cat/0.bmp")
    with pytest.raises(DataError, match="MLPLAB_CACHE"):
        get_split_sizes(create_datamodule())


def test_dataset_larger_than_device_memory_streams_from_the_cache():
    write_classes("cat", "dog")
    data = create_datamodule(batch_size=4)
    batches = data.batches("train", torch.device("meta"))  # a device without storage
    assert batches.inputs.data_ptr() == data.examples.inputs.data_ptr()
    assert [(inputs.device.type, len(inputs)) for inputs, _ in batches] == [("meta", 4)] * 3 + [("meta", 2)]
