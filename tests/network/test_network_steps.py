"""A network's gradients and updates, against finite differences and against a NumPy reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_network import compute_activations, draw_layers, flatten_layers, train_layers, unflatten_layers
from scipy import sparse, special

import schuss
from schuss.network import operator

EXACT = {"model": "mlp", "dtype": "float64", "standardize": False, "shuffle": False, "validation": None}

rng = np.random.default_rng(0)
X = rng.normal(size=(390, 7))
CLASSES = (X[:, :3] * X[:, 3:6]).argmax(axis=1)
VALUES = np.abs(X[:, 0] * X[:, 1]) + 0.1


@pytest.fixture
def small_tasks(monkeypatch):
    """Divide even a small network among the threads."""
    monkeypatch.setattr(operator, "MIN_TASK_WORK", 1)
    monkeypatch.setattr(operator, "MIN_THREADED_WORK", 1)


def compute_unit_step(layers, X, y, **options):
    """Return the gradient, as the change of the parameters in one step of GD at a rate of 1/1024."""
    options = {"optimizer": "gd", "learning_rate": 2**-10, "epochs": 1, "initial": layers} | options
    return (flatten_layers(layers) - flatten_layers(schuss.train(X, y, **EXACT | options).layers)) * 2**10


def compute_finite_differences(compute_loss, layers):
    params = flatten_layers(layers)
    losses = [
        [compute_loss(unflatten_layers(params + sign * step, layers)) for sign in (1, -1)]
        for step in np.eye(len(params)) * 1e-6
    ]
    return np.subtract(*np.transpose(losses)) / 2e-6


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(
    ("loss", "y", "compute_losses"),
    [
        ("mse", VALUES, lambda scores, y: (scores[:, 0] - y) ** 2),
        ("poisson", VALUES, lambda scores, y: np.exp(scores[:, 0]) - y * scores[:, 0]),
        ("log_loss", CLASSES == 0, lambda scores, y: np.logaddexp(0, scores[:, 0]) - y * scores[:, 0]),
        ("log_loss", CLASSES, lambda scores, y: -special.log_softmax(scores, axis=1)[np.arange(len(y)), y]),
    ],
)
def test_gradient_matches_finite_differences(loss, y, compute_losses, activation):
    layers = draw_layers((7, 5, 18, 4, 3 if y is CLASSES else 1))
    weight = np.linspace(0.5, 2, 40)

    def compute_loss(layers):
        return np.average(compute_losses(compute_activations(layers, X[:40], activation)[-1], y[:40]), weights=weight)

    gradient = compute_unit_step(layers, X[:40], y[:40], loss=loss, activation=activation, weight=weight)
    assert_allclose(gradient, compute_finite_differences(compute_loss, layers), atol=1e-8)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_gradient_with_dropout_matches_finite_differences(activation):
    """The masks depend only on the seed and the step, so the first epoch's loss is a function of the parameters."""
    layers = draw_layers((7, 6, 5, 1))
    options = {"loss": "mse", "dropout": 0.4, "activation": activation}
    direction = np.random.default_rng(1).normal(size=len(flatten_layers(layers)))
    losses = []
    for sign in (1, -1):
        initial = unflatten_layers(flatten_layers(layers) + sign * 1e-6 * direction, layers)
        model = schuss.train(X, VALUES, **EXACT, **options, optimizer="gd", epochs=1, initial=initial)
        losses.append(model.history["loss"][0])
    derivative = compute_unit_step(layers, X, VALUES, **options) @ direction
    assert derivative == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-6)
    assert derivative != pytest.approx(compute_unit_step(layers, X, VALUES, **options | {"dropout": 0}) @ direction)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("sgd", {}),
        ("sgd", {"alpha": 0.01, "max_gradient_norm": 0.3, "warmup_steps": 20}),
        ("momentum", {"activation": "tanh"}),
        ("adam", {}),
        ("adamw", {"weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("column_count", [7, 112], ids=["rows divided", "inputs divided"])
def test_100_steps_match_reference(optimizer, options, threads, column_count):
    wide = np.hstack([X, np.random.default_rng(1).normal(size=(len(X), column_count - 7))])
    layers = draw_layers((column_count, 20, 33, 3))
    steps = {"batch_size": 40, "epochs": 10, **options}
    settings = EXACT | {"loss": "log_loss", "optimizer": optimizer, "learning_rate": 0.01, "threads": threads}
    model = schuss.train(wide, CLASSES, initial=layers, **settings, **steps)
    assert model.history["step"][-1] == 100
    expected = train_layers(layers, wide, CLASSES, optimizer, rate=0.01, **steps)
    assert_allclose(flatten_layers(model.layers), expected, rtol=0, atol=1e-9)
    scores = compute_activations(unflatten_layers(expected, layers), wide, options.get("activation", "relu"))[-1]
    assert_allclose(model.decision_function(wide), scores, atol=1e-8)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("options", [{}, {"max_gradient_norm": 0.3}])
def test_embeddings_match_dense_reference(options):
    matrix = sparse.random_array((len(X), 60), density=0.03, rng=0, format="csr")
    layers = draw_layers((60, 20, 3))
    steps = {"batch_size": 40, "epochs": 3, **options}
    settings = EXACT | {"loss": "log_loss", "optimizer": "sgd", "learning_rate": 0.1, "threads": 2}
    model = schuss.train(matrix, CLASSES, initial=layers, **settings, **steps)
    assert model.to_dict()["network"]["embeddings"] == 60
    expected = train_layers(layers, matrix.toarray(), CLASSES, "sgd", rate=0.1, **steps)
    assert_allclose(flatten_layers(model.layers), expected, rtol=0, atol=1e-12)


def test_float32_steps_are_close_to_reference():
    layers = draw_layers((7, 20, 3))
    settings = EXACT | {"loss": "log_loss", "optimizer": "adamw", "learning_rate": 0.01, "dtype": "float32"}
    steps = {"batch_size": 40, "epochs": 2, "weight_decay": 0.1}
    model = schuss.train(X, CLASSES, initial=layers, **settings, **steps)
    expected = train_layers(layers, X, CLASSES, "adamw", rate=0.01, **steps)
    assert_allclose(flatten_layers(model.layers), expected, atol=1e-5)


def test_full_batch_gradient_accumulates_over_many_rows():
    many = np.tile(X, (25, 1))
    layers = draw_layers((7, 8, 3))
    gradient = compute_unit_step(layers, many, np.tile(CLASSES, 25), loss="log_loss")
    assert_allclose(gradient, compute_unit_step(layers, X, CLASSES, loss="log_loss"), atol=1e-11)


@pytest.mark.parametrize(
    "options",
    [{"optimizer": name} for name in ("nesterov", "adagrad", "rmsprop", "svrg")] + [{"learning_rate": "backtracking"}],
    ids=str,
)
def test_other_optimizers_lower_loss_at_default_rate(options):
    model = schuss.train(X, VALUES, **EXACT | options, hidden_sizes=16, epochs=30, monitor="full")
    assert model.history["loss"][-1] < 0.9 * model.history["loss"][0]


@pytest.mark.usefixtures("small_tasks")
def test_seed_and_thread_count_determine_bits():
    first, second, other = (
        flatten_layers(schuss.train(X, VALUES, model="mlp", epochs=3, threads=3, seed=seed).layers)
        for seed in (1, 1, 2)
    )
    assert_array_equal(first, second)
    assert not np.array_equal(first, other)
