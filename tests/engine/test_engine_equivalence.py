import pytest
import torch
from helpers import assert_same_training, load_raw_checkpoint, read_scalars, sweep, train
from lightning import Trainer

import mlplab
from mlplab.runs.run import find_runs

QUIET_TRAINER = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
SETTINGS = [
    "",
    "optimizer=sgd scheduler=cosine model.dropout=0.2 model.input_noise=0.3",
    "optimizer=adam scheduler=linear scheduler.warmup_epochs=1 model.norm=layer model.activation=gelu",
    "optimizer=rmsprop model.norm=batch trainer.gradient_clip_val=0.1",
    "scheduler=plateau scheduler.patience=0 optimizer.lr=0.1 trainer.max_epochs=8",
    "trainer.precision=bf16-mixed trainer.gradient_clip_val=0.01 trainer.gradient_clip_algorithm=value",
    "trainer.precision=bf16-mixed model.norm=batch model.dropout=0.1 augment=elastic",
    "callbacks.early_stopping.patience=1 callbacks.early_stopping.min_delta=0.05 trainer.max_epochs=30",
    "augment=jitter model.label_smoothing=0.1 model.class_weights=balanced monitor=val/f1 data.batch_size=157",
    "data=moons model.hidden=[] data.batch_size=null",
    "data.task=regression model.init=he threads=2",
    "model.hidden=[512,512] trainer.max_epochs=2",
    "scheduler=cosine scheduler.interval=step scheduler.warmup_steps=0.1 model.ema=0.9 model.norm=batch",
    "scheduler=linear scheduler.interval=step trainer.max_steps=47 trainer.max_epochs=9 model.dropout=0.1",
    "scheduler=linear trainer.max_steps=60 trainer.max_epochs=null trainer.check_val_every_n_epoch=2 score_at=last",
    "scheduler=plateau scheduler.patience=0 optimizer.lr=0.1 trainer.max_epochs=9 trainer.check_val_every_n_epoch=2",
    "+scheduler._target_=torch.optim.lr_scheduler.OneCycleLR +scheduler.max_lr=0.01 +scheduler.cycle_momentum=false",
    "optimizer=muon model.residual=true model.parametrization=mup scheduler=cosine scheduler.interval=step",
    "optimizer=sgd model.parametrization=mup model.hidden=[16,8] model.residual=true model.norm=batch",
    "optimizer.lr=1e30",
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_both_engines_train_identically(settings):
    packed, stock = (
        train(*settings.split(), "trainer.accelerator=cpu", f"engine={engine}") for engine in ("packed", "lightning")
    )
    assert (packed.result["engine"], stock.result["engine"]) == ("packed", "lightning")
    if packed.status == "diverged":
        assert (stock.status, stock.result["epochs"], packed.result["epochs"]) == ("diverged", 1, 1)
        return
    assert_same_training(packed, stock)
    assert read_scalars(packed, "val/loss") == read_scalars(stock, "val/loss")
    if "early_stopping" in settings:
        assert packed.result["epochs"] < 30
    if "plateau" in settings:
        assert packed.history["lr"].nunique() > 1


def test_a_trial_is_identical_alone_and_packed_with_others():
    noisy = "model.dropout=0.2", "augment=affine", "trainer.accelerator=cpu"
    table = sweep(*noisy, "optimizer.lr=1e-3,1e30,1e-2", "engine=auto,lightning", "hydra.launcher.pack_size=3")
    assert list(table.status) == ["finished"] * 2 + ["diverged"] * 2 + ["finished"] * 2
    for run in find_runs(table.attrs["dir"]):
        if run.status == "finished":
            assert_same_training(run, train(*noisy, f"optimizer.lr={run.config['optimizer']['lr']}"))


def test_the_seed_determines_the_run():
    first, again, other = train("seed=0"), train("seed=0"), train("seed=1")
    assert_same_training(first, again)
    assert first.result["history"] != other.result["history"]
    assert first.result["data"] == other.result["data"]


@pytest.mark.parametrize("engine", ["packed", "lightning"])
def test_a_stock_trainer_resumes_from_a_checkpoint(engine):
    settings = "optimizer=sgd", "callbacks=none", "trainer.accelerator=cpu", f"engine={engine}"
    short, long = train(*settings), train(*settings, "trainer.max_epochs=5")
    module = mlplab.MLPModule.load_from_checkpoint(short.checkpoint("last"), weights_only=True)
    trainer = Trainer(max_epochs=5, **QUIET_TRAINER)
    trainer.fit(module, mlplab.DigitsDataModule(batch_size=64), ckpt_path=short.checkpoint("last"))
    assert trainer.global_step == long.result["steps"]
    torch.testing.assert_close(dict(module.state_dict()), load_raw_checkpoint(long)["state_dict"])


def test_fp32_stays_fp32_on_the_cpu():
    class Probe(mlplab.MLPModule):
        def on_train_start(self):
            for rows, inner, columns in [(128, 784, 256), (16, 64, 10), (2048, 2048, 512)]:
                a, b = torch.randn(rows, inner), torch.randn(inner, columns)
                errors.append(float(((a @ b) - a.double() @ b.double()).abs().max() / inner**0.5))

    errors = []
    train("trainer.max_epochs=1", "trainer.accelerator=cpu", "model.hidden=[2048]", module=Probe)
    assert len(errors) == 3 and max(errors) < 1e-5  # bf16 inputs would give 1e-2


@pytest.mark.cuda
@pytest.mark.parametrize("settings", SETTINGS[:-1])
def test_cuda_graphs_train_as_the_trainer_does(settings):
    packed, stock = (train(*settings.split(), "tf32=false", f"engine={engine}") for engine in ("packed", "lightning"))
    assert packed.result["device"] != "cpu"
    # A graph stores the learning rate in float32, so the engines' losses differ by rounding error.
    assert packed.history["train/loss"][:2].tolist() == pytest.approx(
        stock.history["train/loss"][:2].tolist(), rel=0.02
    )


@pytest.mark.cuda
def test_a_full_pack_on_the_gpu_equals_single_runs():
    noisy = "model.dropout=0.2", "model.norm=batch", "augment=affine", "scheduler=cosine"
    table = sweep(*noisy, "optimizer=adamw,sgd,rmsprop", "optimizer.lr=1e-2,1e30", "seed=range(8)")
    runs = [run for run in find_runs(table.attrs["dir"]) if run.status == "finished"]
    assert len(runs) == 24
    for run in runs[::5]:
        assert_same_training(run, mlplab.train(*run.overrides))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "rmsprop"])
def test_a_packed_step_follows_the_schedule(optimizer, device):
    zero_lr_schedule = "+scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "+scheduler.gamma=0.0"
    run = train(*zero_lr_schedule, f"optimizer={optimizer}", f"trainer.accelerator={device}", "engine=packed")
    assert run.history["val/loss"].nunique() == 1
