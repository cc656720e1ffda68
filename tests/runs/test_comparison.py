from itertools import product
from random import Random

import pytest
from fake_trials import add_trial

from mlplab.runs.ranking import rank_runs
from mlplab.runs.run import PLAN_FILE


@pytest.mark.parametrize(
    ("source", "one_sweep"), [*product(["override", "config_file"], [True, False]), ("literal", False)]
)
@pytest.mark.parametrize("key", ["trainer.logger.name", "callbacks.saver.dirpath", "trainer.default_root_dir"])
def test_seed_dependent_logger_names_do_not_split_a_group(key, source, one_sweep):
    runs = []
    for (lr, scores), seed in product({1: [0.99, 0.5], 2: [0.8, 0.9]}.items(), (0, 1)):
        logger_overrides = {"override": [f"{key}=run${{seed}}"], "config_file": [], "literal": [f"{key}=run{seed}"]}[
            source
        ]
        directory = "sweep" if one_sweep else f"seed{seed}"
        overrides = f"optimizer.lr={lr}", f"seed={seed}", *logger_overrides
        runs.append(add_trial(scores[seed], *overrides, directory=directory, edits=[f"{key}=run{seed}"]))
    (leaderboard,) = rank_runs(runs)
    assert [(group.values, len(group.scores)) for group in leaderboard.groups] == [
        ({"optimizer.lr": lr}, 2) for lr in (2, 1)
    ]


def test_seed_interpolations_are_grouped_by_their_unresolved_text():
    runs = [
        add_trial(
            0.5, f"init_from={base}${{seed}}", f"seed={seed}", edits=[f"init_from={base}{seed}", f"model.x={seed}"]
        )
        for base, seed in product("ab", (0, 1))
    ]
    assert [(group.values, len(group.scores)) for group in rank_runs(runs)[0].groups] == [
        ({"init_from": "a${seed}"}, 2),
        ({"init_from": "b${seed}"}, 2),
    ]


@pytest.mark.parametrize("seed", range(10))
def test_keys_edited_between_sweeps_become_columns(seed):
    rng, keys = Random(seed), ["model.dropout", "optimizer.decay", "trainer.clip", "data.batch_size"]
    edits = [{key: rng.choice([1, 2]) for key in keys} for _ in range(3)]
    runs = [
        add_trial(rng.random(), f"optimizer.lr={lr}", directory=str(n), edits=[f"{k}={v}" for k, v in edited.items()])
        for n, edited in enumerate(edits)
        for lr in rng.sample(range(6), 2)
    ]
    differing = {key for key in keys if len({edited[key] for edited in edits}) > 1}
    assert set(rank_runs(runs)[0].keys) - {"folder"} == {"optimizer.lr", *differing}


def test_keys_derived_from_a_swept_key_are_not_columns():
    runs = [add_trial(0.5, f"trainer.max_epochs={epochs}", edits=[f"scheduler.epochs={epochs}"]) for epochs in (1, 2)]
    assert rank_runs(runs)[0].keys == ["trainer.max_epochs"]


@pytest.mark.parametrize("fingerprint", ["targets", "val_rows"])
@pytest.mark.parametrize("seed", range(5))
def test_trials_share_a_leaderboard_only_if_their_fingerprints_match(seed, fingerprint):
    rng = Random(seed)
    custom_class = ["data._target_=my.Data"]
    rows = {variant: rng.choice("abc") for variant in range(4)}
    runs = [
        add_trial(
            0.5,
            f"data.variant={variant}",
            f"data.fold={fold}",
            f"optimizer.lr={lr}",
            edits=custom_class,
            **{fingerprint: rows[variant]},
        )
        for lr, variant, fold in product((1, 2), rows, (0, 1))
    ]
    fingerprints = [{trial.run.result[fingerprint] for trial in leaderboard.trials} for leaderboard in rank_runs(runs)]
    assert sorted(map(list, fingerprints)) == [[name] for name in sorted(set(rows.values()))]


def test_extra_seeds_in_one_group_do_not_demote_other_groups():
    runs = [add_trial(0.9, "optimizer.lr=1", f"seed={seed}") for seed in range(2)]
    runs += [add_trial(0.5, "optimizer.lr=2", f"seed={seed}") for seed in range(4)]
    (runs[0].dir.parent / PLAN_FILE).write_text('{"trials": 6}')
    assert [group.mean for group in rank_runs(runs)[0].groups] == [0.9, 0.5]
