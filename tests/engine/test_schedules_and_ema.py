"""Step limits, validation intervals, per-step schedules and the EMA, checked against reference formulas."""

import math

import pytest
import torch
from helpers import BOTH_ENGINES, assert_same_training, expect_interrupt_at, load_raw_checkpoint, read_scalars, train
from lightning import Callback, Trainer

import mlplab
from mlplab.errors import ConfigError


class StepRecorder(Callback):
    def __init__(self):
        self.learning_rates, self.weights = [], []

    def on_train_batch_start(self, trainer, *_):
        self.learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, module, *_):
        self.weights.append(module.net[0].weight.detach().clone())


@BOTH_ENGINES
def test_history_has_the_validated_epochs_including_the_last(engine):
    run = train(engine, "trainer.max_epochs=7", "+trainer.check_val_every_n_epoch=3")
    assert list(run.history.index) == [step for step, _ in read_scalars(run, "train/loss")] == [2, 5, 6]
    assert (run.result["epochs"], run.result["best_epoch"], load_raw_checkpoint(run)["epoch"]) == (7, 6, 6)
    assert run.history.equals(train("trainer.max_epochs=7").history.loc[[2, 5, 6]])


@BOTH_ENGINES
def test_max_steps_disables_the_default_max_epochs(engine):
    run = mlplab.train(engine, "model.hidden=[]", "figures=false", "trainer.max_steps=213")
    assert (run.result["steps"], run.result["epochs"]) == (213, 11)
    assert load_raw_checkpoint(run)["optimizer_states"][0]["state"][0]["step"] == 213


@pytest.mark.parametrize(
    "warmup", ["scheduler.warmup_steps=10", "scheduler.warmup_steps=0.2", "scheduler.warmup_epochs=0.5"]
)
def test_per_step_schedule_warms_up_and_ends_at_the_last_step(warmup):
    train(
        "scheduler=cosine",
        "scheduler.interval=step",
        warmup,
        "trainer.max_steps=50",
        callbacks=[recorder := StepRecorder()],
    )
    factors = [(step + 1) / 11 for step in range(10)] + [(1 + math.cos(math.pi * step / 40)) / 2 for step in range(40)]
    assert recorder.learning_rates == pytest.approx([1e-3 * factor for factor in factors])


def test_one_cycle_defaults_to_the_step_interval():
    overrides = "+scheduler._target_=torch.optim.lr_scheduler.OneCycleLR", "+scheduler.max_lr=0.01"
    train(*overrides, callbacks=[recorder := StepRecorder()])
    assert max(recorder.learning_rates) == pytest.approx(0.01) and recorder.learning_rates[-1] < 1e-6


@pytest.mark.parametrize(
    "settings", ["scheduler=plateau +scheduler.interval=step", "scheduler=linear scheduler.warmup_steps=5"]
)
def test_incompatible_scheduler_interval_is_rejected(settings):
    with pytest.raises(ConfigError, match="interval=step"):
        train(*settings.split())


def test_ema_weights_are_saved_and_validated():
    run = train("model.ema=0.9", "score_at=last", "optimizer.lr=0.05", callbacks=[recorder := StepRecorder()])
    average = recorder.weights[0]
    for count, weights in enumerate(recorder.weights, 1):
        update_weight = max(0.1, 4 / (count + 3))
        average = (1 - update_weight) * average + update_weight * weights
    model = mlplab.load(run)
    torch.testing.assert_close(model.module.net[0].weight.detach(), average)
    assert not torch.allclose(average, recorder.weights[-1], atol=1e-3)
    assert torch.equal(
        recorder.weights[-1], load_raw_checkpoint(train("optimizer.lr=0.05"))["state_dict"]["net.0.weight"]
    )
    ((inputs, targets),) = mlplab.DigitsDataModule().batches("val")
    assert model.module.loss(model.module(inputs), targets).item() == pytest.approx(run.metrics["val/loss"])


def test_plain_trainer_ends_with_the_ema_weights():
    data = mlplab.DigitsDataModule()
    module = mlplab.MLPModule(data.schema, hidden=[], ema=0.9)
    no_output_arguments = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    (trainer := Trainer(max_epochs=1, callbacks=[recorder := StepRecorder()], **no_output_arguments)).fit(module, data)
    validation_loss = trainer.callback_metrics["val/loss"].item()
    assert not torch.equal(module.net[0].weight, recorder.weights[-1])
    assert trainer.validate(module, data, verbose=False)[0]["val/loss"] == pytest.approx(validation_loss)


@BOTH_ENGINES
def test_ema_and_per_step_schedule_resume_exactly(engine):
    settings = [engine, "model.ema=0.95", "model.norm=batch", "model.dropout=0.1", "trainer.check_val_every_n_epoch=2"]
    settings += ["scheduler=linear", "scheduler.interval=step", "trainer.max_epochs=null", "trainer.max_steps=130"]
    with expect_interrupt_at(5):
        train(*settings, "hydra.run.dir=run")
    assert_same_training(mlplab.resume("run"), train(*settings))
