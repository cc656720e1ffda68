import gzip
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import mlplab
from mlplab.data.loader import DeviceTensors, TrainingLoader
from mlplab.data.mnist import FILE_NAMES
from mlplab.data.splits import Splitter
from mlplab.errors import DataError

COUNTS = st.lists(st.integers(1, 60), min_size=1, max_size=6)


@given(COUNTS, st.floats(0.05, 0.5), st.integers(0, 99))
def test_a_split_is_stratified_and_loses_no_row_or_class(counts, fraction, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    kept, held_out = Splitter(seed, labels).hold_out(np.arange(len(labels)), fraction * len(labels))
    assert sorted([*kept, *held_out]) == list(range(len(labels)))
    assert set(labels[kept]) == set(labels)
    assert np.abs(np.bincount(labels[held_out], minlength=len(counts)) - fraction * np.array(counts)).max() < 3


@given(COUNTS, st.integers(2, 5), st.integers(0, 99))
def test_folds_cover_each_row_once_and_split_no_group(sizes, folds, seed):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    splits = [Splitter(seed, groups=groups).hold_out_fold(np.arange(len(groups)), folds, fold) for fold in range(folds)]
    assert sorted(row for _, held_out in splits for row in held_out) == list(range(len(groups)))
    assert not any(set(groups[kept]) & set(groups[held_out]) for kept, held_out in splits)


@given(st.integers(0, 99), st.integers(1, 500))
def test_training_rows_stay_out_of_the_test_split_when_the_data_changes(seed, added_count):
    def split(keys):
        rows = mlplab.TensorDataModule(split_seed=seed).split(np.arange(len(keys)), keys % 3, keys=keys)
        return {name: set(keys[indices]) for name, indices in rows.items()}

    before, after = (
        split(np.arange(1000)),
        split(np.random.default_rng(seed).permutation(np.arange(20, 1000 + added_count))),
    )
    assert not before["train"] & after["test"]
    assert len(before["train"] & after["val"]) < 0.2 * len(after["val"])


@given(st.integers(4, 200), st.integers(2, 70), st.integers(1, 3))
def test_ranks_get_disjoint_shards_with_equal_batch_sizes(rows, batch_size, ranks):
    indices, cpu, rank_batches = torch.arange(rows), torch.device("cpu"), []
    tensors = DeviceTensors(mlplab.Examples(indices[:, None], indices, rows={"train": indices}), cpu)
    for rank in range(ranks):
        trainer = SimpleNamespace(global_rank=rank, world_size=ranks, current_epoch=3)
        batches = TrainingLoader(tensors, cpu, batch_size, seed=0, trainer=trainer)
        rank_batches.append([targets.tolist() for _, targets in batches])
        assert [*map(len, rank_batches[-1])] == [*map(len, rank_batches[0])] and len(rank_batches[-1]) == len(batches)
    all_rows = [row for batches in rank_batches for batch in batches for row in batch]
    assert len(all_rows) == len(set(all_rows)) == rows - rows % ranks


def test_mnist_uses_the_official_test_split(real_data_directory):
    examples = mlplab.MNISTDataModule(real_data_directory).examples
    official = gzip.decompress((real_data_directory / "MNIST/raw/t10k-images-idx3-ubyte.gz").read_bytes())[16:]
    assert examples.inputs[examples.rows["test"]].numpy().tobytes() == official
    assert len(examples.rows["val"]) == 5000
    assert sorted([*examples.rows["train"], *examples.rows["val"]]) == list(range(60_000))


def test_failed_download_names_the_files_and_the_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "mirrors", [(tmp_path / "missing").as_uri() + "/"])
    with pytest.raises(DataError) as error:
        _ = mlplab.FashionMNISTDataModule(tmp_path).examples
    assert all(name in str(error.value) for name in (str(tmp_path / "FashionMNIST" / "raw"), *FILE_NAMES))


def test_mnist_is_downloaded_once_to_the_cache(real_data_directory, monkeypatch):
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=real_data_directory / "MNIST/raw")
    ) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        first = mlplab.MNISTDataModule().fingerprint
        server.shutdown()
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [])
    assert first == mlplab.MNISTDataModule().fingerprint == mlplab.MNISTDataModule(real_data_directory).fingerprint


def test_corrupt_mnist_file_is_named(tmp_path):
    (tmp_path / "MNIST/raw").mkdir(parents=True)
    for name in FILE_NAMES:
        (tmp_path / "MNIST/raw" / f"{name}.gz").write_bytes(b"<html>")
    with pytest.raises(DataError, match=r"train-images-idx3-ubyte\.gz is corrupt"):
        _ = mlplab.MNISTDataModule(tmp_path).examples


def test_auto_batch_size_scales_with_the_square_root_of_the_row_count():
    loaders = [mlplab.ToyDataModule(batch_size="auto", train_size=rows).train_dataloader() for rows in (100, 400)]
    assert [loader.get_batch_sizes() for loader in loaders] == [[30, 30, 30, 10], [60] * 6 + [40]]
