"""Disk caches of decoded pixels and of backbone features."""

import hashlib
import json
import sqlite3
import sys
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import batched
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from mlplab.data.loader import to_float
from mlplab.errors import DataError
from mlplab.files import get_cache_directory, write_text
from mlplab.readers.images.backbone import BackboneFiles, build_backbone
from mlplab.readers.images.decoding import (
    DecodingOptions,
    convert_to_pixels,
    decode_in_parallel,
    flatten_alpha,
    load_image,
)
from mlplab.readers.images.discovery import ImageFile
from mlplab.readers.images.duplicates import create_thumbnail, group_images
from mlplab.runs.lock import acquire_lock
from mlplab.seeding import preserve_rng_state, seed_host_generators

CACHE_VERSION = 5  # increment when the index, the pixels or the features change
FEATURES_PER_TRANSACTION = 64
AUGMENTATION_PROBE_COUNT = 8

DecodedFile = tuple[np.ndarray, np.ndarray, str, float | None]  # pixels, thumbnail, digest, maximum sample


@contextmanager
def lock_cache_directory(*key: object) -> Iterator[Path]:
    """Yield the directory for `key`. Concurrent runs block here, and then reuse the first one's results."""
    directory = get_cache_directory() / "images" / hashlib.sha256(repr((CACHE_VERSION, key)).encode()).hexdigest()[:16]
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with acquire_lock(directory.with_suffix(".lock")):
            directory.mkdir(exist_ok=True)
            yield directory
    except (OSError, sqlite3.Error) as error:
        raise DataError(
            f"Cannot write the image cache {directory}: {error}. Delete it, set MLPLAB_CACHE to a writable directory"
            " with enough space, or lower data.image_size."
        ) from error


def delete_files(directory: Path) -> None:
    for path in directory.iterdir():
        with suppress(OSError):  # Windows cannot delete a memory-mapped file
            path.unlink()


def create_progress_bar(description: str, total: int) -> tqdm:
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(desc=description, total=total, leave=False, delay=0.2, disable=not is_interactive)


@dataclass
class PixelIndex:
    """Describes one pixel file. Dictionaries are keyed by relative path, and lists have one entry per row."""

    pixel_file: str = ""  # unique per version, since a running trial may still map the previous one
    file_stats: dict[str, list[int]] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # one per readable file, in row order
    max_samples: dict[str, float] = field(default_factory=dict)  # see `load_image`
    errors: dict[str, str] = field(default_factory=dict)  # one message per unreadable file
    duplicate_groups: list[int] = field(default_factory=list)
    near_duplicate_groups: list[int] = field(default_factory=list)


@dataclass
class PixelCache:
    root: Path
    options: DecodingOptions

    def load_pixels(self, files: Sequence[ImageFile]) -> tuple[Tensor, PixelIndex]:
        """Return memory-mapped uint8 [readable files, *shape]. If any file changed, all are decoded again."""
        with lock_cache_directory(str(self.root.resolve()), self.options) as directory:
            index = self.read_index(directory)
            file_stats = {file.path: self.stat_file(file.path) for file in files}

            if list(index.file_stats.items()) != list(file_stats.items()) or self.can_decode_any(list(index.errors)):
                delete_files(directory)
                index = PixelIndex(f"{uuid.uuid4().hex}.uint8", file_stats)
                self.write_cache(directory, index, files)

            pixels = map_file(directory / index.pixel_file, (len(index.digests), *self.options.shape))
            with warnings.catch_warnings(action="ignore"):  # torch warns about a read-only mapping
                return torch.from_numpy(pixels), index

    def stat_file(self, path: str) -> list[int]:
        try:
            stats = (self.root / path).stat()
        except OSError:
            return []
        return [stats.st_size, stats.st_mtime_ns, stats.st_ctime_ns]  # an edit can restore mtime, but not ctime

    def read_index(self, directory: Path) -> PixelIndex:
        """Return the index stored in `directory`, or an empty one if the cache is missing or corrupt."""
        with suppress(OSError, ValueError, TypeError):
            index = PixelIndex(**json.loads((directory / "index.json").read_bytes()))
            if (directory / index.pixel_file).stat().st_size == len(index.digests) * prod(self.options.shape):
                return index
        return PixelIndex()

    def decode_file(self, path: str) -> DecodedFile:
        image, max_sample = load_image(str(self.root / path), self.options)
        flattened = flatten_alpha(image, self.options.background_color)
        pixels = convert_to_pixels(image if self.options.drawing_style else flattened, self.options)

        with (self.root / path).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        return pixels, create_thumbnail(flattened), digest, max_sample

    def can_decode_any(self, paths: list[str]) -> bool:
        """Return whether any of `paths` decodes now. An earlier error may be transient, as on a network drive."""
        batches = decode_in_parallel(self.decode_file, paths, self.options.shape)
        return any(not isinstance(result, str) for batch in batches for _, result in batch)

    def write_cache(self, directory: Path, index: PixelIndex, files: Sequence[ImageFile]) -> None:
        """Decode `files`, fill in `index`, and write it last, so that an interrupted write is never read."""
        thumbnails = []
        with (
            create_progress_bar("Decoding images", len(files)) as progress,
            (directory / index.pixel_file).open("wb") as pixel_file,
        ):
            for batch in decode_in_parallel(self.decode_file, index.file_stats, self.options.shape):
                for path, result in batch:
                    if isinstance(result, str):
                        index.errors[path] = result
                        continue

                    pixels, thumbnail, index.digests[path], max_sample = result
                    pixel_file.write(pixels.tobytes())
                    thumbnails.append(thumbnail)
                    if max_sample is not None:
                        index.max_samples[path] = max_sample
                progress.update(len(batch))

        if readable_files := [file for file in files if file.path in index.digests]:
            groupings = group_images(self.root, readable_files, list(index.digests.values()), np.stack(thumbnails))
            index.duplicate_groups, index.near_duplicate_groups = (groups.tolist() for groups in groupings)

        write_text(directory / "index.json", json.dumps(vars(index)))


def map_file(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    if not shape[0]:
        return np.empty(shape, np.uint8)
    try:
        return np.memmap(path, np.uint8, "c", shape=shape)
    except OSError:  # Linux rejects a copy-on-write mapping larger than its memory
        return np.memmap(path, np.uint8, "r", shape=shape)


@dataclass
class FeatureCache:
    """The backbone features of `pixels`, keyed by the `digests` of their files."""

    backbone_files: BackboneFiles
    options: DecodingOptions
    pixels: Tensor
    digests: Sequence[str]

    def load_features(self, rows: Sequence[int], augment: nn.Module | None = None, view_count: int = 1) -> Tensor:
        """Return [rows, view_count, features]. Each view is one deterministic draw of `augment`."""
        keys = [(f"{self.digests[row]} {view}", row) for row in rows for view in range(view_count)]
        augmentation_id = None if augment is None else self.identify_augmentation(augment)

        with (
            lock_cache_directory(self.backbone_files.hashes, self.options, augmentation_id) as directory,
            closing(sqlite3.connect(directory / "features.sqlite")) as database,
        ):
            database.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, floats BLOB)")
            cached_keys = {key for (key,) in database.execute("SELECT key FROM features")}
            if missing_rows := {key: row for key, row in keys if key not in cached_keys}:
                self.insert_features(database, missing_rows, augment)

            query = "SELECT floats FROM features WHERE key = ?"
            content = bytearray().join(database.execute(query, [key]).fetchone()[0] for key, _ in keys)
        return torch.from_numpy(np.frombuffer(content, np.float32).reshape(len(rows), view_count, -1))

    def insert_features(self, database: sqlite3.Connection, rows: dict[str, int], augment: nn.Module | None) -> None:
        device = "cuda" if torch.cuda.is_initialized() else "cpu"  # only the GPU that this process already uses
        backbone = build_backbone(self.backbone_files.directory, self.options.shape).to(device)

        with create_progress_bar("Computing features", len(rows)) as progress:
            for keys in batched(rows, FEATURES_PER_TRANSACTION):
                images = self.pixels[[rows[key] for key in keys]]
                if augment is not None:
                    images = torch.cat([draw_view(augment, image, key) for key, image in zip(keys, images)])

                blobs = [features.tobytes() for features in backbone.compute_features(images).numpy()]
                with database:
                    database.executemany("INSERT INTO features VALUES (?, ?)", zip(keys, blobs))
                progress.update(len(keys))

    def identify_augmentation(self, augment: nn.Module) -> str:
        """Hash the output of `augment` on fixed noise, since the repr of an arbitrary module can omit parameters."""
        noise = torch.rand(self.options.shape, generator=torch.Generator().manual_seed(0))
        outputs = torch.cat([draw_view(augment, noise, str(index)) for index in range(AUGMENTATION_PROBE_COUNT)])
        return repr(augment) + hashlib.sha256(outputs.numpy().tobytes()).hexdigest()


def draw_view(augment: nn.Module, image: Tensor, key: str) -> Tensor:
    """Return a batch of one view. It is seeded by `key` alone, so all trials and resumed runs get the same view."""
    with preserve_rng_state(), torch.no_grad():
        seed_host_generators("view", key)
        return augment(to_float(image[None]))
