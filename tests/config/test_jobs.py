from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlplab.config.compose import Composer
from mlplab.config.jobs import ConfigDiff, JobFactory
from mlplab.config.python_arguments import PythonArguments
from mlplab.errors import UserError
from mlplab.settings import get_setting

GROUPS = [[], ["optimizer=sgd", "scheduler=cosine"], ["experiment=mnist_dropout", "augment=affine"], ["~model.init"]]
VALUES = [
    *("optimizer.lr=3e-3", "seed=4", "model.hidden=[8,4]", "model.norm=null", "model.depth=3", "model.dropout=0.1"),
    *("trainer.max_epochs=7", "data.split_seed=${seed}", "+trainer.min_epochs=2", "++tf32=false", "+model.dropout=0.2"),
]


def get_job_factory(*overrides):
    return create_job_factory(Path.cwd(), overrides)


@cache
def create_job_factory(working_directory, overrides):
    composer = Composer()
    return JobFactory(composer, composer.compose_sweep(["hydra.sweep.dir=sweep", *overrides]), PythonArguments())


@settings(max_examples=20)
@given(st.sampled_from(GROUPS), st.lists(st.sampled_from(VALUES), max_size=5, unique=True))
def test_job_from_base_config_equals_hydra_composition(groups, values):
    job = get_job_factory().create_from_base(3, [*groups, *values])
    assert job is not None
    assert job == get_job_factory().create_with_hydra(3, [*groups, *values])


@pytest.mark.parametrize(
    "overrides, key, value",
    [
        (["model.dropout=0.1", "model={dropout:0.5}"], "model.dropout", 0.5),
        (["model.hidden.0=7"], "model.hidden", [7, 128]),
        (["~model.init", "+model.init=he"], "model.init", "he"),
        (["seed=${hydra:job.num}"], "seed", 3),
    ],
)
def test_unsupported_overrides_fall_back_to_hydra(overrides, key, value):
    assert get_job_factory().create_from_base(3, overrides) is None
    assert get_setting(get_job_factory().create_job(3, overrides).config, key) == value


def test_each_job_resolves_its_own_hydra_values():
    factory = get_job_factory("hydra.sweep.subdir=s${seed}")
    jobs = [factory.create_job(number, ["seed=${hydra:job.num}"]) for number in (0, 1)]
    assert [(job.config["seed"], job.dir.name) for job in jobs] == [(0, "s0"), (1, "s1")]


SAMPLE_VALUES = {
    "seed": [1, 2],
    "optimizer.lr": [0.1, 0.2],
    "model.dropout": [0.1, 0.2],
    "data.batch_size": [8, 9],
    "model.hidden": [[5], [6, 6]],
    "model.width": [3, 4],
    "model.depth": [3, 4],
}


@given(st.permutations(list(SAMPLE_VALUES)), st.integers(1, len(SAMPLE_VALUES)), st.data())
def test_accepted_overrides_take_effect(keys, count, data):
    keys = keys[:count]
    values = {key: data.draw(st.sampled_from(SAMPLE_VALUES[key])) for key in keys}
    shape_keys = [key for key in keys if key in ("model.hidden", "model.width", "model.depth")]
    overrides = [f"{data.draw(st.sampled_from(['', '+', '++']))}{key}={value}" for key, value in values.items()]
    if shape_keys[2:] == ["model.hidden"]:
        with pytest.raises(UserError, match="no effect"):
            get_job_factory().create_job(0, overrides)
        return
    config = get_job_factory().create_job(0, overrides).config
    hidden = values.pop("model.hidden", [256, 128])
    if shape_keys != ["model.hidden"] and shape_keys:
        hidden = [values.get("model.width", hidden[0])] * values.get("model.depth", len(hidden))
    assert config["model"]["hidden"] == hidden
    assert {key: get_setting(config, key) for key in values} == values


def test_model_rules_apply_only_to_the_builtin_mlp():
    custom = ["model.norm=rms", "model.activation=snake", "model.hidden=64", "model.dropout=auto", "data.task=ranking"]
    assert get_job_factory().create_job(0, ["model._target_=mine.Net", *custom]).config["model"]["hidden"] == 64
    assert get_job_factory().create_job(0, ["model.norm=mine.Norm"]).config["model"]["norm"] == "mine.Norm"
    with pytest.raises(UserError, match="Did you mean 'batch'"):
        get_job_factory().create_job(0, ["model.norm=bacth"])


def test_config_diff_reverts_a_key_that_contains_a_dot():
    hydra = {"runtime": {"choices": {}}}
    stored = {"data": {"columns": {"zip.code": "category"}}}
    config = {"data": {"columns": {"zip.code": "number"}}}

    ConfigDiff.from_configs(stored | {"hydra": hydra}, config | {"hydra": hydra}).revert(config, hydra, [])
    assert config == stored
