import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # busy-waiting threads would slow down parallel test workers
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

sys.path.append(str(Path(__file__).with_name("fake_cuda")))

REAL_DATA_DIRECTORY = Path(os.environ["MLPLAB_TEST_DATA"]).absolute() if os.environ.get("MLPLAB_TEST_DATA") else None


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLPLAB_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def real_data_directory():
    if REAL_DATA_DIRECTORY is None:
        pytest.skip("MLPLAB_TEST_DATA is not set")
    return REAL_DATA_DIRECTORY


@pytest.fixture
def cli(tmp_path):
    def run_cli(*arguments, **options):
        command = [sys.executable, "-m", "mlplab", *map(str, arguments)]
        return subprocess.run(command, **{"cwd": tmp_path, "timeout": 600} | options, capture_output=True, text=True)

    return run_cli


@pytest.fixture
def in_process(monkeypatch):
    """Train a sweep's trials in the test process instead of in workers."""
    from mlplab.launch.launchers import InProcessExecutor, PackedLauncher

    monkeypatch.setattr(
        PackedLauncher,
        "create_executor",
        lambda self, python_arguments, progress: InProcessExecutor(python_arguments, progress),
    )


@pytest.fixture
def fake_cuda(monkeypatch):
    """Run packed trials through the CUDA code path, with CUDA graphs emulated on the CPU."""
    import fake_graphs

    fake_graphs.install_fakes(monkeypatch.setattr)


@pytest.fixture(params=["fake", pytest.param("gpu", marks=pytest.mark.cuda)])
def gpu(request):
    if request.param == "fake":
        request.getfixturevalue("fake_cuda")
    return request.param


def pytest_configure(config):
    """Hide all GPUs, except under `pytest -m cuda`."""
    if config.getoption("markexpr") != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


class SkippableModule(pytest.Module):
    """A test module that is skipped if it imports a third-party package that is not installed."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and not cause.name.startswith("mlplab"):
                pytest.skip(f"{self.path.name} needs {cause.name}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    """`pytest -m cuda` imports every test module, and a CUDA image lacks packages that only the CPU tests need."""
    if parent.config.getoption("markexpr") == "cuda":
        return SkippableModule.from_parent(parent, path=module_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU, and `pytest -m cuda`")
