"""With this directory on PYTHONPATH, every new process reports one GPU and runs fake CUDA graphs on the CPU.

PYTHONPATH=tests/fake_cuda mlplab train -m data=mnist optimizer.lr=1e-3,3e-3 "seed=range(32)" trainer.max_epochs=1
"""

import os
import sys
from functools import cache
from importlib.machinery import PathFinder


def patch_devices(devices):
    if not os.environ.get("FAKE_CUDA_ANNOUNCED"):  # inherited by the workers
        os.environ["FAKE_CUDA_ANNOUNCED"] = "1"
        print("Using fake CUDA graphs on the CPU.", file=sys.stderr)
    devices.probe_all_gpus = cache(lambda: [None])


def patch_runner(_):
    import fake_graphs

    fake_graphs.install_fakes(setattr)


class PatchOnImport:
    """Patches modules only when mlplab imports them, so that a process that needs no torch imports none."""

    def find_spec(self, name, path, target=None):
        patch = {"mlplab.engine.devices": patch_devices, "mlplab.engine.runner": patch_runner}.get(name)
        spec = patch and PathFinder.find_spec(name, path)
        if spec:
            exec_module = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (exec_module(module), patch(module))
        return spec


sys.meta_path.insert(0, PatchOnImport())
