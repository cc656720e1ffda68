"""Images that must share a split, and similar images that must not be excluded."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from mlplab import ImageFolderDataModule
from mlplab.config.compose import Composer


def create_photo(generator):
    return Image.fromarray(generator.integers(0, 256, (5, 5, 3), np.uint8)).resize((64, 48), Image.Resampling.BICUBIC)


def save_image(image, path, **options):
    Path("photos", path).parent.mkdir(parents=True, exist_ok=True)
    image.save(Path("photos", path), **options)


def load_examples(**options):
    return ImageFolderDataModule("photos", image_size=8, **options).examples


def get_subjects(**options):
    """Return the set of subjects in each split. A file's subject is its name up to the first underscore."""
    examples = load_examples(**options)
    return [{examples.names[row].split("_")[0] for row in rows} for rows in examples.rows.values()]


def are_disjoint(splits):
    return all(splits) and not any(first & second for first, second in itertools.combinations(splits, 2))


@pytest.mark.parametrize("seed", range(3))
def test_reencoded_and_resized_images_share_a_drawn_split(seed):
    generator = np.random.default_rng(seed)
    for index in range(24):
        image = create_photo(generator)
        save_image(image, f"{index % 2}/{index}_original.png")
        save_image(image, f"{index % 2}/{index}_reencoded.jpg", quality=int(generator.integers(40, 95)))
        save_image(image.resize(generator.integers(24, 200, 2).tolist()), f"{index % 2}/{index}_resized.jpg")

    assert are_disjoint(get_subjects(split_seed=seed))
    assert len(set(load_examples().groups)) == 24


@pytest.mark.parametrize("seed", range(3))
def test_flipped_and_brightened_images_share_a_drawn_split(seed):
    generator = np.random.default_rng(seed)
    for index in range(24):
        image = create_photo(generator)
        save_image(image, f"{index % 2}/{index}_original.png")
        save_image(ImageOps.mirror(image), f"{index % 2}/{index}_flipped.jpg")
        save_image(ImageEnhance.Brightness(image).enhance(1.2), f"{index % 2}/{index}_brightened.jpg")

    assert are_disjoint(get_subjects(split_seed=seed))
    assert len(set(load_examples().groups)) == 24


def test_flipped_images_of_different_classes_are_distinct():
    generator = np.random.default_rng(0)
    for index in range(20):
        save_image(image := create_photo(generator), f"left/{index}.png")
        save_image(ImageOps.mirror(image), f"right/{index}.png")
    assert len(set(load_examples().groups)) == 40


@pytest.mark.parametrize(("source_split", "target_split"), [("train", "test"), ("test", "train")])
@pytest.mark.parametrize("source_suffix", ["png", "jpg"])
def test_reencoded_test_image_is_excluded_from_training(source_split, target_split, source_suffix):
    generator = np.random.default_rng(0)
    for index in range(24):
        save_image(create_photo(generator), f"train/{index % 2}/unique{index}.png")

    encodings = [("bmp", {}), ("jpg", {}), ("jpg", {"quality": 93, "subsampling": 0}), ("webp", {})]
    for index, ((suffix, options), size) in enumerate(itertools.product(encodings, [(64, 48), (40, 30)])):
        path = f"{source_split}/{index % 2}/{index}_source.{source_suffix}"
        save_image(create_photo(generator), path)
        with Image.open(Path("photos", path)) as source:
            resized = source.resize(size, Image.Resampling.LANCZOS)
        save_image(resized, f"{target_split}/{index % 2}/{index}_target.{suffix}", **options)

    assert are_disjoint(get_subjects())
    assert sum(map(len, load_examples().rows.values())) == 24 + 8


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("suffixes", [["png"], ["jpg"], ["png", "jpg", "webp"]])
def test_similar_but_distinct_images_are_all_used(seed, suffixes):
    generator = np.random.default_rng(seed)
    for subject in range(10):
        base = np.asarray(create_photo(generator))
        for index in range(4):
            image = Image.fromarray((base + generator.normal(0, 3, base.shape)).clip(0, 255).astype(np.uint8))
            split = "test" if index == 0 else "train"
            save_image(image, f"{split}/{subject % 2}/{subject}_{index}.{generator.choice(suffixes)}")

    examples = load_examples()
    assert sum(map(len, examples.rows.values())) == 40
    assert "Kept 30 files" in "".join(examples.notes)


def test_images_of_one_scene_are_split_independently():
    scene = create_photo(np.random.default_rng(0))
    for index in range(40):
        image = scene.copy()
        image.putpixel((index, 9), (255, 255, 255))
        save_image(image, f"{index % 2}/{index}.png")
    assert [*map(len, get_subjects())] == [28, 6, 6]


def test_reencoded_test_image_of_one_scene_is_excluded_from_training():
    generator = np.random.default_rng(0)
    scene = np.asarray(create_photo(generator))
    for index in range(20):
        image = Image.fromarray((scene + generator.normal(0, 8, scene.shape)).clip(0, 255).astype(np.uint8))
        save_image(image, f"train/{index % 2}/{index}.png")
    save_image(image, "test/1/19_reencoded.jpg")

    assert are_disjoint(get_subjects())


@pytest.mark.parametrize("layout", ["{0}/{0}{1}/{0}{1}_{2}", "{0}/p{1}/p{1}_{2}", "{0}/scans/{0}{1}/{2}/{0}{1}_{2}"])
def test_subject_subdirectory_stays_in_one_split(layout):
    generator = np.random.default_rng(0)
    for parts in itertools.product("ab", range(7), range(3)):
        save_image(create_photo(generator), layout.format(*parts) + ".png")

    assert all(are_disjoint(get_subjects(split_seed=seed)) for seed in range(4))
    assert are_disjoint(get_subjects(folds=3, fold=1))
    assert not are_disjoint(get_subjects(split_by_folder=False))


def test_too_few_subdirectories_are_mixed_with_a_warning():
    generator = np.random.default_rng(0)
    for class_name, subdirectory, index in itertools.product("ab", ("indoors", "outdoors"), range(5)):
        save_image(create_photo(generator), f"{class_name}/{subdirectory}/{index}.png")

    examples = load_examples()
    assert all(map(len, examples.rows.values()))
    assert "data.split_by_folder=true" in "".join(examples.notes)


def test_horizontal_flip_is_disabled_by_default():
    overrides = ["data=image_folder", "data.path=photos"]
    assert not Composer().compose(overrides)["augment"].get("horizontal_flip")
    assert Composer().compose([*overrides, "augment=photos"])["augment"]["horizontal_flip"]


def test_reconstruction_needs_no_class_directories():
    generator = np.random.default_rng(0)
    for index in range(20):
        save_image(create_photo(generator), f"{index}.png")
    assert [*map(len, get_subjects(task="reconstruction"))] == [14, 3, 3]
