"""The progress bar and messages of a run or sweep. The bar is shown only in a terminal or notebook."""

import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlplab.runs.run import Run
from mlplab.schema import get_metric_sign

BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"

MonitorValue = tuple[str, float | None]


class Progress:
    def __init__(self) -> None:
        self.bar: Any = None
        self.output_directory: Path | None = None
        self.printed_messages: set[str] = set()
        self.trial_count = 0
        self.completed_count = 0
        self.completed_best: dict[str, float] = {}  # by monitor
        self.active_best: dict[Path, MonitorValue] = {}  # by trial directory
        self.fractions: dict[Path, float] = {}  # the completed fraction of each incomplete trial

    def add_completed_runs(self, runs: Sequence[Run]) -> None:
        self.completed_count += len(runs)
        values = [(run.result["monitor"], run.score) for run in runs if run.status == "finished"]
        self.completed_best = select_best_values([*self.completed_best.items(), *values])

    def add_pending_runs(self, runs: Sequence[Run]) -> None:
        self.fractions |= {run.dir: 0.0 for run in runs}
        self.trial_count = max(self.trial_count, self.completed_count + len(self.fractions))

        if self.bar is None:
            self.bar = create_bar(self.trial_count, self.completed_count)

        if self.bar is not None:
            self.bar.total = self.trial_count
            self.update_bar(0)
            self.bar.refresh()
        elif self.output_directory:  # so that the log of a killed process names the directory to resume
            self.print_once(f"Training in {self.output_directory}")

    def handle_event(self, event: str, subject: Any, *details: Any) -> None:
        """Handle a `Runner` event. `subject` is the text of a "note", and otherwise the trial's directory."""
        if event == "note":
            self.print_once(subject)
        elif event == "epoch" and subject in self.fractions:
            self.record_epoch(subject, *details)
        elif event == "done" and subject in self.fractions:
            self.active_best.pop(subject, None)
            self.add_completed_runs([Run(subject)])
            self.update_bar(1 - self.fractions.pop(subject))

    def record_epoch(self, directory: Path, epoch: int, max_epochs: int | None, best: MonitorValue | None) -> None:
        if best:
            self.active_best[directory] = best

        previous_fraction = self.fractions[directory]
        self.fractions[directory] = min(1, epoch / max_epochs) if max_epochs else 0

        epoch_label = f"epoch {epoch}/{max_epochs}" if max_epochs else f"epoch {epoch}"
        self.update_bar(self.fractions[directory] - previous_fraction, epoch_label)

    def update_bar(self, increment: float, epoch_label: str = "") -> None:
        if self.bar is None:
            return

        position = f"{self.completed_count}/{self.trial_count} trials" if self.trial_count > 1 else epoch_label
        best_values = select_best_values([*self.completed_best.items(), *self.active_best.values()])
        labels = [position, *(f"best {monitor} {value:.4g}" for monitor, value in best_values.items())]

        self.bar.set_postfix_str(", ".join(filter(None, labels)), refresh=False)
        self.bar.update(min(increment, self.bar.total - self.bar.n))

    def print_once(self, message: str) -> None:
        if message not in self.printed_messages:
            self.printed_messages.add(message)
            write = print if self.bar is None else self.bar.write
            write(message)
            sys.stdout.flush()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def select_best_values(values: Iterable[MonitorValue]) -> dict[str, float]:
    best: dict[str, float] = {}
    for monitor, value in values:
        if value is not None and (monitor not in best or get_metric_sign(monitor) * (value - best[monitor]) > 0):
            best[monitor] = value
    return best


def create_bar(trial_count: int, completed_count: int) -> Any:
    in_notebook = "ipykernel" in sys.modules
    if not (in_notebook or sys.stderr.isatty()):
        return None

    from tqdm import notebook, std

    bar_class = notebook.tqdm if in_notebook and find_spec("ipywidgets") else std.tqdm
    return bar_class(
        desc="Training", total=trial_count, initial=completed_count, bar_format=BAR_FORMAT, leave=False, smoothing=0.05
    )
