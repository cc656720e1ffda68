"""`mlplab.training` is the code that the engines execute."""

import traceback

from helpers import BOTH_ENGINES, load_raw_checkpoint, train
from lightning import Callback

from mlplab import training


class CallStackRecorder(Callback):
    """Records the functions of training.py that are on the call stack when fitting and testing start."""

    def __init__(self):
        self.callers = {}

    def setup(self, trainer, module, stage):
        self.callers[stage] = [frame.name for frame in traceback.extract_stack() if frame.filename == training.__file__]


def test_lightning_engine_fits_and_tests_through_training_py():
    run = train("engine=lightning", callbacks=[recorder := CallStackRecorder()])

    assert recorder.callers == {"fit": ["fit_and_test"], "test": ["fit_and_test", "compute_test_metrics"]}
    assert "test/acc" in run.metrics


@BOTH_ENGINES
def test_both_engines_train_the_module_from_build_trial(engine, monkeypatch):
    build_trial = training.build_trial

    def build_trial_with_frozen_bias(*arguments):
        trial = build_trial(*arguments)
        trial.module.net[0].bias.requires_grad_(False).fill_(0.25)
        return trial

    monkeypatch.setattr(training, "build_trial", build_trial_with_frozen_bias)
    run = train(engine)

    assert f"engine={run.result['engine']}" == engine
    assert load_raw_checkpoint(run)["state_dict"]["net.0.bias"].unique().tolist() == [0.25]
