"""A generated table with a target for each likelihood, and its design matrix for the oracles."""

import numpy as np
import pandas as pd
import pytest

import schuss

KINDS = ["classical", "HC0", "HC1", "HC2", "HC3", "clustered"]
FEATURES = ["x", "year", "region"]
REFERENCE = {"region": "north"}


def generate_table(row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    firm = rng.integers(40, size=row_count)
    table = pd.DataFrame(
        {
            "x": rng.normal(size=row_count),
            "year": rng.uniform(1990, 2020, row_count),
            "region": rng.choice(["north", "south", "east", "west", "centre"], row_count, p=[0.4, 0.2, 0.2, 0.1, 0.1]),
            "firm": [f"firm {index}" for index in firm],
            "precision": rng.uniform(0.5, 3, row_count),
            "count": rng.integers(1, 5, row_count),
            "exposure": rng.uniform(0.2, 2, row_count),
        }
    )
    score = 0.5 * table.x + 0.01 * (table.year - 2005) + 0.4 * (table.region == "south") + rng.normal(0, 0.3, 40)[firm]
    probability = 1 / (1 + np.exp(-score))
    return table.assign(
        mse=100 + 7 * score + rng.normal(size=row_count) * (1 + table.x.abs()),
        log_loss=(rng.random(row_count) < probability).astype(int),
        binomial=rng.binomial(table["count"], probability) / table["count"],
        poisson=rng.poisson(np.exp(score) * table.exposure),
        negative_binomial=rng.poisson(3 * np.exp(score) * rng.gamma(2, 0.5, row_count)),
        gamma=rng.gamma(2, 50 * np.exp(score)),
        tweedie=rng.gamma(2, 50, row_count) * rng.poisson(np.exp(score)),
        softmax=np.array(["a", "b", "c"])[
            (np.outer(score, [0, 1, -1]) + rng.gumbel(size=(row_count, 3))).argmax(axis=1)
        ],
    )


def train_model(table, target, covariance, **options):
    """Fit the column ``target`` with the loss of that name."""
    loss = "log_loss" if target in ("softmax", "binomial") else target
    defaults = {"features": FEATURES, "groups": "firm", "reference_levels": REFERENCE}
    return schuss.train(table, target, loss=loss, covariance=covariance, **defaults | options)


def build_design(table, feature_names):
    """Return the columns that a coefficient table names, computed without schuss."""
    columns = {}
    for name in dict.fromkeys(feature_names):
        column = np.ones(len(table))
        for factor in [] if name == "(intercept)" else name.split(":"):
            source, _, level = factor.partition("=")
            column = column * (table[source] == level if level else table[source]).to_numpy()
        columns[name] = column
    return pd.DataFrame(columns)


def assert_same_statistics(model, expected, rtol):
    """Compare the fields of two models' `InferenceSummary`."""
    actual_fields, expected_fields = model.inference.to_dict(), expected.inference.to_dict()
    for name, value in expected_fields.items():
        assert actual_fields[name] == (pytest.approx(value, rel=rtol) if isinstance(value, float) else value), name
