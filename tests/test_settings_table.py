import pytest

from mlplab import settings
from mlplab.config.compose import Composer, to_dict
from mlplab.errors import ConfigError


def compose_config(*overrides):
    config = to_dict(Composer().compose(overrides))
    del config["hydra"]
    return config


def test_table_declares_every_top_level_key_of_the_root_config():
    assert set(compose_config()) == set(settings.TOP_LEVEL_KEYS)


def test_undeclared_setting_gets_conservative_defaults():
    config = compose_config("+trainer.undeclared=1")

    assert settings.select_graph_settings(config)["trainer"]["undeclared"] == 1
    assert settings.affects_results("trainer.undeclared")
    assert settings.can_be_secret("trainer.undeclared")


@pytest.mark.parametrize(
    "override, shares_graph",
    [("seed=1", True), ("optimizer.lr=0.5", True), ("scheduler=cosine", True), ("model.dropout=0.4", False)],
)
def test_graph_settings_omit_values_that_a_graph_does_not_capture(override, shares_graph):
    baseline = settings.select_graph_settings(compose_config())
    assert (settings.select_graph_settings(compose_config(override)) == baseline) is shares_graph


def test_override_is_ineffective_only_if_it_has_no_effect_in_any_trial():
    linear = compose_config("model.dropout=0.1", "model.hidden=[]")
    settings.validate_overrides_effective(["model.dropout"], [linear, compose_config("model.dropout=0.1")])

    with pytest.raises(ConfigError, match=r"model\.dropout has no effect"):
        settings.validate_overrides_effective(["model.dropout"], [linear])
