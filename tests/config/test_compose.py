import subprocess
import sys
from pathlib import Path

import pytest
from helpers import train
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import mlplab
from mlplab.config.compose import format_trial_name
from mlplab.config.overrides import parse_override, quote_value
from mlplab.errors import UserError
from mlplab.runs.run import read_yaml, to_yaml

TEXT = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), max_size=20)


@given(TEXT | st.sampled_from(["1e5", "no", "null", "1_000", "007"]))
def test_strings_round_trip_through_yaml_and_overrides(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    path.write_text(to_yaml({"value": text, "lr": 1e-5}), "utf-8")
    assert read_yaml(path) == {"value": text, "lr": 1e-5}
    if "${" not in text:
        assert OmegaConf.to_container(OmegaConf.load(path)) == read_yaml(path)
        assert parse_override(f"value={quote_value(text)}").value() == text


@given(st.text(max_size=400))
def test_trial_name_is_one_path_component_of_at_most_150_bytes(text):
    name = format_trial_name(3, text)
    assert Path(name).name == name and name.startswith("3") and len(name.encode()) <= 150


@pytest.mark.parametrize("name", ["résultats/実験", "run (1)", "0_lr=0.1,hidden=[8]", "a,b"])
def test_directory_override_needs_no_inner_quotes(name, tmp_path):
    assert train(f"hydra.sweep.dir={name}").dir == tmp_path / name
    assert train(f"init_from={name}" if name != "a,b" else "seed=0").status == "finished"


@pytest.mark.parametrize(
    "override, expected_message",
    [
        ("optimzer.lr=0.1", "Did you mean 'optimizer.lr'"),
        ("lr=0.1", "Did you mean 'optimizer.lr'"),
        ("+sed=3", "Did you mean 'seed'"),
        ("model.activation=rleu", "Did you mean 'relu'"),
        ("data=mnsit", "Did you mean 'mnist'"),
        ("experiment=mnist_smal", "Did you mean 'mnist_small'"),
        ("+model.hiden=[3]", "Did you mean 'hidden'"),
        ("+trainer.max_epoch=3", "Did you mean 'max_epochs'"),
        ("+optimizer.weightdecay=0", "Did you mean 'weight_decay'"),
        ("+data.batchsize=3", "Did you mean 'batch_size'"),
        ("model._target_=mlplab.MLPModul", "Did you mean 'MLPModule'"),
        ("model.activation=[relu,tanh]", "2 for 1 hidden layers"),
        ("model.activation=step", "gradient is zero"),
        ("model.hidden=64", "a list of widths"),
        ("model.hidden=[99999,99999]", "over the limit"),
        ("model.dropout=1", "model.dropout must be"),
        ("optimizer.lr=-1", "must be a number > 0"),
        ("optimizer.betas=[2,2]", "Invalid beta"),
        ("data.batch_size=0", "data.batch_size must be"),
        ("data.val_size=0", "no validation examples"),
        ("data.fold=1", "data.folds"),
        ("monitor=test/acc", "a validation metric"),
        ("monitor=val/rmse", "monitor cannot be"),
        ("monitor=val/wobble", "optimization direction"),
        ("seed=0,1", "-m"),
        ("hydra/launcher=slurm", "Add -m"),
        ("model.hidden=[64,", "Cannot parse the override"),
        ("epochs=3", "Did you mean 'trainer.max_epochs'"),
        ("augment.contrast=0.3", "Add augment=jitter"),
        ("optimizer.momentum=0.5", "not by optimizer=adamw"),
        ("+trainer.limit_val_batches=0", "limit_val_batches must be > 0"),
        ("seed=${nope}", "nope"),
        ("+trainer.limit_train_batches=-3", "Invalid Trainer settings"),
        ("data=table", "data.path has no default"),
    ],
)
def test_invalid_override_raises_and_writes_no_files(override, expected_message, tmp_path):
    with pytest.raises(UserError) as error:
        train(override)
    assert expected_message in str(error.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "overrides, expected_message",
    [
        (["model.activation=relu,rleu"], "Did you mean 'relu'"),
        (["+model.hiden=1,2"], "Did you mean 'hidden'"),
        (["seed=range(1000000000)"], "over the limit"),
        (["optimizer.lr=interval(0,1)"], "hydra/sweeper=tpe"),
        (["seed=0,1", "hydra.sweep.subdir=same"], "the same directory"),
        (["seed=0,1", "hydra.launcher.workers=0"], "hydra.launcher.workers"),
        (["model.hidden=[8],[9]", "model.width=4"], "Sweeping model.hidden has no effect"),
        (["optimizer.lr=0.1,0.2", "hydra.sweep.dir=lr${optimizer.lr}"], "hydra.sweep.subdir"),
        (["optimizer=glob(x*)"], "matches no file"),
        (["hydra/sweeper=tpe", "seed=0,1"], "search space is empty"),
        (["hydra/sweeper=tpe", "model.dropout=interval(0,2)"], "model.dropout must be"),
    ],
)
@pytest.mark.slow
def test_invalid_sweep_raises_before_training(overrides, expected_message, tmp_path):
    with pytest.raises(UserError) as error:
        mlplab.sweep(*overrides)
    assert expected_message in str(error.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments", ["--help", "train --help", "train --cfg job", "train optimzer.lr=1", "train -m +sed=1,2"]
)
def test_help_and_config_errors_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "mlplab", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "mlplab.cli" in result.stderr and "Traceback" not in result.stderr
    assert not {"torch", "numpy"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
