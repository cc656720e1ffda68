"""The leaderboard as text. The HTML report reuses its titles, metrics and messages."""

from collections import Counter, defaultdict
from math import sqrt
from pathlib import Path
from shlex import quote
from statistics import fmean
from textwrap import shorten

from mlplab.config.python_arguments import is_python_instance
from mlplab.reports.ensemble import EnsembleSummary, find_ensemble_summaries, read_ensemble_summary
from mlplab.reports.statistics import ALPHA, compute_variance, find_ties, get_sampling_interval
from mlplab.runs.comparison import TrialRecord, group_by
from mlplab.runs.config_values import format_override, has_variation_within
from mlplab.runs.formatting import format_count, format_interval, format_metric, format_names, format_path, format_value
from mlplab.runs.lock import is_locked
from mlplab.runs.ranking import Leaderboard, SweptValues, TrialGroup, rank_runs
from mlplab.runs.run import REPEAT_KEYS, Run, find_runs
from mlplab.settings import DATASET_KEYS

MAX_ROWS = 12
MAX_REASONS = 5
MAX_TEST_METRICS = 12
LOW_PIXEL_ACCURACY = 0.85  # a pretrained backbone almost always exceeds this on photos
REPEAT_NAMES = dict(zip(REPEAT_KEYS, ("splits", "folds", "seeds")))
TRAINING_ONLY_KEYS = ("data.batch_size", "data.train_size", "data.label_noise", "data.standardize", "data.num_workers")
TIE_DESCRIPTION = f"not significantly worse than the best (t-tests, Holm-corrected, alpha={ALPHA})"


def summarize_runs(runs: list[Run]) -> str:
    return format_leaderboards(rank_runs(runs))


def format_leaderboards(leaderboards: list[Leaderboard]) -> str:
    paragraphs = []
    for leaderboard, title in zip(leaderboards, get_titles(leaderboards)):
        paragraphs.append([f"{title}: {format_subtitle(leaderboard)}"])
        if len(leaderboard.groups) > 1:
            ties = find_ties(leaderboard)
            paragraphs += [format_ranking(leaderboard, ties), format_footnotes(leaderboard, ties)]
        if leaderboard.groups:
            paragraphs.append(format_best_group(leaderboard))
            paragraphs += [format_ensemble(leaderboard, summary) for summary in find_ensemble_summaries(leaderboard)]
        paragraphs.append(format_unfinished_trials(leaderboard))

    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) or "No trials yet."


def format_ensemble_comparison(directory: Path) -> str:
    """Return the metrics of the best group in the sweep `directory`, followed by those of its ensemble."""
    leaderboard = next(leaderboard for leaderboard in rank_runs(find_runs(directory)) if leaderboard.groups)
    lines = format_best_group(leaderboard)
    if summary := read_ensemble_summary(directory):
        lines += ["", *format_ensemble(leaderboard, summary)]
    return "\n".join(lines)


def format_ranking(leaderboard: Leaderboard, ties: list[bool | None]) -> list[str]:
    show_counts = has_repeats(leaderboard)
    rows = [[f"{'#':>4}  ", *leaderboard.keys, leaderboard.monitor, "n" if show_counts else ""]]
    for rank, (group, is_tied) in enumerate(zip(leaderboard.groups[:MAX_ROWS], ties), 1):
        values = [format_value(group.values.get(key, "")) for key in leaderboard.keys]
        score = format_mean_std(list(group.scores.values()), leaderboard.best_group.mean)
        count = format_repeat_count(group) if show_counts else ""
        rows.append([f"{rank:>4} {'=' if is_tied else ' '}", *values, score, count])

    lines = align_columns(rows)
    if omitted := ties[MAX_ROWS:]:
        tied = f" ({omitted.count(True):,} tied with the best)" if True in omitted else ""
        lines.append(f"        ... and {len(omitted):,} more{tied}")
    return lines


def format_footnotes(leaderboard: Leaderboard, ties: list[bool | None]) -> list[str]:
    lines = []
    if any(len(group.scores) > 1 for group in leaderboard.groups):
        lines.append(f"Mean ± standard deviation over {describe_repeats(leaderboard)}.")
    if True in ties:
        lines.append(f"= {TIE_DESCRIPTION}.")
    return lines + get_ranking_messages(leaderboard, ties)


def format_best_group(leaderboard: Leaderboard) -> list[str]:
    best = leaderboard.best_group
    lines = [f"{get_best_label(leaderboard)}: {format_overrides(best.values)}"] if best.values else []
    lines += format_metric_lines(format_best_metrics(leaderboard))
    if len(leaderboard.groups) == 1 and best.planned_count > 1:
        repeats = describe_repeats(leaderboard)
        lines.append(f"  (mean ± standard deviation over {repeats}, n = {format_repeat_count(best)})")

    label = "Best trial" if len(leaderboard.trials) > 1 else "Directory"
    return [*lines, *get_result_messages(leaderboard), f"{label}: {format_path(leaderboard.best_trial.run.dir)}"]


def format_ensemble(leaderboard: Leaderboard, summary: EnsembleSummary) -> list[str]:
    metric_lines = format_metric_lines(summary.format_metrics(format_best_metrics(leaderboard)))
    return [f"{summary.title}: {format_path(summary.dir)}", *metric_lines, *summary.get_messages(leaderboard)]


def format_metric_lines(metrics: dict[str, tuple[str, str]]) -> list[str]:
    rows = [
        [f"  {name}", value, interval and f"(95% CI from test set sampling: {interval})"]
        for name, (value, interval) in metrics.items()
    ]
    return align_columns(rows)


def format_unfinished_trials(leaderboard: Leaderboard) -> list[str]:
    lines = []
    for items in group_by(group_unfinished_trials(leaderboard).items(), lambda item: item[0][0]):
        (status, _), _ = items[0]
        reasons = [(reason, names) for (_, reason), names in items]
        heading = f"{sum(len(names) for _, names in reasons):,} {status}"

        if status == "pruned":
            lines.append(heading)
        elif status == "unfinished":
            lines.append(f"{heading}: {'; '.join(reason for reason, _ in reasons[:MAX_REASONS])}")
        else:
            lines.append(f"{heading}:")
            for reason, (name, *others) in reasons[:MAX_REASONS]:
                label = f"{name} and {len(others):,} more" if others else name
                lines.append(f"  {label}: {shorten(reason, 200)}")
            if len(reasons) > MAX_REASONS:
                lines.append(f"  ... and {format_count(len(reasons) - MAX_REASONS, 'other reason')}")
    return lines


def align_columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def get_titles(leaderboards: list[Leaderboard]) -> list[str]:
    """Return each leaderboard's dataset name, with as many qualifiers as are needed to make it unique."""
    trials = [leaderboard.trials[0] for leaderboard in leaderboards]
    excluded = {*REPEAT_KEYS, *(key for leaderboard in leaderboards for key in leaderboard.keys)}
    overridden = [key for trial in trials for key in trial.overrides if key.startswith("data.") and key not in excluded]
    keys = dict.fromkeys([*DATASET_KEYS, *overridden])

    qualifier_columns = [[f"{key}={format_override(trial.config.get(key))}" for trial in trials] for key in keys]
    qualifier_columns.append([f"monitor={leaderboard.monitor}" for leaderboard in leaderboards])
    qualifier_columns.append([f"data of {trial.sweep_directory.name}" for trial in trials])
    qualifier_columns.append([f"data of {trial.run.dir.name}" for trial in trials])

    titles = [get_dataset_name(trial) for trial in trials]
    for qualifiers in qualifier_columns:
        counts = Counter(title for title, _ in set(zip(titles, qualifiers)))
        titles = [f"{title}, {suffix}" if counts[title] > 1 else title for title, suffix in zip(titles, qualifiers)]
    return titles


def get_dataset_name(trial: TrialRecord) -> str:
    class_name = str(trial.config.get("data._target_")).rpartition(".")[2]
    is_custom = is_python_instance(trial.run.config["data"]) or not trial.has_builtin_data
    name = class_name if is_custom else trial.choices.get("data") or class_name
    path = None if name.endswith("mnist") else trial.config.get("data.path")  # MNIST's path is only a cache
    return f"{name} ({Path(path).name})" if isinstance(path, str) else name


def format_subtitle(leaderboard: Leaderboard) -> str:
    finished_count = sum(trial.is_finished for trial in leaderboard.trials)
    total_count = len(leaderboard.trials) + leaderboard.uncreated_count
    text = format_count(total_count, "trial")
    if finished_count < total_count:
        text = f"{finished_count:,} of {text} finished"
    if len(leaderboard.groups) > 1:
        text += f", ranked by {leaderboard.monitor} ({'higher' if leaderboard.sign > 0 else 'lower'} is better)"
    return text


def get_best_label(leaderboard: Leaderboard) -> str:
    return "Best configuration" if leaderboard.is_complete else "Best configuration so far"


def format_best_metrics(leaderboard: Leaderboard) -> dict[str, tuple[str, str]]:
    """Map the monitored metric and the test metrics of the best group to their mean ± std and sampling interval."""
    names = [name for name in leaderboard.best_trial.run.metrics if name.startswith("test")]
    names = [name for name in names if name != "test/loss"] or names
    if len(names) > MAX_TEST_METRICS:  # with many targets, show only the monitored metric of each
        suffix = "/" + leaderboard.monitor.rpartition("/")[2]
        names = [name for name in names if name.count("/") < 2 or name.endswith(suffix)]
    names.sort(key=lambda name: name.count("/"))  # overall metrics before per-target metrics

    best, metrics = leaderboard.best_group, {}
    for name in [leaderboard.monitor, *names]:
        if values := [value for trial in best.finished_trials if (value := trial.run.metrics.get(name)) is not None]:
            mean = fmean(values)
            metrics[name] = format_mean_std(values, mean), format_interval(get_sampling_interval(best, name), mean)
    return metrics


def get_result_messages(leaderboard: Leaderboard) -> list[str]:
    """Return the messages that qualify the best group's metrics."""
    messages = []
    if positive_class := leaderboard.best_trial.run.result.get("positive"):
        messages.append(f"The positive class for F1 is {positive_class!r}.")

    if stopped := [trial for trial in leaderboard.trials if trial.stopped_early]:
        counts = sorted({trial.run.result["epochs"] for trial in stopped})
        epochs = format_count(counts[0], "epoch") if len(counts) == 1 else f"{counts[0]:,} to {counts[-1]:,} epochs"
        subject = f"{len(stopped):,} of {len(leaderboard.trials):,} trials" if leaderboard.trials[1:] else "Training"
        has_patience = any(trial.config.get("callbacks.early_stopping.patience") for trial in stopped)
        advice = " To train longer, increase callbacks.early_stopping.patience." if has_patience else ""
        messages.append(f"{subject} stopped early, after {epochs}.{advice}")

    if has_low_pixel_accuracy(leaderboard.best_trial):
        messages.append("For photos, experiment=photos trains on pretrained features and is usually far more accurate.")
    return messages


def has_low_pixel_accuracy(trial: TrialRecord) -> bool:
    """Return whether the trial is inaccurate on raw image files, although its training set was not degraded."""
    is_image_folder = trial.config.get("data._target_") == "mlplab.ImageFolderDataModule"
    is_exempt = any(trial.config.get(f"data.{name}") for name in ("backbone", "train_size", "label_noise"))
    return is_image_folder and not is_exempt and trial.run.metrics.get("val/acc", 1) < LOW_PIXEL_ACCURACY


def get_ranking_messages(leaderboard: Leaderboard, ties: list[bool | None]) -> list[str]:
    """Return the messages that qualify the ranking."""
    messages = []
    if None in ties[1:] and not has_repeats(leaderboard):
        messages.append("Significance cannot be tested with one trial per configuration. Add seed=0,1,2.")
    elif None in ties[1:]:
        messages.append("Significance is not tested for configurations with one repeat or with zero variance.")
    elif len(ties) > 1 and True not in ties:
        messages.append("The best configuration is significantly better than all others.")

    if len({(group.unsuccessful_fraction, group.missing_fraction) for group in leaderboard.groups}) > 1:
        messages.append("Configurations with missing repeats rank below complete ones.")
    for keys in find_factors(leaderboard):
        if len(keys) > 1:
            messages.append(f"{format_names(keys)} changed together, so their effects are confounded.")
    if keys := find_unverified_data_keys(leaderboard):
        messages.append(f"If {format_names(keys)} can make the validation data easier, the metrics are not comparable.")
    return messages


def find_factors(leaderboard: Leaderboard) -> list[list[str]]:
    """Partition the swept keys into factors: sets of keys that only changed together."""
    if leaderboard.is_search:  # its keys are sampled independently, although all of them change in every sample
        return [[key] for key in leaderboard.keys]

    factors = defaultdict(list)
    for key in leaderboard.keys:
        levels: dict[str, int] = {}
        codes = [levels.setdefault(format_override(group.values.get(key)), len(levels)) for group in leaderboard.groups]
        if len(levels) > 1:
            factors[tuple(codes)].append(key)
    return list(factors.values())


def find_unverified_data_keys(leaderboard: Leaderboard) -> list[str]:
    """Return the swept keys of a custom DataModule, unless the fingerprints show that the data did not change."""
    if leaderboard.best_trial.has_builtin_data:
        return []

    finished = [trial for trial in leaderboard.trials if trial.is_finished]
    fingerprints = [trial.run.result.get("data") for trial in finished]
    if all(fingerprints) and not has_variation_within(fingerprints, [trial.repeat_id for trial in finished]):
        return []
    return [key for key in leaderboard.keys if key.startswith("data.") and key not in TRAINING_ONLY_KEYS]


def group_unfinished_trials(leaderboard: Leaderboard) -> dict[tuple[str, str], list[str]]:
    """Map (status, reason) to the labels of the trials that have no result. Failures and common reasons are first."""
    active_sweeps = set(filter(is_locked, {trial.sweep_directory for trial in leaderboard.trials}))
    labels = defaultdict(list)
    for trial, values in zip(leaderboard.trials, leaderboard.swept_values):
        if trial.is_finished:
            continue

        status, reason = trial.run.status, trial.run.result.get("error") or ""
        if status == "finished":
            status, reason = "without a metric", f"{leaderboard.monitor} is not a number"
        elif status == "interrupted":
            advice = f"continue with `mlplab resume {quote(format_path(trial.sweep_directory))}`"
            status, reason = "unfinished", "running or queued" if trial.sweep_directory in active_sweeps else advice
        elif status == "pruned":
            reason = ""

        overrides = format_overrides({key: value for key, value in values.items() if key in trial.overrides})
        labels[status, reason].append(overrides or trial.run.dir.name)
    return dict(sorted(labels.items(), key=lambda item: (item[0][0] != "failed", item[0][0], -len(item[1]))))


def has_repeats(leaderboard: Leaderboard) -> bool:
    return any(group.planned_count > 1 for group in leaderboard.groups)


def describe_repeats(leaderboard: Leaderboard) -> str:
    """Return what varies between repeats, such as "folds and seeds"."""
    return " and ".join(name for key, name in REPEAT_NAMES.items() if key in leaderboard.swept_values[0]) or "repeats"


def format_repeat_count(group: TrialGroup) -> str:
    return f"{len(group.scores)} of {group.planned_count}" if group.missing_fraction else str(len(group.scores))


def format_overrides(values: SweptValues) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in values.items())


def format_mean_std(values: list[float], reference: float) -> str:
    std = f" ± {format_metric(sqrt(compute_variance(values)), reference)}" if len(values) > 1 else ""
    return format_metric(fmean(values), reference) + std
