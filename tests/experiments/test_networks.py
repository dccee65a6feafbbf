"""`compare`, `trace` and `gradient_variance` on a multilayer perceptron, against backpropagation in NumPy."""

import itertools
import runpy

import numpy as np
import pandas as pd
import pytest

import schuss

RNG = np.random.default_rng(0)
X = RNG.normal(size=(8, 2))
Y = X[:, 0] * X[:, 1]
LAYERS = [(RNG.normal(size=(2, 3)), RNG.normal(size=3)), (RNG.normal(size=(3, 1)), RNG.normal(size=1))]
EXACT = {"model": "mlp", "initial": LAYERS, "activation": "tanh", "dtype": "float64", "standardize": False}


def flatten_layers(layers):
    return np.concatenate([np.column_stack([weights.T, biases]).ravel() for weights, biases in layers])


def backpropagate(layers, rows):
    """Return the predictions for ``rows``, and the gradient of their mean squared error as layers."""
    (w1, b1), (w2, b2) = layers
    hidden = np.tanh(X[rows] @ w1 + b1)
    predictions = hidden @ w2 + b2
    output_delta = 2 * (predictions - Y[rows, None]) / len(predictions)
    hidden_delta = output_delta @ w2.T * (1 - hidden**2)
    gradient = [(X[rows].T @ hidden_delta, hidden_delta.sum(0)), (hidden.T @ output_delta, output_delta.sum(0))]
    return predictions[:, 0], gradient


def take_step(layers, rows, rate):
    gradient = backpropagate(layers, rows)[1]
    return [(w - rate * dw, b - rate * db) for (w, b), (dw, db) in zip(layers, gradient, strict=True)]


def compute_loss(layers):
    return np.mean((backpropagate(layers, slice(None))[0] - Y) ** 2)


@pytest.fixture(scope="module")
def rings():
    rng = np.random.default_rng(1)
    points = rng.normal(size=(600, 2))
    ring = np.array(["inner", "middle", "outer"])[np.digitize(np.hypot(*points.T), [0.9, 1.5])]
    return pd.DataFrame({"x": points[:, 0], "y": points[:, 1], "color": rng.choice(["red", "blue"], 600), "ring": ring})


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_trace_matches_backpropagation(batch_size):
    table = schuss.trace(X, Y, learning_rate=0.1, batch_size=batch_size, epochs=2, **EXACT).table
    names = [name for name in table if name[:2] in ("w1", "b1", "w2", "b2")]
    assert names[:4] + names[-2:] == ["w1[1][x0]", "w1[1][x1]", "b1[1]", "w1[2][x0]", "w2[3]", "b2"]
    batches = 2 * np.split(np.arange(8), range(batch_size, 8, batch_size))
    assert len(table["step"]) == len(batches)
    layers = LAYERS
    for step, rows in enumerate(batches):
        predictions, gradient = backpropagate(layers, rows)
        layers = take_step(layers, rows, 0.1)
        np.testing.assert_allclose(table["error"][step], Y[rows] - predictions, atol=1e-9)
        np.testing.assert_allclose([table[f"gradient_{name}"][step] for name in names], flatten_layers(gradient), 1e-7)
        np.testing.assert_allclose([table[name][step] for name in names], flatten_layers(layers), 1e-7)
        assert table["loss"][step] == pytest.approx(compute_loss(layers))


def test_trace_ends_at_trained_model(rings):
    options = {"model": "mlp", "optimizer": "adam", "learning_rate": 0.05, "batch_size": 50, "shuffle": True}
    table = schuss.trace(rings, "ring", **options).table
    model = schuss.train(rings, "ring", hidden_sizes=2, dtype="float64", standardize=False, epochs=1, **options)
    names = [name for name in table if name[:2] in ("w1", "b1", "w2", "b2")]
    assert {"w1[2][color=red]", "w2[outer][1]", "b2[inner]"} <= set(names)
    np.testing.assert_allclose([table[name][-1] for name in names], flatten_layers(model.layers), 1e-9)


def test_variance_matches_enumeration_of_batches():
    table = schuss.gradient_variance(X, Y, [1, 3, "all"], samples=300, **EXACT).table
    full_gradient = flatten_layers(backpropagate(LAYERS, slice(None))[1])
    expected = []
    for size in (1, 3, 8):
        gradients = [
            flatten_layers(backpropagate(LAYERS, list(rows))[1]) for rows in itertools.combinations(range(8), size)
        ]
        expected.append(np.square(gradients - full_gradient).sum(axis=1).mean())
    np.testing.assert_allclose(table["expected"], expected, atol=1e-9)
    assert (abs(table["variance"] - expected) <= 4 * table["standard_error"] + 1e-9).all()


def test_compare_histories_match_backpropagation():
    result = schuss.compare(X, Y, batch_size=[2, "all"], learning_rate=0.1, epochs=3, shuffle=False, **EXACT)
    for run, batch_count in zip(result.runs, (4, 1), strict=True):
        layers = LAYERS
        for epoch in range(4):
            gradient = flatten_layers(backpropagate(layers, slice(None))[1])
            assert run.history["loss"][epoch] == pytest.approx(compute_loss(layers))
            assert run.history["gradient_norm"][epoch] == pytest.approx(np.linalg.norm(gradient))
            for rows in np.split(np.arange(8), batch_count):
                layers = take_step(layers, rows, 0.1)


@pytest.mark.parametrize("options", [{"optimizer": "adam", "epochs": 4}, {"optimizer": "auto", "batch_size": 16}])
def test_compare_reports_what_train_returns(rings, options):
    train_rows, test_rows = rings[:400], rings[400:]
    options = options | {"model": "mlp", "hidden_sizes": [8, 8], "learning_rate": 0.03, "validation": test_rows}
    table = schuss.compare(train_rows, "ring", seed=[1, 2], **options).table
    metrics = schuss.train(train_rows, "ring", seed=2, **options).evaluate(test_rows)
    assert table["validation_accuracy"][1] == pytest.approx(metrics["accuracy"])
    assert table["validation_loss"][1] == pytest.approx(metrics["log_loss"], 1e-5)
    assert table["loss"][0] != table["loss"][1]


def test_network_options_add_no_linear_runs(rings):
    options = {"optimizer": "adam", "learning_rate": 0.03, "epochs": 10, "validation": 0.3, "weight_decay": 0.01}
    result = schuss.compare(rings, "ring", model=["linear", "mlp"], hidden_sizes=[[16], [8, 8]], **options)
    labels = ["adam, model linear", "adam, model mlp, hidden 16", "adam, model mlp, hidden 8-8"]
    assert [run.label for run in result.runs] == labels
    linear_accuracy, *network_accuracies = result.table["validation_accuracy"]
    assert min(network_accuracies) > linear_accuracy + 0.3
    assert len(result.plot("validation_accuracy").legends[0].get_texts()) == 3


def test_diverging_network_keeps_its_row():
    result = schuss.compare(X, Y, model="mlp", hidden_sizes=4, learning_rate=[0.01, 1e3], batch_size=2, epochs=5)
    assert [run.diverged for run in result.runs] == [False, True]
    assert "The network is 2-4-1." in str(result)


def test_command_separates_networks_by_slashes(command, houses):
    arguments = ["--target", "price", "--model", "mlp", "--hidden-sizes", "4/6,3", "--epochs", "2"]
    result = command("compare", houses, *arguments)
    assert result.returncode == 0, result.stderr
    assert [line.split()[3] for line in result.stdout.splitlines()[2:5]] == ["hidden_sizes", "4", "6-3"]


@pytest.mark.parametrize("experiment", [schuss.compare, schuss.trace, schuss.gradient_variance])
@pytest.mark.parametrize(
    ("options", "message"),
    [({"model": "additive"}, "does not support .model='additive'"), ({"hidden_sizes": 3}, "needs .model='mlp'")],
)
def test_options_of_other_families_raise(experiment, options, message):
    with pytest.raises(schuss.OptionError, match=message):
        experiment(X, Y, **options)


def test_tutorial_script_runs_on_generated_images(houses, tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(houses.parent)
    script = runpy.run_path(houses.with_name("mnist_network.py"))
    script["SEEDS"][1:] = []
    digits = np.arange(16) % 4
    images = 5 * np.eye(4, dtype=np.float32)[digits], digits
    for name in ("optimizers", "batch_sizes"):
        script["EXPERIMENTS"][name](images, images, tmp_path / f"{name}.png")
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    script["EXPERIMENTS"]["noise"](images, images)
    assert capsys.readouterr().out.count("100.00% to 100.00%") == 4
