"""The Slurm launcher with fake Slurm executables. test_slurm_cluster.py uses a real cluster."""

import os
from pathlib import Path

import pytest

from mlplab.config.python_arguments import PythonArguments
from mlplab.launch import slurm
from mlplab.launch.progress import Progress
from mlplab.runs.run import Run

FAILURE = None

# Call N prints the file NAME.N, or fails if it is missing. Calls after the last response repeat it.
FAKE_EXECUTABLE = """#!/bin/sh
echo "$@" >> "$0.calls"
index=$(($(wc -l < "$0.calls")))
[ "$index" -gt {response_count} ] && index={response_count}
[ -z "$SQUEUE_PARTITION" ] || exit 0
cat "$0.$index"
"""


class FakeClock:
    """Replaces the `time` module, so that waiting is instantaneous and an endless wait is an error."""

    def __init__(self):
        self.seconds = 0

    def sleep(self, seconds):
        self.seconds += seconds
        if self.seconds > 3600:
            raise TimeoutError


def install_executable(name, *responses):
    path = Path("bin", name)
    path.write_text(FAKE_EXECUTABLE.format(response_count=len(responses)))
    path.chmod(0o755)

    for index, response in enumerate(responses, start=1):
        path.with_suffix(f".{index}").unlink(missing_ok=True)
        if response is not FAILURE:
            path.with_suffix(f".{index}").write_text(response)


def read_calls(name):
    return Path("bin", f"{name}.calls").read_text().splitlines()


@pytest.fixture(autouse=True)
def fake_slurm(tmp_path, monkeypatch):
    """sbatch accepts job 7 and never runs it. squeue fails unless a test replaces it."""
    (tmp_path / "bin").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setattr(slurm, "time", FakeClock())

    install_executable("sbatch", "Submitted batch job 7")
    install_executable("scancel", "")
    for name in ("srun", "squeue"):
        install_executable(name, FAILURE)


def train_trials(trial_count=1):
    launcher = slurm.SlurmLauncher(trials_per_job=1, cluster="slurm", max_requeues=1, workers=1, pack_size=None)
    launcher.log_directory = Path("logs").absolute()

    runs = [Run(Path(str(index)).absolute()) for index in range(trial_count)]
    slurm.SlurmExecutor(PythonArguments(), Progress(), launcher).train(runs)


@pytest.mark.parametrize(
    "responses",
    [
        pytest.param(["7|None", "70|None", "70|None"], id="killed"),
        pytest.param(["7|None", "", "7|BeginTime", "7|None", "", ""], id="requeued"),
        pytest.param(["7|None", FAILURE, FAILURE, FAILURE, "7|None", "", FAILURE, ""], id="controller outage"),
    ],
)
def test_job_ends_after_two_successful_polls_without_it(responses, capsys):
    install_executable("squeue", *responses)

    train_trials()

    assert len(read_calls("squeue")) == len(responses)
    assert "Job 7 ended early" in capsys.readouterr().out


def test_result_file_of_an_earlier_attempt_does_not_end_the_wait():
    Path("logs").mkdir()
    Path("logs/7_0_result.pkl").touch()
    install_executable("squeue", "7|BeginTime", "7|None", "7|None", "")

    train_trials()

    assert len(read_calls("squeue")) == 5


def test_held_jobs_are_reported_once(capsys):
    install_executable("squeue", "7_0|JobHeldUser\n7_1|None", "7_1|job requeued in held state", "")

    train_trials(trial_count=2)

    assert capsys.readouterr().out.count("scontrol release 7") == 1


def test_ignores_the_users_squeue_filters(monkeypatch):
    install_executable("squeue", "7|None")
    monkeypatch.setenv("SQUEUE_PARTITION", "other")

    assert slurm.query_squeue() == {"7": "None"}


def test_warns_about_a_failing_squeue_and_cancels_the_array_on_an_exception(capsys):
    with pytest.raises(TimeoutError):
        train_trials(trial_count=3)

    assert capsys.readouterr().out.count("squeue failed") == 1
    assert read_calls("scancel") == ["7"]


def test_missing_scancel_does_not_replace_the_exception(monkeypatch, capsys):
    def interrupt_without_scancel(_):
        monkeypatch.setenv("PATH", "missing")
        raise KeyboardInterrupt

    monkeypatch.setattr(slurm.time, "sleep", interrupt_without_scancel)
    with pytest.raises(KeyboardInterrupt):
        train_trials()

    assert "scancel failed" in capsys.readouterr().out
