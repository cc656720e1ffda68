"""Event files, as read by a real TensorBoard server on loopback."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from random import Random
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from helpers import sweep, train
from lightning import Callback

from mlplab.runs.ranking import rank_runs
from mlplab.runs.run import find_runs
from mlplab.runs.tensorboard import EventWriter, format_hparam

STATUSES = ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_FAILURE", "STATUS_RUNNING"]


class TensorBoardClient:
    def __init__(self, address):
        self.address = address

    def query(self, path, **parameters):
        with build_opener(ProxyHandler({})).open(
            f"{self.address}/data/plugin/{path}?{urlencode(parameters)}"
        ) as response:
            return json.load(response)

    def get_rows(self, **sort_by):
        """Return the HParams tab's rows by run, each with its hparams and metrics."""
        request = {"allowedStatuses": STATUSES, "sliceSize": 99, "colParams": [sort_by | {"order": "ORDER_ASC"}]}
        request["colParams"] *= bool(sort_by)
        rows = {}
        for row in self.query("hparams/session_groups", request=json.dumps(request))["sessionGroups"]:
            (session,) = row["sessions"]
            metrics = {metric["name"]["tag"]: metric["value"] for metric in row["metricValues"]}
            rows[session["name"]] = row["hparams"] | metrics | {"id": row["name"], "ended": session["status"]}
        return rows

    def get_steps(self, run, tag):
        if tag not in self.query("scalars/tags").get(run, {}):
            return []
        return [step for _, step, _ in self.query("scalars/scalars", run=run, tag=tag)]


def wait_until(condition):
    for _ in range(300):
        if condition():
            return
        time.sleep(0.2)
    pytest.fail("Timed out waiting for TensorBoard")


@contextmanager
def start_tensorboard(*flags):
    Path("all").mkdir(exist_ok=True)
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", "all", "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen([*command, "--reload_interval", "1", *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r"http://127.0.0.1:\d+", line) for line in server.stderr)
            yield TensorBoardClient(next(filter(None, addresses))[0])
        finally:
            server.terminate()


def test_tensorboard_shows_every_sweep_in_a_directory(cli):
    sweeps = {
        "digits/lr": ["optimizer=sgd", "optimizer.lr=0.01,1e20,0.3", "seed=0,1"],
        "spirals/lr": ["data=spirals", "optimizer=sgd", "optimizer.lr=0.01", "seed=0,1", "engine=lightning"],
        "clip": ["trainer.gradient_clip_val=10,null,0.5,2"],
        "activation": ["model.activation=relu,tanh"],
    }
    for directory, overrides in sweeps.items():
        sweep(*overrides, "hydra/launcher=basic", f"hydra.sweep.dir=all/{directory}")
    slurm = "hydra/launcher=slurm", "hydra.launcher.cluster=local", "hydra.launcher.gpus_per_node=0"
    sweep(*slurm, "model.dropout=0.1,0.2", "hydra.sweep.dir=all/slurm")
    train("trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2", "hydra.run.dir=all/ddp")
    runs = {run.dir.relative_to("all").as_posix(): run for run in find_runs(Path("all"))}

    with start_tensorboard() as client:
        wait_until(lambda: sum("best/val_rank" in row for row in client.get_rows().values()) == len(runs))
        rows, by_rank = client.get_rows(), client.get_rows(metric={"tag": "best/val_rank"})
        columns = client.query("hparams/experiment", request="{}")["hparamInfos"]
        differing = [column["name"] for column in columns if column["differs"]]
        by_column = {name: client.get_rows(hparam=name) for name in differing}  # mixed types give HTTP 500
        curves = {name: client.get_steps(name, "val/acc") for name in runs}
        groups = sorted({tag.partition("/")[0] for tags in client.query("scalars/tags").values() for tag in tags})

    assert rows.keys() == runs.keys()
    assert groups[:2] == ["best", "curves"]
    for name, run in runs.items():
        assert rows[name]["id"].startswith(run.dir.name)
        assert rows[name]["Status"] == run.status
        assert (rows[name]["ended"] == "STATUS_SUCCESS") == (run.status == "finished")
        assert {"trainer.gradient_clip_val", "model.activation", "model.dropout", "optimizer.lr"} <= rows[name].keys()
        if run.status == "finished":
            assert curves[name] == [0, 1, 2]
            assert rows[name][f"best/{run.result['monitor']}"] == pytest.approx(run.score)
            assert rows[name]["test/acc"] == pytest.approx(run.metrics["test/acc"])

    in_order = [runs[name] for name in by_rank if name.startswith("digits")]
    (leaderboard,) = rank_runs(in_order)
    learning_rates = [group.values["optimizer.lr"] for group in leaderboard.groups for _ in range(2)]
    assert [run.config["optimizer"]["lr"] for run in in_order] == [*learning_rates, 1e20, 1e20]
    assert [run.status for run in in_order[-2:]] == ["diverged"] * 2
    clips = [row["trainer.gradient_clip_val"].strip() for row in by_column["trainer.gradient_clip_val"].values()]
    assert clips[:4] == ["0.5", "2", "10", "null"]


def test_curves_update_during_training_and_after_resume():
    class PollingCallback(Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.logger.experiment.add_scalar("custom", 1.0, trainer.current_epoch)
            trainer.logger.experiment.flush()
            epochs = list(range(trainer.current_epoch))
            wait_until(lambda: client.get_steps("run", "val/acc") == epochs and client.get_steps("run", "custom"))
            observed_rows.append(client.get_rows()["run"])

    observed_rows = []
    with start_tensorboard("--load_fast=false") as client:
        train("hydra.run.dir=all/run", callbacks=[PollingCallback()])
        wait_until(lambda: client.get_rows()["run"]["ended"] == "STATUS_SUCCESS")
        EventWriter(Path("all/run")).add_scalars({"resumed": 1.0}, 3)
        wait_until(lambda: client.get_steps("run", "resumed"))
    assert (observed_rows[-1]["Status"], observed_rows[-1]["ended"]) == ("started", "STATUS_UNKNOWN")
    assert observed_rows[-1]["best/val/acc"] > 0


def test_numbers_in_a_string_column_sort_numerically():
    rng = Random(0)
    numbers = sorted({round(10 ** rng.uniform(-6, 8), rng.randint(0, 8)) for _ in range(200)})
    assert sorted(numbers, key=format_hparam) == numbers


@pytest.mark.parametrize("text", ["größe.csv", r"C:\data", 'a "b"\n', ["é"]])
def test_hparam_strings_need_no_json_escaping(text):
    assert json.dumps(format_hparam(text))[1:-1] == format_hparam(text)
