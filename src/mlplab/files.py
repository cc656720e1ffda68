"""Standard directories, atomic writes and overwrite protection."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from mlplab.errors import RunError

Signature = str | Callable[[Path], bool]  # a substring or a predicate that identifies one type of mlplab output


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading ~. Unlike `Path.expanduser`, leave ~name unchanged if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def get_cache_directory() -> Path:
    """Return the directory for downloads and decoded images. It is safe to delete."""
    return Path(os.environ.get("MLPLAB_CACHE") or user_cache_path("mlplab"))


def get_builtin_config_directory() -> Path:
    """Return conf/, which is next to src/ in a checkout and inside the package in a wheel."""
    package = Path(__file__).parent
    return package / "conf" if (package / "conf").is_dir() else package.parents[1] / "conf"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)

    temporary = path.with_name(f".{os.getpid()}.partial.{path.name}")
    try:
        yield temporary
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def remove_partial_files(directory: Path) -> None:
    """Recursively delete the temporary files that killed processes left in `write_atomically`."""
    for path in directory.rglob(".[0-9]*.partial.*"):
        path.unlink(missing_ok=True)


def can_overwrite(path: Path, signature: Signature = "") -> bool:
    """Return whether `path` is absent, empty, or an earlier output that matches `signature`."""
    if not path.is_file():
        return not path.exists()
    if path.stat().st_size == 0:
        return True
    if callable(signature):
        return signature(path)
    return bool(signature) and signature.encode() in path.read_bytes()


def validate_overwrite(path: Path, signature: Signature = "") -> None:
    if not can_overwrite(path, signature):
        raise RunError(f"{path} exists and is not a recognized mlplab output. Choose another name, or delete it.")


@contextmanager
def write_output(path: Path, signature: Signature = "") -> Iterator[Path]:
    """Like `write_atomically`, for a user-specified `path`: raise RunError unless `can_overwrite` allows it."""
    validate_overwrite(path, signature)
    with write_atomically(path) as temporary:
        yield temporary


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def escape_csv_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if not cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        return cell
    try:
        float(cell)
    except ValueError:
        return f"'{cell}"
    return cell
