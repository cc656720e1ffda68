"""The Python API: `mlplab.train`, `sweep`, `resume`, `load` and `ensemble`."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlplab.config.compose import Composer
from mlplab.config.python_arguments import PythonArguments
from mlplab.config.secrets import redact_secrets
from mlplab.engine.memory import collect_new_garbage
from mlplab.errors import RunError, is_out_of_memory
from mlplab.files import expand_path
from mlplab.launch.session import Session
from mlplab.reports.leaderboard import format_ensemble_comparison, summarize_runs
from mlplab.reports.tables import build_results_frame
from mlplab.runs.model_paths import ENSEMBLE_DIRECTORY, PathLike
from mlplab.runs.run import Run

if TYPE_CHECKING:
    import pandas as pd

    from mlplab.inference.model import TrainedModel

ModuleFactory = Callable[..., Any]  # a LightningModule class, or a functools.partial of one


def train(
    *overrides: str,
    module: ModuleFactory | None = None,
    data: Any = None,
    callbacks: Sequence[Any] = (),
    config_dir: PathLike | None = None,
) -> Run:
    """Train a single run in this process, like `mlplab train OVERRIDES`."""
    with open_session(module, data, callbacks, config_dir) as session:
        runs = session.start(session.python_arguments.build_overrides(overrides), multirun=False)
        return get_run_or_raise(session, runs)


def sweep(
    *overrides: str,
    module: ModuleFactory | Sequence[ModuleFactory] | None = None,
    data: Any = None,
    callbacks: Sequence[Any] = (),
    config_dir: PathLike | None = None,
) -> "pd.DataFrame":
    """Run a sweep, like `mlplab train -m OVERRIDES`. If `module` is a list, sweep over it too.

    Return one row per trial, with the output directory in `.attrs["dir"]`.
    """
    with open_session(module, data, callbacks, config_dir) as session:
        runs = session.start(session.python_arguments.build_overrides(overrides), multirun=True)
        return summarize_sweep(session, runs)


def resume(
    folder: PathLike,
    *overrides: str,
    module: ModuleFactory | Sequence[ModuleFactory] | None = None,
    data: Any = None,
    callbacks: Sequence[Any] = (),
) -> "Run | pd.DataFrame":
    """Complete the run or sweep in `folder`. `overrides` extend a sweep by repeating each trial with new values.

    Pass the same `module`, `data` and `callbacks` as in the original call.
    """
    with open_session(module, data, callbacks, config_dir=None) as session:
        runs = session.resume(Path(folder), session.python_arguments.force_add_overrides(overrides))
        return summarize_sweep(session, runs) if session.is_sweep else get_run_or_raise(session, runs)


def load(path: PathLike, module: ModuleFactory | None = None) -> "TrainedModel":
    """Load a run, ensemble, checkpoint or sweep. Pass `module` if its class cannot be imported."""
    from mlplab.inference.loading import load_model
    from mlplab.reports.run_figures import EvaluationWithFigures

    return load_model(path, module, EvaluationWithFigures)


def ensemble(folder: PathLike, module: Any = None, data: Any = None) -> "TrainedModel":
    """Combine a sweep's trials into `folder`/ensemble and load it. Pass any `module` and `data` that the sweep used."""
    from mlplab.config.build import DataCache
    from mlplab.inference.ensemble_selection import create_ensemble

    directory = expand_path(folder).resolve()
    create_ensemble(directory, DataCache(PythonArguments.create(module, data, ())))
    print(format_ensemble_comparison(directory))
    return load(directory / ENSEMBLE_DIRECTORY, module)


@contextmanager
def open_session(module: Any, data: Any, callbacks: Any, config_dir: PathLike | None) -> Iterator[Session]:
    python_arguments = PythonArguments.create(module, data, callbacks)
    session = Session(Composer([os.fspath(config_dir)] if config_dir else []), python_arguments)

    try:
        with collect_new_garbage():
            yield session
    except KeyboardInterrupt:
        if directory := session.output_directory:
            arguments = {"module": module, "data": data, "callbacks": callbacks or None}
            keywords = "".join(f", {name}=..." for name, value in arguments.items() if value is not None)
            print(f"Interrupted. To resume: mlplab.resume({str(directory)!r}{keywords})", file=sys.stderr)
        raise


def get_run_or_raise(session: Session, runs: list[Run]) -> Run:
    """Return the only run. If it failed, raise its original exception, unless the traceback contains a secret."""
    (run,) = runs
    if run.status != "failed":
        return run

    error = session.executor.last_error
    if error is None or is_out_of_memory(error):
        raise RunError(run.result["error"])

    traceback_text = "".join(traceback.format_exception(error))
    if redact_secrets(traceback_text, run.config) != traceback_text:
        raise RunError(redact_secrets(run.result["error"], run.config))
    raise error


def summarize_sweep(session: Session, runs: list[Run]) -> "pd.DataFrame":
    print(summarize_runs(runs))
    frame = build_results_frame(runs)
    frame.attrs["dir"] = str(session.output_directory)
    return frame
