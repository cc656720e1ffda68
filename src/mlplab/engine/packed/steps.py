"""A trial's training steps: the work that a CUDA graph captures, and the state that it reads and writes."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from mlplab.data.loader import Batch
from mlplab.engine.packed.accumulators import TrainingAccumulator
from mlplab.engine.packed.eligibility import BF16_PRECISIONS, is_built_in, overrides_gradient_clipping
from mlplab.engine.packed.guards import BatchIndexStub, StepTracer, forbid_buffer_reassignment
from mlplab.model.ema import ModelEma
from mlplab.settings import get_graph_cache_key
from mlplab.training import Trial

StepGroup = tuple[int, ...]  # the batch sizes of consecutive steps that share one graph
LearningRates = list[list[float]]  # [steps, parameter groups]
STEPS_PER_GROUP = 4  # fewer steps per graph cost more launches; more steps make capture slower


class StepRunner:
    def __init__(self, trial: Trial, optimizer: Optimizer, ema: ModelEma | None, uses_graphs: bool) -> None:
        self.module: Any = trial.module
        self.config, self.optimizer, self.ema, self.uses_graphs = trial.config, optimizer, ema, uses_graphs
        self.device, self.module_name = self.module.device, type(self.module).__name__
        self.loader = trial.data.batches("train", self.device)
        self.layers = [*self.module.modules(), *self.loader.augment.modules()]
        self.has_user_code = not all(is_built_in(type(part)) for part in (*self.layers, optimizer))
        self.step_optimizer: Callable[[], Any] = optimizer.step
        self.accumulator = TrainingAccumulator(self.module_name, self.device)
        self.batch_sizes = self.loader.get_batch_sizes()
        self.step_groups = group_steps(self.batch_sizes)

        # Set by the first step. Trials with equal signatures can share graphs.
        self.signature = ""
        self.uses_cpu_tensors = False

        # A graph replays on fixed addresses, so everything that varies between steps is a tensor updated in place.
        self.row_order = torch.empty_like(self.loader.rows)
        self.learning_rates = torch.zeros(len(self.batch_sizes), len(optimizer.param_groups), device=self.device)
        self.step_index = torch.zeros((), dtype=torch.long, device=self.device)
        self.external_tensors = self.find_unregistered_tensors() if self.has_user_code else {}

        self.autocast: AbstractContextManager[object] = nullcontext()
        if self.config["trainer"].get("precision") in BF16_PRECISIONS:
            self.autocast = torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def start_epoch(self, epoch: int, step_count: int, learning_rates: LearningRates) -> None:
        """Shuffle the rows, reset the counters, and load `learning_rates`: one row per step, or one for all steps."""
        if step_count < len(self.batch_sizes):
            self.step_groups = group_steps(self.batch_sizes[:step_count])
        self.module.log = self.accumulator
        self.accumulator.start_epoch(sum(self.batch_sizes[:step_count]))
        self.row_order.copy_(self.loader.shuffle_rows(epoch))
        self.step_index.zero_()

        self.float_learning_rates = cycle(learning_rates)
        if self.uses_graphs and len(learning_rates) > 1:
            self.learning_rates[:step_count].copy_(torch.tensor(learning_rates), non_blocking=True)
        elif self.uses_graphs:
            for group_index, learning_rate in enumerate(learning_rates[0]):
                self.learning_rates[:, group_index].fill_(learning_rate)

    def run_steps(self, step_group: StepGroup) -> None:
        for batch, learning_rates in self.load_batches(step_group):
            self.update_weights(self.compute_loss(batch), learning_rates)

    def run_first_step(self) -> None:
        """Run the trial's first step with the guards enabled, and compute `signature` from its trace."""
        tracer = StepTracer(self.module_name, self.get_owned_tensors())
        with forbid_buffer_reassignment(self.module_name, self.layers), tracer:
            ((batch, learning_rates),) = self.load_batches(self.step_groups[0])
            loss = self.compute_loss(batch)
        self.update_weights(loss, learning_rates)

        if not self.uses_graphs and not self.has_user_code and can_call_adamw_kernel(self.optimizer):
            self.step_optimizer = create_adamw_kernel_step(self.optimizer)

        ignored = {"params": None, "lr": None, "initial_lr": None}
        groups = [(len(group["params"]), group | ignored) for group in self.optimizer.param_groups]
        layout = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in self.get_owned_tensors()]
        self.signature = repr((get_graph_cache_key(self.config), tracer.calls, groups, layout))
        self.uses_cpu_tensors = len(tracer.devices) > 1

    def load_batches(self, step_group: StepGroup) -> Iterable[tuple[Batch, Any]]:
        """Return each step's batch with its learning rate for each parameter group, and advance `step_index`."""
        offsets = torch.arange(sum(step_group), device=self.device)
        rows = self.row_order.index_select(0, offsets.add(self.step_index, alpha=self.loader.batch_size))
        batches: Iterable[Any]
        learning_rates: Iterable[Any]
        if self.uses_graphs:  # one gather for the whole group launches fewer kernels
            batches = zip(*(tensor.split(step_group) for tensor in self.loader.gather(rows)))
            learning_rates = self.learning_rates.index_select(0, offsets[: len(step_group)] + self.step_index).unbind()
        else:  # one batch at a time fits in the CPU cache
            batches = map(self.loader.gather, rows.split_with_sizes(step_group))
            learning_rates = self.float_learning_rates
        self.step_index.add_(len(step_group))
        return zip(batches, learning_rates)

    def compute_loss(self, batch: Batch) -> Tensor:
        self.accumulator.batch_size = len(batch[0])
        batch = self.loader.augment_batch(batch)
        with self.autocast:
            output = self.module.training_step(batch, BatchIndexStub(self.module_name))
        return output["loss"] if isinstance(output, dict) else output

    def update_weights(self, loss: Tensor, learning_rates: Any) -> None:
        for group_index, group in enumerate(self.optimizer.param_groups):
            group["lr"] = learning_rates[group_index]
            for parameter in group["params"]:  # zero_grad without the overhead of its hooks
                parameter.grad = None
        loss.backward()

        if overrides_gradient_clipping(self.module):
            trainer = self.config["trainer"]
            clipping = trainer.get("gradient_clip_val"), trainer.get("gradient_clip_algorithm")
            self.module.configure_gradient_clipping(self.optimizer, *clipping)
        self.step_optimizer()
        if self.ema:
            self.ema.update()

    def get_state_containers(self) -> list[Any]:
        """Return the dicts and lists that hold the state of the layers, optimizer, accumulator and EMA."""
        namespaces = [*map(vars, self.layers), *self.optimizer.state.values(), vars(self.accumulator)]
        return add_nested_containers(namespaces + ([vars(self.ema)] if self.ema else []))

    def get_state_tensors(self) -> list[Tensor]:
        """Return every tensor that persists between steps, in an order that depends only on the code."""
        optimized = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        uncleared_gradients = [weight.grad for weight in self.module.parameters() if id(weight) not in optimized]
        epoch_state = [self.row_order, self.learning_rates, self.step_index]
        return list(find_tensors([epoch_state, *self.get_state_containers(), uncleared_gradients]).values())

    def get_owned_tensors(self) -> list[Tensor]:
        """Return the state tensors whose memory a later trial may reuse."""
        return [tensor for tensor in self.get_state_tensors() if id(tensor) not in self.external_tensors]

    def find_unregistered_tensors(self) -> dict[int, Tensor]:
        """Return tensor attributes that are neither parameters nor buffers. The user may share them between trials."""
        registered = {id(t) for layer in self.layers for t in (*layer.parameters(False), *layer.buffers(False))}
        tensors = find_tensors(add_nested_containers([vars(layer) for layer in self.layers]))
        return {key: tensor for key, tensor in tensors.items() if key not in registered}


def add_nested_containers(namespaces: list[dict[str, Any]]) -> list[Any]:
    nested = [value for namespace in namespaces for value in namespace.values() if isinstance(value, dict | list)]
    return namespaces + nested


def find_tensors(containers: list[Any]) -> dict[int, Tensor]:
    """Return the tensors in `containers` by id, except expanded tensors, which are not writable."""
    tensors = {}
    for container in filter(None, containers):
        for value in container.values() if isinstance(container, dict) else container:
            if isinstance(value, Tensor) and 0 not in value.stride():
                tensors[id(value)] = value
    return tensors


def group_steps(batch_sizes: list[int]) -> list[StepGroup]:
    """Split an epoch into groups. The first step is its own group, because a trial runs it eagerly."""
    starts = range(1, len(batch_sizes), STEPS_PER_GROUP)
    return [(batch_sizes[0],), *(tuple(batch_sizes[start : start + STEPS_PER_GROUP]) for start in starts)]


def can_call_adamw_kernel(optimizer: Optimizer) -> bool:
    return (
        type(optimizer) is AdamW
        and all(group["fused"] and not group["amsgrad"] for group in optimizer.param_groups)
        and all(weight.grad is not None for group in optimizer.param_groups for weight in group["params"])
        and is_adamw_kernel_compatible()
    )


@cache
def is_adamw_kernel_compatible() -> bool:
    """Return whether torch's private AdamW kernel still gives the result of the public `AdamW.step`."""
    expected, actual = (torch.ones(2, requires_grad=True) for _ in range(2))
    public, private = (AdamW([weight], fused=True) for weight in (expected, actual))
    expected.grad = actual.grad = torch.tensor([1.0, -2.0])
    public.step()
    private.step()

    public.step()
    try:
        create_adamw_kernel_step(private)()
    except (AttributeError, KeyError, RuntimeError, TypeError):
        return False
    return torch.equal(expected, actual)


def create_adamw_kernel_step(optimizer: Optimizer) -> Callable[[], None]:
    """Return an equivalent of `optimizer.step` for all steps after the first, without its Python overhead."""
    states = [
        [[optimizer.state[weight][name] for weight in group["params"]] for name in ("exp_avg", "exp_avg_sq", "step")]
        for group in optimizer.param_groups
    ]

    @torch.no_grad()
    def step() -> None:
        for group, (means, squares, counts) in zip(optimizer.param_groups, states):
            weights, (beta1, beta2) = group["params"], group["betas"]
            settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
            gradients = [weight.grad for weight in weights]
            torch._foreach_add_(counts, 1)
            torch._fused_adamw_(weights, gradients, means, squares, [], counts, beta1=beta1, beta2=beta2, **settings)

    return step
