"""Capturing CUDA graphs, and verifying that their replay matches eager execution."""

import copy
import gc
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.cuda import CUDAGraph

from mlplab.engine.packed.steps import StepGroup, StepRunner

# Tolerances of the comparison between replayed and eager steps. Differences are relative to each tensor's norm.
NOISE_MULTIPLE = 10  # times the difference between two eager runs
MAX_NOISE_TOLERANCE = 1e-3  # a larger difference between eager runs indicates state that a graph cannot track
ROUNDING_TOLERANCE = 1e-6  # two eager runs with atomic additions can be equal by chance
GENERATOR_TYPES = random.Random, np.random.Generator, np.random.RandomState, torch.Generator

# torch's allocator keeps a pointer to a graph whose capture did not end, so such a graph must never be freed.
INCOMPLETE_GRAPHS: list[CUDAGraph] = []


class GraphCache:
    """The graphs of one stream, which share a memory pool.

    Graphs are reset explicitly, because garbage collection during another trial's capture would invalidate it.
    """

    def __init__(self, device: torch.device, stream: torch.cuda.Stream) -> None:
        self.device, self.stream = device, stream
        self.graphs: dict[StepGroup, CUDAGraph] = {}
        self.pool_owner: CUDAGraph | None = None  # torch frees a pool with its last graph

    def capture(self, step_group: StepGroup, function: Callable[[], object]) -> CUDAGraph:
        if self.pool_owner is None:
            self.pool, self.pool_owner = torch.cuda.graph_pool_handle(), torch.cuda.CUDAGraph()
            self.record_kernels(self.pool_owner, lambda: torch.zeros(1, device=self.device))
        graph = self.graphs[step_group] = torch.cuda.CUDAGraph()  # stored first, so that a failed graph is reset too
        self.record_kernels(graph, function)
        return graph

    def record_kernels(self, graph: CUDAGraph, function: Callable[[], object]) -> None:
        """Record the kernels of `function` into `graph` without running them.

        Graphs that replay concurrently must not share a cuBLAS workspace. torch 2.11 caches one per stream, and
        torch 2.16 allocates one per operation from the graph's pool, so each slot has its own stream and its own pool.
        `torch.cuda.graph` is not used, because it synchronizes the whole device.
        """
        with pause_garbage_collection():
            graph.capture_begin(pool=self.pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                INCOMPLETE_GRAPHS.append(graph)
                graph.capture_end()
                INCOMPLETE_GRAPHS.pop()

    def reset(self) -> None:
        """Reset all graphs together, because resetting one can free the cuBLAS workspace that the others use."""
        self.stream.synchronize()
        while self.graphs:
            self.graphs.popitem()[1].reset()

    def close(self) -> None:
        """Reset all graphs and release the memory pool."""
        self.reset()
        if self.pool_owner is not None:
            self.pool_owner.reset()
            self.pool_owner = None


class StateSnapshot:
    """A copy of a trial's tensors, Python attributes and random generators."""

    def __init__(self, step_runner: StepRunner, generator: torch.Generator) -> None:
        self.step_runner, self.generator = step_runner, generator
        self.tensors = [(tensor.detach(), tensor.detach().clone()) for tensor in step_runner.get_state_tensors()]
        self.containers = [(container, copy.copy(container)) for container in step_runner.get_state_containers()]
        self.random_states = generator.get_state(), torch.get_rng_state(), random.getstate(), np.random.get_state()
        self.layer_generators = [
            (layer, name, copy.deepcopy(value))
            for layer in step_runner.layers
            for name, value in vars(layer).items()
            if isinstance(value, GENERATOR_TYPES)
        ]

    def restore(self) -> None:
        for tensor, value in self.tensors:
            tensor.copy_(value)
        for container, content in self.containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)

        slot_state, torch_state, python_state, numpy_state = self.random_states
        self.generator.set_state(slot_state)
        torch.set_rng_state(torch_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for layer, name, generator in self.layer_generators:
            vars(layer)[name] = copy.deepcopy(generator)

    def run_twice(self, run_steps: Callable[[], None]) -> list[Tensor]:
        """Restore the snapshot, call `run_steps` twice, and return copies of the state tensors.

        The second call uses half the learning rate, which exposes a counter or `lr` captured as a constant.
        """
        self.restore()
        step_index = self.step_runner.step_index.clone()
        run_steps()
        self.step_runner.step_index.copy_(step_index)  # repeat the same batches, which may be the epoch's last
        self.step_runner.learning_rates.mul_(0.5)
        run_steps()
        return [tensor.detach().clone() for tensor in self.step_runner.get_state_tensors()]


def verify_graph_replay(
    step_runner: StepRunner,
    generator: torch.Generator,
    run_eagerly: Callable[[], None],
    get_graph: Callable[[], CUDAGraph],
) -> bool:
    """Return whether replaying `get_graph()` gives the same state as `run_eagerly`. The trial is left unchanged."""
    run_eagerly = forbid_synchronization()(run_eagerly)
    snapshot = StateSnapshot(step_runner, generator)
    try:
        expected = snapshot.run_twice(run_eagerly)
        if not all(parameter.isfinite().all() for parameter in step_runner.module.parameters()):
            raise FloatingPointError("the weights are no longer finite")  # non-finite values compare as 0

        snapshot.restore()
        replayed = snapshot.run_twice(get_graph().replay)
        if [tensor.shape for tensor in replayed] != [tensor.shape for tensor in expected]:
            return False
        if all(map(torch.equal, replayed, expected)):
            return True

        noise = compute_relative_differences(expected, snapshot.run_twice(run_eagerly))
        tolerance = (NOISE_MULTIPLE * noise).clamp(max=MAX_NOISE_TOLERANCE) + ROUNDING_TOLERANCE
        return bool((compute_relative_differences(expected, replayed) <= tolerance).all())
    finally:
        snapshot.restore()


def compute_relative_differences(references: Sequence[Tensor], others: Sequence[Tensor]) -> Tensor:
    differences = []
    for reference, other in zip(references, others):
        reference, other = reference.float().nan_to_num(0, 0, 0), other.float().nan_to_num(0, 0, 0)
        differences.append(((reference - other).norm() / reference.norm().clamp(min=1e-30)).cpu())
    return torch.stack(differences)


@contextmanager
def forbid_synchronization() -> Iterator[None]:
    """Raise on host-device synchronization. During capture, a synchronization would corrupt the memory pool."""
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector, because freeing any CUDA graph invalidates a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
