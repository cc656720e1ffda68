"""Device selection. A fake driver reports a GPU, on which torch then really fails."""

import os
import signal
from pathlib import Path

import pytest
import torch
from helpers import TINY_OVERRIDES, sweep, train

import mlplab
from mlplab.engine import devices
from mlplab.engine.process_state import preserve_process_state
from mlplab.errors import ConfigError
from mlplab.launch.pool import TrialQueue, Worker
from mlplab.runs.run import Run, find_runs

FAKE_DRIVER = """
import ctypes
from unittest.mock import Mock

def report_one_gpu(count):
    count._obj.value = 1
    return 0

load = ctypes.CDLL.__new__
driver = Mock(cuInit=lambda flags: 0, cuDeviceGetCount=report_one_gpu)
ctypes.CDLL.__new__ = lambda cls, name=None, *_, **__: driver if name == "libcuda.so.1" else load(cls)
"""


@pytest.fixture
def unusable_gpu_environment(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(FAKE_DRIVER)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])}


def test_a_sweep_falls_back_to_the_cpu_with_one_message(cli, unusable_gpu_environment):
    process = cli(
        "train",
        "-m",
        *TINY_OVERRIDES,
        "seed=0,1,2",
        "hydra.launcher.workers=1",
        "hydra.sweep.dir=sweep",
        env=unusable_gpu_environment,
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.count("Training on the CPU, since torch cannot use GPU 0: ") == 1
    assert [run.result["device"] for run in find_runs("sweep")] == ["cpu"] * 3


def test_requiring_an_unusable_gpu_fails_before_any_trial(cli, unusable_gpu_environment):
    process = cli(
        "train",
        "-m",
        *TINY_OVERRIDES,
        "seed=0,1",
        "trainer.accelerator=cuda",
        "hydra.sweep.dir=sweep",
        env=unusable_gpu_environment,
    )
    assert (
        process.returncode == 1 and len(process.stderr.splitlines()) == 1 and "torch cannot use GPU 0" in process.stderr
    )
    assert not Path("sweep").exists()


def test_a_single_run_falls_back_or_fails_like_a_sweep(monkeypatch, capsys):
    monkeypatch.setattr(devices, "count_visible_gpus", lambda: 1)
    assert train().result["device"] == "cpu" and "Training on the CPU, since" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="torch cannot use GPU 0"):
        train("trainer.accelerator=cuda", "hydra.run.dir=run")
    assert not Path("run").exists()


def test_no_gpu_message_is_printed_without_a_driver(capsys):
    assert train().result["device"] == "cpu" and "GPU" not in capsys.readouterr().out
    with pytest.raises(ConfigError, match="no NVIDIA GPU is visible"):
        train("trainer.accelerator=gpu")


def test_only_usable_gpus_are_selected_and_initialized(monkeypatch):
    errors, probed = ["it is too old.", None, None], []
    monkeypatch.setattr(devices, "count_visible_gpus", lambda: 3)
    monkeypatch.setattr(devices, "probe_all_gpus", lambda: errors)
    monkeypatch.setattr(devices, "probe_gpu", lambda gpu: probed.append(gpu) or errors[gpu])
    config = {"trainer": {"accelerator": "auto", "devices": 1}, "threads": None}
    assert devices.select_gpus(config) == [1, 2] and devices.count_workers(config, 100) == 2
    assert devices.select_device(config, 2) == ("cuda:2", None) and probed == [2]
    assert devices.select_device(config) == ("cuda:1", None)
    config["trainer"]["devices"] = [2, 1]
    assert [devices.select_device(config, gpu)[0] for gpu in devices.select_gpus(config)] == ["cuda:2", "cuda:1"]


def test_cuda_environment_variables_are_restored():
    before = dict(os.environ)
    with preserve_process_state():
        os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES="3")
    assert dict(os.environ) == before


def test_worker_restarts_for_one_cause_are_limited(monkeypatch):
    class Fatal(mlplab.MLPModule):
        def on_train_start(self):
            if self.hparams.dropout:
                os.kill(os.getpid(), signal.SIGKILL)

    started, start = [], Worker.__init__
    monkeypatch.setattr(Worker, "__init__", lambda self, *arguments: started.append(start(self, *arguments)))
    monkeypatch.setattr("mlplab.launch.pool.EXTRA_CRASH_COUNT", 1)
    table = sweep("model.dropout=0.1,0", "seed=range(10)", "hydra.launcher.workers=1", module=Fatal)
    assert list(table.status) == ["failed"] * 10 + ["finished"] * 10 and len(started) == 3
    assert all("exit code -9" in run.result["error"] for run in find_runs(table.attrs["dir"])[:10])


def test_trials_that_share_graphs_are_queued_together():
    runs = [Run(Path(str(index))) for index in range(8)]
    for index, run in enumerate(runs):
        model, optimizer = {"hidden": [8 + index % 2]}, {"lr": 0.1 * (index // 4)}
        run.config = {"seed": index, "model": model, "optimizer": optimizer, "trainer": {}, "augment": {}}
    assert [int(directory.name) for directory in TrialQueue(runs, 32).pending] == [0, 2, 4, 6, 1, 3, 5, 7]


@pytest.mark.cuda
def test_a_usable_gpu_is_detected():
    assert devices.probe_all_gpus()[0] is None and train().result["device"] == torch.cuda.get_device_name(0)
