"""An MLP on a frozen backbone's features. The default backbone here is tiny and untrained."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from graph_helpers import get_graph_statuses, train_packed
from helpers import assert_same_training, train
from PIL import Image

import mlplab
from mlplab.cli import run_command
from mlplab.data.augment import Warp
from mlplab.errors import ConfigError, DataError
from mlplab.files import get_cache_directory
from mlplab.readers.images import cache
from mlplab.readers.images.backbone import Backbone, disable_tf32
from mlplab.readers.images.inputs import read_inputs
from mlplab.reports.command import run_report_command

OVERRIDES = "experiment=photos", "data.path=photos", "data.backbone=tiny", "data.image_size=16", "data.batch_size=8"


def save_backbone(directory="tiny", seed=0):
    torch.manual_seed(seed)
    model_args = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 1, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", **model_args)
    timm.models.save_for_hf(model, directory, model_args=model_args, safe_serialization=True)
    return model.eval()


def write_photo(name, index):
    """Write noise with a raised red or blue channel."""
    pixels = np.random.default_rng([index, name == "red"]).integers(0, 160, (20, 24, 3), np.uint8)
    pixels[..., 0 if name == "red" else 2] += 90
    Path("photos", name).mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(f"photos/{name}/{index}.png")


@pytest.fixture(autouse=True)
def backbone_model(isolate_directories):
    for index in range(20):
        write_photo("red", index)
        write_photo("blue", index)
    return save_backbone()


@pytest.fixture
def computed_counts(monkeypatch):
    """The image count of each call to Backbone.compute_features."""
    counts, original = [], Backbone.compute_features
    monkeypatch.setattr(
        Backbone, "compute_features", lambda self, images: counts.append(len(images)) or original(self, images)
    )
    return counts


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


def create_datamodule(**options):
    return mlplab.ImageFolderDataModule("photos", **{"image_size": 16, "backbone": "tiny"} | options)


def test_inputs_are_backbone_features_at_the_default_size(backbone_model):
    examples = create_datamodule(image_size=None).examples
    assert examples.images.shape == (40, 3, 32, 32)
    expected = backbone_model.forward_head(
        backbone_model.forward_features((examples.images / 255 - 0.5) / 0.5), pre_logits=True
    )
    torch.testing.assert_close(examples.inputs, expected, atol=1e-5, rtol=0)
    assert create_datamodule(channels=1).schema["shape"] == [12]


def test_split_is_independent_of_the_backbone():
    without_backbone, with_backbone = create_datamodule(backbone=None), create_datamodule()
    assert (
        without_backbone.val_fingerprint == with_backbone.val_fingerprint
        and without_backbone.targets_fingerprint == with_backbone.targets_fingerprint
    )
    assert without_backbone.fingerprint != with_backbone.fingerprint


def test_feature_cache_is_keyed_by_content_size_and_weights(computed_counts):
    def count_computed(**options):
        computed_counts.clear()
        _ = create_datamodule(**options).examples
        return sum(computed_counts)

    assert [count_computed(), count_computed(), count_computed(split_seed=1)] == [40, 0, 0]
    Path("photos/red/0.png").rename("photos/red/renamed.png")
    write_photo("red", 20)
    Image.open("photos/red/1.png").rotate(180).save("photos/red/1.png")
    assert [count_computed(), count_computed(image_size=24)] == [2, 41]
    save_backbone(seed=1)
    assert count_computed() == 41


def test_interrupted_feature_computation_resumes(monkeypatch, computed_counts):
    monkeypatch.setattr(cache, "FEATURES_PER_TRANSACTION", 16)
    original = Backbone.compute_features

    def interrupt_third_call(self, images):
        if len(computed_counts) == 2:
            raise KeyboardInterrupt
        return original(self, images)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Backbone, "compute_features", interrupt_third_call)
        _ = create_datamodule().examples
    resumed = create_datamodule().examples.inputs
    assert computed_counts == [16, 16, 8]
    shutil.rmtree(get_cache_directory())
    torch.testing.assert_close(create_datamodule().examples.inputs, resumed)


def test_views_are_computed_once_and_only_for_training_images(computed_counts):
    data = create_datamodule(augment=Warp(rotation=30), views=3, batch_size=None)
    batches, unaugmented = data.train_dataloader(), data.examples.inputs
    seen = {tuple(row.tolist()) for _ in range(60) for inputs, _ in batches for row in inputs}
    assert len(seen) == 28 * 4 and sum(computed_counts) == 40 + 28 * 3
    assert torch.equal(next(iter(data.val_dataloader()))[0], unaugmented[data.examples.rows["val"]])

    computed_counts.clear()
    create_datamodule(augment=Warp(rotation=30), views=2).train_dataloader()
    assert not computed_counts
    create_datamodule(augment=Warp(rotation=31), views=2).train_dataloader()
    assert sum(computed_counts) == 28 * 2


def test_both_engines_train_identically_on_views():
    packed, lightning = (train(*OVERRIDES, "augment=photos", f"engine={engine}") for engine in ("packed", "lightning"))
    assert_same_training(packed, lightning)
    assert packed.result["history"] != train(*OVERRIDES).result["history"]


def test_graph_is_reused_only_for_identical_views(gpu):
    overrides = *OVERRIDES, "augment=photos", "trainer.max_epochs=2", "threads=1", "figures=false"
    runs = train_packed(*overrides, "augment.rotation=5,40", "seed=0,1")
    assert get_graph_statuses(runs) == ["captured", "reused", "captured", "reused"]
    assert_same_training(runs[3], train_packed(*runs[3].overrides)[0])


@pytest.mark.slow
def test_model_predicts_from_files_and_exports_from_pixels(monkeypatch):
    run = train(*OVERRIDES, "optimizer.lr=0.03", "augment=photos", "figures=true")
    assert (run.dir / "figures" / "augmented.png").exists()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    model = mlplab.load(run.dir)
    assert set(model.predict("../photos/red").prediction) == {"red"}
    assert model.evaluate("../photos")["test/acc"] == 1
    assert model.evaluate()["test/loss"] == pytest.approx(run.metrics["test/loss"], abs=1e-5)
    pixels, expected = model.encode("../photos"), model.predict_array("../photos")
    assert pixels.shape == (40, 3, 16, 16) and model.predict_array(pixels) == pytest.approx(expected, abs=1e-5)
    assert run_command(["predict", str(run.dir), "../photos/red", "--picture", "predictions.png"]) == 0
    assert Path("predictions.png").exists()

    session = pytest.importorskip("onnxruntime").InferenceSession(model.export("model.onnx"))
    assert session.run(None, {"input": pixels})[0] == pytest.approx(expected, abs=1e-4)
    assert "[batch, 3, 16, 16]" in model.describe_graph()


def test_saved_model_rejects_changed_weights_and_finds_moved_weights():
    run = train(*OVERRIDES)
    model = mlplab.load(run.dir)
    expected = model.predict_array("photos")
    assert model.schema["reading"]["backbone"]["name"] == str(Path("tiny").absolute())

    Path("tiny").rename("moved")
    with pytest.raises(DataError, match=r"copy it to .*backbones.tiny"):
        model.predict("photos")
    save_backbone(seed=1)
    for operation in (lambda: model.predict("photos"), model.evaluate, lambda: train(f"init_from={run.dir}")):
        with pytest.raises(DataError, match=r"model\.safetensors differs"):
            operation()

    assert train(f"init_from={run.dir}", "data.backbone=moved").status == "finished"
    shutil.copytree("moved", get_cache_directory() / "backbones" / "tiny")
    assert np.array_equal(model.predict_array("photos"), expected)


def test_offline_error_names_the_files_and_their_destination(offline):
    with pytest.raises(DataError, match=r"config\.json and model\.safetensors of .* timm/resnet18\.a1_in1k") as error:
        _ = create_datamodule(backbone="resnet18").examples
    shutil.copytree("tiny", str(error.value).rpartition("put them in ")[2])
    assert create_datamodule(backbone="resnet18").schema["reading"]["backbone"]["name"] == "timm/resnet18.a1_in1k"


def test_invalid_backbone_raises(offline):
    with pytest.raises(ConfigError, match=r"Did you mean 'resnet18\.a1_in1k'"):
        _ = create_datamodule(backbone="resnet18.a1_in1").examples
    with pytest.raises(DataError, match="not a directory"):
        _ = create_datamodule(backbone="./absent").examples

    weights = Path("tiny/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(DataError, match="download the files again"):
        _ = create_datamodule().examples
    weights.rename("tiny/pytorch_model.bin")
    with pytest.raises(DataError, match=r"Cannot read .*model\.safetensors"):
        _ = create_datamodule().examples
    Path("tiny/config.json").write_text(json.dumps({"model_type": "vit"}))
    with pytest.raises(DataError, match="does not describe a timm model"):
        _ = create_datamodule().examples


def test_report_suggests_a_backbone_only_for_a_poor_pixel_model():
    def train_and_report(*overrides):
        return run_report_command([train(*overrides).dir])

    pixels = "data=image_folder", "data.path=photos", "data.image_size=4", "data.batch_size=4", "model.whiten=null"
    no_learning = "model.init=zeros", "optimizer.lr=1e-9"
    assert "experiment=photos trains" in train_and_report(*pixels, *no_learning)
    assert "experiment=photos trains" not in train_and_report(*pixels, "optimizer.adam_lr=0.01") + train_and_report(
        *OVERRIDES, *no_learning
    )


@pytest.mark.skipif(not os.environ.get("MLPLAB_TEST_HUB"), reason="MLPLAB_TEST_HUB is not set; this downloads 88 MB")
def test_default_backbone_classifies_flowers_from_few_examples(real_data_directory):
    for class_directory in filter(Path.is_dir, (real_data_directory / "flowers").iterdir()):
        (directory := Path("flowers", class_directory.name)).mkdir(parents=True)
        for file in sorted(class_directory.iterdir())[::7]:
            shutil.copy(file, directory)
    run = mlplab.train("experiment=photos", "data.path=flowers", "data.test_size=0.3", "figures=false")
    assert run.metrics["test/acc"] > 0.8
    assert mlplab.load(run.dir).predict(directory).prediction.mode()[0] == directory.name


def cache_hub_revision(revision, seed):
    """Add a snapshot of owner/tiny to the hub cache, and point main at it."""
    repository = Path(huggingface_hub.constants.HF_HUB_CACHE, "models--owner--tiny")
    save_backbone(repository / "snapshots" / revision, seed)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(revision)
    return repository / "snapshots" / revision


@pytest.mark.parametrize("has_revision", [True, False])
@pytest.mark.parametrize("has_new_weights", [True, False])
def test_saved_model_uses_its_cached_snapshot_after_main_moves(offline, has_revision, has_new_weights):
    cache_hub_revision("a" * 40, seed=0)
    original = create_datamodule(backbone="owner/tiny")
    record = original.schema["reading"]["backbone"]
    assert record["revision"] == "a" * 40
    if not has_revision:
        del record["revision"]

    snapshot = cache_hub_revision("b" * 40, seed=1)
    if not has_new_weights:
        (snapshot / "model.safetensors").unlink()

    restored = create_datamodule(backbone="owner/tiny")
    restored.inherited_schema = original.schema
    assert restored.schema["reading"] == original.schema["reading"]
    (chunk,) = read_inputs("photos", original.schema)
    torch.testing.assert_close(chunk.inputs, original.examples.inputs)


def test_timm_model_without_hub_weights_is_not_suggested(offline):
    name = next(name for name in timm.list_pretrained() if not timm.models.get_pretrained_cfg(name).hf_hub_id)
    with pytest.raises(ConfigError, match="hub") as error:
        _ = create_datamodule(backbone=name).examples
    assert repr(name) not in str(error.value)


@pytest.fixture
def tf32_backends():
    """The CUDA matmul and convolution backends, with TF32 enabled."""
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    previous_precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "tf32"
    yield backends
    for backend, precision in zip(backends, previous_precisions):
        backend.fp32_precision = precision


def test_tf32_is_disabled_and_restored(tf32_backends):
    with disable_tf32(torch.device("cuda")):
        assert [backend.fp32_precision for backend in tf32_backends] == ["ieee", "ieee"]
    assert [backend.fp32_precision for backend in tf32_backends] == ["tf32", "tf32"]


@pytest.mark.cuda
def test_gpu_features_are_independent_of_tf32(tf32_backends):
    backbone = Backbone(Path("tiny"), (3, 16, 16)).cuda()
    images = torch.rand(64, 3, 16, 16, generator=torch.Generator().manual_seed(0))

    features = []
    for precision in ("ieee", "tf32"):
        for backend in tf32_backends:
            backend.fp32_precision = precision
        features.append(backbone.compute_features(images))
    assert torch.equal(*features)
