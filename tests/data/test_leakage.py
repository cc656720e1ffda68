"""Rows do not leak between splits through duplicates, reordering or `init_from`."""

import shutil

import numpy as np
import pytest
from helpers import train
from hypothesis import given, settings
from hypothesis import strategies as st

import mlplab
from mlplab.data.groups import hash_rows
from mlplab.errors import DataError, RunError
from mlplab.runs.split_record import get_split_record

SEEDS = st.integers(0, 999)
SPLIT_OPTIONS = st.fixed_dictionaries(
    {
        "split_seed": st.integers(0, 3),
        "val_size": st.sampled_from([0.1, 0.3]),
        "test_size": st.sampled_from([0.1, 0.4]),
        "folds": st.sampled_from([None, 3]),
        "fold": st.integers(0, 2),
    }
)


class ArrayDataModule(mlplab.TensorDataModule):
    def __init__(self, inputs, targets, groups=None, defines_splits=False, **options):
        super().__init__(**options)
        self.inputs, self.targets, self.groups, self.defines_splits = inputs, targets, groups, defines_splits

    def load(self):
        rows = self.split(np.arange(len(self.targets)), self.targets) if self.defines_splits else {}
        return mlplab.Examples(self.inputs, self.targets, rows=rows, groups=self.groups)


def create_random_rows(seed, rows=300, columns=6):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(rows, columns)).astype(np.float32), generator.integers(0, 2, rows)


def get_row_bytes(data, split):
    return {row.tobytes() for row in data.examples.inputs[data.examples.rows[split]].numpy()}


def assert_disjoint_splits(data):
    trained, validated, tested = (get_row_bytes(data, split) for split in ("train", "val", "test"))
    assert validated and tested and not (trained & validated or trained & tested or validated & tested)
    assert sorted(np.concatenate(list(data.examples.rows.values()))) == list(range(len(data.examples.inputs)))


def test_row_hashes_depend_on_values_but_not_on_dtype():
    signs = 2.0 * (np.arange(2**12)[:, None] >> np.arange(12) & 1) - 1
    assert len(set(hash_rows(signs))) == len(signs)
    assert (hash_rows(signs) == hash_rows(np.asfortranarray(signs, np.float32))).all()
    assert hash_rows(np.array([[0.0]])) == hash_rows(np.array([[-0.0]]))


@settings(max_examples=40)
@given(SEEDS, st.integers(2, 60), st.integers(1, 100), st.booleans(), SPLIT_OPTIONS)
def test_duplicates_stay_in_one_split(seed, repeat_count, duplicated_count, defines_splits, options):
    inputs, targets = create_random_rows(seed)
    rows = np.random.default_rng(seed).permutation([*range(300), *[*range(duplicated_count)] * (repeat_count - 1)])
    assert_disjoint_splits(ArrayDataModule(inputs[rows], targets[rows], defines_splits=defines_splits, **options))


def test_rows_that_repeat_by_chance_are_in_every_split():
    bits = np.random.default_rng(0).integers(0, 2, (2000, 5))
    data = ArrayDataModule(bits.astype(float), bits.sum(1) % 2)
    assert len(get_row_bytes(data, "train")) == len(get_row_bytes(data, "test")) == 32


@settings(max_examples=20)
@given(SEEDS)
def test_oversized_duplicate_group_is_in_the_training_split(seed):
    inputs, targets = create_random_rows(seed)
    inputs[:120] = 0
    assert set(range(120)) <= set(ArrayDataModule(inputs, targets, split_seed=seed).examples.rows["train"])


@pytest.mark.slow
@settings(max_examples=40)
@given(SEEDS, st.lists(SPLIT_OPTIONS, min_size=2, max_size=4))
def test_init_from_chain_never_evaluates_on_earlier_training_rows(seed, chain):
    inputs, targets = create_random_rows(seed, 600)
    generator, stored, trained, validated = np.random.default_rng(seed), None, set(), set()
    for step, options in enumerate(chain):
        rows = generator.permutation(300 + 100 * step)[: 250 + 100 * step]  # removes, restores and adds rows
        data = ArrayDataModule(inputs[rows], targets[rows], **options)
        data.source_split = stored
        assert not get_row_bytes(data, "val") & trained and not get_row_bytes(data, "test") & (trained | validated)
        stored = get_split_record(data)
        trained, validated = trained | get_row_bytes(data, "train"), validated | get_row_bytes(data, "val")


@settings(max_examples=20)
@given(SEEDS, SPLIT_OPTIONS)
def test_split_without_leakage_is_unchanged(seed, options):
    first, second = (
        ArrayDataModule(*create_random_rows(seed), **options),
        ArrayDataModule(*create_random_rows(seed), **options),
    )
    second.source_split = get_split_record(first)
    assert second.fingerprint == first.fingerprint and second.examples.notes == first.examples.notes


@settings(max_examples=20)
@given(SEEDS, SPLIT_OPTIONS)
def test_rounded_rows_are_identified_by_their_targets(seed, options):
    inputs, targets = create_random_rows(seed)
    first, second = ArrayDataModule(inputs, targets, split_seed=9), ArrayDataModule(inputs.round(3), targets, **options)
    second.source_split = get_split_record(first)
    assert not {*first.examples.rows["train"]} & {*second.examples.rows["val"], *second.examples.rows["test"]}


@pytest.mark.parametrize("targets", [np.arange(2000) % 7, np.arange(2000) // 200])
def test_regular_targets_do_not_identify_rows(targets):
    first, second = (
        ArrayDataModule(create_random_rows(0, 2000)[0], targets),
        ArrayDataModule(create_random_rows(1, 2000)[0], targets, test_size=0.5),
    )
    second.source_split = get_split_record(first)
    assert len(second.examples.rows["test"]) == 1000


def test_new_rows_of_a_training_group_are_not_held_out():
    (inputs, targets), groups = create_random_rows(0, 400), np.arange(400) % 40
    first = ArrayDataModule(inputs[:200], targets[:200], groups[:200])
    second = ArrayDataModule(inputs, targets, groups, split_seed=1)
    second.source_split = get_split_record(first)
    held_out = np.concatenate([second.examples.rows["val"], second.examples.rows["test"]])
    assert not set(groups[first.examples.rows["train"]]) & set(groups[held_out])


def test_a_model_that_trained_on_every_row_cannot_be_validated():
    first = ArrayDataModule(*create_random_rows(0))
    rows = first.examples.rows["train"]
    second = ArrayDataModule(first.inputs[rows], first.targets[rows])
    second.source_split = get_split_record(first)
    with pytest.raises(DataError, match="trained on every row"):
        _ = second.examples


def test_random_labels_score_at_chance_after_init_from_on_sorted_rows():
    inputs, targets = create_random_rows(0, 400, 40)
    overrides = "model.hidden=[64]", "optimizer.lr=0.02", "data.batch_size=null"
    first = train(*overrides, "trainer.max_epochs=25", data=ArrayDataModule(inputs, targets))
    assert first.result["history"][-1]["train/acc"] > 0.95

    order = np.argsort(inputs[:, 0])
    data = ArrayDataModule(inputs[order], targets[order], split_seed=5, test_size=0.4)
    second = train(*overrides, f"init_from={first.checkpoint('last')}", data=data)
    assert second.metrics["val/acc"] < 0.7 and second.metrics["test/acc"] < 0.7

    shutil.rmtree(first.dir)  # the second run has stored its own split
    model = mlplab.load(second.dir)
    assert model.evaluate(data)["test/loss"] == pytest.approx(second.metrics["test/loss"], abs=1e-5)
    with pytest.raises(RunError, match="has changed"):
        model.evaluate(ArrayDataModule(inputs, targets))


def test_reordered_rows_are_identified_and_edited_rows_are_reported():
    inputs, targets = create_random_rows(0, 600, 8)
    first = ArrayDataModule(inputs, targets)
    reordered = set_source(first, ArrayDataModule(inputs[::-1].copy(), targets[::-1].copy(), split_seed=4))
    edited = set_source(first, ArrayDataModule(inputs[1:].round(1), targets[1:], split_seed=4))

    assert not set(599 - get_held_out_rows(reordered)) & set(first.examples.rows["train"])
    assert "init_from knows 0 of" in "".join(edited.examples.notes)
    assert len(get_split_record(edited).row_ids) == 599 + len(first.examples.rows["train"]) + len(
        first.examples.rows["val"]
    )


def set_source(first, second):
    second.source_split, second.inherited_schema = get_split_record(first), first.schema
    return second


def get_held_out_rows(data):
    return np.concatenate([data.examples.rows["val"], data.examples.rows["test"]])


@settings(max_examples=25)
@given(SEEDS, st.sampled_from([1, 2, 3, 6, 20]), st.sampled_from([40, 600]))
def test_new_rows_keep_their_split_and_are_reported(seed, columns, rows):
    new = create_random_rows(seed + 1000, 400, columns)
    second = set_source(ArrayDataModule(*create_random_rows(seed, rows, columns)), ArrayDataModule(*new))
    assert second.fingerprint == ArrayDataModule(*new).fingerprint
    assert "init_from knows 0 of these 400 rows" in "".join(second.examples.notes)
