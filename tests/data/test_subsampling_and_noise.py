"""data.train_size, data.label_noise and data=modular."""

import numpy as np
import pytest
import torch
from helpers import train
from hypothesis import given, settings
from hypothesis import strategies as st

import mlplab
from mlplab.data.modular import ModularDataModule
from mlplab.errors import UserError
from mlplab.inference.run_data import restore_data
from mlplab.reports.command import run_report_command
from mlplab.runs.split_record import get_split_record


class ArrayDataModule(mlplab.TensorDataModule):
    def __init__(self, targets, **options):
        super().__init__(**options)
        self.targets = targets

    def load(self):
        return mlplab.Examples(np.random.default_rng(0).normal(size=(len(self.targets), 3)), self.targets)


def create_imbalanced_labels(rows=1000):
    return np.random.default_rng(1).choice(4, rows, p=[0.6, 0.3, 0.09, 0.01])


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 99), st.integers(4, 300), st.integers(0, 300), st.sampled_from([None, 4]))
def test_subsets_are_nested_and_stratified(seed, count, extra_count, folds):
    labels = create_imbalanced_labels()
    full, small, large = (
        ArrayDataModule(labels, split_seed=seed, folds=folds, train_size=size, label_noise=0.3).examples
        for size in (None, count, count + extra_count)
    )
    rows = small.rows["train"]
    assert len(rows) == count and set(rows) <= set(large.rows["train"]) <= set(full.rows["train"])
    assert torch.equal(small.targets[rows], full.targets[rows])

    expected = np.bincount(labels[full.rows["train"]]) * count / len(full.rows["train"])
    assert np.bincount(labels[rows], minlength=4).min() > 0 and abs(np.bincount(labels[rows]) - expected).max() < 2.5
    for split in ("val", "test"):
        assert np.array_equal(small.rows[split], full.rows[split])
        assert np.array_equal(small.targets[small.rows[split]], labels[small.rows[split]])


def test_train_size_is_a_fraction_or_a_count():
    sizes = [
        len(ArrayDataModule(create_imbalanced_labels(), train_size=size).examples.rows["train"])
        for size in (0.1, 1, 1.0, 700)
    ]
    assert sizes == [70, 700, 700, 700]


def test_statistics_use_the_subsampled_rows_and_noisy_labels():
    data = ArrayDataModule(create_imbalanced_labels(), train_size=20, label_noise=0.5)
    inputs, targets = data.examples.inputs, data.examples.targets
    rows = data.examples.rows["train"]
    assert data.schema["input_mean"] == pytest.approx(inputs[rows].mean(0).tolist(), abs=1e-6)
    assert data.schema["targets"][0]["counts"] == targets[rows].bincount(minlength=4).tolist()


def test_label_noise_resamples_from_all_classes():
    labels = create_imbalanced_labels(6000)
    low_noise, high_noise = (ArrayDataModule(labels, label_noise=probability).examples for probability in (0.2, 0.4))
    changed = low_noise.targets.numpy() != labels
    assert changed[low_noise.rows["train"]].mean() == pytest.approx(0.2 * 3 / 4, abs=0.02)
    assert torch.equal(low_noise.targets[changed], high_noise.targets[changed]) and np.array_equal(
        labels, create_imbalanced_labels(6000)
    )


def test_numeric_noise_resamples_training_targets_and_keeps_missing_values():
    numbers = np.random.default_rng(2).normal(size=(400, 2))
    numbers[::7, 1] = np.nan
    examples = ArrayDataModule(numbers, label_noise=0.5).examples
    noisy, rows = examples.targets.numpy(), examples.rows["train"]
    assert np.array_equal(np.isnan(noisy), np.isnan(numbers)) and np.isin(noisy[rows, 0], numbers[rows, 0]).all()
    assert (noisy[rows, 0] != numbers[rows, 0]).mean() == pytest.approx(0.5, abs=0.1)


def test_noise_does_not_change_which_class_is_positive():
    class NamedClassesDataModule(ArrayDataModule):
        def load(self):
            return mlplab.Examples(super().load().inputs, self.targets, ["cat", "dog"])

    labels = (np.arange(200) < 101).astype(int)
    positive_indices = {
        NamedClassesDataModule(labels, label_noise=1, split_seed=seed).schema["targets"][0]["positive"]
        for seed in range(8)
    }
    assert positive_indices == {0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_size": 701}, "more than the 700 training rows"),
        ({"train_size": 0}, "data.train_size"),
        ({"train_size": 2.5}, "data.train_size"),
        ({"label_noise": 20}, "from 0 to 1"),
        ({"label_noise": 0.1, "task": "reconstruction"}, "needs labels"),
    ],
)
def test_invalid_settings_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        _ = ArrayDataModule(create_imbalanced_labels(), **options).examples


def test_run_restores_its_subset_and_noise_and_is_ranked_with_the_full_data():
    run = train("data=moons", "data.train_size=0.1", "data.label_noise=0.3", "seed=3", "hydra.run.dir=runs/few")
    model = mlplab.load(run.dir)
    expected = mlplab.ToyDataModule(noise=0.3, train_size=0.1, label_noise=0.3)
    assert restore_data(model.run).fingerprint == expected.fingerprint == run.result["data"]
    assert model.evaluate().scores["test/loss"] == pytest.approx(run.metrics["test/loss"], abs=1e-6)

    full = train("data=moons", "hydra.run.dir=runs/all")
    assert all(full.result[key] == run.result[key] for key in ("targets", "val_rows"))
    assert "2 trials, ranked by" in run_report_command([run.dir.parent])


def test_rows_excluded_by_train_size_can_be_held_out_after_init_from():
    first = ArrayDataModule(create_imbalanced_labels(), train_size=50, label_noise=0.5)
    later = ArrayDataModule(create_imbalanced_labels(), split_seed=1, train_size=100)
    later.source_split = get_split_record(first)
    trained, rows = set(first.examples.rows["train"]), later.examples.rows
    assert len(rows["train"]) == 100 and not trained & {*rows["val"], *rows["test"]}
    assert set(rows["test"]) - set(first.examples.rows["test"])


def test_modular_addition_has_each_pair_once():
    examples = ModularDataModule(10).examples
    a, b = examples.inputs.reshape(100, 2, 10).argmax(2).T
    assert len(set(zip(a.tolist(), b.tolist()))) == 100 and torch.equal(examples.targets, (a + b) % 10)
    assert [len(rows) for rows in examples.rows.values()] == [60, 20, 20]
    assert train("data=modular", "data.modulus=7").status == "finished"
