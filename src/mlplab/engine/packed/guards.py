"""Detecting operations that a CUDA graph cannot replay. The checks also run on the CPU, so errors appear early."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mlplab.errors import ConfigError

SYNCHRONIZING_OPERATIONS = {
    *("item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero"),
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__format__", "__repr__", "__contains__"),
    *("nonzero", "argwhere", "unique", "masked_select", "bincount"),  # the output shape depends on the values
}


def raise_unsupported(module_name: str, operation: str) -> NoReturn:
    raise ConfigError(
        f"{module_name} is packed, but it {operation}, which a CUDA graph cannot replay. Use only tensor"
        " operations in the step, or remove `packable = True` to train on the Trainer."
    )


class TrainerStub:
    """Replaces `module.trainer`, so that `current_epoch` and `global_step` raise instead of returning 0."""

    def __init__(self, module_name: str, **attributes: Any) -> None:
        vars(self).update(attributes, module_name=module_name)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise_unsupported(self.module_name, f"reads the Trainer's {name}")


class BatchIndexStub:
    """Passed as `batch_idx`. Any use of it raises."""

    def __init__(self, module_name: str) -> None:
        self.module_name = module_name

    def __index__(self, *_: object) -> NoReturn:
        raise_unsupported(self.module_name, "uses batch_idx")

    __int__ = __float__ = __bool__ = __mod__ = __floordiv__ = __truediv__ = __index__
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __index__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __index__


class StepTracer(TorchFunctionMode):
    """Records the torch calls of a trial's first step, and raises on an unsupported one.

    Trials with equal `calls` pass the same Python values to torch, so they can share a graph.
    """

    def __init__(self, module_name: str, state_tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.module_name = module_name
        self.calls: list[Any] = []
        self.devices: set[torch.device] = set()
        self.tensors = list(state_tensors)  # keeping references prevents the reuse of ids
        self.index_by_id = {id(tensor): index for index, tensor in enumerate(self.tensors)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if operation := describe_unsupported_call(name, args, kwargs):
            raise_unsupported(self.module_name, operation)
        self.calls.append((name, self.encode_argument(args), [*kwargs], self.encode_argument([*kwargs.values()])))

        result = func(*args, **kwargs)
        for output in result if isinstance(result, list | tuple) else [result]:
            if isinstance(output, Tensor):
                self.index_by_id.setdefault(id(output), len(self.tensors))
                self.tensors.append(output)
        return result

    def encode_argument(self, value: Any) -> Any:
        """Identify the trial's own tensors by index, and other tensors, such as the data, by address."""
        if isinstance(value, list | tuple):
            return [self.encode_argument(item) for item in value]
        if not isinstance(value, Tensor):
            return value

        self.devices.add(value.device)
        index = self.index_by_id.get(id(value))
        return ("address", value.data_ptr()) if index is None else ("index", index)


def describe_unsupported_call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    if name in SYNCHRONIZING_OPERATIONS:
        return f"reads a tensor's value in its step ({name.strip('_')})"
    if name in ("where", "one_hot") and len(args) + len(kwargs) == 1:
        return f"reads a tensor's value in its step ({name} with one argument)"
    if name in ("tensor", "new_tensor"):
        return "makes a tensor from Python values in its step (register it as a buffer in __init__)"
    if name == "__getitem__":
        indices = args[1] if isinstance(args[1], tuple) else args[1:]
        if any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices):
            return "reads a tensor's value in its step (indexing by a mask)"
    return None


@contextmanager
def forbid_buffer_reassignment(module_name: str, layers: Sequence[nn.Module]) -> Iterator[None]:
    """Raise on `self.count = self.count + 1`, after which a graph would still read the old memory."""
    buffers = [
        (layer, name, tensor.detach()) for layer in layers for name, tensor in layer.named_buffers(recurse=False)
    ]
    yield
    for layer, name, tensor in buffers:
        if not tensor.is_set_to(getattr(layer, name)):
            raise_unsupported(module_name, f"assigns a new tensor to the buffer {name!r} (use add_ or copy_)")
