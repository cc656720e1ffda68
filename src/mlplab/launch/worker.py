"""The main loop of a worker process. pool.py is the parent's side of the connection.

The parent sends the pickled `PythonArguments`, then requests: ("train", directory, gpu), ("call", function, *args).
The worker sends `Runner` events, ("return", value), ("raise", error) and, before it crashes, ("fatal_error", text).
"""

import gc
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NoReturn

import cloudpickle

from mlplab.config.secrets import redact_secrets
from mlplab.engine.memory import retain_freed_memory
from mlplab.errors import UserError, format_error
from mlplab.files import is_disk_full
from mlplab.launch.signals import ignore_broken_pipes
from mlplab.runs.run import Run


def run_worker(connection: Connection) -> NoReturn:
    ignore_broken_pipes()
    retain_freed_memory()
    for name in ("SIGINT", "SIGHUP", "SIGUSR2"):  # the parent handles these; Slurm sends SIGUSR2 before a timeout
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)

    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=receive_requests, args=(connection, requests), daemon=True).start()

    try:
        process_requests(connection, requests)
    except Exception as error:
        if isinstance(error, UserError) or is_disk_full(error):
            connection.send(("raise", error))
        else:
            connection.send(("fatal_error", format_error(error).splitlines()[0]))
            traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
        finally:
            os._exit(1)  # everything is saved, and interpreter shutdown with torch takes a second


def receive_requests(connection: Connection, requests: SimpleQueue[Any]) -> NoReturn:
    try:
        while True:
            requests.put(connection.recv())
    finally:
        os._exit(1)  # the parent has exited, so release the trials' locks for `resume`


def process_requests(connection: Connection, requests: SimpleQueue[Any]) -> None:
    gc.disable()  # scanning torch's objects would slow its import and every later collection
    import torch
    from tqdm import tqdm

    from mlplab.engine.process_state import preserve_process_state
    from mlplab.engine.runner import Runner

    gc.freeze()
    gc.enable()
    tqdm.set_lock(threading.RLock())  # the default lock is a semaphore, which os._exit would leak

    def send_event(event: str, *details: Any) -> None:
        if event == "done":
            directory, error = details
            if isinstance(error, torch.AcceleratorError):  # the CUDA context is unusable for all trials in this process
                raise error
            error_message = redact_secrets(format_error(error), Run(directory).config) if error else None
            details = directory, isinstance(error, torch.OutOfMemoryError), error_message
        connection.send((event, *details))

    runner = Runner(cloudpickle.loads(requests.get()), send_event)
    signal.signal(signal.SIGTERM, handle_sigterm)

    with preserve_process_state():
        try:
            while True:
                if runner.active_trials and requests.empty():
                    runner.advance_next_trial()
                    continue

                request, *details = requests.get()
                if request == "train":
                    runner.start_trial(*details)
                else:
                    function, *arguments = details
                    connection.send(("return", function(runner.builder, *arguments)))
        finally:
            runner.close()


def handle_sigterm(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second SIGTERM must not interrupt the checkpoint writes
    raise KeyboardInterrupt
