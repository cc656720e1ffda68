"""Inference of the task and the classes from the targets that `load` returns."""

import numpy as np
import pytest

from mlplab import Examples
from mlplab.data.targets import resolve_task
from mlplab.errors import DataError


def resolve_targets(targets, classes=(), task=None, saved=None):
    examples = Examples(np.zeros((len(targets), 2)), np.array(targets), classes)
    return resolve_task(examples, "CustomDataModule", task, saved=saved and {"classes": saved})


@pytest.mark.parametrize("options", [{"classes": ["no", "yes"]}, {"task": "binary"}])
def test_soft_labels_are_rejected(options):
    with pytest.raises(DataError, match=r"got 0\.1\. Round soft labels"):
        resolve_targets([0.1, 0.9, 1.0], **options)


@pytest.mark.parametrize(
    ("labels", "options", "classes", "indices"),
    [
        ([0, 2, 2], {}, ["0", "1", "2"], [0, 2, 2]),
        ([2, 1, 2], {}, ["1", "2"], [1, 0, 1]),
        ([-1, 1], {}, ["-1", "1"], [0, 1]),
        ([True, False], {}, ["0", "1"], [1, 0]),
        ([1.0, 0.0], {"task": "binary"}, ["0", "1"], [1, 0]),
        ([2, 1], {"classes": "abc"}, ["a", "b", "c"], [2, 1]),
        ([2, 1], {"saved": ["0", "1", "2"]}, ["0", "1", "2"], [2, 1]),
        ([1.0, 0.0], {}, [], [1, 0]),
    ],
)
def test_integer_targets_define_the_classes(labels, options, classes, indices):
    examples = resolve_targets(labels, **options)
    assert (examples.classes, examples.targets.tolist()) == (classes, indices)


def test_regression_is_suggested_only_for_integers_that_may_be_a_quantity():
    assert "data.task=regression" in resolve_targets(range(60, 140)).notes[0]
    assert not (
        resolve_targets(range(100)).notes
        or resolve_targets(range(1, 103)).notes
        or resolve_targets(range(60, 140), task="multiclass").notes
    )
