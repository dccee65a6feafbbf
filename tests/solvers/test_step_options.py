"""AdamW, step decay, warm-up and gradient clipping, against the same steps in plain NumPy."""

import numpy as np
import pytest
import textbook
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from textbook import generate_data, stack_parameters

import schuss
from benchmarks.reference.standardization import build_standardized_objective

STEP_OPTIONS = {"batch_size": 7, "epochs": 3, "shuffle": False}


def run_reference(compute_gradient, params, batches, rates, max_norm=np.inf, weight_decay=None, alpha=0.0):
    """Return the parameters after SGD, or AdamW if there is a ``weight_decay``, and the number of clipped steps."""
    mean = mean_square = 0.0
    clipped_count = 0
    for step, (batch, rate) in enumerate(zip(batches, rates, strict=True), 1):
        gradient = compute_gradient(params, batch)
        norm = np.linalg.norm(gradient)
        clipped_count += norm > max_norm
        direction = gradient * min(1, max_norm / norm) + alpha * params
        if weight_decay is not None:
            mean = 0.9 * mean + 0.1 * direction
            mean_square = 0.999 * mean_square + 0.001 * direction**2
            direction = mean / (1 - 0.9**step) / (np.sqrt(mean_square / (1 - 0.999**step)) + 1e-8)
            direction = direction + weight_decay * params
        params = params - rate * direction
    return params, clipped_count


def list_batches(row_count, batch_size, epoch_count):
    return np.split(np.arange(row_count), range(batch_size, row_count, batch_size)) * epoch_count


@pytest.mark.parametrize("batch_size", [1, 7, 90])
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("weight_decay", [None, 0.5])
def test_clipped_steps_match_reference(weight_decay, class_count, batch_size):
    X, y = generate_data("log_loss", class_count=class_count)
    objective, center, scale, _, _ = build_standardized_objective(X, y, {"loss": "log_loss", "alpha": 0})
    is_weight = np.arange(6) < 5
    batches = list_batches(90, batch_size, 3)
    params, clipped_count = run_reference(
        textbook.make_gradient_function(objective),
        np.zeros((objective.output_count, 6)),
        batches,
        [0.05] * len(batches),
        max_norm=0.2,
        weight_decay=weight_decay and weight_decay * is_weight,
        alpha=0.1 * is_weight,
    )
    assert clipped_count > 0
    optimizer = schuss.AdamW(weight_decay=weight_decay) if weight_decay else "sgd"
    options = STEP_OPTIONS | {"batch_size": batch_size, "learning_rate": 0.05, "max_gradient_norm": 0.2}
    model = schuss.train(X, y, loss="log_loss", alpha=0.1, optimizer=optimizer, **options)
    coef = params[:, :-1] / scale
    assert_allclose(stack_parameters(model), np.c_[coef, params[:, -1] - coef @ center], rtol=1e-9)


def test_clipping_gives_same_model_on_sparse_rows():
    X, y = generate_data(density=0.3)
    options = STEP_OPTIONS | {"optimizer": "sgd", "learning_rate": 0.05, "alpha": 0, "max_gradient_norm": 0.5}
    expected = stack_parameters(schuss.train(X, y, **options))
    assert_allclose(stack_parameters(schuss.train(sparse.csr_array(X), y, **options)), expected, rtol=1e-9)


def test_clipping_above_every_norm_changes_no_bit():
    X, y = generate_data()
    models = [schuss.train(X, y, optimizer="adam", max_gradient_norm=limit, **STEP_OPTIONS) for limit in (None, 1e9)]
    assert_array_equal(*map(stack_parameters, models))


def test_minimize_matches_reference_and_decays_every_parameter():
    X, y = generate_data()

    def compute_gradient(w, X, y):
        return 2 * X.T @ (X @ w - y) / len(y)

    rates = [0.1 * 0.5 ** (step // 10) * min(1, (step + 1) / 5) for step in range(39)]
    expected, clipped_count = run_reference(
        lambda w, rows: compute_gradient(w, X[rows], y[rows]), np.ones(5), list_batches(90, 7, 3), rates, 5.0, 0.01
    )
    assert 0 < clipped_count < 39
    options = {"learning_rate": schuss.StepDecay(0.1, 0.5, 10), "warmup_steps": 5, "max_gradient_norm": 5}
    result = schuss.minimize(compute_gradient, np.ones(5), (X, y), optimizer="adamw", **options, **STEP_OPTIONS)
    assert_allclose(result.params, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("learning_rate", "formula"),
    [
        (0.05, lambda step: 0.05),
        (schuss.StepDecay(0.05), lambda step: 0.05 * 0.1 ** (step // 13)),
        (lambda step: 0.05 / (1 + step % 3), lambda step: 0.05 / (1 + step % 3)),
    ],
)
def test_warmup_scales_any_schedule(learning_rate, formula):
    X, y = generate_data()
    iterates = textbook.train_linear_model(
        X, y, "sgd", lambda step: formula(step) * min(1, (step + 1) / 20), 7, 3, loss="mse"
    )
    for monitor in ("running", "full"):
        options = STEP_OPTIONS | {"learning_rate": learning_rate, "warmup_steps": 20, "monitor": monitor}
        assert_allclose(stack_parameters(schuss.train(X, y, optimizer="sgd", **options)), iterates[-1], rtol=1e-9)


def test_saved_model_continues_with_its_step_options(tmp_path):
    X, y = generate_data()
    options = {"optimizer": schuss.AdamW(weight_decay=0.3), "learning_rate": schuss.StepDecay(0.05, 0.5, 10)}
    options |= STEP_OPTIONS | {"warmup_steps": 20, "max_gradient_norm": 0.5}
    schuss.train(X, y, **options | {"epochs": 1}).save(tmp_path / "model")
    continued = schuss.load(tmp_path / "model").update(X, y, epochs=2)
    assert_allclose(stack_parameters(continued), stack_parameters(schuss.train(X, y, **options)), rtol=1e-12)


def test_command_takes_step_options(command, houses, tmp_path):
    flags = "--optimizer adamw:weight_decay=0.3 --learning-rate step:0.05,gamma=0.5,steps=10 --epochs 3"
    flags += " --warmup-steps 4 --max-gradient-norm 0.5"
    assert command("train", houses, "-t", "price", "-o", tmp_path / "model", *flags.split()).returncode == 0
    options = {"optimizer": schuss.AdamW(weight_decay=0.3), "learning_rate": schuss.StepDecay(0.05, 0.5, 10)}
    expected = schuss.train(houses, "price", epochs=3, warmup_steps=4, max_gradient_norm=0.5, **options)
    assert_array_equal(schuss.load(tmp_path / "model").coef, expected.coef)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"warmup_steps": 5}, "`warmup_steps` needs a named optimizer"),
        ({"max_gradient_norm": 1, "learning_rate": "backtracking"}, "`max_gradient_norm` needs a named optimizer"),
        ({"max_gradient_norm": 1, "optimizer": "svrg"}, "cannot be used with"),
        ({"max_gradient_norm": 0, "optimizer": "sgd"}, "must be a positive number"),
    ],
)
def test_incompatible_step_options_are_refused(options, message):
    with pytest.raises(schuss.OptionError, match=message):
        schuss.train(*generate_data(), **options)


def test_weight_decay_option_sets_adamw_in_training_updates_and_minimize():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3))
    y = X @ [1, 2, 3]
    options = {"learning_rate": 0.05, "epochs": 3}
    model = schuss.train(X, y, optimizer="adamw", weight_decay=0.3, **options)
    expected = schuss.train(X, y, optimizer=schuss.AdamW(weight_decay=0.3), **options)
    np.testing.assert_array_equal(model.coef, expected.coef)
    assert np.linalg.norm(model.update(X, y, weight_decay=5).coef) < 0.8 * np.linalg.norm(expected.update(X, y).coef)
    result = schuss.minimize(np.zeros_like, [1.0], optimizer="adamw", weight_decay=2, **options)
    assert result.params == pytest.approx([0.9**3])
    for optimizer in ("auto", "adam"):
        with pytest.raises(schuss.OptionError, match=r"weight_decay.* needs .*adamw"):
            schuss.train(X, y, optimizer=optimizer, weight_decay=0.3)
