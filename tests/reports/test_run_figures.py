from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import LightningModule
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mlplab
from mlplab import DigitsDataModule, Examples, MLPModule, TensorDataModule, ToyDataModule
from mlplab.plot_style import truncate_label
from mlplab.reports.run_figures import generate_figures, save_run_figures
from mlplab.reports.run_plots import plot_confusion


def get_figure_names(directory):
    return {path.stem for path in Path(directory, "figures").iterdir()}


def get_texts(figure):
    return [text.get_text() for text in figure.findobj(matplotlib.text.Text)]


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        (["augment=affine"], {"network", "weights", "augmented", "confusion", "mistakes"}),
        (["experiment=perceptron", "data=xor"], {"network", "decision_boundary", "confusion", "mistakes"}),
        (["data=moons", "data.task=regression"], {"network", "predicted_vs_actual"}),
        (["data.task=reconstruction"], {"network", "weights", "reconstructions"}),
    ],
)
def test_run_writes_applicable_figures_to_files_and_tensorboard(overrides, names):
    run = mlplab.train(*overrides, "trainer.max_epochs=1")
    assert get_figure_names(run.dir) == names
    events = EventAccumulator(str(run.dir)).Reload()
    for name in names:
        path, (event,) = run.dir / "figures" / f"{name}.png", events.Images(f"figures/{name}")
        with Image.open(path) as image:
            assert (event.encoded_image_string, event.width, event.height) == (path.read_bytes(), *image.size)
            assert np.asarray(image.convert("L")).std() > 5


def test_network_diagram_shows_widths_and_activations():
    data = DigitsDataModule()
    module = MLPModule(data.schema, [2048, 3], ["gelu", "tanh"], dropout=0.1).eval()
    name, figure = next(generate_figures(module, data))
    assert name == "network"
    assert {"64", "2,048", "3", "10", "GELU\nDropout 0.1", "Tanh\nDropout 0.1", "softmax"} <= set(get_texts(figure))


def test_decision_boundary_matches_the_model():
    data = ToyDataModule("xor", standardize=False)
    module = MLPModule(data.schema, hidden=[]).eval().requires_grad_(False)
    module.net[0].weight[:], module.net[0].bias[:] = torch.tensor([1.0, 0.0]), -0.3
    line = dict(generate_figures(module, data))["decision_boundary"].axes[0].collections[0].get_paths()[0].vertices
    assert np.allclose(line[:, 0], 0.3, atol=1e-3)


def test_confusion_matrix_rows_are_actual_classes():
    figure = plot_confusion(torch.tensor([1, 1, 1]), torch.tensor([0, 0, 1]), ["a", "b"])
    assert {text.get_position(): text.get_text() for text in figure.axes[0].texts} == {(1, 0): "2", (1, 1): "1"}


@pytest.mark.parametrize(("name", "labels"), [("predicted_vs_actual", False), ("confusion", True)])
def test_each_target_has_a_panel(name, labels):
    class ThreeTargets(TensorDataModule):
        def load(self):
            inputs = torch.randn(100, 3)
            targets = (inputs > 0).float() if labels else inputs
            return Examples(inputs, targets.where(inputs > -1, torch.nan), target_names=["ant", "bee", "cow"])

    data = ThreeTargets()
    figure = dict(generate_figures(MLPModule(data.schema, [4]).eval(), data))[name]
    assert [(axes.get_title() or axes.get_xlabel())[-3:] for axes in figure.axes] == ["ant", "bee", "cow"]


def test_many_classes_with_special_characters_render_and_preserve_global_state():
    class ManyClasses(TensorDataModule):
        def load(self):
            names = [f"$\\oops{{$ 猫\n{'long ' * 30}{index}" for index in range(1000)]
            return Examples(torch.randn(4000, 2, 3, 5), torch.arange(4000) % 1000, names)

    data = ManyClasses(augment=torch.nn.Dropout())
    module = MLPModule(data.schema, hidden=[]).eval()
    before = torch.get_rng_state().tolist(), matplotlib.rcParams["text.parse_math"], matplotlib.rcParams["font.size"]
    save_run_figures(Path(), module, data)
    assert get_figure_names(".") == {"network", "weights", "augmented", "confusion", "mistakes"}
    after = torch.get_rng_state().tolist(), matplotlib.rcParams["text.parse_math"], matplotlib.rcParams["font.size"]
    assert before == after


def test_module_without_forward_has_no_figures():
    assert list(generate_figures(LightningModule(), ToyDataModule())) == []


@settings(derandomize=True, max_examples=50)
@given(st.text(), st.integers(4, 30))
def test_truncated_label_is_printable_and_within_the_limit(name, max_length):
    assert len(truncate_label(name, max_length)) <= max_length
    assert truncate_label(name, max_length).isprintable()
