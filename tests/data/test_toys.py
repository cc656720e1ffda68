import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlplab import ToyDataModule
from mlplab.data.toys import PATTERNS
from mlplab.errors import ConfigError


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 999), st.integers(40, 400), st.floats(0, 1), st.sampled_from([None, 3]))
def test_linear_accuracy_is_at_most_75_percent_on_every_xor_split(seed, samples, noise, folds):
    examples = ToyDataModule("xor", samples, noise, split_seed=seed, folds=folds).examples
    classifiers = torch.randn(3, 500, generator=torch.Generator().manual_seed(seed))
    for rows in examples.rows.values():
        predictions = (examples.inputs[rows] - 0.5) @ classifiers[:2] + classifiers[2] > 0
        assert (predictions == examples.targets[rows, None]).double().mean(0).max() <= 0.75


@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_split_covers_the_whole_pattern_with_both_classes(pattern):
    examples = ToyDataModule(pattern, 4000, noise=0).examples
    for rows in examples.rows.values():
        assert examples.targets[rows].double().mean() == pytest.approx(0.5, abs=0.01)
        assert torch.cdist(examples.inputs, examples.inputs[rows]).amin(1).max() < 0.4


def test_points_depend_on_split_seed_but_not_on_the_global_seed():
    first = ToyDataModule().fingerprint
    np.random.seed(1)
    assert ToyDataModule().fingerprint == first != ToyDataModule(split_seed=1).fingerprint


@pytest.mark.parametrize(("options", "message"), [({"pattern": "mons"}, "'moons'"), ({"samples": 3}, "data.samples")])
def test_invalid_settings_are_rejected(options, message):
    with pytest.raises(ConfigError, match=message):
        ToyDataModule(**options)
