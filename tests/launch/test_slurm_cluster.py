"""Sweeps on a real single-node Slurm cluster without an accounting database. Run them with `make slurm`."""

import getpass
import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from helpers import TINY_OVERRIDES, assert_same_training

import mlplab
from mlplab.runs.run import find_runs

pytestmark = pytest.mark.slurm

TIMEOUT_SECONDS = 300

SLURM_CONF = """
ClusterName=mlplab
SlurmctldHost={hostname}({address})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}

AuthType=auth/munge
# A requeued job cannot start until its credential has expired.
AuthInfo=socket={directory}/munge.socket,cred_expire=10

StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid

# Containers have no writable cgroups.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true

SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL

SlurmdParameters=config_overrides
NodeName={hostname} NodeAddr={address} CPUs=2 RealMemory=65536
PartitionName=low Nodes=ALL PriorityTier=1 Default=YES
PartitionName=high Nodes=ALL PriorityTier=2
"""

BARRIER_MODULE = '''
import os
import time
from pathlib import Path

from lightning import Callback


class Barrier(Callback):
    """Logs the worker's PID at the start of epoch 1, and blocks there until the file `release` exists."""

    def on_train_epoch_start(self, trainer, module):
        directory = Path(__file__).parent
        if trainer.current_epoch == 1:
            (directory / f"{os.getpid()}.blocked").touch()
            while not (directory / "release").exists():
                time.sleep(0.1)
'''

TRIAL_OVERRIDES = [*TINY_OVERRIDES, "trainer.accelerator=cpu", "model.dropout=0.1"]
LAUNCHER_OVERRIDES = [
    "hydra/launcher=slurm",
    "hydra.launcher.gpus_per_node=0",
    "hydra.launcher.cpus_per_task=1",
    "hydra.launcher.workers=1",
    "hydra.sweep.dir=sweep",
]
BARRIER_OVERRIDE = "+callbacks.barrier._target_=barrier.Barrier"


def run_command(*arguments):
    return subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, f"The predicate is still false after {TIMEOUT_SECONDS} s."
        time.sleep(0.2)


def find_free_ports(address):
    with socket.create_server((address, 0)) as first, socket.create_server((address, 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def list_jobs(field="%i"):
    return run_command("squeue", "--noheader", "--array", f"--format={field}").split()


def cancel_all_jobs():
    run_command("scancel", f"--user={getpass.getuser()}")
    wait_until(lambda: not list_jobs())


@contextmanager
def start_process(*arguments, **options):
    with subprocess.Popen(arguments, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def daemons(request):
    """Starts munged, slurmctld and slurmd, and points Slurm's commands at them through SLURM_CONF."""
    if request.config.getoption("markexpr") != "slurm":
        pytest.skip("starts Slurm daemons: run `make slurm`")

    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
        pytest.fail("Slurm is not on PATH. Run: apt-get install slurmctld slurmd slurm-client", pytrace=False)

    # With NoInAddrAny, Slurm binds to the address of the hostname.
    hostname = socket.gethostname()
    address = socket.gethostbyname(hostname)
    if not ipaddress.ip_address(address).is_loopback:
        pytest.fail(f"Hostname {hostname} resolves to {address}. Map it to 127.0.0.1 in /etc/hosts.", pytrace=False)

    with ExitStack() as stack:
        # pytest's temporary paths can exceed the length limit of a Unix socket.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mlplab-slurm-")))
        directory.chmod(0o711)  # required by munged
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))

        controller_port, node_port = find_free_ports(address)
        config = SLURM_CONF.format(
            hostname=hostname.partition(".")[0],
            address=address,
            controller_port=controller_port,
            node_port=node_port,
            user=getpass.getuser(),
            directory=directory,
        )
        (directory / "slurm.conf").write_text(config)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(directory / "slurm.conf"))

        def start_daemon(*arguments):
            # In its own session, a daemon survives Ctrl-C until the teardown has cancelled the jobs.
            return stack.enter_context(start_process(*arguments, start_new_session=True))

        munge_files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", f"--socket={directory}/munge.socket", *munge_files)
        wait_until((directory / "munge.socket").exists)

        processes = [start_daemon("slurmctld", "-D"), start_daemon("slurmd", "-D")]
        wait_until(lambda: run_command("sinfo", "--noheader", "--format=%T") == "idle")

        yield processes


@pytest.fixture(autouse=True)
def cluster(daemons, tmp_path, monkeypatch):
    """Makes `barrier.Barrier` importable, and empties the queue after the test."""
    (tmp_path / "barrier.py").write_text(BARRIER_MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    yield

    cancel_all_jobs()


def start_mlplab(*arguments, command_prefix=()):
    command = [*command_prefix, sys.executable, "-m", "mlplab", *arguments]
    return start_process(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def start_sweep(*overrides, **options):
    return start_mlplab("train", "-m", *TRIAL_OVERRIDES, *LAUNCHER_OVERRIDES, *overrides, **options)


def read_output(process):
    return process.communicate(timeout=TIMEOUT_SECONDS)[0]


def count_blocked_workers():
    return len(list(Path().glob("*.blocked")))


def wait_for_barrier(process, worker_count=1):
    wait_until(lambda: count_blocked_workers() >= worker_count or process.poll() is not None)
    assert process.poll() is None, read_output(process)


def assert_matches_local_training(seeds):
    for run, seed in zip(find_runs(Path("sweep")), seeds, strict=True):
        assert_same_training(run, mlplab.train(*TRIAL_OVERRIDES, f"seed={seed}"))


def test_slurm_listens_on_loopback_only(daemons):
    with start_process("srun", "--mem=1", "sleep", "300") as srun:
        wait_until(lambda: list_jobs("%T") == ["RUNNING"])

        for process in [*daemons, srun]:
            connections = psutil.Process(process.pid).net_connections()
            addresses = [connection.laddr.ip for connection in connections if connection.status == "LISTEN"]
            assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_array_submitted_from_an_allocation_trains_every_trial():
    with start_sweep("seed=0,1,2", "hydra.launcher.trials_per_job=2", command_prefix=["srun", "--mem=1024"]) as process:
        output = read_output(process)

    assert process.returncode == 0, output
    assert len(list(Path("sweep/.submitit").glob("*_[01]_0_log.out"))) == 2
    assert_matches_local_training(seeds=[0, 1, 2])


def test_job_survives_suspension_and_requeues():
    with start_sweep("seed=0,1", BARRIER_OVERRIDE) as process:
        wait_for_barrier(process)
        [job_id] = list_jobs()

        run_command("scontrol", "suspend", job_id)
        assert list_jobs("%T") == ["SUSPENDED"]
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(timeout=35)  # spans three polls
        run_command("scontrol", "resume", job_id)

        run_command("scancel", "--signal=USR2", job_id)  # the warning that precedes the time limit
        wait_for_barrier(process, worker_count=2)

        run_command("scontrol", "requeue", job_id)
        wait_for_barrier(process, worker_count=3)
        assert "Restarts=2" in run_command("scontrol", "show", "job", job_id)

        Path("release").touch()
        output = read_output(process)

    assert process.returncode == 0, output
    assert_matches_local_training(seeds=[0, 1])


def test_cancelled_and_preempted_jobs_end_the_command_and_resume():
    with start_sweep("seed=0,1", "hydra.launcher.trials_per_job=1", BARRIER_OVERRIDE) as process:
        wait_for_barrier(process, worker_count=2)

        run_command("scancel", list_jobs()[0])
        run_command("sbatch", "--partition=high", "--cpus-per-task=2", "--mem=1", "--wrap=true")
        output = read_output(process)

    assert process.returncode != 0
    assert output.count("ended early") == 2
    assert count_blocked_workers() == 2  # no worker was restarted after SIGTERM
    assert [run.status for run in find_runs(Path("sweep"))] == ["interrupted", "interrupted"]

    Path("release").touch()
    with start_mlplab("resume", "sweep") as process:
        output = read_output(process)

    assert process.returncode == 0, output
    assert_matches_local_training(seeds=[0, 1])


def test_time_limit_requeues_the_job_max_requeues_times():
    # Slurm sends SIGUSR2 up to 30 s early, so it arrives 15 to 45 s after the start, once the handler is installed.
    time_limit_overrides = ["hydra.launcher.timeout_min=2", "+hydra.launcher.slurm_signal_delay_s=75"]
    with start_sweep(*time_limit_overrides, "hydra.launcher.max_requeues=1", BARRIER_OVERRIDE) as process:
        output = read_output(process)

    assert process.returncode != 0 and "ended early" in output
    [log_path] = Path("sweep/.submitit").glob("*_log.out")
    assert log_path.read_text().count("Starting with JobEnvironment") == 2
    assert [run.status for run in find_runs(Path("sweep"))] == ["interrupted"]


def test_sigint_cancels_pending_jobs():
    hold_override = "+hydra.launcher.slurm_additional_parameters={hold:true}"
    with start_sweep("seed=0,1", "hydra.launcher.trials_per_job=1", hold_override) as process:
        assert any(".submitit" in line for line in process.stdout)  # printed after the submission
        assert list_jobs("%T") == ["PENDING", "PENDING"]
        assert any("scontrol release" in line for line in process.stdout)

        process.send_signal(signal.SIGINT)
        process.wait(TIMEOUT_SECONDS)

    assert list_jobs() == []


def test_rejected_submission_reports_the_cause():
    with start_sweep("hydra.launcher.slurm_partition=missing") as process:
        output = read_output(process)

    assert process.returncode != 0
    assert "invalid partition" in output and "Traceback" not in output
