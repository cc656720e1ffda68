"""A frozen, pretrained timm model that maps images to features. Its weights are read from safetensors only."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

import torch
from loky import cpu_count
from torch import Tensor, nn

from mlplab.data.loader import to_float
from mlplab.errors import ConfigError, DataError, is_out_of_memory, suggest_choice
from mlplab.files import expand_path, get_cache_directory
from mlplab.onednn import use_cpu_threads
from mlplab.seeding import preserve_rng_state

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
HASH_KEYS = {"sha256": WEIGHTS_FILE, "config_sha256": CONFIG_FILE}
MAX_DEFAULT_SIDE = 224  # some backbones were pretrained at far larger sizes, which are slow
CPU_BATCH_VALUES = 2**19  # a larger batch does not fit in the processor's cache

BackboneRecord = Mapping[str, Any]  # schema["reading"]["backbone"]: name, revision, HASH_KEYS and the image shape


class Backbone(nn.Module):
    """Maps [batch, *shape] pixels in [0, 1] to [batch, features]."""

    mean: Tensor
    std: Tensor

    def __init__(self, directory: Path, shape: Sequence[int]) -> None:
        import timm

        super().__init__()
        has_fixed_size = read_pretrained_config(directory).get("fixed_input_size")
        options: dict[str, Any] = {"img_size": tuple(shape[1:])} if has_fixed_size else {}
        net: Any = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0, **options)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(net.pretrained_cfg[name])[:, None, None])
        self.net = net
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.net((images - self.mean) / self.std)  # broadcasts grayscale to three channels

    def compute_features(self, images: Tensor) -> Tensor:
        """Return the features of any number of uint8 or float images, in full float32 precision, on the CPU."""
        device = self.mean.device
        batch_size = max(1, CPU_BATCH_VALUES * (1 if device.type == "cpu" else 16) // prod(images.shape[1:]))

        # All cores are used, since a sweep's other workers wait for these features.
        with torch.no_grad(), use_cpu_threads(cpu_count()), disable_tf32(device):
            return torch.cat([self(to_float(batch.to(device))).cpu() for batch in images.split(batch_size)])


@contextmanager
def disable_tf32(device: torch.device) -> Iterator[None]:
    """Use IEEE float32 for CUDA matmuls and convolutions, so that cached features do not depend on `tf32`."""
    cudnn: Any = torch.backends.cudnn
    backends = [torch.backends.cuda.matmul, cudnn.conv] if device.type == "cuda" else []
    previous_precisions = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, previous_precisions):
            backend.fp32_precision = precision


def build_backbone(directory: Path, shape: Sequence[int]) -> Backbone:
    try:
        with preserve_rng_state():
            backbone = Backbone(directory, shape)
        backbone(torch.zeros(1, *shape))
    except Exception as error:  # timm and safetensors raise many exception types
        if is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise DataError(
            f"Cannot run the backbone {directory} on {shape[1]}×{shape[2]} images: {reason}. Change data.image_size,"
            " or download the files again."
        ) from error
    return backbone


def load_saved_backbone(record: BackboneRecord) -> Backbone:
    """Return the backbone that a saved model was trained with."""
    files = find_backbone_files(record["name"], record)
    return build_cached_backbone(files.directory, tuple(record["shape"]), *files.hashes.values())


@lru_cache(1)
def build_cached_backbone(directory: Path, shape: tuple[int, ...], *hashes: str) -> Backbone:
    """Return a backbone that is cached across `predict` calls. `hashes` only extend the cache key."""
    return build_backbone(directory, shape)


@dataclass
class BackboneFiles:
    name: str  # a hub repository or an absolute path
    directory: Path
    hashes: dict[str, str]  # SHA-256 digests, keyed like HASH_KEYS

    @property
    def default_size(self) -> list[int]:
        input_size = read_pretrained_config(self.directory).get("input_size", [MAX_DEFAULT_SIDE] * 3)
        return [min(side, MAX_DEFAULT_SIDE) for side in input_size[1:]]

    def create_record(self, shape: Sequence[int]) -> dict[str, Any]:
        is_snapshot = not is_path(self.name) and self.directory != get_offline_directory(self.name)
        revision = self.directory.name if is_snapshot else None
        return {"name": self.name, "revision": revision, **self.hashes, "shape": list(shape)}


def find_backbone_files(name: str, record: BackboneRecord | None = None) -> BackboneFiles:
    """Locate `name`: a directory, a timm model or OWNER/MODEL. With `record`, accept only files with its hashes."""
    if expand_path(name).is_dir():
        name = str(expand_path(name).absolute())
    elif record and Path(name).name == Path(record["name"]).name:  # a relative path, from another working directory
        name = record["name"]
    elif not is_path(name):
        name = resolve_repository(name)

    mismatch = None
    for directory in iterate_candidate_directories(name, record):
        hashes = hash_files(directory)
        changed = [file for key, file in HASH_KEYS.items() if record and hashes[key] != record[key]]
        if not changed:
            return BackboneFiles(name, directory, hashes)
        mismatch = mismatch or directory / changed[0]

    if record and mismatch:
        raise DataError(
            f"{mismatch} differs from the backbone that this model was trained with: {record['name']}, SHA-256"
            f" {record['sha256']}. Put the original files in {get_offline_directory(record['name'])}, or retrain."
        )
    hint = f" If it has moved, copy it to {get_offline_directory(name)}." if record else ""
    raise DataError(f"The backbone {name} is not a directory with {CONFIG_FILE} and {WEIGHTS_FILE}.{hint}")


def iterate_candidate_directories(name: str, record: BackboneRecord | None) -> Iterator[Path]:
    """Yield local directories, then cached hub snapshots, then a download. The caller stops at the first match."""
    if is_path(name):
        yield from filter(Path.is_dir, [Path(name), get_offline_directory(name)])
        return
    yield from filter(Path.is_dir, [get_offline_directory(name)])

    revision = (record or {}).get("revision") or "main"
    if snapshot := find_cached_snapshot(name, revision):
        yield snapshot
    if record:  # `record` may have no revision, and other revisions may hold identical files
        from huggingface_hub import constants

        snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").glob("*")
        yield from (path for path in snapshots if find_cached_snapshot(name, path.name))
    if not snapshot:
        yield download_snapshot(name, revision)


def is_path(name: str) -> bool:
    return Path(name).is_absolute() or name.startswith((".", "~")) or name.count("/") > 1 or name.endswith("/")


def get_offline_directory(name: str) -> Path:
    """Return the directory in which a user can put the files of a backbone that cannot be downloaded."""
    return get_cache_directory() / "backbones" / Path(name).name


def resolve_repository(name: str) -> str:
    name = name.removeprefix("hf-hub:")
    if "/" in name:
        return name
    if get_offline_directory(name).is_dir() or find_cached_snapshot(f"timm/{name}", "main"):
        return f"timm/{name}"  # without importing timm, which takes seconds

    import timm

    def get_repository(model_name: str) -> str | None:
        with suppress(RuntimeError):  # an unknown tag
            return getattr(timm.models.get_pretrained_cfg(model_name), "hf_hub_id", None)
        return None

    if repository := get_repository(name):
        return repository

    hub_models = [model_name for model_name in timm.list_pretrained() if get_repository(model_name)]
    raise ConfigError(
        f"data.backbone={name} is neither a directory nor a timm model with weights on the Hugging Face hub."
        f" {suggest_choice(name, hub_models)}"
    )


def find_cached_snapshot(repository: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # an invalid repository name
        paths = [try_to_load_from_cache(repository, file, revision=revision) for file in HASH_KEYS.values()]
        if all(isinstance(path, str) for path in paths):
            return Path(str(paths[0])).parent
    return None


def download_snapshot(repository: str, revision: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        directory = Path(hf_hub_download(repository, CONFIG_FILE, revision=revision)).parent
        read_config(directory)  # reject other models before the large download
        hf_hub_download(repository, WEIGHTS_FILE, revision=directory.name)
    except DataError:
        raise
    except Exception as error:  # the client and its HTTP library raise many exception types
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise DataError(
            f"The backbone is not cached, and the download failed ({reason}). Get {CONFIG_FILE} and {WEIGHTS_FILE} of"
            f" the Hugging Face model {repository} (revision {revision}), and put them in"
            f" {get_offline_directory(repository)}"
        ) from error
    return directory


def hash_files(directory: Path) -> dict[str, str]:
    try:
        config_digest = hashlib.sha256(json.dumps(read_config(directory), sort_keys=True).encode())
        with (directory / WEIGHTS_FILE).open("rb") as file:
            weights_digest = hashlib.file_digest(file, "sha256")
    except OSError as error:
        raise DataError(
            f"Cannot read {error.filename}: {error.strerror}. A backbone directory holds {CONFIG_FILE} and"
            f" {WEIGHTS_FILE}, as written by timm.models.save_for_hf(model, DIRECTORY, safe_serialization=True)."
        ) from error
    return {"sha256": weights_digest.hexdigest(), "config_sha256": config_digest.hexdigest()}


def read_config(directory: Path) -> dict[str, Any]:
    with suppress(ValueError):
        config = json.loads((directory / CONFIG_FILE).read_bytes())
        if isinstance(config, dict) and "architecture" in config:
            return config
    raise DataError(f"{directory / CONFIG_FILE} does not describe a timm model. Choose from timm.list_pretrained().")


def read_pretrained_config(directory: Path) -> dict[str, Any]:
    config = read_config(directory)
    return config.get("pretrained_cfg", config)  # older models have no such section
