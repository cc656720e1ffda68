"""Discover the splits, classes and image files in a directory tree."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mlplab.errors import DataError, suggest_choice

IMAGE_SUFFIX = re.compile(r"\.(jpe?g?|jfif|mpo|png|gif|bmp|webp|avif|hei[cf]|tiff?|p[bgpn]m|jp2|tga)$", re.IGNORECASE)
IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
SPLIT_PATTERN = re.compile(
    r"(?:(?:seg|images?|data)[ _-])?"
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation|ate)?)?|dev|eval)|(?P<test>test(?:ing)?))"
    r"[ _-]?(?:set|data|dataset|images|imgs|dir)?",
    re.IGNORECASE,
)
LAYOUT_HELP = """ Expected one directory per class, with or without splits:
  photos/cat/1.jpg      or      photos/train/cat/1.jpg
  photos/dog/2.jpg              photos/train/dog/2.jpg
                                photos/val/cat/3.jpg     (val/ and test/ are optional)"""

Layout = dict[str, dict[str, Path]]  # split name -> class name -> directory


class ImageFile(NamedTuple):
    path: str  # relative to the dataset root
    split: str
    label: int
    subdirectories: list[str]  # between the class directory and the file


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that compares the digit runs in `name` as integers, so that "2" precedes "10"."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))], name


def list_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the entries in natural order, without hidden files and IGNORED_NAMES."""
    try:
        entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
    except OSError as error:
        raise DataError(f"Cannot list {directory}: {error.strerror}.") from error

    entries = [entry for entry in entries if entry.name.lower() not in IGNORED_NAMES]
    return sorted(entries, key=lambda entry: get_natural_sort_key(entry.name))


def walk_files(directory: str | Path, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield file paths recursively. Follow symbolic links, unless they form a cycle."""
    real_path = os.path.realpath(directory)
    if any(Path(ancestor).is_relative_to(real_path) for ancestor in ancestors):
        return

    for entry in list_entries(directory):
        if entry.is_dir():
            yield from walk_files(entry.path, (*ancestors, real_path))
        else:
            yield entry.path


def walk_images(directory: str | Path) -> Iterator[str]:
    return filter(IMAGE_SUFFIX.search, walk_files(directory))


def list_subdirectories(directory: Path) -> dict[str, Path]:
    """Return subdirectories by NFC-normalized name, since macOS decomposes accented characters."""
    entries = list_entries(directory)
    return {unicodedata.normalize("NFC", entry.name): Path(entry) for entry in entries if entry.is_dir()}


def has_classes(directory: Path) -> bool:
    return any(any(walk_images(child)) for child in list_subdirectories(directory).values())


def has_top_level_images(directory: Path) -> bool:
    return any(IMAGE_SUFFIX.search(entry.name) for entry in list_entries(directory))


def skip_wrapper_directories(directory: Path) -> Path:
    """Descend into the single directory that extracting an archive creates around the classes."""
    children = list(list_subdirectories(directory).values())
    if len(children) != 1 or not has_classes(children[0]):
        return directory
    if has_top_level_images(children[0]) and len(list_subdirectories(children[0])) == 1:
        return directory
    return skip_wrapper_directories(children[0])


def find_split_directories(root: Path) -> dict[Path, str]:
    matches = {path: SPLIT_PATTERN.fullmatch(name) for name, path in list_subdirectories(root).items()}
    return {path: str(match.lastgroup) for path, match in matches.items() if match}


def find_layout(root: Path) -> Layout:
    """Return the class directories of each labeled split. Without split directories, all are in "train"."""
    if not root.is_dir():
        raise DataError(f"{root} is not a directory.{' Extract it first.' if root.is_file() else ''}{LAYOUT_HELP}")

    root = skip_wrapper_directories(root)
    children = list_subdirectories(root)
    if not children:
        raise DataError(f"{root} has no class directories.{LAYOUT_HELP}")

    split_names = find_split_directories(root)
    labeled = [path for path in split_names if has_classes(path)]
    if not labeled:
        # "train" beside "bus" is a class name, but "train" beside "test" is a split name.
        if {"train"} < set(split_names.values()):
            raise DataError(f"{next(iter(split_names))} has no class directories with images.{LAYOUT_HELP}")
        return {"train": children}

    others = [path for path in children.values() if path not in split_names and any(walk_images(path))]
    if len(split_names) == 1 and others:
        raise DataError(f"Cannot infer if {labeled[0]} and {others[0]} are splits or classes. Rename one.{LAYOUT_HELP}")

    directories: dict[str, Path] = {}
    for path in labeled:
        split = split_names[path]
        if directories.setdefault(split, path) != path:
            raise DataError(f"{directories[split]} and {path} are both the {split} split. Keep one of them.")
    return {split: list_subdirectories(skip_wrapper_directories(path)) for split, path in directories.items()}


def find_unlabeled_layout(root: Path) -> Layout | None:
    """Return a single-class layout if images are directly in `root` or in its train/ directory."""
    if not root.is_dir():
        return None

    directories = {split: path for path, split in find_split_directories(root).items()}
    if "train" not in directories:
        directories = {"train": root}
    if not has_top_level_images(directories["train"]):
        return None
    return {split: {"images": path} for split, path in directories.items()}


def find_image_files(root: Path, layout: Layout, classes: list[str]) -> tuple[list[ImageFile], list[str]]:
    """Return the images in the class directories, and the relative paths of all other files."""
    assignments: dict[str, tuple[str, int]] = {}
    for split, directories in layout.items():
        validate_classes(directories, classes, "The training split")
        assignments |= {str(directory): (split, classes.index(name)) for name, directory in directories.items()}

    files, ignored_paths = [], []
    prefix_length = len(str(root / "_")) - 1
    for path in walk_files(root):
        directory = path
        while directory and directory not in assignments:
            directory = directory.rpartition(os.sep)[0]

        if directory and IMAGE_SUFFIX.search(path):
            subdirectories = path[len(directory) :].split(os.sep)[1:-1]  # noqa: PTH206
            files.append(ImageFile(path[prefix_length:], *assignments[directory], subdirectories))
        else:
            ignored_paths.append(path[prefix_length:])
    return files, ignored_paths


def validate_classes(directories: dict[str, Path], classes: Sequence[str], owner: str) -> None:
    for name, directory in directories.items():
        if name not in classes:
            raise DataError(f"{owner} has no class {name!r}, found at {directory}. {suggest_choice(name, classes)}")
