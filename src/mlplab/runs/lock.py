"""Exclusive locks between processes, which do not outlive their holder.

The kernel releases an flock when its holder dies. On a file system without flock, as on some clusters, the lock is a
lease: its holder touches a marker file periodically, and a waiter takes over after `LEASE_SECONDS` without a touch.
"""

import errno
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import filelock

from mlplab.errors import RunError

LOCK_FILE = ".lock"
LEASE_SECONDS = 30.0
MAX_CONCURRENT_WAITS = 128


@contextmanager
def lock_directory(directory: Path, timeout: float = 1.0) -> Iterator[None]:
    """Lock `directory`. `timeout`, in seconds, allows for a concurrent `is_locked` and for exiting workers."""
    try:
        lock = acquire_lock(directory / LOCK_FILE, timeout=timeout)
    except filelock.Timeout:
        raise RunError(f"{directory} is in use by another mlplab process. Wait for it, or stop it.") from None

    with lock:
        yield


def validate_unlocked(*directories: Path) -> None:
    """Raise RunError if a directory is locked. The waits overlap, since each stale lease costs `LEASE_SECONDS`."""

    def probe_lock(directory: Path) -> None:
        with lock_directory(directory):
            pass

    with ThreadPoolExecutor(MAX_CONCURRENT_WAITS) as pool:
        list(pool.map(probe_lock, directories))


def is_locked(directory: Path) -> bool:
    """Return whether `directory` is locked, without waiting and without removing an expired lease."""
    path = directory / LOCK_FILE
    if not path.exists():
        return False

    try:
        if not supports_flock(directory):
            return time.time() - path.stat().st_mtime < LEASE_SECONDS
        with filelock.FileLock(path, timeout=0):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # a read-only directory, or a lease that was just released
        return False


def acquire_lock(path: Path, timeout: float = -1) -> AbstractContextManager[object]:
    """Acquire the lock at `path`, and return a context manager that releases it.

    Raises filelock.Timeout after `timeout` seconds, plus `LEASE_SECONDS` for a lease. -1 waits indefinitely.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if supports_flock(path.parent):
        return filelock.FileLock(path).acquire(timeout=timeout)

    lease = filelock.SoftFileLease(
        path,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / 6,
        on_compromise=lambda _: exit_after_lease_loss(path),
    )
    return lease.acquire(timeout=timeout if timeout < 0 else timeout + LEASE_SECONDS)


def supports_flock(directory: Path) -> bool:
    if sys.platform == "win32":  # filelock uses the native equivalent
        return True

    import fcntl

    with tempfile.TemporaryFile(dir=directory) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

    return True


def exit_after_lease_loss(path: Path) -> None:
    """Exit without saving: the lease expired, as in a suspended job, and another process may own the files."""
    print(f"Stopping: this process no longer holds the lock {path}.", file=sys.stderr, flush=True)
    os._exit(1)
