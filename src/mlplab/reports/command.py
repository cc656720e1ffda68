"""`mlplab report` and `mlplab.report`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mlplab.errors import RunError
from mlplab.files import expand_path, validate_overwrite, write_output
from mlplab.reports.leaderboard import as_text
from mlplab.reports.page import page
from mlplab.reports.question import Names, question
from mlplab.reports.study import Study, study
from mlplab.reports.study_figure import draw_study, rendered
from mlplab.reports.study_tables import csv_table, latex_table, markdown_table, records, text_table
from mlplab.runs.formatting import format_path
from mlplab.runs.ranking import Leaderboard, rank_runs
from mlplab.runs.run import Run, find_runs, is_sweep

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Folder = str | os.PathLike[str]
PAGES = (".html", ".htm")
FIGURES = (".pdf", ".png")
TABLES = {".tex": latex_table, ".md": markdown_table, ".csv": csv_table}
PAGE_SIGNATURE = " · mlplab</title>"


class Report(NamedTuple):
    figure: "Figure"
    table: "pd.DataFrame"


def report(
    folder: Folder | Sequence[Folder],
    x: str | None = None,
    y: Names = None,
    by: Names = None,
    output: Folder | None = None,
) -> Report:
    """Return the figure of score `y` against key `x` with a line for each value of `by`, and its table.

    It takes what `mlplab report` takes, but writes a file only if given an `output`.
    """
    import pandas as pd

    folders = [expand_path(one) for one in ([folder] if isinstance(folder, str | os.PathLike) else folder)]
    path = None if output is None else checked(expand_path(output))
    boards = rank_runs(gather(folders))
    found = study(boards, question(boards, x, y, by))
    figure, table = draw_study(found), pd.DataFrame(records(found))
    table.attrs["notes"] = found.notes
    if path:
        write(path, folders, boards, found)
    print(*found.notes, sep="\n")
    return Report(figure, table)


def report_command(
    folders: list[Path], x: str | None = None, y: Names = None, by: Names = None, output: Path | None = None
) -> str:
    """Write the report, and return what to print: the study's table if one is asked for, or else the leaderboard."""
    boards = rank_runs(gather(folders))
    path = checked(output or folders[0] / "report.html")
    found = None
    if x or y or by or path.suffix.lower() not in PAGES:
        found = study(boards, question(boards, x, y, by))
    write(path, folders, boards, found)
    return f"{summary(found) if found else as_text(boards)}\n\nReport: {format_path(path)}"


def summary(found: Study) -> str:
    table = [] if found.question.x == "epoch" else [text_table(found), ""]  # curves have too many rows to print
    return "\n".join([*table, *found.notes])


def gather(folders: list[Path]) -> list[Run]:
    runs: dict[Path, Run] = {}
    for folder in folders:
        if not folder.is_dir():
            raise RunError(f"{folder} is not a folder. Give a run, a sweep, or a folder of them such as outputs/.")
        found = find_runs(folder.resolve())
        if not found and not is_sweep(folder):
            raise RunError(f"There are no runs in {folder}. Give the folder that `mlplab train` printed.")
        runs |= {run.dir: run for run in found}
    return list(runs.values())


def checked(path: Path) -> Path:
    if path.is_dir() or path.suffix.lower() not in (*PAGES, *FIGURES, *TABLES):
        raise RunError(f"--output needs a file name that ends in .html, .pdf, .png, .tex, .md or .csv, not {path}.")
    validate_overwrite(path, signature(path))
    return path


def signature(path: Path) -> str:
    return PAGE_SIGNATURE if path.suffix.lower() in PAGES else ""


def write(path: Path, folders: list[Path], boards: list[Leaderboard], found: Study | None) -> None:
    suffix = path.suffix.lower()
    if found is None or suffix in PAGES:
        content = page(", ".join(folder.resolve().name for folder in folders), boards, found).encode(errors="replace")
    elif suffix in TABLES:
        content = TABLES[suffix](found).encode(errors="replace")
    else:
        caption = " ".join(found.notes)
        metadata = {"Subject": caption, "CreationDate": None} if suffix == ".pdf" else {"Description": caption}
        content = rendered(draw_study(found), suffix[1:], metadata=metadata)
    try:
        with write_output(path, signature(path)) as temporary:
            temporary.write_bytes(content)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Choose another place with --output.") from error
