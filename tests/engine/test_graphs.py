"""`CudaSlot` on a GPU (`pytest -m cuda`) and with fake graphs on the CPU."""

import gc
import os
import random
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch
from fake_graphs import FakeGraph
from graph_helpers import (
    ROOT,
    SETTINGS,
    SMALL_OVERRIDES,
    get_graph_statuses,
    override_verification,
    train_eagerly,
    train_packed,
)
from helpers import TINY_OVERRIDES, assert_same_training, create_planned_runs, load_raw_checkpoint, train

import mlplab
from mlplab.config.python_arguments import PythonArguments, get_target_name
from mlplab.engine.packed import guards, slots
from mlplab.engine.packed.steps import StepRunner
from mlplab.engine.process_state import preserve_process_state
from mlplab.engine.runner import Runner
from mlplab.errors import ConfigError
from mlplab.runs.run import Run, find_runs


@pytest.mark.parametrize("settings", SETTINGS)
def test_reused_graphs_give_the_weights_of_eager_steps(gpu, settings):
    first, second = runs = train_packed(*SMALL_OVERRIDES, *settings.split(), "optimizer.lr=0.03,0.002", "seed=1")
    assert get_graph_statuses(runs) == ["captured", "reused"]
    assert_same_training(first, train_eagerly(first))
    assert_same_training(second, train_eagerly(second))


def test_a_trial_is_independent_of_concurrent_and_earlier_trials(gpu):
    noisy = *SMALL_OVERRIDES, "model.dropout=0.2", "augment=affine"
    runs = train_packed(
        *noisy, "model.hidden=[16],[8]", "augment.rotation=5,20", "optimizer.lr=1e30,0.01", "seed=0,1", pack_size=3
    )
    finished = [run for run in runs if run.status == "finished"]
    assert len(finished) == 8 and "reused" in get_graph_statuses(finished)
    for run in finished:
        assert_same_training(run, train_eagerly(run))


def test_a_lightning_trial_between_packed_trials_leaves_no_stale_graph(gpu):
    runs = train_packed(*SMALL_OVERRIDES, "seed=0,1", "engine=packed,lightning")
    assert get_graph_statuses(runs[::2]) == ["captured"] * 2
    assert_same_training(runs[2], train_eagerly(runs[2]))


class PerTrialConstant(mlplab.MLPModule):
    """Has a Python constant that differs between trials."""

    packable = True

    def __init__(self, schema, **settings):
        super().__init__(schema, **settings)
        self.number, self.cache = random.random(), {}


class RandomLossWeight(PerTrialConstant):
    packable = True

    def loss(self, outputs, targets):
        return super().loss(outputs, targets) + self.number * outputs.square().mean()


class LazyRandomMask(PerTrialConstant):
    packable = True

    def loss(self, outputs, targets):
        if not self.cache:
            self.cache["mask"] = torch.rand_like(outputs[0])
        return super().loss(outputs * self.cache["mask"], targets)


class LearningRateInLoss(PerTrialConstant):
    packable = True

    def loss(self, outputs, targets):
        return super().loss(outputs, targets) + self.hparams.optimizer["lr"] * outputs.square().mean()


class RandomGradientScale(PerTrialConstant):
    packable = True

    def loss(self, outputs, targets):
        outputs.register_hook(lambda gradient: gradient * self.number) if outputs.requires_grad else None
        return super().loss(outputs, targets)


class HeadOnly(PerTrialConstant):
    """The hidden layers' gradients are never cleared, so they accumulate and affect gradient clipping."""

    packable = True

    def configure_optimizers(self):
        return torch.optim.SGD(self.net[-1].parameters(), 0.1)


@pytest.mark.parametrize(
    "module, swept, second",
    [
        (RandomLossWeight, "seed=0,1", "captured"),
        (RandomGradientScale, "seed=0,1", "captured"),
        (HeadOnly, "seed=0,1 trainer.gradient_clip_val=1", "reused"),
        (LazyRandomMask, "seed=0,1", "reused"),
        (LearningRateInLoss, "optimizer.lr=0.01,0.02", "captured"),
        (LearningRateInLoss, "seed=0,1", "reused"),
    ],
)
def test_a_graph_is_reused_only_if_it_has_no_constant_of_the_previous_trial(gpu, module, swept, second):
    runs = train_packed(*SMALL_OVERRIDES, *swept.split(), module=module)
    assert get_graph_statuses(runs) == ["captured", second]
    assert_same_training(runs[1], train_eagerly(runs[1], module=module))


def test_a_user_tensor_is_never_overwritten(gpu):
    table = {
        learning_rate: torch.tensor(learning_rate, device="cuda" if gpu == "gpu" else "cpu")
        for learning_rate in (0.25, 0.5)
    }

    class SharedTensor(mlplab.MLPModule):
        packable = True

        def __init__(self, schema, **settings):
            super().__init__(schema, **settings)
            self.factor = table[self.hparams.optimizer["lr"]]

        def loss(self, outputs, targets):
            return super().loss(outputs * self.factor, targets)

    runs = train_packed(*SMALL_OVERRIDES, "optimizer=sgd", "optimizer.lr=0.25,0.5", module=SharedTensor)
    assert all(tensor == learning_rate for learning_rate, tensor in table.items())
    assert_same_training(runs[1], train_eagerly(runs[1], module=SharedTensor))


@pytest.mark.cuda
def test_a_step_with_cpu_random_numbers_runs_eagerly_and_reproducibly():
    class CpuRandomScale(mlplab.MLPModule):
        packable = True

        def loss(self, outputs, targets):
            return super().loss(outputs * torch.rand(()) if self.training else outputs, targets)

    runs = train_packed(*SMALL_OVERRIDES, "seed=0,1,2", pack_size=3, module=CpuRandomScale)
    assert all("a tensor on the CPU" in status for status in get_graph_statuses(runs))
    assert_same_training(runs[1], mlplab.train(*runs[1].overrides, module=CpuRandomScale))


class OwnGenerator(mlplab.MLPModule):
    packable = True

    def __init__(self, schema, **settings):
        super().__init__(schema, **settings)
        self.generator = random.Random(0)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.generator.random()


class RunningMean(mlplab.MLPModule):
    packable = True
    mean = 0

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.mean = 0.9 * self.mean + 0.1 * loss.detach()
        return loss


class Counter(mlplab.MLPModule):
    packable = True
    count = 0

    def training_step(self, batch, batch_idx):
        self.count += 1
        return super().training_step(batch, batch_idx) * min(1, self.count / 50)


class LateItemCall(Counter):
    """Calls `item` only after the traced first step."""

    packable = True

    def training_step(self, batch, batch_idx):
        self.count += 1
        loss = mlplab.MLPModule.training_step(self, batch, batch_idx)
        return loss / loss.item() if self.count > 1 else loss


class BufferReassignment(mlplab.MLPModule):
    packable = True

    def __init__(self, schema, **settings):
        super().__init__(schema, **settings)
        self.register_buffer("count", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.count = self.count + 1
        return super().training_step(batch, batch_idx) * self.count


def flatten_weights(run):
    return torch.cat([value.flatten().float() for value in load_raw_checkpoint(run)["state_dict"].values()])


@pytest.mark.parametrize("fault", ["counter", "buffer", "rate"])
def test_fake_graphs_capture_python_values_as_constants(fake_cuda, monkeypatch, fault):
    if fault == "rate":
        update = StepRunner.update_weights
        monkeypatch.setattr(
            StepRunner, "update_weights", lambda self, loss, _: update(self, loss, next(self.float_learning_rates))
        )
    monkeypatch.setattr(guards, "raise_unsupported", lambda *_: None)
    module = {"counter": Counter, "buffer": BufferReassignment}.get(fault)
    with override_verification(None):
        run = train(*SMALL_OVERRIDES, "optimizer=sgd", "scheduler=linear", module=module)
    assert run.result["graphs"] == "captured"
    assert not torch.allclose(flatten_weights(run), flatten_weights(train_eagerly(run, module=module)), atol=1e-4)


def test_fake_graphs_cannot_capture_a_synchronization(fake_cuda):
    with override_verification(None):
        assert "the capture failed" in train(*SMALL_OVERRIDES, module=LateItemCall).result["graphs"]


@pytest.mark.parametrize(
    "module, message",
    [
        *((module, "differ from eager ones") for module in (Counter, OwnGenerator, RunningMean)),
        (LateItemCall, "the capture failed"),
    ],
)
def test_a_graph_that_fails_verification_is_not_used_and_is_reported(gpu, module, message, capsys):
    settings = *SMALL_OVERRIDES, "model.dropout=0.1"
    run = train(*settings, module=module)
    assert message in run.result["graphs"] and message in capsys.readouterr().out
    assert_same_training(run, train_eagerly(run, module=module))
    runs = train_packed(*settings, "seed=0,1,2", pack_size=2, module=module)
    assert all(message in status for status in get_graph_statuses(runs))
    assert_same_training(runs[0], run)


def test_a_reassigned_buffer_is_rejected_on_the_cpu_too():
    with pytest.raises(ConfigError, match="assigns a new tensor to the buffer 'count'"):
        train(module=BufferReassignment)


def test_a_signature_is_verified_once_and_not_by_a_diverged_trial(gpu, monkeypatch):
    checked, check = [], slots.CudaSlot.verify_new_graph

    def record_call(self, steps, step_group, key):
        checked.append((steps.config["seed"], steps.config["optimizer"]["lr"]))
        return check(self, steps, step_group, key)

    monkeypatch.setattr(slots.CudaSlot, "verify_new_graph", record_call)
    runs = train_packed(*SMALL_OVERRIDES, "optimizer.lr=1e38,0.01,0.02", "seed=0,1")
    assert {learning_rate for _, learning_rate in checked} == {1e38, 0.01} and (1, 0.01) not in checked
    assert get_graph_statuses(runs[2:]) == ["captured", *["reused"] * 3]


def test_a_run_resumes_exactly_with_graphs(gpu, monkeypatch):
    settings = *SMALL_OVERRIDES, "trainer.max_epochs=4", "model.dropout=0.2", "optimizer=rmsprop", "scheduler=cosine"
    uninterrupted, begin = train(*settings), StepRunner.start_epoch

    def interrupt_epoch(self, epoch, *plan):
        if epoch == 2:
            raise KeyboardInterrupt
        begin(self, epoch, *plan)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StepRunner, "start_epoch", interrupt_epoch)
        train(*settings, "hydra.run.dir=run")
    assert_same_training(mlplab.resume("run"), uninterrupted)


def test_idle_slots_release_memory_after_an_out_of_memory_error(fake_cuda):
    class OutOfMemoryModule(mlplab.MLPModule):
        packable = True

        def validation_step(self, batch, batch_idx):
            if self.hparams.dropout:
                raise torch.OutOfMemoryError("CUDA out of memory")
            super().validation_step(batch, batch_idx)

    runs = create_planned_runs(*SMALL_OVERRIDES, "model.dropout=0,0.1", "seed=0,1", module=OutOfMemoryModule)
    with (
        preserve_process_state(),
        closing(
            Runner(PythonArguments({get_target_name(OutOfMemoryModule): OutOfMemoryModule}), lambda *_: None)
        ) as runner,
    ):
        for run in runs[:3]:
            runner.start_trial(run.dir)
        runner.run_until_complete()
        assert [Run(run.dir).status for run in runs[:3]] == ["finished", "finished", "failed"]
        assert not FakeGraph.live_graphs and not any(slot.static_tensors for slot in runner.slot_pool.slots)


def test_fifty_calls_leak_no_graph_or_data(gpu):
    def list_live_objects():
        types = slots.CudaSlot, torch.cuda.CUDAGraph, mlplab.Examples
        return [type(value).__name__ for value in gc.get_objects() if issubclass(type(value), types)]

    call = partial(train, *SMALL_OVERRIDES, "trainer.max_epochs=1", "data.batch_size=100")
    call()
    gc.collect()
    before, leaked_count = list_live_objects(), FakeGraph.leaked_count
    memory = torch.cuda.memory_reserved() if gpu == "gpu" else 0
    gc.disable()  # objects in reference cycles could otherwise be freed during a later capture
    try:
        for _ in range(50):
            call()
        assert list_live_objects() == before and FakeGraph.leaked_count == leaked_count
    finally:
        gc.enable()
    assert gpu != "gpu" or torch.cuda.memory_reserved() <= memory


def test_sweep_workers_reuse_graphs_on_real_mnist(gpu, cli, real_data_directory):
    fake_environment = {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/fake_cuda"), os.environ.get("PYTHONPATH", "")])
    }
    overrides = (
        "data=mnist",
        f"data.path={real_data_directory}",
        "data.val_size=57000",
        "optimizer.lr=1e-3,3e-3",
        "seed=range(2)",
    )
    overrides += (
        *TINY_OVERRIDES,
        "trainer.max_epochs=1",
        "hydra.launcher.pack_size=2",
        "hydra.launcher.workers=1",
        "hydra.sweep.dir=sweep",
    )
    process = cli("train", "-m", *overrides, env=os.environ | (fake_environment if gpu == "fake" else {}))
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("fake CUDA graphs") == (gpu == "fake")
    runs = find_runs(Path("sweep"))
    assert get_graph_statuses(runs) == ["captured"] * 2 + ["reused"] * 2
    assert_same_training(runs[3], train_eagerly(runs[3]))
