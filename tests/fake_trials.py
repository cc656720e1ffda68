"""Run directories with specified results, created without training."""

from pathlib import Path

import yaml
from omegaconf import OmegaConf

from mlplab.runs.run import FORMAT_VERSION, Run, to_yaml

CONFIG = {
    "seed": 0,
    "model": {"hidden": [8], "norm": None, "dropout": 0.0},
    "optimizer": {"lr": 0.1},
    "trainer": {"max_epochs": 2},
    "data": {"_target_": "mlplab.DigitsDataModule", "folds": None, "fold": 0},
}


def add_trial(accuracy, *overrides, directory="sweep", hydra=None, edits=(), **result):
    """Add a trial with a validation `accuracy` to the sweep in `directory`, under the working directory.

    `edits` change the config as a config file would, and are not recorded as overrides.
    """
    sweep = Path.cwd() / directory
    if not sweep.exists():
        sweep.mkdir(parents=True)
        (sweep / "multirun.yaml").write_text(to_yaml({"hydra": hydra or {}}))

    config = OmegaConf.create(CONFIG)
    for key, _, value in (override.partition("=") for override in (*overrides, *edits)):
        if key != "optimizer":  # a config group
            OmegaConf.update(config, key, yaml.safe_load(value))

    run = Run(sweep / f"{len(list(sweep.glob('*_trial')))}_trial")
    (run.dir / ".hydra").mkdir(parents=True)
    (run.dir / ".hydra" / "config.yaml").write_text(to_yaml(OmegaConf.to_container(config)))
    run.write_result(
        {
            "format": FORMAT_VERSION,
            "status": "finished",
            "overrides": list(overrides) or ["seed=0"],
            "monitor": "val/acc",
            "best_epoch": 1,
            "metrics": {"val/acc": accuracy, "test/acc": accuracy - 0.0123},
            "history": [{"val/acc": accuracy / 2}, {"val/acc": accuracy}],
            "parameters": 10 * sum(config.model.hidden),
            "baseline": {"val/acc": 0.111},
            **result,
        }
    )
    return run.reload()
