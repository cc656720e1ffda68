"""Handling of termination signals and closed output pipes."""

import _thread
import errno
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TextIO

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class StopSignalHandler:
    """Converts SIGINT, SIGTERM and SIGHUP to KeyboardInterrupt, on which trials save their checkpoints."""

    def __init__(self) -> None:
        self.first_signal: int | None = None

        for signal_number in STOP_SIGNALS:
            if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                signal.signal(signal_number, self.handle_signal)

    def handle_signal(self, signal_number: int, frame: object) -> None:
        if self.first_signal is None:
            self.first_signal = signal_number
            threading.Thread(target=repeat_interrupt, daemon=True).start()

        if signal_number == signal.SIGINT or not is_handling_interrupt():  # only a second Ctrl-C aborts the cleanup
            raise KeyboardInterrupt

    def close(self) -> None:
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN if self.first_signal else signal.SIG_DFL)


def repeat_interrupt() -> None:
    """Simulate SIGTERM until the process exits, because some code (numpy's import) suppresses KeyboardInterrupt."""
    while True:
        time.sleep(0.25)
        _thread.interrupt_main(signal.SIGTERM)


def is_handling_interrupt() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt | GeneratorExit):
        error = error.__context__
    return error is not None


class PipeSafeStream:
    """An output stream that discards text after its pipe or terminal is closed, instead of raising OSError."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.call_safely(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self.call_safely(self.stream.flush)

    def call_safely(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            redirect_to_devnull(self.stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def redirect_to_devnull(stream: TextIO) -> None:
    with open(os.devnull, "wb") as devnull:  # noqa: PTH123
        os.dup2(devnull.fileno(), stream.fileno())


def ignore_broken_pipes() -> None:
    sys.stdout, sys.stderr = PipeSafeStream(sys.stdout), PipeSafeStream(sys.stderr)
