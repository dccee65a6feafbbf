"""`Model.update` trains in place, and is atomic."""

import pickle

import numpy as np
import pandas as pd
import pytest
from model_data import BINARY_LABELS, VALUES, X
from sklearn import metrics as sklearn_metrics

import schuss

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")


@pytest.fixture(scope="module")
def table(houses):
    return pd.read_csv(houses)


def test_update_mutates_and_returns_model():
    model = schuss.train(X, VALUES)
    before = model.evaluate(X, VALUES + 5)["rmse"]
    assert model.update(X, VALUES + 5, learning_rate=0.05) is model
    assert model.evaluate(X, VALUES + 5)["rmse"] < before / 2
    assert not model.converged


def test_new_level_gets_coefficient(table):
    model = schuss.train(table, "price")
    names = model.feature_names
    model.update(table.assign(district="Moon", price=table.price + 100_000))
    assert model.feature_names == [*names, "district=Moon"]
    assert model.coef[-1] > 0


def test_update_uses_validation_set():
    model = schuss.train(X[:100], BINARY_LABELS[:100]).update(
        X[100:200], BINARY_LABELS[100:200], validation=(X[200:], BINARY_LABELS[200:])
    )
    expected = sklearn_metrics.log_loss(BINARY_LABELS[200:], model.predict_proba(X[200:]))
    assert model.history["validation_loss"][-1] == pytest.approx(expected)


@pytest.mark.parametrize("options", [{"learning_rate": 1e9}, {"loss": "huber"}, {"callback": lambda _: 1 / 0}])
def test_failed_update_leaves_model_unchanged(table, options):
    model = schuss.train(table, "price", optimizer="momentum", epochs=3)
    before = pickle.dumps(model)
    with pytest.raises((schuss.SchussError, ZeroDivisionError)):
        model.update(table.assign(district="Moon"), **options)
    assert model.feature_names == pickle.loads(before).feature_names
    np.testing.assert_array_equal(model.update(table).coef, pickle.loads(before).update(table).coef)
