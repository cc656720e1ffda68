"""Fake CUDA graphs, with which the real `CudaSlot` runs on the CPU.

Like real graphs, they capture Python values as constants, replay on fixed memory, stay bound to a generator, and fail
if capture synchronizes with the device. They do not model streams or the allocator.
"""

import sys
import weakref
from collections import namedtuple
from importlib import import_module

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

Kernel = namedtuple("Kernel", "op args kwargs outputs")
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def find_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class DefaultGenerator:
    """Gives the CPU's default generator the `graphsafe_*` methods of a CUDA generator."""

    def __init__(self):
        self.current = torch.Generator()

    def graphsafe_get_state(self):
        return self.current

    def graphsafe_set_state(self, generator):
        self.current.set_state(torch.get_rng_state())
        self.current = generator
        torch.set_rng_state(generator.get_state())


DEFAULT_GENERATOR = DefaultGenerator()


class FakeGraph(TorchDispatchMode):
    """Records each operation with its Python values and tensor storage. As on a GPU, capture has no side effects."""

    live_graphs = weakref.WeakSet()  # captured, and not yet reset  # noqa: RUF012
    leaked_count = 0  # freed by the garbage collector without a reset

    def capture_begin(self, **_):
        self.kernels, self.invalidated = [], False
        self.generator, self.random_state = DEFAULT_GENERATOR.current, torch.get_rng_state()
        FakeGraph.live_graphs.add(self)
        self.__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (
            SYNCHRONIZING_TAGS & {*op.tags} and op is not torch.ops.aten.index.Tensor
        ):  # the guards reject boolean indices
            self.invalidated = True
            raise RuntimeError(f"{op} would synchronize with the GPU")
        if op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "profiler":
            return op(*args, **kwargs)
        # Run `op` on zeros to get its output shape. An in-place operation must return the real tensor.
        dummy_args, dummy_kwargs = tree_map_only(torch.Tensor, torch.zeros_like, (args, kwargs))
        real = dict(zip(find_tensors((dummy_args, dummy_kwargs)), find_tensors((args, kwargs))))
        result = tree_map_only(torch.Tensor, lambda tensor: real.get(tensor, tensor), op(*dummy_args, **dummy_kwargs))
        args, kwargs, outputs = tree_map_only(torch.Tensor, torch.detach, (args, kwargs, result))
        self.kernels.append(Kernel(op, args, kwargs, find_tensors(outputs)))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        torch.set_rng_state(self.random_state)
        if self.invalidated:
            raise torch.AcceleratorError("operation failed due to a previous error during capture")

    @torch.no_grad()
    def replay(self):
        previous = DEFAULT_GENERATOR.current
        DEFAULT_GENERATOR.graphsafe_set_state(self.generator)
        for op, args, kwargs, outputs in self.kernels:
            results = op(*args, **kwargs)
            for output, result in zip(
                outputs, [results] if isinstance(results, torch.Tensor) else find_tensors(results)
            ):
                output.copy_(result)
        DEFAULT_GENERATOR.graphsafe_set_state(previous)

    def reset(self):
        self.kernels = None
        FakeGraph.live_graphs.discard(self)

    def __del__(self):
        FakeGraph.leaked_count += getattr(self, "kernels", None) is not None


class NoOpGraph:
    """Does nothing, so that a benchmark measures only the host's work."""

    def capture_begin(self, **_):
        pass

    capture_end = replay = reset = capture_begin


class FakeStream:
    def __init__(self, device):
        pass

    def query(self):
        return True

    def synchronize(self):
        pass


def install_fakes(patch, graph_class=FakeGraph):
    """Replace torch's CUDA graph and stream API with fakes, using `patch`: `setattr` or `monkeypatch.setattr`."""
    from mlplab.engine.packed import slots

    runner = sys.modules.get("mlplab.engine.runner") or import_module("mlplab.engine.runner")
    patch(runner, "select_device", lambda config, gpu: ("cpu", None))
    patch(slots, "create_slot", slots.CudaSlot)
    patch(torch.cuda, "CUDAGraph", graph_class)
    patch(torch.cuda, "Stream", FakeStream)
    patch(torch.cuda, "default_generators", {None: DEFAULT_GENERATOR})
    for name in ("set_stream", "graph_pool_handle", "get_sync_debug_mode", "set_sync_debug_mode"):
        patch(torch.cuda, name, lambda *_: None)
    for optimizer in ("adam", "rmsprop"):
        patch(import_module(f"torch.optim.{optimizer}"), "_get_capturable_supported_devices", lambda **_: ["cpu"])
    if graph_class is NoOpGraph:
        patch(slots.CudaSlot, "verify_new_graph", lambda *_: None)
