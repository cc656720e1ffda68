import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mlplab.errors import RunError
from mlplab.runs import lock
from mlplab.runs.lock import is_locked, lock_directory, validate_unlocked

LEASE_SECONDS = 2.0

# Holds a lease on the working directory as a process of another node, whose PID cannot be probed from this one.
REMOTE_HOLDER = f"""
import os, socket, sys
from pathlib import Path
from unittest.mock import patch

with patch("socket.gethostname", return_value="other-node"):
    from mlplab.runs import lock

    lock.LEASE_SECONDS = {LEASE_SECONDS}
    lock.supports_flock = lambda directory: False
    with lock.lock_directory(Path.cwd()):
        print("locked", flush=True)
        sys.stdin.read()
"""


@pytest.fixture
def no_flock(monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", raise_not_implemented)
    monkeypatch.setattr(lock, "LEASE_SECONDS", LEASE_SECONDS)


@pytest.fixture
def remote_holder(no_flock):
    command = [sys.executable, "-c", REMOTE_HOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "locked\n"
        assert "other-node" in Path(lock.LOCK_FILE).read_text()
        yield process
        process.kill()


def test_flock_is_exclusive_until_released(tmp_path):
    with lock_directory(tmp_path):
        assert is_locked(tmp_path)
        with pytest.raises(RunError, match="in use"), lock_directory(tmp_path, timeout=0):
            pass

    assert not is_locked(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [lock.LOCK_FILE]


def test_lease_of_a_live_holder_does_not_expire(remote_holder, tmp_path):
    with pytest.raises(RunError, match="in use"):
        validate_unlocked(tmp_path)

    assert is_locked(tmp_path)
    assert remote_holder.poll() is None


def test_lease_of_a_holder_killed_on_another_node_expires(remote_holder, tmp_path):
    remote_holder.kill()
    remote_holder.wait()

    validate_unlocked(tmp_path / "unlocked", tmp_path)

    assert not list(tmp_path.rglob(lock.LOCK_FILE))


def test_holder_exits_when_it_loses_the_lease(remote_holder, tmp_path):
    (tmp_path / lock.LOCK_FILE).unlink()

    with lock_directory(tmp_path):
        assert remote_holder.wait(timeout=60) == 1


def test_clock_skew_does_not_break_a_live_lease(remote_holder, tmp_path, monkeypatch):
    get_time = lock.time.time
    monkeypatch.setattr(lock.time, "time", lambda: get_time() + 3600)

    with pytest.raises(RunError, match="in use"):
        validate_unlocked(tmp_path)

    assert remote_holder.poll() is None


def test_expired_marker_is_not_locked(no_flock, tmp_path):
    marker = tmp_path / lock.LOCK_FILE
    marker.touch()
    os.utime(marker, (0, 0))

    assert not is_locked(tmp_path)
    assert marker.exists()
