"""Helpers for tests that train through `CudaSlot`."""

from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from helpers import TINY_OVERRIDES, create_planned_runs

import mlplab
from mlplab.config.python_arguments import PythonArguments, get_target_name
from mlplab.engine.packed import slots
from mlplab.engine.process_state import preserve_process_state
from mlplab.engine.runner import Runner
from mlplab.runs.run import Run

ROOT = Path(__file__).parents[1]
SMALL_OVERRIDES = (
    *TINY_OVERRIDES,
    "trainer.max_epochs=2",
    "data.val_size=100",
    "data.test_size=1500",
    "data.batch_size=19",
)  # 10 full batches and a partial one
SETTINGS = [
    *(f"optimizer={path.stem} scheduler=cosine" for path in sorted((ROOT / "conf/optimizer").glob("*.yaml"))),
    "optimizer=sgd +optimizer.dampening=0.5 optimizer.fused=false scheduler=linear scheduler.warmup_epochs=1",
    "optimizer=rmsprop +optimizer.foreach=false optimizer.momentum=0.5",
    "optimizer=adam optimizer.fused=false +optimizer.foreach=false scheduler=plateau scheduler.patience=0",
    "model.norm=batch model.dropout=0.2 augment=elastic trainer.gradient_clip_val=0.1",
    "augment=jitter model.input_noise=0.3",
    "model.norm=layer augment=photos model.class_weights=balanced model.label_smoothing=0.1",
    "augment=affine trainer.precision=bf16-mixed trainer.gradient_clip_val=0.01 trainer.gradient_clip_algorithm=value",
    "scheduler=cosine scheduler.interval=step scheduler.warmup_steps=3 model.ema=0.9 model.norm=batch",
    "scheduler=linear scheduler.interval=step trainer.max_steps=28 trainer.check_val_every_n_epoch=2",
    "optimizer=muon model.residual=true model.parametrization=mup scheduler=cosine scheduler.interval=step",
    "optimizer=sgd model.parametrization=mup model.hidden=[16,8] model.residual=true model.norm=batch",
    "data.task=regression data.batch_size=null",
]


@contextmanager
def override_verification(failure):
    """Make graph verification return `failure`: None accepts every graph, and a message forces eager steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slots.CudaSlot, "verify_new_graph", lambda *_: failure)
        yield


def train_packed(*overrides, pack_size=1, module=None):
    """Train a sweep in this process, `pack_size` trials at a time."""
    runs = create_planned_runs(*overrides, module=module)
    python_arguments = PythonArguments({get_target_name(module): module} if module else {})

    def notify(event, *details):
        if event == "done" and details[1]:
            raise details[1]

    with preserve_process_state(), closing(Runner(python_arguments, notify)) as runner:
        for run in runs:
            while len(runner.active_trials) >= pack_size:
                runner.advance_next_trial()
            runner.start_trial(run.dir)
        runner.run_until_complete()
    return [Run(run.dir) for run in runs]


def train_eagerly(run, **objects):
    with override_verification("eager reference run"):
        return mlplab.train(*run.overrides, **objects)


def get_graph_statuses(runs):
    return [run.result["graphs"] for run in runs]
