"""Slots: the device resources that one trial uses at a time. On a GPU, a slot has a stream and its CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial

import torch
from torch import Tensor
from torch.cuda import CUDAGraph
from torch.optim import SGD, Optimizer, RMSprop

from mlplab.engine.packed.graphs import GraphCache, verify_graph_replay
from mlplab.engine.packed.steps import StepGroup, StepRunner
from mlplab.engine.process_state import ComputeSettings

# Maps (hash of the step signature, step group) to the reason why its graph failed verification, or to None.
VerificationCache = dict[tuple[int, StepGroup], str | None]


class Slot:
    """A CPU slot, which runs steps eagerly."""

    uses_graphs = False
    compute_settings = ComputeSettings()
    graph_cache_key: str | None = None  # key of the last trial that acquired this slot
    graph_status: str | None = None  # "captured", "reused", or the reason why graphs are disabled
    graphs_disabled = False  # reset when a trial acquires this slot

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device)

    def activate(self) -> None:
        """Apply this slot's process-wide settings. The runner calls this each time it switches trials."""
        self.compute_settings.apply()

    @contextmanager
    def use_generator(self) -> Iterator[None]:
        """Draw dropout and augmentation from this slot's generator, independently of other trials."""
        torch.set_rng_state(self.generator.get_state())
        yield
        self.generator.set_state(torch.get_rng_state())

    def prepare_optimizer(self, optimizer: Optimizer) -> AbstractContextManager[object]:
        """Return a context manager for one epoch of training steps."""
        return nullcontext()

    def run_step_groups(self, step_runner: StepRunner, step_groups: Sequence[StepGroup]) -> None:
        self.run_eagerly(step_runner, *step_groups)

    def run_eagerly(self, step_runner: StepRunner, *step_groups: StepGroup) -> None:
        with self.use_generator():
            for step_group in step_groups:
                if step_runner.signature:
                    step_runner.run_steps(step_group)
                else:
                    step_runner.run_first_step()

    def is_busy(self) -> bool:
        return False

    def clear(self) -> None:
        """Release everything that earlier trials left in this slot."""


class CudaSlot(Slot):
    """Keeps its graphs, and the tensors that they use, while successive trials have the same step signature."""

    uses_graphs = True

    def __init__(self, device: torch.device, index: int, verifications: VerificationCache) -> None:
        super().__init__(device)
        self.device, self.stream, self.verifications = device, get_stream(device, index), verifications
        self.cache = GraphCache(device, self.stream)
        self.signature: str | None = None
        self.static_tensors: list[Tensor] = []
        self.captured_runners: list[StepRunner] = []  # keeps alive the data and constants that the graphs read
        self.unverified: set[StepGroup] = set()  # graphs that the current trial must verify before replaying them

    def activate(self) -> None:
        super().activate()
        torch.cuda.set_stream(self.stream)

    @contextmanager
    def use_generator(self) -> Iterator[None]:
        """Make `self.generator` the default CUDA generator. Graphs captured meanwhile also use it on replay."""
        default_generator = torch.cuda.default_generators[self.device.index]
        previous = default_generator.graphsafe_get_state()
        default_generator.graphsafe_set_state(self.generator)
        try:
            yield
        finally:
            default_generator.graphsafe_set_state(previous)

    @contextmanager
    def prepare_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        """Make `optimizer` capturable, and on exit restore its options, so that checkpoints store the originals."""
        options = get_capturable_options(optimizer)
        originals = [{key: group[key] for key in options} for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group.update(options)
        for state in optimizer.state.values():
            if isinstance(state.get("step"), Tensor):  # it is on the CPU after loading a checkpoint
                state["step"] = state["step"].to(self.device)

        try:
            yield
        finally:
            for group, original in zip(optimizer.param_groups, originals):
                group.update(original)

    def run_step_groups(self, step_runner: StepRunner, step_groups: Sequence[StepGroup]) -> None:
        for step_group in step_groups:
            if step_group in self.unverified and step_runner.signature:
                self.verify_reused_graph(step_runner, step_group)

            if not step_runner.signature:
                self.run_eagerly(step_runner, step_group)
                self.bind_state(step_runner)
            elif self.graphs_disabled:
                self.run_eagerly(step_runner, step_group)
            elif step_group in self.cache.graphs:
                self.cache.graphs[step_group].replay()
            else:
                self.run_and_capture(step_runner, step_group)

    def bind_state(self, step_runner: StepRunner) -> None:
        """After a trial's first step, move its state into the cached graphs' tensors, or discard those graphs."""
        if step_runner.signature == self.signature and self.cache.graphs:
            for tensor, static_tensor in zip(step_runner.get_owned_tensors(), self.static_tensors, strict=True):
                tensor.data = static_tensor.copy_(tensor.detach())
            self.graph_status = "reused"
        else:
            self.discard_graphs()
            self.signature = step_runner.signature
            self.static_tensors = [tensor.detach() for tensor in step_runner.get_owned_tensors()]

        # The signature does not cover user code in the backward pass, gradient clipping or the optimizer.
        self.unverified = set(self.cache.graphs) if step_runner.has_user_code else set()
        if step_runner.uses_cpu_tensors:
            self.disable_graphs("its step uses a tensor on the CPU, which a graph would capture as a constant")

    def verify_reused_graph(self, step_runner: StepRunner, step_group: StepGroup) -> None:
        """Discard all graphs unless the previous trial's graph for `step_group` matches this trial's eager steps."""
        self.unverified.remove(step_group)
        with suppress(Exception):  # an error in the step itself is raised again by the eager steps
            if self.verify_graph(step_runner, step_group, lambda: self.cache.graphs[step_group]):
                return
        self.discard_graphs()

    def run_and_capture(self, step_runner: StepRunner, step_group: StepGroup) -> None:
        """Run `step_group` eagerly, which also serves as the warm-up, and capture a graph for its next occurrence."""
        key = hash(self.signature), step_group
        if key in self.verifications:
            failure = self.verifications[key]
        else:
            failure = self.verify_new_graph(step_runner, step_group, key)
        if failure:
            self.disable_graphs(failure)

        self.run_eagerly(step_runner, step_group)
        if self.graphs_disabled:
            return
        try:
            if step_group not in self.cache.graphs:
                self.capture_graph(step_runner, step_group)
            self.graph_status = "captured"
        except Exception as error:
            self.disable_graphs(f"the capture failed ({summarize_error(error)})")

    def capture_graph(self, step_runner: StepRunner, step_group: StepGroup) -> CUDAGraph:
        self.captured_runners.append(step_runner)
        with self.use_generator():
            return self.cache.capture(step_group, partial(step_runner.run_steps, step_group))

    def verify_new_graph(
        self, step_runner: StepRunner, step_group: StepGroup, key: tuple[int, StepGroup]
    ) -> str | None:
        """Capture and verify a graph. Return the reason why it cannot be used, or None, and cache that under `key`."""
        try:
            matches = self.verify_graph(step_runner, step_group, partial(self.capture_graph, step_runner, step_group))
            self.verifications[key] = None if matches else "its replayed steps differ from eager ones"
        except (FloatingPointError, torch.OutOfMemoryError) as error:  # specific to this trial, so not cached
            return f"they could not be verified ({summarize_error(error)})"
        except Exception as error:  # an error in the step itself is raised again by the eager steps
            self.verifications[key] = f"the capture failed ({summarize_error(error)})"
        return self.verifications[key]

    def verify_graph(self, step_runner: StepRunner, step_group: StepGroup, get_graph: Callable[[], CUDAGraph]) -> bool:
        run_eagerly = partial(self.run_eagerly, step_runner, step_group)
        return verify_graph_replay(step_runner, self.generator, run_eagerly, get_graph)

    def discard_graphs(self) -> None:
        self.cache.reset()
        self.captured_runners = []
        self.unverified.clear()

    def disable_graphs(self, reason: str) -> None:
        self.cache.close()
        self.unverified.clear()
        self.graphs_disabled, self.graph_status = True, reason

        state = self.generator.get_state()
        self.generator = torch.Generator(self.device)  # a failed capture leaves the old generator in capture mode
        self.generator.set_state(state)

    def is_busy(self) -> bool:
        return not self.stream.query()

    def clear(self) -> None:
        self.cache.close()
        self.generator = torch.Generator(self.device)
        self.graph_cache_key = self.signature = None
        self.static_tensors, self.captured_runners = [], []


class SlotPool:
    """The slots of one device, which is the current CUDA device until `close`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.slots: list[Slot] = []
        self.idle_slots: list[Slot] = []
        self.verifications: VerificationCache = {}
        self.ran_out_of_memory = False

        self.exit_stack = ExitStack()
        if device.type == "cuda":
            self.exit_stack.enter_context(torch.cuda.device(device))
            self.exit_stack.callback(torch.cuda.empty_cache)
            self.exit_stack.callback(torch.cuda.set_stream, torch.cuda.current_stream(device))

    def acquire(self, graph_cache_key: str) -> Slot:
        """Return an idle slot, preferring one whose graphs were captured for `graph_cache_key`."""
        if not self.idle_slots:
            self.slots.append(create_slot(self.device, len(self.slots), self.verifications))
            self.idle_slots.append(self.slots[-1])
        slot = next((slot for slot in self.idle_slots if slot.graph_cache_key == graph_cache_key), self.idle_slots[0])
        self.idle_slots.remove(slot)

        slot.graph_cache_key, slot.graphs_disabled, slot.graph_status = graph_cache_key, False, None
        slot.compute_settings = ComputeSettings()  # weight initialization must not depend on the previous trial
        return slot

    def release(self, slot: Slot, error: Exception | None) -> None:
        """Mark `slot` idle. Once any trial has run out of memory, idle slots keep no graphs or tensors."""
        self.idle_slots.append(slot)
        self.ran_out_of_memory |= isinstance(error, torch.OutOfMemoryError)
        if self.ran_out_of_memory:
            for idle_slot in self.idle_slots:
                idle_slot.clear()
            torch.cuda.empty_cache()
        elif error:
            slot.clear()

    def clear_slots(self) -> None:
        for slot in self.slots:
            slot.clear()

    def close(self) -> None:
        with self.exit_stack:
            self.clear_slots()


def create_slot(device: torch.device, index: int, verifications: VerificationCache) -> Slot:
    return CudaSlot(device, index, verifications) if device.type == "cuda" else Slot(device)


@cache
def get_stream(device: torch.device, index: int) -> torch.cuda.Stream:
    """Return the cached stream of slot `index`. It is reused because torch caches memory per stream."""
    return torch.cuda.Stream(device)


def get_capturable_options(optimizer: Optimizer) -> dict[str, bool]:
    """Return the options under which `optimizer` keeps its learning rate and step count on the device."""
    if isinstance(optimizer, SGD):
        return {"fused": True, "foreach": False}
    if isinstance(optimizer, RMSprop):
        return {"capturable": True, "foreach": True}
    return {"capturable": True} if "capturable" in optimizer.defaults else {}


def summarize_error(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:120]
