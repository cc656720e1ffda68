"""A checkpoint has no entry for any individual row. Row hashes and validation errors stay in the run directory."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import disable_workers

import mlplab
from mlplab.errors import RunError

DATA = ("data=table", "data.path=rows.csv", "data.target=y")
OPTIONS = ("model.hidden=[4]", "trainer.max_epochs=1", "threads=1", "figures=false")
UNKNOWN_ROWS = "cannot know which rows"


def write_table(row_count=400):
    values = np.random.default_rng(0).normal(size=(row_count, 3))
    pd.DataFrame(values, columns=["a", "b", "y"]).to_csv("rows.csv", index=False)


def train_ensemble(directory):
    with disable_workers():
        mlplab.sweep(*DATA, *OPTIONS, "data.folds=2", "data.fold=0,1", f"hydra.sweep.dir={directory}")
    for run in sorted(Path(directory).glob("[01]_*")):
        mlplab.resume(run)
    return mlplab.ensemble(directory)


def count_values(value):
    if isinstance(value, torch.Tensor):
        return value.numel()
    if isinstance(value, dict):
        return count_values(list(value.values()))
    return sum(map(count_values, value)) if isinstance(value, list | tuple) else 1


def test_checkpoint_size_is_independent_of_the_row_count():
    sizes = []
    for row_count in (400, 1200):
        write_table(row_count)
        train_ensemble(f"sweep{row_count}")
        paths = sorted(Path(f"sweep{row_count}").rglob("*.ckpt"))
        sizes.append([count_values(torch.load(path, weights_only=True)) for path in paths])

    assert len(sizes[0]) == 5 and sizes[0] == sizes[1]


def test_init_from_uses_the_split_record_only_inside_the_run_directory(capsys):
    write_table()
    first = mlplab.train(*DATA, *OPTIONS)
    second = mlplab.train(f"init_from={first.dir}", "data.split_seed=1")
    assert second.result["val_rows"] == first.result["val_rows"]
    assert UNKNOWN_ROWS not in capsys.readouterr().out

    unrelated = mlplab.train(*DATA, *OPTIONS, "data.split_seed=2")
    for path in ("copy.ckpt", unrelated.checkpoint("copy")):
        shutil.copy(first.checkpoint(), path)
        mlplab.train(*DATA, *OPTIONS, f"init_from={path}")
        assert UNKNOWN_ROWS in capsys.readouterr().out


def test_copied_checkpoint_has_intervals_only_at_the_standard_levels():
    write_table()
    for model in (mlplab.load(mlplab.train(*DATA, *OPTIONS).dir), train_ensemble("sweep")):
        copied = mlplab.load(shutil.copy(model.checkpoint, "copy.ckpt"))

        assert copied.predict("rows.csv", interval=0.9).equals(model.predict("rows.csv", interval=0.9))
        assert model.get_margins(0.5) < model.get_margins(0.7) < model.get_margins(0.9)
        with pytest.raises(RunError, match="validation_errors"):
            copied.get_margins(0.7)


def test_damaged_rows_file_raises_and_a_missing_one_is_recomputed():
    write_table()
    run = mlplab.train(*DATA, *OPTIONS)
    run.rows_file.write_bytes(run.rows_file.read_bytes()[:100])
    with pytest.raises(RunError, match=r"rows\.npz is damaged"):
        mlplab.load(run.dir).evaluate()

    run.rows_file.unlink()
    assert mlplab.load(run.dir).evaluate()["test/rmse"] == pytest.approx(run.metrics["test/rmse"], abs=1e-5)
