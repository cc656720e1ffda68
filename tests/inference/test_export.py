import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mlplab
from mlplab.errors import RunError

onnxruntime = pytest.importorskip("onnxruntime")
QUICK = "trainer.max_epochs=2", "model.hidden=[16]", "figures=false"


def export_session(model):
    return onnxruntime.InferenceSession(model.export("model.onnx"))


def test_image_graph_accepts_unscaled_pixels_and_any_batch_size(capfd):
    model = mlplab.load(mlplab.train(*QUICK, "model.norm=batch", "model.dropout=0.3"))
    capfd.readouterr()
    session = export_session(model)
    assert capfd.readouterr() == ("", "")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("0123456789")
    for count in (1, 300):
        pixels = mlplab.DigitsDataModule().examples.inputs[:count].numpy()
        (probabilities,) = session.run(["probabilities"], {"input": pixels / np.float32(255)})
        assert np.allclose(probabilities, model.probabilities(pixels), atol=1e-5)


def test_export_contains_no_local_paths_and_never_overwrites_a_checkpoint():
    model = mlplab.load(mlplab.train("experiment=perceptron", "data.samples=40", "figures=false"))
    assert export_session(model).run(None, {"input": np.float32([[-1, -1], [1, 1]])})[0].tolist() == [[1, 0], [0, 1]]
    assert b".py" not in Path("model.onnx").read_bytes()
    with pytest.raises(RunError, match=r"\.onnx"):
        model.export(model.checkpoint)


def test_table_graph_maps_encoded_columns_to_target_units():
    generator, rows = np.random.default_rng(0), 900
    table = pd.DataFrame(
        {
            "area": np.where(generator.random(rows) < 0.1, np.nan, generator.normal(80, 20, rows)),
            "kind": generator.choice(["flat", "house"], rows),
            "street": generator.choice([f"street {index}" for index in range(150)], rows),
            "notes": [" ".join(generator.choice(["old", "new", "big", "dark", "quiet"], 8)) for _ in range(rows)],
            "price": generator.normal(1e9, 100, rows),
        }
    )
    table.to_csv("houses.csv", index=False)
    model = mlplab.load(mlplab.train("data=table", "data.path=houses.csv", "data.target=price", *QUICK))
    (prices,) = export_session(model).run(["prediction"], {"input": model.encode(table)})
    assert np.allclose(prices, model.predict(table).prediction, rtol=0, atol=1e-2)


def test_export_contains_no_training_values():
    import onnx

    rng = np.random.default_rng(0)
    addresses = [f"patient{index}@example.org" for index in range(20)]
    table = pd.DataFrame(
        {
            "email": rng.choice(addresses, 200),
            "salary": rng.integers(1_000_000, 9_000_000, 200),
            "claim": rng.lognormal(8, 1, 200),
        }
    )
    model = mlplab.load(mlplab.train("data=table", *QUICK, data=mlplab.TableDataModule(table, target="claim")))
    session = export_session(model)

    content = Path("model.onnx").read_bytes()
    assert not [value for value in ["salary", *addresses, *table["salary"]] if str(value).encode() in content]
    assert set(session.get_modelmeta().custom_metadata_map) == {"task", "classes", "class_weights", "targets"}

    # With the mean, the exact log limit on predictions would give the largest training target.
    (target,) = model.schema["targets"]
    log_limit = np.log(target["ceiling"] / target["mean"])
    constants = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load("model.onnx").graph.initializer]
    scalars = [constant.item() for constant in constants if constant.size == 1]
    assert target["mean"] in scalars
    assert not np.isclose(scalars, log_limit).any()

    (predictions,) = session.run(None, {"input": model.encode(table)})
    assert np.allclose(predictions, model.predict(table).prediction, rtol=1e-5)
