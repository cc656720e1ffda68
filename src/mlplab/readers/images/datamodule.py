"""A DataModule for one directory per class, with or without train/, val/ and test/."""

import copy
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlplab.data.datamodule import TensorDataModule
from mlplab.data.examples import Examples
from mlplab.data.groups import find_group_first_rows, merge_groups
from mlplab.data.loader import DeviceTensors
from mlplab.data.splits import Rows
from mlplab.errors import ConfigError, DataError, validate_choice
from mlplab.files import expand_path
from mlplab.readers.images.backbone import BackboneFiles, find_backbone_files
from mlplab.readers.images.cache import FeatureCache, PixelCache, PixelIndex
from mlplab.readers.images.decoding import DecodingOptions, format_file_list
from mlplab.readers.images.discovery import (
    LAYOUT_HELP,
    ImageFile,
    find_image_files,
    find_layout,
    find_unlabeled_layout,
)
from mlplab.schema import NUMERIC_TASKS, get_input_shape

DEFAULT_SIDE, MAX_SIDE, MAX_VIEWS = 32, 4096, 100
MIN_SUBDIRECTORIES = 3  # per class: one for each split
SPLIT_LABELS = {"train": "training", "val": "validation", "test": "test"}


@dataclass
class LoadedImages:
    """The readable images of a dataset."""

    classes: list[str]
    files: list[ImageFile]
    labels: np.ndarray
    splits: np.ndarray  # the name of each image's predefined split
    keys: np.ndarray  # uint64 prefixes of the file digests
    pixels: Tensor
    index: PixelIndex


class RandomView(nn.Module):
    """Maps [batch, views, features] to [batch, features] by sampling one view per row."""

    packable = True

    def forward(self, views: Tensor) -> Tensor:
        rows = torch.arange(len(views), device=views.device)
        return views[rows, torch.randint(views.shape[1], (len(views),), device=views.device)]


class ImageFolderDataModule(TensorDataModule):
    """Loads images as pixels, or as the features of a frozen `backbone`. docs/images.md describes the arguments."""

    def __init__(
        self,
        path: str | Path,
        image_size: int | Sequence[int] | None = None,
        channels: int = 3,
        split_by_folder: bool | None = None,
        backbone: str | Path | None = None,
        views: int = 2,
        max_pixel_value: float | None = None,
        ignore_extra_bands: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        parse_image_size(image_size)
        validate_choice("data.channels", channels, (1, 3))
        validate_choice("data.split_by_folder", split_by_folder, (None, True, False))
        validate_choice("data.ignore_extra_bands", ignore_extra_bands, (True, False))
        if not path:
            raise ConfigError(f"data.path is required.{LAYOUT_HELP}")
        if self.task in NUMERIC_TASKS:
            raise ConfigError(f"data.task={self.task} requires numeric targets, but image directories are classes.")
        if backbone and self.task == "reconstruction":
            raise ConfigError("data.task=reconstruction reconstructs pixels. Remove data.backbone.")
        if type(views) is not int or not 1 <= views <= MAX_VIEWS:
            raise ConfigError(f"data.views must be an integer from 1 to {MAX_VIEWS}, got {views!r}.")
        is_valid_maximum = type(max_pixel_value) in (int, float) and 0 < (max_pixel_value or 0) < math.inf
        if max_pixel_value is not None and not is_valid_maximum:
            raise ConfigError(f"data.max_pixel_value must be a positive number or null, got {max_pixel_value!r}.")

        self.path, self.image_size, self.channels = path, image_size, channels
        self.split_by_folder, self.backbone, self.views = split_by_folder, backbone, views
        self.max_pixel_value, self.ignore_extra_bands = max_pixel_value, ignore_extra_bands
        self.feature_cache: FeatureCache | None = None  # set by `load` if there is a backbone

    @property
    def saved_schema(self) -> Any:
        """The inherited schema if it is an image model's, and otherwise an empty dictionary."""
        return self.inherited_schema if self.inherited_schema and self.inherited_schema["kind"] == "image" else {}

    @property
    def shape(self) -> list[int]:
        """The configured [channels, height, width]. A saved schema overrides it."""
        if self.image_size is None and self.backbone_files:
            return [int(self.channels), *self.backbone_files.default_size]
        return [int(self.channels), *parse_image_size(self.image_size)]

    @property
    def reading(self) -> dict[str, Any]:
        """The schema's `reading`: a saved model's, updated with the decoding settings that differ from the default."""
        settings = {"max_pixel_value": self.max_pixel_value, "ignore_extra_bands": self.ignore_extra_bands}
        if not self.saved_schema:
            return settings
        return self.saved_schema["reading"] | {name: value for name, value in settings.items() if value}

    @property
    def decoding_options(self) -> DecodingOptions:
        shape = get_input_shape(self.saved_schema) if self.saved_schema else self.shape
        return DecodingOptions.from_reading(shape, self.reading)

    @cached_property
    def backbone_files(self) -> BackboneFiles | None:
        record = self.reading.get("backbone")
        if self.backbone and self.inherited_schema and not record:
            raise ConfigError("The init_from model was trained without a backbone. Remove init_from or data.backbone.")

        name = self.backbone or (record and record["name"])
        return find_backbone_files(str(name), record) if name else None

    def load(self) -> Examples:
        messages: list[str] = []
        images = self.read_images(messages)
        predefined = select_predefined_splits(images, np.array(images.index.duplicate_groups), messages)
        messages += describe_remaining_duplicates(images, predefined)

        groups: Any = np.array(images.index.near_duplicate_groups)
        if self.split_by_folder is not False and (len(predefined) < 3 or self.folds):
            groups = merge_groups(groups, group_by_subdirectory(images, bool(self.split_by_folder), messages))

        val_rows, test_rows = predefined.get("val"), predefined.get("test")
        rows = self.split(predefined["train"], images.labels, groups, val_rows, test_rows, images.keys)
        group_count = len(np.unique(groups))
        if not len(rows["val"]) and self.val_size and group_count < len(groups) and self.stored_split is None:
            raise DataError(
                f"No images are left for validation: the {len(groups):,} files in {self.path} form only"
                f" {group_count:,} groups of duplicates or subdirectories. Add distinct images, or a val/ directory."
            )
        messages.append(self.describe_splits(rows, predefined, len(images.classes)))

        digests = list(images.index.digests.values())
        examples = Examples(
            images.pixels,
            torch.from_numpy(images.labels),
            images.classes,
            rows,
            kind="image",
            reading=self.reading,
            notes=messages,
            names=[Path(file.path).name for file in images.files],
            fingerprint=hashlib.sha256("".join(digests).encode()).hexdigest(),
            keys=images.keys,
            groups=groups,
        )
        if not (files := self.backbone_files):
            return examples

        record = self.reading.get("backbone") or files.create_record(images.pixels.shape[1:])
        self.feature_cache = FeatureCache(files, self.decoding_options, images.pixels, digests)
        return replace(
            examples,
            inputs=self.feature_cache.load_features(range(len(digests)))[:, 0],
            images=images.pixels,
            reading=self.reading | {"backbone": record | {"name": files.name}},
            fingerprint=examples.fingerprint + files.hashes["sha256"],
        )

    def read_images(self, messages: list[str]) -> LoadedImages:
        """Discover and decode the images. Report ignored and unreadable files in `messages`."""
        root = expand_path(self.path).absolute()
        is_labeled = self.task != "reconstruction"
        layout = (None if is_labeled else find_unlabeled_layout(root)) or find_layout(root)
        if "train" not in layout:
            raise DataError(f"{root} has no train/ with class directories.{LAYOUT_HELP}")

        classes = list(layout["train"])
        if is_labeled and len(classes) < 2:
            raise DataError(f"{root} has only one class: {classes}.{LAYOUT_HELP}")
        if set(self.saved_schema.get("classes", ())) == set(classes):
            classes = list(self.saved_schema["classes"])

        options = self.decoding_options
        if list(options.shape) != self.shape:
            messages.append(f"Using the saved model's image shape (channels, height, width): {options.shape}.")

        files, ignored_paths = find_image_files(root, layout, classes)
        if ignored_paths:
            messages.append(format_file_list("Ignored {} of other types or outside class directories:", ignored_paths))

        pixels, index = PixelCache(root, options).load_pixels(files)
        validate_bit_depth(index.max_samples, options)
        if errors := [f"{path}: {reason}" for path, reason in index.errors.items()]:
            messages.append(format_file_list("Skipped {} that could not be read:", errors, limit=20))

        files = [file for file in files if file.path in index.digests]
        if empty_labels := set(range(len(classes))) - {file.label for file in files if file.split == "train"}:
            directory = layout["train"][classes[min(empty_labels)]]
            problem = f"The class {directory} has no readable images. Add some, or remove it.{LAYOUT_HELP}"
            raise DataError("\n".join([problem, *messages]))

        labels = np.array([file.label for file in files], np.int64)
        keys = np.array([int(digest[:15], 16) for digest in index.digests.values()], np.uint64)
        return LoadedImages(classes, files, labels, np.array([file.split for file in files]), keys, pixels, index)

    def get_training_source(self, storage_device: torch.device) -> tuple[DeviceTensors, nn.Module | None]:
        """With a backbone, precompute `views` augmented views per training image, from which each step samples."""
        if self.augment is None or self.feature_cache is None:
            return super().get_training_source(storage_device)

        augment = copy.deepcopy(self.augment).cpu().train()
        key = storage_device, self.feature_cache.identify_augmentation(augment)
        if key not in self.device_tensors:
            rows = self.examples.rows["train"]
            inputs = self.examples.inputs[:, None].repeat(1, 1 + self.views, 1)
            inputs[rows, 1:] = self.feature_cache.load_features(rows.tolist(), augment, self.views)
            self.device_tensors[key] = DeviceTensors(replace(self.examples, inputs=inputs), storage_device)
        return self.device_tensors[key], RandomView()

    def describe_splits(self, rows: dict[str, Rows], predefined: dict[str, Rows], class_count: int) -> str:
        parts = [f"{len(rows['train']):,} images for training"]
        for split in ("val", "test"):
            origin = "predefined" if split in predefined else "drawn from the training images"
            origin = f"fold {self.fold}" if self.folds and split == "val" else origin
            parts.append(f"{len(rows[split]):,} for {SPLIT_LABELS[split]}" + f" ({origin})" * bool(len(rows[split])))
        return f"{class_count} classes: " * (class_count > 1) + f"{', '.join(parts)}."


def parse_image_size(size: Any) -> list[int]:
    sides: Any = list(size) if isinstance(size, Sequence) else [DEFAULT_SIDE if size is None else size] * 2
    if len(sides) != 2 or not all(type(side) is int and 1 <= side <= MAX_SIDE for side in sides):
        raise ConfigError(f"data.image_size must be a side or [height,width], from 1 to {MAX_SIDE}, got {size}.")
    return sides


def validate_bit_depth(max_samples: dict[str, float], options: DecodingOptions) -> None:
    """Raise if the 16-bit files could hold either dark 16-bit images or data of at most 14 bits."""
    max_sample = int(max(max_samples.values(), default=0))
    if options.strict and options.max_pixel_value is None and 0 < max_sample < 2**14:
        raise DataError(
            f"The bit depth of the 16-bit images, such as {next(iter(max_samples))}, is ambiguous: no value exceeds"
            f" {max_sample}. Set data.max_pixel_value={2 ** max_sample.bit_length() - 1} for"
            f" {max_sample.bit_length()}-bit data, or data.max_pixel_value=65535 to read them as nearly black."
        )


def select_predefined_splits(images: LoadedImages, groups: np.ndarray, messages: list[str]) -> dict[str, Rows]:
    """Return the rows of each split directory, without those whose duplicate group occurs in a later split."""
    rows = {}
    is_held_out = np.zeros(len(groups), bool)
    for split in ("test", "val", "train"):
        is_member = images.splits == split
        is_duplicate = is_member & np.isin(groups, groups[is_held_out])
        is_excluded = is_duplicate & np.isin(images.labels, images.labels[is_member & ~is_duplicate])  # keep each class
        is_held_out |= is_member

        if is_member.any():
            rows[split] = np.flatnonzero(is_member & ~is_excluded)
        if paths := [images.files[row].path for row in np.flatnonzero(is_excluded)]:
            template = f"Excluded {{}} from {SPLIT_LABELS[split]} as duplicates of held-out images:"
            messages.append(format_file_list(template, paths))
    return rows


def describe_remaining_duplicates(images: LoadedImages, predefined: dict[str, Rows]) -> list[str]:
    """Return warnings about near-duplicates across predefined splits, and identical files with different labels."""
    rows = np.concatenate(list(predefined.values()))  # test first, so a group's first row is in its latest split
    matches = rows[find_group_first_rows(np.array(images.index.near_duplicate_groups)[rows])]
    leaks = [(row, match) for row, match in zip(rows, matches) if images.splits[row] != images.splits[match]]

    first_rows = find_group_first_rows(images.keys)
    conflicts = [(row, first_rows[row]) for row in np.flatnonzero(images.labels != images.labels[first_rows])]

    findings = {
        "Kept {} similar to held-out images. If they show the same subjects, metrics will be optimistic:": leaks,
        "Check the labels of {} with an identical file in another class:": conflicts,
    }
    return [
        format_file_list(template, [f"{images.files[row].path}, {images.files[other].path}" for row, other in pairs])
        for template, pairs in findings.items()
        if pairs
    ]


def group_by_subdirectory(images: LoadedImages, is_forced: bool, messages: list[str]) -> np.ndarray | None:
    """Group the training images at the first depth at which every class has MIN_SUBDIRECTORIES groups.

    Subdirectories with equal names form one group across classes, since one patient can have images in several.
    """
    is_training = images.splits == "train"
    paths = [tuple(file.subdirectories) if file.split == "train" else () for file in images.files]

    group_count = 0
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(parts[:depth]) or f"/{row}" for row, parts in enumerate(paths)]  # empty: a unique name
        groups = np.unique(names, return_inverse=True)[1]
        if groups.max() + 1 == len(groups):
            break

        group_count = len({parts[:depth] for parts in paths if parts})
        group_labels = np.unique(np.stack([images.labels, groups])[:, is_training], axis=1)[0]
        if min(group_count, *np.bincount(group_labels)) >= MIN_SUBDIRECTORIES or (is_forced and group_count > 1):
            messages.append(
                f"Each of {group_count:,} subdirectories is a group that stays in one split."
                " data.split_by_folder=false mixes them."
            )
            return groups

    if group_count > 1:
        messages.append(
            f"A class has fewer than {MIN_SUBDIRECTORIES} subdirectories, so their images are mixed across splits. If"
            " a subdirectory is one patient or video, metrics will be optimistic: set data.split_by_folder=true."
        )
    return None
