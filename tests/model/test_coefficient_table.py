"""The coefficients and effects in a model's summary."""

import json

import numpy as np
import pandas as pd
import pytest
from model_data import MULTICLASS_LABELS, SCORE, VALUES, X

import schuss

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")


@pytest.fixture(scope="module")
def table(houses):
    return pd.read_csv(houses)


def test_unstandardized_effects_are_independent_of_units():
    model = schuss.train(X * [1000, 1, 0.001], VALUES, standardize=False)
    np.testing.assert_allclose(model.fit.effects, schuss.train(X, VALUES).fit.effects, rtol=1e-6)
    assert "  x0 " in model.summary(top=1)


def test_summary_lists_every_coefficient_of_small_model():
    model = schuss.train(X, VALUES)
    exact = np.linalg.lstsq(np.c_[np.ones(300), X], VALUES)[0]
    rows = [line.split()[:2] for line in repr(model).splitlines()[-4:]]
    assert rows == [
        [name, f"{value:.6g}"] for name, value in zip(["(intercept)", "x0", "x1", "x2"], exact, strict=True)
    ]


def test_summary_ranks_features_by_effect():
    *_, first, second, notice = schuss.train(X * [1000, 1, 0.001], SCORE).summary(top=2).splitlines()
    assert [first.split()[0], second.split()[0]] == ["x0", "x1"]
    assert "2 most important of 3" in notice


def test_multiclass_coefficients_are_keyed_by_class_first():
    model = schuss.train(X, MULTICLASS_LABELS)
    summary = json.loads(json.dumps(model.to_dict()))
    assert summary["coefficients"]["c"]["x1"] == model.coef[2, 1]
    assert summary["intercept"]["b"] == model.intercept[1]


def test_summary_names_tokens_of_free_text(tmp_path):
    rng = np.random.default_rng(0)
    filler = [" ".join(f"w{n}" for n in rng.integers(500, size=4)) for _ in range(600)]
    phrases = rng.choice(["Lovely", "not good", "good", "not bad", "bad"], 600)
    table = {"note": [f"{phrase}, {rest}" for phrase, rest in zip(phrases, filler, strict=True)]}
    model = schuss.train(table, 10.0 * (phrases == "Lovely") - 9 * (phrases == "not good") + rng.random(600))
    model.save(tmp_path / "model")
    for summary in (model.summary(top=4), schuss.load(tmp_path / "model").summary(top=4)):
        assert 'note has "lovely"' in summary
        assert 'note has "not good"' in summary
    assert all(name.startswith("note#") for name in model.feature_names)
