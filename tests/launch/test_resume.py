import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from helpers import TINY_OVERRIDES, assert_same_training, create_planned_runs, sweep, train

import mlplab
from mlplab.errors import RunError
from mlplab.runs.run import find_runs

SWEEP_OVERRIDES = [
    *TINY_OVERRIDES,
    "trainer.max_epochs=12",
    "trainer.accelerator=cpu",
    "model.dropout=0.1",
    "hydra.launcher.workers=2",
]
SWEEP_OVERRIDES += ["scheduler=cosine", "engine=packed,lightning", "seed=0,1,2"]


@pytest.fixture(scope="module")
def reference_runs(tmp_path_factory):
    return find_runs(
        mlplab.sweep(*SWEEP_OVERRIDES, f"hydra.sweep.dir={tmp_path_factory.mktemp('reference_runs')}").attrs["dir"]
    )


def start_cli(*arguments, **options):
    command = [sys.executable, "-m", "mlplab", *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
    )


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def count_started_trials(directory):
    return len(list(Path(directory).glob("*/result.json")))


def find_descendants(process, argument):
    matches = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):  # the process may have exited
            if argument in child.cmdline():
                matches.append(child)
    return matches


def find_workers(process):
    return find_descendants(process, "loky.backend.popen_loky_posix")


def has_exited(process):
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


INTERRUPTIONS = {
    "ctrl-c": lambda process: os.killpg(process.pid, signal.SIGINT),
    "sigterm": lambda process: process.terminate(),
    "sigterm to group": lambda process: os.killpg(process.pid, signal.SIGTERM),
    "sighup": lambda process: os.killpg(process.pid, signal.SIGHUP),
    "kill -9": lambda process: process.kill(),
    "killed worker": lambda process: find_workers(process)[0].kill(),
}


@pytest.mark.parametrize("interruption", INTERRUPTIONS)
def test_sweep_resumes_identically_after_a_signal(interruption, reference_runs):
    generator = random.Random(interruption)
    with start_cli("train", "-m", *SWEEP_OVERRIDES, "hydra.sweep.dir=sweep") as process:
        trial_count = generator.randint(2, 4)
        wait_until(lambda: count_started_trials("sweep") >= trial_count)
        time.sleep(generator.uniform(0, 0.1))
        worker_processes = find_workers(process)
        INTERRUPTIONS[interruption](process)
        _, stderr = process.communicate(timeout=300)
    assert (process.returncode == 0) == (interruption == "killed worker") and "Traceback" not in stderr
    assert ("mlplab resume sweep" in stderr) == (interruption not in ("kill -9", "killed worker"))

    wait_until(lambda: all(map(has_exited, worker_processes)))

    finished = {run.dir: run.checkpoint().stat().st_mtime_ns for run in find_runs("sweep") if run.status == "finished"}
    mlplab.resume("sweep")
    assert finished == {directory: (directory / "checkpoints/best.ckpt").stat().st_mtime_ns for directory in finished}
    for resumed, expected in zip(find_runs("sweep"), reference_runs, strict=True):
        assert_same_training(resumed, expected)


def test_sweep_resumes_identically_after_a_full_disk(reference_runs):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))

    with start_cli("train", "-m", *SWEEP_OVERRIDES, "hydra.sweep.dir=sweep", preexec_fn=limit_file_size) as process:
        _, stderr = process.communicate(timeout=300)
    assert process.returncode == 1 and "Traceback" not in stderr
    assert "Free some disk space" in stderr and "mlplab resume sweep" in stderr

    mlplab.resume("sweep")
    for resumed, expected in zip(find_runs("sweep"), reference_runs, strict=True):
        assert_same_training(resumed, expected)


def test_single_run_is_locked_while_training_and_saved_on_sigterm():
    overrides = "trainer.max_epochs=1000000", "callbacks=none", "engine=lightning", "hydra.run.dir=run"
    with start_cli("train", *TINY_OVERRIDES, *overrides) as process:
        try:
            wait_until(lambda: sum(path.stat().st_size for path in Path("run").glob("events*")) > 2000)
            with pytest.raises(RunError, match="in use"):
                mlplab.resume("run")
        finally:
            process.terminate()
        process.communicate(timeout=60)
    assert process.returncode == 128 + signal.SIGTERM

    (run,) = find_runs("run")
    assert run.status == "interrupted" and run.checkpoint("last").exists()


def test_resume_rejects_changed_data():
    class Noise(mlplab.TensorDataModule):
        def load(self):
            return mlplab.Examples(torch.load("inputs.pt"), torch.arange(60) % 2)

    torch.save(torch.rand(60, 2), "inputs.pt")
    run = train(data=Noise)
    run.write_result(run.result | {"status": "interrupted"})
    with pytest.raises(mlplab.UserError, match="Pass it again"):
        mlplab.resume(run)
    assert mlplab.resume(run, data=Noise).status == "finished"

    run.write_result(run.result | {"status": "interrupted"})
    torch.save(torch.rand(60, 2), "inputs.pt")
    with pytest.raises(RunError, match="has changed"):
        mlplab.resume(run, data=Noise)


def get_modification_times(directory):
    files = [path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.stat().st_mtime_ns for path in files}


def test_resuming_finished_runs_modifies_no_file():
    search = "hydra/sweeper=random", "hydra.sweeper.n_trials=2", "optimizer.lr=interval(0.001,0.01)"
    sweep(*search, "hydra/launcher=basic", "hydra.sweep.dir=sweep", "data=moons", "trainer.max_epochs=1")
    run = train("hydra.run.dir=run", "data=moons", "trainer.max_epochs=1", "figures=true")
    before = get_modification_times(".")
    mlplab.resume("sweep"), mlplab.resume(run)
    assert get_modification_times(".") == before and any("figures" in path.parts for path in before)


@pytest.mark.parametrize("retained_fraction", [None, 0, 0.5])
def test_missing_checkpoint_is_retrained_and_stale_files_are_removed(retained_fraction):
    run, expected = train("hydra.run.dir=run"), train()
    checkpoint_bytes = run.checkpoint().read_bytes()
    run.checkpoint().unlink()
    if retained_fraction is not None:
        run.checkpoint().write_bytes(checkpoint_bytes[: int(retained_fraction * len(checkpoint_bytes))])
    stale_files = [run.dir / "error.log", run.dir / "checkpoints" / ".123.partial.best.ckpt"]
    for path in stale_files:
        path.write_text("old")
    assert_same_training(mlplab.resume(run), expected)
    assert not any(path.exists() for path in stale_files)


@pytest.mark.parametrize("content", ["", "seed: 0\n", "[unclosed"])
def test_corrupt_config_error_names_the_file(content):
    (run,) = create_planned_runs("hydra.sweep.dir=sweep")
    (run.dir / ".hydra" / "config.yaml").write_text(content)
    with pytest.raises(RunError, match=r"config\.yaml is"):
        mlplab.resume(run)


def test_suppressed_keyboard_interrupt_is_raised_again():
    Path("suppress_interrupt.py").write_text(
        "import os, signal, sys, time\n"
        "import mlplab.cli\n"
        "def run_command(arguments):\n"
        "    try:\n"
        "        os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)\n"
        "    except KeyboardInterrupt:\n"
        "        pass\n"
        "    try:\n"
        "        while True: time.sleep(0.01)\n"
        "    finally:\n"
        "        os.kill(os.getpid(), signal.SIGTERM); time.sleep(0.6); print('saved')\n"
        "mlplab.cli.run_command = run_command\n"
        "mlplab.cli.main()\n"
    )
    result = subprocess.run([sys.executable, "suppress_interrupt.py"], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (128 + signal.SIGTERM, "saved\n", "\nInterrupted.\n")


def test_training_continues_after_stdout_closes():
    with start_cli("train", *TINY_OVERRIDES, "+trainer.min_epochs=1", "hydra.run.dir=run") as process:
        process.stdout.close()
        assert process.stderr.read() == ""
    assert process.returncode == 0 and find_runs("run")[0].status == "finished"


def test_slurm_jobs_resume_identically_after_a_requeue(reference_runs):
    slurm = "hydra/launcher=slurm", "hydra.launcher.cluster=local", "hydra.launcher.gpus_per_node=0"
    packs = "hydra.launcher.workers=1", "hydra.launcher.trials_per_job=3", "hydra.sweep.dir=sweep"
    with start_cli("train", "-m", *SWEEP_OVERRIDES, *slurm, *packs) as process:
        wait_until(lambda: list(Path("sweep").glob("3_*/result.json")))
        for task in find_descendants(process, "submitit.core._submit"):
            with suppress(psutil.Error):
                task.send_signal(signal.SIGUSR2)  # Slurm sends this before a time limit or preemption
        stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stdout + stderr

    logs = [path.read_text() for path in Path("sweep/.submitit").glob("*_log.out")]
    assert len(logs) == 2 and any("Calling checkpoint method" in log for log in logs)
    for requeued, expected in zip(find_runs("sweep"), reference_runs, strict=True):
        assert_same_training(requeued, expected)
