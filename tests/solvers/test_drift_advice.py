"""The documented advice for drifting data: retrain on a recent window, or use the default `update`."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

import schuss

DAY_COUNT = 50
ROWS_PER_DAY = 200
WINDOW_DAYS = 31


def generate_days(drift):
    """Return each day's rows and labels, with a daily shock to the base rate or with rotating coefficients."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(DAY_COUNT, ROWS_PER_DAY, 2))
    angles = np.linspace(0, np.pi / 2 if drift == "rotation" else 0, DAY_COUNT)[:, None]
    shocks = rng.normal(size=(DAY_COUNT, 1)) * (drift == "daily shock")
    scores = 2 * (np.cos(angles) * X[..., 0] + np.sin(angles) * X[..., 1]) + shocks
    return X, rng.random(scores.shape) < expit(scores)


@pytest.mark.parametrize("drift", ["daily shock", "rotation", "none"])
def test_advice_for_drift_beats_null_model_on_the_next_day(drift):
    X, y = generate_days(drift)

    def train_on_window(day):
        window = slice(day - WINDOW_DAYS, day)
        return schuss.train(X[window].reshape(-1, 2), y[window].ravel())

    frozen = train_on_window(WINDOW_DAYS)
    updated = train_on_window(WINDOW_DAYS)
    losses = []
    for day in range(WINDOW_DAYS, DAY_COUNT):
        probabilities = [model.predict_proba(X[day])[:, 1] for model in (train_on_window(day), updated, frozen)]
        probabilities.append(np.full(ROWS_PER_DAY, y[:day].mean()))
        losses.append([log_loss(y[day], probability) for probability in probabilities])
        updated = updated.update(X[day], y[day])
    window_loss, update_loss, frozen_loss, null_loss = np.mean(losses, axis=0)
    assert max(window_loss, update_loss) < 0.9 * null_loss
    assert max(window_loss, update_loss) < (0.99 if drift == "rotation" else 1.01) * frozen_loss
