"""An additive model streamed, on a cluster, resumed, saved and updated."""

import pickle

import numpy as np
import pandas as pd
import pytest
from additive_data import add_text, get_pair_labels, make_table

import schuss
from schuss import archive
from schuss.additive.search import TermSearch
from schuss.data.disk_source import DiskSource

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning", "error::schuss.ConvergenceWarning")


def make_labeled_table(row_count, seed=0, has_text=False):
    table, score, rng = make_table(row_count, seed)
    return (add_text(table, rng) if has_text else table).assign(y=score + rng.normal(size=row_count))


def compute_squared_error(model, table):
    return np.mean((model.predict(table) - table.y) ** 2)


TABLE = make_labeled_table(2000)
TEST_TABLE = make_labeled_table(5000, seed=9, has_text=True)


@pytest.mark.parametrize("has_text", [False, True])
def test_streamed_fit_matches_the_one_in_memory(tmp_path, monkeypatch, has_text):
    path = tmp_path / "rows.csv"
    make_labeled_table(6000 if has_text else 20_000, has_text=has_text).to_csv(path, index=False)
    expected = compute_squared_error(schuss.train(path, "y", model="additive"), TEST_TABLE)
    block_indices = set()
    load_block = DiskSource.load_block
    monkeypatch.setattr(
        DiskSource, "load_block", lambda self, index: block_indices.add(index) or load_block(self, index)
    )
    streamed = schuss.train(path, "y", model="additive", memory="1MB")
    assert len(block_indices) > 1
    assert compute_squared_error(streamed, TEST_TABLE) == pytest.approx(expected, rel=0.005)


def test_two_workers_match_one_process(tmp_path, monkeypatch):
    from distributed import Client

    from schuss.cluster import file_ranges
    from schuss.cluster.connection import start_local_cluster

    monkeypatch.setattr(file_ranges, "SINGLE_SHARD_BYTES", 2**12)
    path = tmp_path / "rows.csv"
    make_labeled_table(10_000).to_csv(path, index=False)
    expected = schuss.train(path, "y", model="additive")
    with start_local_cluster(2, threads=1) as cluster, Client(cluster, set_as_default=False) as client:
        model = schuss.train(path, "y", model="additive", cluster=client)
    assert model.converged
    assert compute_squared_error(model, TEST_TABLE) == pytest.approx(compute_squared_error(expected, TEST_TABLE), 0.005)


def test_interrupted_search_resumes_at_its_stage(tmp_path, monkeypatch):
    expected = schuss.train(TABLE, "y", model="additive", checkpoint=tmp_path / "whole")
    stages = []
    run_stage = TermSearch.run_stage

    def run_or_interrupt(self, state):
        stages.append(state.stage_count)
        if stages == [0, 1]:
            raise KeyboardInterrupt
        return run_stage(self, state)

    monkeypatch.setattr(TermSearch, "run_stage", run_or_interrupt)
    options = {"model": "additive", "checkpoint": tmp_path / "interrupted"}
    with pytest.raises(KeyboardInterrupt):
        schuss.train(TABLE, "y", **options)
    np.testing.assert_array_equal(schuss.train(TABLE, "y", **options).coef, expected.coef)
    assert stages[:3] == [0, 1, 1]
    stages.clear()
    np.testing.assert_array_equal(schuss.train(TABLE, "y", **options).coef, expected.coef)
    assert stages == []
    with pytest.raises(schuss.OptionError, match="interactions` was 'auto'"):
        schuss.train(TABLE, "y", interactions=None, **options)


def test_validation_metrics_are_those_of_evaluate():
    separate = schuss.train(TABLE, "y", model="additive", validation=TEST_TABLE)
    assert separate.validation_metrics == pytest.approx(separate.evaluate(TEST_TABLE))
    assert separate.history["validation_loss"][-1] * TABLE.y.var(ddof=0) == pytest.approx(
        compute_squared_error(separate, TEST_TABLE), rel=1e-4
    )
    held_out = schuss.train(TABLE, "y", model="additive", validation=0.3)
    assert held_out.validation_metrics["rmse"] == pytest.approx(
        compute_squared_error(held_out, TEST_TABLE) ** 0.5, 0.08
    )


def test_callback_gets_the_coefficients_of_the_features():
    records = []
    model = schuss.train(TABLE, "y", model="additive", callback=records.append)
    np.testing.assert_allclose(records[-1]["coef"], model.coef)


@pytest.mark.parametrize("class_count", [0, 3])
def test_saved_model_predicts_and_updates_identically(tmp_path, class_count):
    table, new_table = (make_labeled_table(800, seed, has_text=True) for seed in (0, 1))
    new_table.loc[:50, "kind"] = "new"
    if class_count:
        table, new_table = (
            each.assign(y=pd.cut(each.y, [-99, 0, 1, 99], labels=list("pqr"))) for each in (table, new_table)
        )
    model = schuss.train(table, "y", model="additive", interactions=["u:v", "x:kind"])
    for rows in (new_table, table):
        model.save(tmp_path / "model.schuss")
        copies = [schuss.load(tmp_path / "model.schuss"), pickle.loads(pickle.dumps(model))]
        expected = model.decision_function(new_table)
        model.update(rows)
        for loaded in copies:
            assert loaded.family == "additive"
            np.testing.assert_array_equal(loaded.decision_function(new_table), expected)
            np.testing.assert_allclose(loaded.update(rows).coef, model.coef, atol=1e-9)


@pytest.mark.parametrize("name", ["additive.basis.0.0", "additive.coef", "additive.edf", "coef", "penalty_factors"])
def test_damaged_array_is_refused(tmp_path, name):
    path = tmp_path / "model.schuss"
    schuss.train(TABLE[:300], "y", model="additive").save(path)
    record, arrays = archive.read_archive(path, "model")
    for damaged in ({**arrays, name: arrays[name][..., :-1]}, {key: arrays[key] for key in arrays.keys() - {name}}):
        archive.write_archive(path, "model", record, damaged)
        with pytest.raises(schuss.ModelFileError):
            schuss.load(path)


@pytest.mark.parametrize("monotonic", [None, {"z": "increasing"}])
def test_updates_approach_a_refit(monotonic):
    table = make_labeled_table(12_000)
    options = {"model": "additive", "interactions": ["u:v", "x:kind"], "monotonic": monotonic}
    model = schuss.train(table[:2000], "y", **options)
    first_error = compute_squared_error(model, TEST_TABLE)
    for start in range(2000, len(table), 2000):
        model.update(table[start : start + 2000])
    refit_error = compute_squared_error(schuss.train(table, "y", **options), TEST_TABLE)
    assert compute_squared_error(model, TEST_TABLE) - refit_error < (first_error - refit_error) / 3


def test_update_learns_a_new_level_with_its_terms_shrinkage():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 100, 3000)
    table = pd.DataFrame({"shop": [f"s{code}" for code in codes], "x": rng.normal(size=len(codes))})
    table["y"] = rng.normal(size=100)[codes] + table.x * (codes % 2) + rng.normal(size=len(codes))
    model = schuss.train(table, "y", model="additive")
    assert get_pair_labels(model) == ["shop:x"]
    new_rows = pd.DataFrame({"shop": ["rare"] + ["common"] * 50, "x": 0.0, "y": 4.0})
    before = model.predict(new_rows)[:2]
    fractions = (model.update(new_rows).predict(new_rows)[:2] - before) / (4 - before)
    np.testing.assert_allclose(fractions, [1 / 2, 50 / 51], atol=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_update_learns_terms_that_the_first_rows_shrank_to_zero(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"x": rng.normal(size=1000), "z": rng.normal(size=1000), "shop": rng.choice(list("abc"), 1000)}
    )
    table["y"] = table.x + rng.normal(size=1000)
    rows = pd.DataFrame({"x": 0.0, "z": [0.0, 0.0, 1.0], "shop": ["a", "new", "a"]})
    model = schuss.train(table, "y", model="additive").update(table.assign(shop="new", y=table.y + 5))
    np.testing.assert_allclose(model.predict(rows), [0, 5, 0], atol=0.2)
    model = schuss.train(table, "y", model="additive").update(table.assign(y=table.y + 2 * table.z))
    np.testing.assert_allclose(model.predict(rows), [0, 0, 1], atol=0.2)


def test_first_missing_values_in_an_update_leave_the_curve_alone():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=2000)})
    table["y"] = np.sin(2 * table.x) + rng.normal(0, 0.3, len(table))
    model = schuss.train(table, "y", model="additive")
    grid = pd.DataFrame({"x": np.linspace(-1, 1, 21)})
    before = model.predict(grid)
    assert np.ptp(model.update(table[:200].assign(x=np.nan, y=5.0)).predict(grid) - before) < 0.01


@pytest.mark.parametrize("family", ["linear", "additive"])
@pytest.mark.parametrize("options", [{"model": "mlp"}, {"interactions": ["x:z"]}])
def test_update_cannot_change_the_terms(family, options):
    with pytest.raises(schuss.OptionError, match="cannot be updated"):
        schuss.train(TABLE[:200], "y", model=family).update(TABLE[:50], **options)


def test_command_line(command):
    TABLE.to_csv("rows.csv", index=False)
    flags = "--model", "additive", "--monotonic", "z=increasing", "--interactions", "u:v,auto", "-o", "model.schuss"
    trained = command("train", "rows.csv", "--target", "y", *flags)
    assert trained.returncode == 0, trained.stderr
    assert "x:kind" in trained.stdout
    predicted = command("predict", "model.schuss", "rows.csv")
    expected = schuss.train(TABLE, "y", model="additive", monotonic={"z": "increasing"}, interactions=["u:v", "auto"])
    np.testing.assert_allclose(np.array(predicted.stdout.split()[1:], float), expected.predict(TABLE), atol=1e-3)
