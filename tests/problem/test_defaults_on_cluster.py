"""The objective's defaults and the default update give the local result on worker processes."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from numpy.testing import assert_allclose

import schuss
from schuss.cluster.connection import start_local_cluster
from tests.problem.test_default_objective import make_outlier_data
from tests.solvers.test_proximal_update import make_new_rows, make_table


@pytest.fixture(scope="module")
def client():
    with start_local_cluster(1, threads=2) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def partition_table(table):
    return dd.from_pandas(table, npartitions=3)


@pytest.mark.parametrize("kind", ["feature outlier", "new town"])
def test_update_equals_the_local_one(client, kind):
    old = make_table(0, 20_000)
    new = make_new_rows(kind)
    test = make_table(1, 100)
    local = schuss.train(old, "y").update(new)
    remote = schuss.train(partition_table(old), "y", cluster=client).update(partition_table(new), cluster=client)
    assert_allclose(remote.predict(test), local.predict(test), atol=10)


def test_robust_fit_equals_the_local_one(client):
    X, y = make_outlier_data(np.random.default_rng(0), 1e12, 12_000, 100)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    remote = schuss.train(partition_table(table), "y", loss="huber", cluster=client)
    assert_allclose(remote.coef, [3, -2], atol=0.05)
    assert_allclose(remote.coef, schuss.train(table, "y", loss="huber").coef, atol=1e-3)


@pytest.mark.parametrize("options", [{"loss": "negative_binomial"}, {"target_transform": "log1p"}])
def test_estimates_and_constraints_equal_the_local_ones(client, options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 110 if "target_transform" in options else 10))
    counts = rng.poisson(np.exp(X[:, :10].sum(axis=1) / 3) * rng.gamma(2, 2, len(X)))
    table = pd.DataFrame(X).add_prefix("x").assign(y=counts)
    options = options | {"unpenalized": ["x0"], "monotonic": {"x1": "decreasing"}}
    local = schuss.train(table, "y", **options)
    remote = schuss.train(partition_table(table), "y", cluster=client, **options)
    assert "alpha" in remote.fit.estimated_options
    assert remote.coef[1] == 0
    assert remote.alpha == pytest.approx(local.alpha, rel=0.02)
    assert_allclose(remote.coef, local.coef, atol=2e-3)


def test_unbounded_column_is_named(client):
    rng = np.random.default_rng(0)
    z = (rng.random(300) < 0.1) * rng.uniform(1, 9, 300)
    table = pd.DataFrame({"z": z, "years": rng.uniform(0.5, 1, 300), "y": rng.poisson(2, 300) * (z == 0)})
    with pytest.warns(schuss.ConvergenceWarning, match="no finite estimate for 'z'"):
        schuss.train(partition_table(table), "y", exposure="years", alpha=0, cluster=client)
