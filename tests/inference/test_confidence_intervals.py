import numpy as np
import pytest
import torch
from scipy import stats

from mlplab import Examples
from mlplab.data.statistics import build_schema
from mlplab.data.targets import resolve_task
from mlplab.inference.confidence_intervals import compute_intervals
from mlplab.model.metrics import PredictionAccumulator
from mlplab.model.tasks import create_task


def create_task_for_targets(targets):
    examples = Examples(torch.zeros(len(targets), 1), targets, rows={"train": np.arange(len(targets))})
    return create_task(build_schema(resolve_task(examples, "test")))


def accumulate_predictions(task, predictions, *targets_and_weights):
    accumulator = PredictionAccumulator()
    accumulator.add("test", task, predictions, *targets_and_weights)
    accumulator.compute_metrics()
    return accumulator


@pytest.mark.parametrize("error_count", [0, 1, 30])
def test_accuracy_interval_is_the_wilson_interval(error_count):
    targets = torch.arange(100) % 2
    task, outputs = (
        create_task_for_targets(targets),
        (targets - 0.5) * torch.where(torch.arange(100) < error_count, -1, 1),
    )
    interval = compute_intervals(accumulate_predictions(task, task.predict(outputs[:, None]), targets))["test/acc"]
    assert interval == pytest.approx(stats.binomtest(100 - error_count, 100).proportion_ci(method="wilson"), abs=1e-4)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("is_classification", [False, True])
def test_intervals_cover_the_population_metric_in_95_percent_of_samples(is_classification, weighted):
    generator = torch.Generator().manual_seed(0)
    signal, noise = torch.randn(2, 60_000, generator=generator)
    targets = (signal + noise > 0.7).long() if is_classification else (signal + 0.5 * noise).double()
    task = create_task_for_targets(targets)
    columns = [task.predict(signal[:, None]), targets, *[0.1 + torch.rand(60_000, generator=generator)] * weighted]

    samples = [
        compute_intervals(accumulate_predictions(task, *sample))
        for sample in zip(*(column.split(300) for column in columns))
    ]
    for name, population_value in accumulate_predictions(task, *columns).compute_metrics().items():
        covered = [sample[f"test/{name}"][0] <= population_value <= sample[f"test/{name}"][1] for sample in samples]
        assert 0.9 <= np.mean(covered) <= 0.99, name


def test_subsampling_preserves_the_interval_width(monkeypatch):
    targets = torch.randn(20_000, generator=torch.Generator().manual_seed(0)).double()
    accumulator = accumulate_predictions(create_task_for_targets(targets), targets / 2, targets)
    full_interval = compute_intervals(accumulator)["test/rmse"]
    monkeypatch.setattr("mlplab.inference.confidence_intervals.MAX_PREDICTION_VALUES", 4000)
    assert np.diff(compute_intervals(accumulator)["test/rmse"]) == pytest.approx(np.diff(full_interval), rel=0.15)
