"""The packed training loop: a generator that yields whenever the runner may switch to another trial."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import lightning
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor

from mlplab.engine.lightning_internals import create_loop_state, get_hparams_name, should_stop
from mlplab.engine.packed.accumulators import MetricAccumulator
from mlplab.engine.packed.eligibility import PackedSetup
from mlplab.engine.packed.guards import forbid_buffer_reassignment
from mlplab.engine.packed.slots import Slot
from mlplab.engine.packed.steps import LearningRates, StepRunner
from mlplab.engine.process_state import disable_tf32, use_eval_mode
from mlplab.engine.recorder import RunWriter
from mlplab.engine.selection import resolve_monitor
from mlplab.engine.trial import load_optimizer_state
from mlplab.errors import ConfigError, suggest_choice
from mlplab.model.ema import ModelEma
from mlplab.model.optimizers import CosineDecay, LinearDecay
from mlplab.runs.checkpoints import Checkpoint, clone_state, get_training_weights
from mlplab.seeding import derive_seed, seed_host_generators
from mlplab.training import Metrics, Trial

GROUPS_PER_YIELD = 16  # switching streams costs as much as several graph replays


class PackedLoop:
    def __init__(self, trial: Trial, writer: RunWriter, slot: Slot, setup: PackedSetup) -> None:
        self.trial, self.writer, self.slot = trial, writer, slot
        self.module: Any = trial.module
        self.optimizer, self.scheduler_configs, self.length = setup

        self.early_stopping = [callback for callback in trial.callbacks if isinstance(callback, EarlyStopping)]
        module_callbacks: Any = self.module.configure_callbacks()  # only MLPModule's implementation is eligible
        self.ema = next((callback for callback in module_callbacks if isinstance(callback, ModelEma)), None)
        self.callbacks: list[Callback] = [*self.early_stopping, *([self.ema] if self.ema else [])]
        self.step_runner = StepRunner(trial, self.optimizer, self.ema, slot.uses_graphs)

    def fit_and_test(self) -> Generator[None, None, Metrics]:
        """Train, and return the test metrics of the best epoch."""
        writer = self.writer
        if writer.last_checkpoint:
            # Without the clone, the optimizer would modify the checkpoint's tensors in place.
            self.load_checkpoint(clone_state(writer.last_checkpoint))
        elif self.trial.init_checkpoint:
            load_optimizer_state(self.optimizer, self.trial.init_checkpoint)
        if self.ema:
            self.ema.initialize(self.module)

        epoch = writer.history.epoch_count
        while not writer.history.outcome:
            learning_rate = self.get_learning_rates()[0]
            yield from self.train_epoch(epoch)
            if self.length.should_validate(epoch):
                yield from self.validate_epoch(epoch, learning_rate)
            epoch += 1

        has_test_step = type(self.module).test_step is not LightningModule.test_step
        if writer.history.outcome != "finished" or not writer.best_checkpoint or not has_test_step:
            return {}
        self.module.load_state_dict(writer.best_checkpoint["state_dict"])
        return (yield from self.evaluate_split("test", self.module.test_step, {}))

    def train_epoch(self, epoch: int) -> Iterator[None]:
        runner, trial_seed = self.step_runner, self.trial.config["seed"]
        step_count = self.length.count_steps(epoch)
        runner.start_epoch(epoch, step_count, self.precompute_learning_rates(step_count))
        next_learning_rates = self.get_learning_rates()
        self.slot.generator.manual_seed(derive_seed("noise", trial_seed, epoch, 0))

        with self.slot.prepare_optimizer(self.optimizer):
            for start in range(0, len(runner.step_groups), GROUPS_PER_YIELD):
                if self.slot.uses_graphs and runner.has_user_code:  # user code may use the shared CPU generators
                    seed_host_generators("host", trial_seed, epoch, start)
                self.slot.run_step_groups(runner, runner.step_groups[start : start + GROUPS_PER_YIELD])
                yield

        for group, learning_rate in zip(self.optimizer.param_groups, next_learning_rates):
            group["lr"] = learning_rate  # the steps overwrote the scheduler's value
        for config in self.scheduler_configs:
            if (
                config.interval == "epoch"
                and not config.reduce_on_plateau
                and step_count == self.length.steps_per_epoch
            ):
                config.scheduler.step()  # type: ignore[call-arg]

    def get_learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def precompute_learning_rates(self, step_count: int) -> LearningRates:
        """Advance the per-step schedulers by `step_count`, and return each step's `lr`. A graph cannot call them."""
        schedulers: list[Any] = [config.scheduler for config in self.scheduler_configs if config.interval == "step"]
        if not schedulers:
            return [self.get_learning_rates()]

        if len(self.scheduler_configs) == 1 and type(schedulers[0]) in (LinearDecay, CosineDecay):
            # Evaluate the formula directly: `scheduler.step` takes longer than a training step on a GPU.
            scheduler = schedulers[0]
            factors = [scheduler.compute_multiplier(scheduler.last_epoch + offset) for offset in range(step_count)]
            scheduler.last_epoch += step_count - 1
            scheduler.step()
            return [[float(base_lr) * factor for base_lr in scheduler.base_lrs] for factor in factors]

        learning_rates = []
        for _ in range(step_count):
            learning_rates.append(self.get_learning_rates())
            for scheduler in schedulers:
                scheduler.step()
        return learning_rates

    def validate_epoch(self, epoch: int, learning_rate: float) -> Iterator[None]:
        """Validate, update the plateau schedulers and early stopping, and record the metrics and a checkpoint."""
        runner = self.step_runner
        with forbid_buffer_reassignment(runner.module_name, runner.layers), self.use_ema_weights():
            training_metrics = runner.accumulator.compute_metrics()
            metrics = yield from self.evaluate_split("val", self.module.validation_step, training_metrics)
            ema_weights = clone_state(self.module.state_dict()) if self.ema else None
        resolve_monitor(self.trial, metrics)
        self.writer.log_epoch(metrics | {"lr": learning_rate}, epoch, self.length.epochs)

        for config in self.scheduler_configs:
            if config.reduce_on_plateau:
                config.scheduler.step(get_metric(metrics, config.monitor))  # type: ignore[arg-type]
        stop_requests = [should_stop(stopper, get_metric(metrics, stopper.monitor)) for stopper in self.early_stopping]
        if any(stop_requests) or epoch + 1 >= self.length.epochs:
            self.writer.history.outcome = self.writer.history.outcome or "finished"
        self.writer.update_checkpoints(self.create_checkpoint(ema_weights))

    @contextmanager
    def use_ema_weights(self) -> Iterator[None]:
        if self.ema:
            self.ema.swap_weights()
        yield
        if self.ema:
            self.ema.swap_weights()

    def evaluate_split(
        self, split: str, step: Callable[[Any, int], Any], other_metrics: dict[str, Tensor]
    ) -> Generator[None, None, Metrics]:
        """Return `other_metrics` and the metrics of `split` as floats, copied to the host in one transfer."""
        runner = self.step_runner
        yield from self.wait_until_idle()  # a metric that synchronizes with a busy stream would block other trials

        accumulator = self.module.log = MetricAccumulator(runner.module_name, runner.device)
        with use_eval_mode(self.module, runner.layers), torch.no_grad(), disable_tf32(), self.slot.use_generator():
            for batch_index, batch in enumerate(self.trial.data.batches(split, runner.device)):
                accumulator.batch_size = len(batch[0])
                with runner.autocast:
                    step(batch, batch_index)
        yield from self.wait_until_idle()

        metrics = other_metrics | accumulator.compute_metrics()
        return dict(zip(metrics, torch.stack(list(metrics.values())).tolist())) if metrics else {}

    def wait_until_idle(self) -> Iterator[None]:
        while self.slot.is_busy():
            yield

    def create_checkpoint(self, ema_weights: dict[str, Any] | None) -> Checkpoint:
        """Return the checkpoint that the Trainer would save. `ema_weights`, if any, become its `state_dict`."""
        epoch_count = self.writer.history.epoch_count
        step_count = min(epoch_count * self.length.steps_per_epoch, self.length.total_steps)
        checkpoint = {
            "global_step": step_count,
            "pytorch-lightning_version": lightning.__version__,
            "state_dict": self.module.state_dict(),
            "loops": create_loop_state(epoch_count, step_count),
            "callbacks": {callback.state_key: callback.state_dict() for callback in self.callbacks},
            "optimizer_states": [self.optimizer.state_dict()],
            "lr_schedulers": [config.scheduler.state_dict() for config in self.scheduler_configs],
            "hparams_name": get_hparams_name(self.module),
            "hyper_parameters": dict(self.module.hparams),
        }
        self.module.on_save_checkpoint(checkpoint)
        if ema_weights:
            checkpoint |= {"state_dict": ema_weights, "training_state_dict": checkpoint["state_dict"]}
        return checkpoint

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoint["state_dict"] = get_training_weights(checkpoint)
        self.module.on_load_checkpoint(checkpoint)
        self.module.load_state_dict(checkpoint["state_dict"])
        self.optimizer.load_state_dict(checkpoint["optimizer_states"][0])
        for config, state in zip(self.scheduler_configs, checkpoint["lr_schedulers"]):
            config.scheduler.load_state_dict(state)
        for callback in self.callbacks:
            callback.load_state_dict(checkpoint["callbacks"][callback.state_key])


def get_metric(metrics: Metrics, name: str | None) -> Tensor:
    if name not in metrics:
        raise ConfigError(
            f"The module does not log {name!r}, so nothing can monitor it. {suggest_choice(name, metrics)}"
        )
    return torch.tensor(metrics[name])
