"""Wide models under the option ``memory``."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import schuss
from schuss.backends.queries import TargetTransform
from schuss.backends.selection import open_executor
from schuss.backends.wide_summary import needs_shared_table
from schuss.data.blocks import Block, Csr, MemorySource
from schuss.features.terms.bucket_set import BucketSet
from schuss.options import Settings
from schuss.problem.statistics import summarize_features


def make_texts(rng, row_count, class_count=2):
    words = rng.integers(10**6, size=(row_count, 40)).astype(str)
    return pd.DataFrame({"text": list(map(" ".join, words)), "y": [f"c{i % class_count}" for i in range(row_count)]})


def test_coefficients_past_the_budget_are_refused_with_their_size():
    X = sparse.eye_array(6, 50_000, format="csr")
    labels = ["a", "b", "c"] * 2
    with pytest.raises(schuss.ResourceError, match=r"50,000 features for each of 3 classes.* least `memory='2MB'`"):
        schuss.train(X, labels, memory=1_199_999)
    assert schuss.train(X, labels, memory=1_200_000).converged


def test_table_is_refused_before_it_is_encoded(monkeypatch):
    monkeypatch.delattr("schuss.features.batch_cache.LocalBatchCache.encode_and_store")
    with pytest.raises(schuss.ResourceError, match="for each of 50 classes"):
        schuss.train(make_texts(np.random.default_rng(0), 100, class_count=50), "y", text=["text"], memory="1MB")


def test_moments_in_a_shared_table_match_scipy():
    rng = np.random.default_rng(0)
    X = sparse.random_array((40, 150_000), density=0.002, format="csr", rng=rng)
    weight = rng.uniform(1, 2, 40)
    source = MemorySource(Block(Csr(X.data, X.indices, X.indptr, X.shape[1]), np.zeros(40), weight))
    with open_executor(source, Settings.parse({"memory": "2MB"}), 1) as executor:
        assert needs_shared_table(executor)
        statistics = summarize_features(executor, TargetTransform(0))
    mean = weight @ X / weight.sum()
    assert_allclose(statistics.mean, mean)
    assert_allclose(statistics.variance, weight @ X.power(2) / weight.sum() - mean**2)
    assert_array_equal(statistics.compute_scaling(True).scale, statistics.compute_standardization(True)[1])


def test_bucket_ranks_match_binary_search():
    rng = np.random.default_rng(0)
    members = np.unique([0, 31, 32, 2**20 - 1, *rng.integers(2**20, size=300_000)])
    buckets = np.arange(2**20, dtype=np.int32)
    expected = np.where(np.isin(buckets, members), members.searchsorted(buckets), -1)
    assert_array_equal(BucketSet.from_buckets(members).find_ranks(buckets), expected)


def test_updated_buckets_keep_their_names_and_survive_saving(tmp_path):
    rng = np.random.default_rng(0)
    first, second = (make_texts(rng, 20).assign(note=make_texts(rng, 20).text) for _ in range(2))
    model = schuss.train(first, "y", text=["text", "note"])
    model.update(second)
    model.save(tmp_path / "model.schuss")
    loaded = schuss.load(tmp_path / "model.schuss")
    assert list(loaded.encoder.display_names) == loaded.feature_names == model.feature_names
    assert_array_equal(loaded.decision_function(second), model.decision_function(second))
    refit = schuss.train(pd.concat([first, second]), "y", text=["text", "note"])
    for each in loaded, refit:
        assert len(set(each.feature_names)) == len(refit.feature_names)
    row_names = [{each.feature_names[i] for i in each.transform(second[:1]).nonzero()[1]} for each in (loaded, refit)]
    assert row_names[0] == row_names[1]


def test_packed_levels_are_named_saved_and_updated(tmp_path):
    codes = np.arange(7500) % 2500
    rows = pd.DataFrame({"shop": [f"ü{code}" for code in codes], "y": 100.0 * (codes == 1234)})
    model = schuss.train(rows, "y", loss="mse", alpha=1e-6)
    assert list(model.encoder.display_names) == model.feature_names == sorted("shop=" + rows.shop[:2500])
    assert "shop=ü1234" in model.summary(top=1)
    model.save(tmp_path / "model.schuss")
    for copy in schuss.load(tmp_path / "model.schuss"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict(rows), model.predict(rows))
    model.update(pd.DataFrame({"shop": ["ü1", "new"], "y": [0.0, 5.0]}))
    assert model.feature_names[2500:] == ["shop=new"]


def test_summary_and_saving_allocate_a_few_copies_of_the_coefficients(tmp_path, monkeypatch):
    model = schuss.train(make_texts(np.random.default_rng(0), 3000), "y", text=["text"])
    monkeypatch.setattr("schuss.archive.MAX_BUFFER_BYTES", 2**16)
    schuss.train([[1], [2], [4]], [3, 5, 9]).summary()  # imports what a summary needs
    tracemalloc.start()
    try:
        model.summary()
        model.save(tmp_path / "model.schuss")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * model.coef.nbytes
    assert_array_equal(schuss.load(tmp_path / "model.schuss").coef, model.coef)
