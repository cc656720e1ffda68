"""With any callbacks and hooks, best.ckpt has the validated weights, and the run resumes exactly."""

import copy
import random
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import (
    InterruptCallback,
    assert_same_training,
    load_raw_checkpoint,
    train,
)
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    EMAWeightAveraging,
    LearningRateFinder,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
    WeightAveraging,
)
from torch.nn.utils import parametrizations

import mlplab
from mlplab.data.digits import DigitsDataModule

OVERRIDES = "trainer.max_epochs=4", "data.batch_size=400", "optimizer.lr=0.02", "monitor=val/loss"
HOOKS = [
    *("on_train_epoch_start", "on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end"),
    *("on_validation_end", "on_train_epoch_end", "on_train_end", "on_fit_end", "on_test_start", "on_test_epoch_start"),
]


@torch.no_grad()
def perturb_weights(module):
    for parameter in module.parameters():
        parameter.mul_(1.1).add_(0.01)


def create_perturbing_callback(hook):
    return type("Perturbing", (Callback,), {hook: lambda self, trainer, module: perturb_weights(module)})()


def create_perturbing_module_class(hook):
    return type("Perturbing", (mlplab.MLPModule,), {hook: perturb_weights})


class EpochAveraging(WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


class CompiledModule(mlplab.MLPModule):
    def setup(self, stage):
        if stage == "fit":
            self.net = torch.compile(self.net, backend="eager")


class WeightNormModule(mlplab.MLPModule):
    def setup(self, stage):
        if stage == "fit":
            parametrizations.weight_norm(self.net[0])


create_pruning_callback = partial(ModelPruning, amount=0.1, use_lottery_ticket_hypothesis=False)


CALLBACK_FACTORIES = {
    "swa": lambda: StochasticWeightAveraging(0.01, 2, 1, device=None),
    "ema": lambda: EMAWeightAveraging(decay=0.5),
    "epoch_average": EpochAveraging,
    "pruning": lambda: create_pruning_callback("l1_unstructured"),
    "non_permanent_pruning": lambda: create_pruning_callback("random_unstructured", make_pruning_permanent=False),
    "checkpoints": lambda: ModelCheckpoint(save_last=True),
}


def assert_saved_model_matches_metrics(run):
    module, data = mlplab.load(run.dir, module=mlplab.MLPModule).module, DigitsDataModule()
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    metrics = trainer.validate(module, data, verbose=False)[0] | trainer.test(module, data, verbose=False)[0]
    assert metrics == pytest.approx({name: run.metrics[name] for name in metrics}, rel=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_saved_model_reproduces_the_reported_metrics(seed):
    generator = random.Random(seed)
    callbacks = [
        [*CALLBACK_FACTORIES.values()][seed % len(CALLBACK_FACTORIES)](),
        create_perturbing_callback(HOOKS[seed]),
    ]
    validation = ["+trainer.check_val_every_n_epoch=3", "+trainer.val_check_interval=2", "seed=1"]
    settings = generator.choice(["model.norm=batch", "model.norm=null"]), generator.choice(validation)
    run = train(
        *OVERRIDES, *settings, module=create_perturbing_module_class(generator.choice(HOOKS)), callbacks=callbacks
    )
    assert_saved_model_matches_metrics(run)


@pytest.mark.parametrize("module", [CompiledModule, WeightNormModule])
def test_layers_wrapped_in_setup_are_saved_under_their_original_keys(module):
    with torch.compiler.set_stance("force_eager"):
        assert_saved_model_matches_metrics(train(*OVERRIDES, module=module))


@pytest.mark.parametrize("norm", ["model.norm=null", "model.norm=batch"])
def test_swa_average_is_the_saved_model(norm):
    class RecordingSWA(StochasticWeightAveraging):
        def on_train_end(self, trainer, module):
            super().on_train_end(trainer, module)
            self.average = copy.deepcopy(module.state_dict())

    run = train(*OVERRIDES, norm, callbacks=[swa := RecordingSWA(0.01, 1, 1, device=None)])
    torch.testing.assert_close(load_raw_checkpoint(run, "best")["state_dict"], swa.average, rtol=0, atol=0)
    assert run.score > run.history["val/loss"].min()
    assert_saved_model_matches_metrics(run)


def test_swa_average_is_saved_with_a_training_monitor():
    run = train(*OVERRIDES, "monitor=train/loss", callbacks=[CALLBACK_FACTORIES["swa"]()])
    assert run.result["best_epoch"] == 4
    assert_saved_model_matches_metrics(run)


@pytest.mark.parametrize("name", ["swa", "ema", "epoch_average", "pruning", "non_permanent_pruning"])
def test_weight_modifying_callbacks_resume_exactly(name):
    def create_callbacks(interrupt_epoch=None):
        return [
            CALLBACK_FACTORIES[name](),
            create_perturbing_callback("on_train_epoch_start"),
            InterruptCallback(interrupt_epoch, midway=True),
        ]

    with pytest.raises(KeyboardInterrupt):
        train(*OVERRIDES, "hydra.run.dir=run", callbacks=create_callbacks(2))
    assert_same_training(
        mlplab.resume("run", callbacks=create_callbacks()), train(*OVERRIDES, callbacks=create_callbacks())
    )


def test_model_checkpoint_does_not_overwrite_the_run_checkpoints():
    user_callback = ModelCheckpoint("run/checkpoints", filename="best", save_last=True)
    run = train("hydra.run.dir=run", callbacks=[user_callback])
    assert {path.name for path in Path("run/checkpoints/extra").iterdir()} == {"best.ckpt", "last.ckpt"}
    assert load_raw_checkpoint(run)["mlplab"]["history"] == run.result["history"]


@pytest.mark.parametrize(
    "validation",
    [
        ["+trainer.check_val_every_n_epoch=2"],
        ["+trainer.check_val_every_n_epoch=null", "+trainer.val_check_interval=2"],
    ],
)
def test_plateau_patience_counts_validations(validation):
    settings = "scheduler=plateau", "scheduler.patience=0", "scheduler.factor=0.5", "trainer.max_epochs=7"
    learning_rates = train("data=xor", "data.batch_size=null", *settings, "optimizer.lr=1e-6", *validation).history[
        "lr"
    ]
    assert (learning_rates / 1e-6).to_dict() == pytest.approx({1: 1, 3: 1, 5: 0.5, 6: 0.25})


def test_found_learning_rate_scales_the_schedule_and_is_restored_on_resume():
    def create_callbacks(interrupt_epoch=None):
        return [LearningRateFinder(min_lr=1e-4, num_training_steps=25), InterruptCallback(interrupt_epoch)]

    settings = "scheduler=linear", "scheduler.warmup_epochs=1"
    uninterrupted = train(*settings, callbacks=(first_callbacks := create_callbacks()))
    found_lr = first_callbacks[0].optimal_lr.suggestion()
    assert uninterrupted.history["lr"].tolist() == pytest.approx([found_lr / 2, found_lr, found_lr / 2])
    with pytest.raises(KeyboardInterrupt):
        train(*settings, "hydra.run.dir=run", callbacks=create_callbacks(2))
    assert_same_training(mlplab.resume("run", callbacks=create_callbacks()), uninterrupted)


def test_found_batch_size_is_restored_on_resume():
    def create_callbacks(interrupt_epoch=None):
        return [BatchSizeFinder(init_val=100, max_trials=2), InterruptCallback(interrupt_epoch)]

    with pytest.raises(KeyboardInterrupt):
        train("hydra.run.dir=run", callbacks=create_callbacks(1))
    assert_same_training(mlplab.resume("run", callbacks=create_callbacks()), train(callbacks=create_callbacks()))
