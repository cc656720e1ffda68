"""Running trials in this process. Packed trials are interleaved; the others run on the Trainer, one at a time."""

import os
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from mlplab.config.python_arguments import PythonArguments
from mlplab.config.secrets import redact_secrets
from mlplab.data.datamodule import TensorDataModule
from mlplab.engine.devices import select_device
from mlplab.engine.packed.eligibility import PackedSetup, prepare_packing
from mlplab.engine.packed.loop import PackedLoop
from mlplab.engine.packed.slots import Slot, SlotPool
from mlplab.engine.process_state import select_compute_settings
from mlplab.engine.recorder import RunMetadata, RunWriter
from mlplab.engine.trainer import train_with_lightning
from mlplab.engine.trial import TrialBuilder, get_end_messages
from mlplab.errors import UserError, format_error
from mlplab.files import is_disk_full, write_text
from mlplab.inference.confidence_intervals import compute_test_intervals
from mlplab.runs.lock import lock_directory
from mlplab.runs.run import TERMINAL_STATUSES, Run
from mlplab.settings import get_graph_cache_key
from mlplab.training import Metrics, Trial

# Called as ("note", message), ("epoch", directory, completed epochs, planned epochs, best metric)
# or ("done", directory, exception or None).
Notify = Callable[..., None]

CHECKPOINT_THREAD = ThreadPoolExecutor(1)  # sequential writes free the first trial's slot sooner


class ActiveTrial(NamedTuple):
    directory: Path
    slot: Slot
    coroutine: Generator[None, None, None]


class Runner:
    """A round-robin scheduler. Use it inside `preserve_process_state`; `close` saves unfinished trials."""

    def __init__(self, python_arguments: PythonArguments, notify: Notify) -> None:
        self.builder, self.notify = TrialBuilder(python_arguments), notify
        self.active_trials: deque[ActiveTrial] = deque()
        self.packed_directories: set[Path] = set()
        self.pending_writes: list[Future[None]] = []
        self.slot_pool: SlotPool | None = None
        self.metadata = RunMetadata()
        self.is_rank_zero = os.environ.get("MLPLAB_RANK", "0") == "0"

    def start_trial(self, directory: Path, gpu: int | None = None) -> None:
        run = Run(directory)
        device_name, message = select_device(run.config, gpu)
        if message:
            self.notify("note", message)
        if self.slot_pool is None or self.slot_pool.device != torch.device(device_name):
            self.run_until_complete()  # a process uses one device at a time
            self.close()
            self.slot_pool = SlotPool(torch.device(device_name))

        slot = self.slot_pool.acquire(get_graph_cache_key(run.config))
        self.active_trials.append(ActiveTrial(directory, slot, self.run_trial(run, self.slot_pool, slot)))

    def advance_next_trial(self) -> None:
        """Run the next trial until it yields or ends."""
        self.active_trials[0].slot.activate()
        try:
            next(self.active_trials[0].coroutine)
            self.active_trials.rotate(-1)
        except StopIteration:
            self.finish_trial(None)
        except Exception as error:
            if is_disk_full(error):
                raise
            self.finish_trial(error)

    def finish_trial(self, error: Exception | None) -> None:
        directory, slot, _ = self.active_trials.popleft()
        self.packed_directories.discard(directory)
        self.notify("done", directory, error)
        if isinstance(error, torch.OutOfMemoryError):
            traceback.clear_frames(error.__traceback__)  # the frames reference the trial's tensors
        assert self.slot_pool
        self.slot_pool.release(slot, error)

    def run_until_complete(self) -> None:
        while self.active_trials:
            self.advance_next_trial()

    def close(self) -> None:
        slot_pool, self.slot_pool = self.slot_pool, None
        with ExitStack() as stack:
            if slot_pool:
                stack.callback(slot_pool.close)
                stack.callback(self.release_device_data)
            self.packed_directories.clear()
            while self.active_trials:
                _, slot, coroutine = self.active_trials.popleft()
                slot.activate()
                coroutine.close()

    def release_device_data(self) -> None:
        """Free the data's device copies, which a DataModule passed from Python would otherwise keep alive."""
        for data in self.builder.data_cache.loaded.values():
            if isinstance(data, TensorDataModule):
                data.device_tensors.clear()

    def run_trial(self, run: Run, slot_pool: SlotPool, slot: Slot) -> Generator[None, None, None]:
        """Build, train and test the trial in `run`. Write its result even if it fails or is interrupted."""
        writer = None
        with ExitStack() as stack:
            if self.is_rank_zero:
                stack.enter_context(lock_directory(run.dir, timeout=5))
            if run.status in TERMINAL_STATUSES:
                return
            try:
                trial = self.builder.build(run, slot_pool.device)
                setup = yield from self.select_engine(trial, run, slot_pool)
                metadata = self.metadata.collect(trial, slot_pool.device, "packed" if setup else "lightning")
                writer = RunWriter(run, trial, metadata, partial(self.notify, "epoch", run.dir), self.is_rank_zero)
                test_metrics = yield from self.train_trial(trial, writer, slot_pool.device, slot, setup)

                writer.metadata["intervals"] = compute_test_intervals(trial.module) if test_metrics else {}
                writer.add_calibration(has_best_weights=bool(test_metrics))
                if len(self.active_trials) > 1:
                    yield from self.write_in_background(writer.prepare_checkpoint_write())
                writer.save(writer.history.outcome or "finished", test_metrics)
                for message in get_end_messages(trial, writer.history.epoch_count):
                    self.notify("note", message)
            except Exception as error:
                if not is_disk_full(error):  # a full disk leaves the trial resumable
                    self.record_failure(run, writer, error)
                raise
            except BaseException:
                if writer:
                    writer.save("interrupted")
                raise

    def select_engine(self, trial: Trial, run: Run, slot_pool: SlotPool) -> Generator[None, None, PackedSetup | None]:
        """Return the setup for the packed loop. Otherwise wait until the Trainer can start, and return None."""
        setup, fallback_message = prepare_packing(trial, slot_pool.device)
        for message in filter(None, [*trial.start_messages, fallback_message]):
            self.notify("note", message)
        if setup:
            self.packed_directories.add(run.dir)
            return setup

        while self.packed_directories:  # the Trainer frees the cached cuBLAS workspaces that older torch's graphs use
            yield
        slot_pool.clear_slots()
        return None

    def train_trial(
        self, trial: Trial, writer: RunWriter, device: torch.device, slot: Slot, setup: PackedSetup | None
    ) -> Generator[None, None, Metrics]:
        data = trial.data
        batch_size = data.rows_per_batch if isinstance(data, TensorDataModule) else getattr(data, "batch_size", None)
        slot.compute_settings = select_compute_settings(trial.module, batch_size, device, trial.config)
        slot.activate()
        if not setup:
            return train_with_lightning(trial, writer, device)

        test_metrics = yield from PackedLoop(trial, writer, slot, setup).fit_and_test()
        if slot.graph_status:
            writer.metadata["graphs"] = slot.graph_status
        if slot.graphs_disabled and writer.history.outcome != "diverged":
            self.notify("note", f"{type(trial.module).__name__} trained without CUDA graphs: {slot.graph_status}.")
        return test_metrics

    def write_in_background(self, write: Callable[[], None]) -> Iterator[None]:
        """Call `write` in a thread and yield until it returns, so that other trials keep the GPU busy."""
        future = CHECKPOINT_THREAD.submit(write)
        self.pending_writes.append(future)
        try:
            while not future.done():
                if len(self.pending_writes) == len(self.active_trials):  # every trial is waiting, so do not spin
                    wait(self.pending_writes[:1], timeout=0.01)
                yield
        finally:
            wait([future])
            self.pending_writes.remove(future)
        future.result()

    def record_failure(self, run: Run, writer: RunWriter | None, error: Exception) -> None:
        if not isinstance(error, UserError):
            write_text(run.dir / "error.log", redact_secrets("".join(traceback.format_exception(error)), run.config))
        if not self.is_rank_zero:
            return

        reason = redact_secrets(format_error(error), run.config)
        run.write_failure(reason)
        if writer and not isinstance(error, torch.AcceleratorError):  # that error makes GPU memory unreadable
            writer.save("failed", error=reason)
