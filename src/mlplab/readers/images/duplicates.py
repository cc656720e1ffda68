"""Find files that contain the same image.

Matching thumbnails make two files near-duplicates, which only share a drawn split. A file is a duplicate, and can be
excluded from a predefined split, only if resizing and re-encoding the other file reproduces its pixels exactly.
"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin

from mlplab.data.groups import find_components
from mlplab.readers.images.decoding import decode_in_parallel, open_file
from mlplab.readers.images.discovery import ImageFile

THUMBNAIL_SHAPE = (8, 8, 3)
NEIGHBOR_COUNT = 8  # comparisons per image; larger groups form transitively
SEARCH_RADIUS = 28  # Euclidean distance between 4×4 grayscale thumbnails: 7 levels per pixel
MAX_RELATIVE_ERROR = 0.3  # RMS difference between two thumbnails, divided by the lower standard deviation
MAX_GROUP_SIZE = 50
NORMALIZED_STANDARD_DEVIATION = 32


def create_thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize(THUMBNAIL_SHAPE[:2], Image.Resampling.BILINEAR, reducing_gap=3).convert("RGB"))


def group_images(
    root: Path, files: Sequence[ImageFile], digests: Sequence[str], thumbnails: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's duplicate group and near-duplicate group. Files with equal `digests` share both."""
    _, rows, digest_ids = np.unique(digests, return_index=True, return_inverse=True)
    labels = np.array([file.label for file in files])[rows]
    splits = np.array([file.split for file in files])

    pairs = find_matching_thumbnails(thumbnails[rows])
    variant_pairs = np.concatenate([pairs, find_variants(thumbnails[rows], labels)])
    near_pairs = np.concatenate(
        [remove_oversized_groups(pairs, len(rows)), remove_oversized_groups(variant_pairs, len(rows))]
    )
    near_duplicate_groups = find_components(len(rows), *near_pairs.T)[digest_ids]

    def is_duplicate_pair(pair: np.ndarray) -> bool:
        first_path, second_path = (root / files[row].path for row in rows[pair])
        with open_file(first_path) as first, open_file(second_path) as second:
            return is_reencoding(first, second) or is_reencoding(second, first)

    # Decoding at full size is slow, and only the groups and pairs that span predefined splits require it.
    split_counts = np.bincount([group for group, _ in set(zip(near_duplicate_groups.tolist(), splits))])
    first_rows, second_rows = rows[pairs].T
    spans_splits = split_counts[near_duplicate_groups[first_rows]] > 1
    candidates = pairs[spans_splits | (splits[first_rows] != splits[second_rows])]

    batches = decode_in_parallel(is_duplicate_pair, candidates, THUMBNAIL_SHAPE)
    is_duplicate = np.array([result is True for batch in batches for _, result in batch], bool)
    return find_components(len(rows), *candidates[is_duplicate].T)[digest_ids], near_duplicate_groups


def remove_oversized_groups(pairs: np.ndarray, image_count: int) -> np.ndarray:
    """Drop the `pairs` of large groups, such as a fixed camera's frames, which could empty the validation split."""
    groups = find_components(image_count, *pairs.T)
    is_oversized = np.bincount(groups)[groups] > min(MAX_GROUP_SIZE, max(2, image_count / 5))
    return pairs[~is_oversized[pairs[:, 0]]]


def find_variants(thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the pairs with equal `labels` that match up to brightness, contrast and a horizontal flip."""
    centered = thumbnails - thumbnails.mean((1, 2, 3), np.float32, keepdims=True)
    scales = NORMALIZED_STANDARD_DEVIATION / centered.std((1, 2, 3), keepdims=True).clip(min=1)
    normalized = (centered * scales + 128).round().clip(0, 255).astype(np.uint8)

    pairs = find_matching_thumbnails(np.concatenate([normalized, normalized[:, :, ::-1]])) % len(thumbnails)
    return pairs[labels[pairs[:, 0]] == labels[pairs[:, 1]]]


def find_matching_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return the [pairs, 2] indices of thumbnails within MAX_RELATIVE_ERROR. A k-d tree avoids comparing all pairs."""
    from scipy.spatial import KDTree

    points = thumbnails.reshape(-1, 4, 2, 4, 6).mean((2, 4)).reshape(-1, 16)
    unique_points, rows, point_ids = np.unique(points, axis=0, return_index=True, return_inverse=True)  # ties are slow
    tree = KDTree(unique_points)
    distances, neighbors = tree.query(unique_points, NEIGHBOR_COUNT + 1, eps=2, distance_upper_bound=3 * SEARCH_RADIUS)
    queries, ranks = np.nonzero(distances < SEARCH_RADIUS)

    neighbor_pairs = np.column_stack([rows[queries], rows[neighbors[queries, ranks]]])
    tied_pairs = np.column_stack([np.arange(len(points)), rows[point_ids.ravel()]])
    pairs = np.unique(np.sort(np.concatenate([neighbor_pairs, tied_pairs])), axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]

    variances = thumbnails.var((1, 2), dtype=np.float32).mean(1)
    blocks = (thumbnails[block].astype(np.float32) for block in np.array_split(pairs, 1 + len(pairs) // 4096))
    squared_errors = np.concatenate([np.square(block[:, 0] - block[:, 1]).mean((1, 2, 3)) for block in blocks])
    return pairs[squared_errors < MAX_RELATIVE_ERROR**2 * variances[pairs].min(1)]


def is_reencoding(source: Image.Image, target: Image.Image) -> bool:
    """Test whether resizing `source` and saving it in the format of `target` reproduces every pixel of `target`."""
    mode = "RGBA" if target.mode == "P" else target.mode
    expected = target.convert(mode).tobytes()

    lossy_encodings: list[dict[str, Any]] = []
    if isinstance(target, JpegImagePlugin.JpegImageFile):
        subsampling = JpegImagePlugin.get_sampling(target)
        lossy_encodings = [{"format": "JPEG", "qtables": target.quantization, "subsampling": subsampling}]
    elif target.format == "WEBP":  # the file does not record its quality
        lossy_encodings = [{"format": "WEBP", "quality": quality} for quality in range(50, 101, 5)]

    for resampling in Image.Resampling if source.size != target.size else [None]:
        resized = source.convert(mode).resize(target.size, resampling)
        if resized.tobytes() == expected:
            return True

        for encoding in lossy_encodings:
            buffer = io.BytesIO()
            resized.save(buffer, **encoding)
            if Image.open(buffer).tobytes() == expected:
                return True
    return False
