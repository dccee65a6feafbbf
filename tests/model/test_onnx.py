"""An exported graph reproduces the model in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import schuss

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 3))
VALUES = X @ [1, -0.5, 0.25] + rng.normal(size=200)
CLASS_INDICES = np.digitize(VALUES, [-0.7, 0.7])
INPUT_DTYPES = {"tensor(double)": np.float64, "tensor(float)": np.float32}


def run_graph(graph, columns):
    """Run a graph on the columns that are its inputs, and return its outputs by name."""
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    feed = {
        tensor.name: np.asarray(columns[tensor.name], INPUT_DTYPES[tensor.type])
        if tensor.type in INPUT_DTYPES
        else np.array([str(cell) for cell in columns[tensor.name]], object)
        for tensor in session.get_inputs()
    }
    return dict(zip([tensor.name for tensor in session.get_outputs()], session.run(None, feed), strict=True))


def assert_reproduces(model, outputs, data, rtol=1e-9, **options):
    if model.classes is None:
        np.testing.assert_allclose(outputs["prediction"], model.predict(data, **options), rtol=rtol)
        return
    assert outputs["prediction"].tolist() == model.predict(data).tolist()
    if model.fit.loss_name != "hinge":
        np.testing.assert_allclose(outputs["probabilities"], model.predict_proba(data), rtol=rtol, atol=1e-290)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        ("mse", VALUES),
        ("poisson", CLASS_INDICES),
        ("log_loss", VALUES > 0),
        ("log_loss", CLASS_INDICES / 2),
        ("log_loss", np.array(["low", "mid", "high"])[CLASS_INDICES]),
        ("modified_huber", CLASS_INDICES),
        ("modified_huber", np.where(VALUES > 0, 1.0, -1.0)),
        ("hinge", CLASS_INDICES),
    ],
)
def test_array_model_is_reproduced_at_extreme_scores(loss, target):
    model = schuss.train(X, target, loss=loss, optimizer="sgd", epochs=5)
    rows = np.r_[X, 100 * X]
    assert_reproduces(model, run_graph(model.to_onnx(), {"X": rows}), rows)


@pytest.mark.parametrize("function", ["log", "log1p"])
def test_target_transform_is_inverted(function):
    model = schuss.train(X, np.exp(VALUES), target_transform=function)
    assert_reproduces(model, run_graph(model.to_onnx(), {"X": X}), X)


def test_offset_and_exposure_are_inputs():
    row_options = {"offset": X[:, 0] / 2, "exposure": np.exp(X[:, 1])}
    model = schuss.train(X, CLASS_INDICES, loss="poisson", **row_options)
    assert_reproduces(model, run_graph(model.to_onnx(), {"X": X, **row_options}), X, **row_options)


@pytest.mark.parametrize("float32", [False, True])
@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("price", {"categorical": ["quality"], "missing": [1927]}),
        ("garage", {}),
        ("district", {}),
        ("quality", {"loss": "poisson", "exposure": "area"}),
    ],
)
def test_table_model_is_reproduced_with_missing_values_unseen_levels_and_variants(houses, target, options, float32):
    model = schuss.train(houses, target, **options)
    rows = pd.read_csv(houses, nrows=40)
    rows.loc[:5, "district"] = ["Moon", None, "", " harbour", "OLD TOWN", "?"]
    rows.loc[:4, "garage"] = ["TRUE", "No", None, "1", "n/a"]
    rows.loc[6, ["built", "quality"]] = np.nan
    assert_reproduces(model, run_graph(model.to_onnx(float32=float32), rows), rows, rtol=1e-5 if float32 else 1e-9)


def test_exported_graph_counts_unseen_values(command, houses):
    command("train", houses, "--target", "price", "-o", "m.schuss")
    assert command("export", "m.schuss", "-o", "m.onnx").returncode == 0
    rows = pd.read_csv(houses, nrows=3).assign(district=["Harbour", "Moon", "Moon"], garage=["no", "no", "maybe"])
    assert run_graph(onnx.load("m.onnx"), rows)["unseen"].tolist() == [0, 1, 2]


def test_output_is_renamed_if_input_has_its_name():
    model = schuss.train({"prediction": X[:, 0], "y": VALUES}, "y")
    assert list(run_graph(model.to_onnx(), {"prediction": X[:, 0]})) == ["prediction_"]


def test_error_names_date_and_text_columns(houses, tmp_path):
    table = pd.read_csv(houses).assign(sold=pd.date_range("2020-01-01", periods=500))
    model = schuss.train(table, "price", text=["district"])
    with pytest.raises(schuss.OptionError, match=r"'district' \(free text\), 'sold' \(dates\)"):
        model.to_onnx(tmp_path / "m.onnx")
    assert list(tmp_path.iterdir()) == []


def test_adult_is_reproduced_from_its_raw_columns(shared_data):
    model = schuss.train(shared_data / "adult" / "adult.data.gz", "15")
    test_path = shared_data / "adult" / "adult.test.gz"
    outputs = run_graph(model.to_onnx(), pd.read_csv(test_path, names=[str(n) for n in range(1, 16)], skiprows=1))
    assert_reproduces(model, outputs, test_path)
    assert not outputs["unseen"].any()
