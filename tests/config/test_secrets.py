import os
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import sweep, train
from hypothesis import given
from hypothesis import strategies as st
from lightning import Callback
from omegaconf import OmegaConf

import mlplab
from mlplab.cli import run_command
from mlplab.config.secrets import mask_secrets, resolve_secrets

SECRET = "hunter2-k9"
TEMPLATES = ["${oc.env:TOKEN}", "Bearer ${oc.env:TOKEN,none} ${seed}", "${token}", "${oc.env:UNSET,${oc.env:TOKEN}}/x"]


@given(st.text("abcXYZ019-_/+=${} ", min_size=1).map("s3cr3t{}".format), st.sampled_from(TEMPLATES), st.booleans())
def test_masked_secret_round_trips(secret, template, in_list):
    config = OmegaConf.create(
        {"seed": 1, "token": "${oc.env:TOKEN}", "logger": {"key": [template] if in_list else template}}
    )
    with patch.dict(os.environ, TOKEN=secret):
        resolved = OmegaConf.to_container(config, resolve=True)
        masked = mask_secrets(resolved, config)
        assert "s3cr3t" not in repr(masked)
        assert resolve_secrets(masked) == resolved


def test_numbers_and_data_path_are_not_masked(monkeypatch):
    monkeypatch.setenv("N", "3")
    config = OmegaConf.create({"seed": "${oc.decode:${oc.env:N}}", "data": {"path": "${oc.env:N}.csv"}})
    assert mask_secrets(OmegaConf.to_container(config, resolve=True), config) == {
        "seed": 3,
        "data": {"path": "3.csv"},
    }


class Uploader(Callback):
    def __init__(self, token):
        self.token = token

    def on_train_epoch_end(self, trainer, module):
        if self.token != SECRET or os.environ.get("OFFLINE"):
            raise ConnectionError(f"cannot log in with {self.token}")


class TokenModule(mlplab.MLPModule):
    def __init__(self, schema, token, **settings):
        super().__init__(schema, **settings)
        assert token == SECRET


def find_leaking_files():
    return [
        path
        for path in Path().rglob("*")
        if SECRET in path.name or (path.is_file() and SECRET.encode() in path.read_bytes())
    ]


def test_secret_reaches_its_object_but_no_file_or_message(monkeypatch, capsys):
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("OFFLINE", "1")
    monkeypatch.setattr(mlplab, "Uploader", Uploader, raising=False)
    uploader_overrides = "+callbacks.up._target_=mlplab.Uploader", "+callbacks.up.token=${oc.env:TOKEN}"
    with pytest.raises(mlplab.UserError, match="cannot log in") as error:
        train(*uploader_overrides, "model.token=${oc.env:TOKEN}", "hydra.run.dir=run", module=TokenModule)
    assert SECRET not in str(error.value) and not find_leaking_files()

    monkeypatch.delenv("OFFLINE")
    monkeypatch.delenv("TOKEN")
    with pytest.raises(mlplab.UserError, match="variable TOKEN"):
        mlplab.resume("run", module=TokenModule)
    monkeypatch.setenv("TOKEN", SECRET)
    assert mlplab.resume("run", module=TokenModule).status == "finished"
    mlplab.load("run", module=TokenModule)

    table = sweep(*uploader_overrides, "seed=0,1", "hydra/launcher=basic", "hydra.job.env_copy=[TOKEN]")
    assert list(table.status) == ["finished"] * 2
    assert mlplab.train("experiment=winner", config_dir=table.attrs["dir"]).status == "finished"
    run_command(["report", table.attrs["dir"]])
    run_command(["train", *uploader_overrides, "--cfg", "job", "--resolve"])
    assert SECRET not in "".join(capsys.readouterr()) and not find_leaking_files()
