"""Every built-in experiment's step can be replayed, and keeps its tensors on the GPU."""

import struct
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from graph_helpers import SETTINGS, SMALL_OVERRIDES, get_graph_statuses, override_verification, train_packed
from helpers import assert_same_training
from omegaconf import OmegaConf
from PIL import Image
from torch._subclasses import FakeTensorMode

import mlplab
from mlplab.config.compose import Composer
from mlplab.config.overrides import expand_override, parse_override
from mlplab.config.python_arguments import PythonArguments, get_target_name
from mlplab.data.loader import TrainingLoader
from mlplab.engine.packed.steps import StepRunner
from mlplab.engine.trial import TrialBuilder

EXPERIMENTS = sorted(path.stem for path in (Path(__file__).parents[2] / "conf" / "experiment").glob("*.yaml"))


@cache
def compose_experiment(experiment):
    return Composer().compose([f"experiment={experiment}"])


def create_small_mnist():
    random = np.random.default_rng(0)
    (raw := Path("MNIST/raw")).mkdir(parents=True)
    for part, rows in [("train", 120), ("t10k", 20)]:
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, rows, 28, 28) + random.bytes(rows * 784)
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 2049, rows) + bytes(range(10)) * (rows // 10)
        )
    return "data.path=.", "data.val_size=20", "data.batch_size=16"


def create_small_image_directory():
    random = np.random.default_rng(0)
    for number in range(40):
        (directory := Path("photos", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (12, 12, 3), np.uint8)).save(directory / f"{number}.png")
    return "data.path=photos", "data.image_size=8", "data.batch_size=4"


def create_small_backbone():
    layers = {"img_size": 8, "patch_size": 4, "embed_dim": 6, "depth": 1}
    model = timm.create_model("vit_tiny_patch16_224", **layers)
    timm.models.save_for_hf(model, "backbone", model_args=layers, safe_serialization=True)
    return ["data.backbone=backbone"]


def create_small_overrides(experiment, request):
    """Return overrides for two short trials of the experiment, with narrow layers on little data."""
    config, overrides = (
        compose_experiment(experiment),
        [f"experiment={experiment}", "trainer.max_epochs=2", "threads=1"],
    )
    for key, values in (config.hydra.sweeper.params or {}).items():
        overrides += [expand_override(parse_override(f"{key}={values}"))[0]] * (key != "seed")
    if "hidden" in config.model:
        overrides.append(f"model.hidden={[8] * len(config.model.hidden)}")
    match config.data._target_.removeprefix("mlplab."):
        case "MNISTDataModule":
            overrides += create_small_mnist()
        case "ImageFolderDataModule":
            overrides += *create_small_image_directory(), *(create_small_backbone() if config.data.backbone else ())
        case "TableDataModule":
            tables = request.getfixturevalue("real_data_directory") / "tables"
            if OmegaConf.is_missing(config.data, "path"):
                overrides += f"data.path={tables / 'penguins.csv'}", "data.target=species", "ensemble=false"
            else:
                overrides += f"data.path={tables / config.data.path}", "data.test_size=0.7"
        case "ToyDataModule":
            overrides.append("data.samples=40")
    return [*overrides, "figures=false", "seed=0,1"]


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_an_experiment_trains_identically_on_reused_graphs(gpu, experiment, request):
    runs = train_packed(*create_small_overrides(experiment, request))
    assert get_graph_statuses(runs) == ["captured", "reused"]
    with override_verification("eager reference run"):
        assert_same_training(runs[1], train_packed(*runs[1].overrides)[0])
    run_forward_on_fake_tensors(runs[0])


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_step_keeps_its_tensors_on_the_gpu(settings):
    run_forward_on_fake_tensors(train_packed(*SMALL_OVERRIDES, *settings.split(), "trainer.max_epochs=1")[0])


def test_a_tensor_on_the_wrong_device_is_detected():
    class CpuConstant(mlplab.MLPModule):
        packable = True

        def loss(self, outputs, targets):
            return super().loss(outputs + torch.ones(10), targets)

    (run,) = train_packed(*SMALL_OVERRIDES, module=CpuConstant)
    with pytest.raises(RuntimeError, match="device"):
        run_forward_on_fake_tensors(run, CpuConstant)


def run_forward_on_fake_tensors(run, module=None):
    """Run one forward pass on fake CUDA tensors. The backward pass would require an NVIDIA driver."""
    trial = TrialBuilder(PythonArguments({get_target_name(module): module} if module else {})).build(run)
    gpu, fake = torch.device("cuda", 0), FakeTensorMode(allow_non_fake_inputs=True)
    for layer in [*trial.module.modules(), *(trial.data.augment.modules() if trial.data.augment else [])]:
        for store in (layer._parameters, layer._buffers):
            with fake:
                store |= {
                    name: torch.empty_like(value, device=gpu) for name, value in store.items() if value is not None
                }
    trial.module._device = gpu
    trial.config["trainer"]["precision"] = "32-true"  # autocast requires an NVIDIA driver
    with fake, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "synchronize", lambda *_: None)
        patch.setattr(type(trial.data), "fits_on_device", lambda *_: True)
        patch.setattr(
            TrainingLoader, "shuffle_rows", lambda self, epoch: self.all_rows
        )  # a CUDA generator needs a driver
        steps = StepRunner(trial, SimpleNamespace(param_groups=[{}], step=None), None, uses_graphs=True)
        steps.start_epoch(0, len(steps.batch_sizes), [[0.1]])
        for batch, _ in steps.load_batches(steps.step_groups[-1]):
            assert steps.compute_loss(batch).device == gpu
        assert {metric.device for metric in steps.accumulator.compute_metrics().values()} == {gpu}
