"""Executes each notebook and checks the results that its text states."""

import json
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def execute_notebook(number, **expressions):
    """Run a notebook in a temporary project. Return its image count, its printed text and each expression's value."""
    notebook = nbformat.read(NOTEBOOKS[number - 1], as_version=4)
    arguments = ", ".join(f"{name}={expression}" for name, expression in expressions.items())
    notebook.cells.append(nbformat.v4.new_code_cell(f"import json; print(json.dumps(dict({arguments})))"))

    Path("pyproject.toml").touch()
    Path("notebooks").mkdir()
    # NotebookClient skips the cell tagged skip-execution, which would leave a TensorBoard server running.
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": "notebooks"}}).execute()

    *outputs, values = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    stderr = [output.text for output in outputs if output.get("name") == "stderr"]
    assert not [text for text in stderr if not text.startswith("\r")]  # progress bars appear on a slow machine
    assert not list(Path("notebooks").iterdir())

    image_count = sum("image/png" in output.get("data", {}) for output in outputs)
    return image_count, "".join(output.get("text", "") for output in outputs), json.loads(values.text)


@pytest.fixture(autouse=True)
def isolated_kernel(tmp_path_factory, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("kernel")))

    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # avoids thread contention with parallel tests


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_valid_and_has_no_outputs(path):
    notebook = nbformat.read(path, as_version=4)

    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_xor_needs_a_hidden_layer_and_manual_gradients_match_autograd():
    image_count, _, values = execute_notebook(
        1,
        solved_gates="[name for name, targets in gates.items()"
        " if (train_perceptron(targets)(corners) > 0).tolist() == targets]",
        xor_predictions="(compute_logits(corners) > 0).tolist()",
        tanh_accuracy="run.metrics['test/acc']",
        linear_accuracy="linear_run.metrics['test/acc']",
        output_shapes="[row[2] for row in layer_shapes]",
        gradient_error="float((d_w1 - mlp[0].weight.grad).norm() / d_w1.norm())",
    )

    assert values["solved_gates"] == ["AND", "OR"]
    assert values["xor_predictions"] == [0, 1, 1, 0]
    assert values["tanh_accuracy"] == 1
    assert values["linear_accuracy"] <= 0.75
    assert values["output_shapes"] == [[5, 8], [5, 8], [5, 6], [5, 6], [5, 3]]
    assert values["gradient_error"] < 1e-5
    assert image_count == 4


def test_digits_model_predicts_test_images():
    image_count, _, values = execute_notebook(
        2, accuracy="run.metrics['test/acc']", predictions="predictions.to_dict('records')"
    )
    rows = values["predictions"]

    assert values["accuracy"] > 0.95
    assert len(rows) == 5
    assert sum(row["prediction"] == str(row["target"]) and 0.5 < row["confidence"] <= 1 for row in rows) >= 4
    assert image_count == 5


def test_class_defined_in_a_cell_is_swept_against_the_baseline():
    image_count, printed, values = execute_notebook(
        3,
        engine="run.result['engine']",
        seed_counts="accuracies.count().tolist()",
        min_accuracy="table['val/acc'].min()",
        models="table['model'].unique().tolist()",
        recorded_accuracy="best_trial['test/acc']",
        reloaded_accuracy="model.evaluate()['test/acc']",
        directory="sweep_directory",
    )

    assert values["engine"] == "packed"
    assert "not packed" not in printed
    assert values["models"] == ["MLPModule", "Residual"]
    assert values["seed_counts"] == [5] * 4
    assert values["min_accuracy"] > 0.9
    assert values["reloaded_accuracy"] == pytest.approx(values["recorded_accuracy"])
    assert len({events.parent for events in Path(values["directory"]).glob("*/events.out.tfevents.*")}) == 20
    assert "ranked by val/acc" in printed
    assert image_count == 1


def test_models_learn_images_a_table_and_recordings():
    image_count, _, values = execute_notebook(
        4,
        image_accuracy="image_run.metrics['test/acc']",
        table_auroc="table_run.metrics['test/auroc']",
        least_important_column="importance.index[-1]",
        coverage="float(coverage)",
        word_accuracy="word_run.metrics['test/acc']",
        speakers_by_split="[sorted({sorted(recordings.iterdir())[row].name.split('_')[1] for row in rows})"
        " for rows in examples.rows.values()]",
    )

    assert values["image_accuracy"] > 0.8
    assert values["table_auroc"] > 0.8
    assert values["word_accuracy"] > 0.8
    assert sum(map(len, values["speakers_by_split"])) == 12  # no speaker is in two splits
    assert values["least_important_column"] == "signup_date"
    assert values["coverage"] == pytest.approx(0.9, abs=0.05)
    assert image_count == 5


def test_extended_sweep_finds_the_best_learning_rate_of_each_optimizer():
    image_count, printed, values = execute_notebook(
        5,
        learning_rates="test_errors['optimizer.lr'].tolist()",
        error_difference="float(test_errors['mean'].max() - test_errors['mean'].min())",
        files="sorted(path.name for path in sweep_directory.glob('optimizers.*'))",
        member_count="len(model.members)",
    )

    assert "from 18 to 36 trials" in printed
    assert all(0.01 <= learning_rate <= 0.1 for learning_rate in values["learning_rates"])
    assert values["error_difference"] < 0.02
    assert values["files"] == ["optimizers.pdf", "optimizers.tex"]
    assert values["member_count"] > 1
    assert image_count == 2
