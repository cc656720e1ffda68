"""Read and format a sweep's ensemble.json. Imports no torch."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Any

from mlplab.errors import RunError
from mlplab.runs.comparison import group_by
from mlplab.runs.formatting import format_count, format_interval, format_metric, format_path
from mlplab.runs.model_paths import ENSEMBLE_DIRECTORY, ENSEMBLE_SUMMARY
from mlplab.runs.ranking import Leaderboard


@dataclass
class EnsembleSummary:
    dir: Path
    content: dict[str, Any]

    @property
    def title(self) -> str:
        return f"Ensemble ({len(self.content['members']):,} of {format_count(len(self.content['trials']), 'trial')})"

    def format_metrics(self, names: Collection[str]) -> dict[str, tuple[str, str]]:
        """Return the formatted value and sampling interval of each available metric in `names`.

        The loss uses calibrated probabilities, unlike a trial's, so it is shown only if there is no other metric.
        """
        metrics, intervals = self.content["metrics"], self.content["intervals"]
        if comparable := [name for name in metrics if not name.endswith("/loss")]:
            requested = [name for name in names if name in comparable]
            names = requested or [name for name in comparable if name.startswith("test")]
        return {
            name: (format_metric(value, value), format_interval(intervals.get(name), value))
            for name in names
            if (value := metrics.get(name)) is not None
        }

    def get_messages(self, leaderboard: Leaderboard) -> list[str]:
        messages = []
        if leaderboard.monitor in self.format_metrics([leaderboard.monitor]):
            has_test_metrics = any(name.startswith("test") for name in self.content["metrics"])
            advice = "Compare the test metrics." if has_test_metrics else "There is no test split."
            messages.append(f"The validation metric is optimistic: the weights were fitted on those rows. {advice}")

        runs = [trial.run for trial in leaderboard.trials if trial.run.dir.parent == self.dir.parent]
        if {run.dir.name for run in runs if run.status == "finished"} - set(self.content["trials"]):
            command = f"mlplab ensemble {quote(format_path(self.dir.parent))}"
            messages.append(f"More trials have finished since the ensemble was built. To include them: {command}")
        return messages


def read_ensemble_summary(sweep_directory: Path) -> EnsembleSummary | None:
    path = sweep_directory / ENSEMBLE_DIRECTORY / ENSEMBLE_SUMMARY
    try:
        return EnsembleSummary(path.parent, json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        command = f"mlplab ensemble {quote(format_path(sweep_directory))}"
        raise RunError(f"{path} is not valid JSON. Rebuild it: {command}") from error


def find_ensemble_summaries(leaderboard: Leaderboard) -> list[EnsembleSummary]:
    """Return the summary of each sweep with several trials on `leaderboard`, including its first member."""
    summaries = []
    for trials in group_by(leaderboard.trials, lambda trial: trial.run.dir.parent):
        names = [trial.run.dir.name for trial in trials]
        summary = read_ensemble_summary(trials[0].run.dir.parent)
        if summary and len(names) > 1 and summary.content["members"][0]["trial"] in names:
            summaries.append(summary)
    return summaries
