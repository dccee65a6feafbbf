"""Training and scoring on real worker processes, against the same call in this process."""

import gzip
import os
import warnings

import dask.array as da
import dask.config
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from textbook import compute_relative_gap, generate_data, stack_parameters

import schuss
from schuss.cluster import connect_cluster, file_ranges, open_distributed_training_data, session, shuffle
from schuss.cluster.connection import start_local_cluster
from schuss.cluster.worker_storage import EncodedShard


@pytest.fixture(scope="module")
def client():
    with start_local_cluster(2, threads=2) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(file_ranges, "SINGLE_SHARD_BYTES", 2**12)


def partition_by_label(X, y):
    """Return the rows sorted by label, and as Dask arrays in uneven partitions, most of one class and one empty."""
    order = y.argsort()
    row_counts = np.diff((np.array([0, 0.02, 0.02, 0.3, 0.45, 1]) * len(y)).astype(int))
    X = X[order]
    y = y[order]
    chunks = tuple(row_counts.tolist())
    return X, y, da.from_array(X, (chunks, -1), asarray=False), da.from_array(y, (chunks,))


@pytest.fixture(scope="module")
def table():
    """Generated rows with an id column. Only the last have missing values, a new level and a fraction."""
    X, y = generate_data("log_loss", row_count=3000)
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(X.round(3)).add_prefix("x").assign(y=np.array(["no", "yes"])[y], w=rng.integers(0, 4, 3000))
    frame = frame.sort_values("y", ignore_index=True).assign(
        id=np.arange(3000),
        city=rng.choice(["Oslo", "Lima", 'St. "Paul", MN'], 3000),
        n=rng.integers(9, size=3000) * 1.0,
    )
    frame.loc[2990:, ["x0", "city", "n"]] = np.nan, "Quito", 2.5
    return frame


def assert_same_model(model, local):
    assert model.feature_names == local.feature_names
    assert model.encoder.notes == local.encoder.notes
    assert_array_equal(model.classes, local.classes)
    assert model.rounds
    assert model.converged
    assert_allclose(stack_parameters(model), stack_parameters(local), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"row_count": 400_000}, {}),
        ({"row_count": 30_000, "class_count": 4}, {}),
        ({"row_count": 8000, "feature_count": 60}, {"l1_ratio": 1, "alpha": 0.01}),
        ({"row_count": 3000}, {"loss": "hinge"}),
        ({"row_count": 2000, "feature_count": 1500, "density": 0.01}, {"alpha": 0.003}),
    ],
    ids=str,
)
def test_partitions_sorted_by_label_converge_to_the_optimum(client, shape, options):
    X, y = generate_data("log_loss", **shape)
    options = {"loss": "log_loss"} | options
    X, y, dask_X, dask_y = partition_by_label(sparse.csr_array(X) if "density" in shape else X, y)
    model = schuss.train(dask_X, dask_y, cluster=client, **options)
    assert model.converged
    assert compute_relative_gap(model, X, y, **options) <= model.gap + 1e-10 <= 1e-4
    if "l1_ratio" in options:
        assert 0 < np.count_nonzero(model.coef) < 50
    elif options == {"loss": "log_loss"}:
        assert model.rounds <= 20


def write_csv(table, directory):
    table.to_csv(directory / "all.csv", index=False)
    return directory / "all.csv"


def write_european(table, directory):
    text = table.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    (directory / "all.csv").write_bytes(f"Sales\r\n\r\n{text}Total;;;;;;;;;\r\n;;;\r\n".encode("utf-8-sig"))
    return directory / "all.csv"


def write_parquet(table, directory):
    table.to_parquet(directory / "all.parquet", row_group_size=400)
    return directory / "all.parquet"


def write_several(table, directory):
    table[:100].to_csv(directory / "a.part", index=False)
    table[:0].to_csv(directory / "b.part", index=False)
    (directory / "c.part").write_bytes(gzip.compress(table[100:1500].iloc[:, ::-1].to_csv(index=False).encode()))
    table[1500:].to_json(directory / "d.part", orient="records", lines=True)
    return directory / "*.part"


@pytest.mark.parametrize("write_data", [write_csv, write_european, write_parquet, write_several])
def test_files_give_the_local_model(client, table, tmp_path, write_data):
    data = write_data(table, tmp_path)
    assert_same_model(schuss.train(data, "y", weight="w", cluster=client), schuss.train(data, "y", weight="w"))


@pytest.mark.parametrize("form", ["dask", "dask with series", "pandas with arrays"])
def test_frames_give_the_local_model(client, table, form):
    data = table if "pandas" in form else dd.from_pandas(table, npartitions=5)
    roles = {"target": "y", "weight": "w"} if form == "dask" else {"target": data["y"], "weight": data["w"]}
    local = {role: value if form == "dask" else table[value.name] for role, value in roles.items()}
    assert_same_model(schuss.train(data, **roles, cluster=client), schuss.train(table, **local))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, lambda X: da.from_array(X, (70, 2))])
def test_arrays_give_the_local_model(client, form):
    X, y = generate_data("poisson", row_count=400, density=0.5)
    options = {
        "loss": "poisson",
        "weight": (np.arange(400) > 150) * 2.0,
        "exposure": np.linspace(1, 2, 400),
        "offset": 0.5,
    }
    assert_same_model(schuss.train(form(X), y, cluster=client, **options), schuss.train(X, y, **options))


def test_libsvm_files_of_different_widths_give_the_local_model(client, tmp_path):
    X, y = generate_data("log_loss", row_count=300, density=0.5)
    dump_svmlight_file(X[:100, :3], y[:100], str(tmp_path / "a.svm"), zero_based=False)
    dump_svmlight_file(X[100:], y[100:], str(tmp_path / "b.svm"), zero_based=False)
    assert_same_model(schuss.train(tmp_path / "*.svm", cluster=client), schuss.train(tmp_path / "*.svm"))


@pytest.mark.parametrize("note", ["one\ntwo, three\n", "\n" + "a,1,2\n" * 200], ids=["prose", "like rows"])
def test_quoted_line_breaks_do_not_split_rows(client, tmp_path, note):
    X, y = generate_data(row_count=400)
    pd.DataFrame({"note": [note, "-"] * 200, "x": X[:, 0], "y": y}).to_csv(path := tmp_path / "all.csv", index=False)
    model, local = (schuss.train(path, "y", ignore="note", cluster=cluster) for cluster in (client, None))
    assert_same_model(model, local)
    assert_allclose(model.predict(path, cluster=client), local.predict(path))


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "gd", "epochs": 5, "validation": 0.2},
        {"learning_rate": "backtracking", "epochs": 3},
        {"optimizer": "adam", "batch_size": "all", "epochs": 5, "average": True, "l1_ratio": 0.5},
    ],
    ids=str,
)
def test_full_batch_steps_give_the_local_result(client, options):
    X, y, dask_X, dask_y = partition_by_label(*generate_data("log_loss", row_count=500))
    model = schuss.train(dask_X, dask_y, cluster=client, **options)
    local = schuss.train(X, y, **options)
    assert_allclose(stack_parameters(model), stack_parameters(local), rtol=1e-10)
    for name in local.history.keys() - {"seconds"}:
        assert_allclose(model.history[name], local.history[name], rtol=1e-10)


@pytest.mark.parametrize("average", [False, True])
def test_epoch_is_weighted_mean_of_per_shard_sgd(client, average):
    X, y = generate_data()
    options = {"learning_rate": 0.01, "batch_size": 1, "shuffle": False, "standardize": False, "alpha": 0.1}
    options |= {"epochs": 1, "average": average}
    model = schuss.train(da.from_array(X, ((30, 60), 5)), y, cluster=client, **options)
    shard_parameters = [
        stack_parameters(schuss.train(X[rows], y[rows], **options)) for rows in (slice(30), slice(30, 90))
    ]
    assert_allclose(stack_parameters(model), shard_parameters[0] / 3 + shard_parameters[1] * 2 / 3, rtol=1e-10)


@pytest.mark.parametrize(
    "options",
    [{"optimizer": "sgd", "learning_rate": schuss.CosineDecay(0.1)}, {"optimizer": "adam"}, {"optimizer": "svrg"}],
    ids=str,
)
def test_local_sgd_converges_with_single_class_partitions(client, options):
    X, y, dask_X, dask_y = partition_by_label(*generate_data("log_loss", row_count=20_000))
    model = schuss.train(dask_X, dask_y, cluster=client, epochs=10, **options)
    assert compute_relative_gap(model, X, y, loss="log_loss") < 2e-3
    assert model.history["loss"][-1] == pytest.approx(model.objective, rel=0.02)
    if "learning_rate" in options:
        assert model.history["learning_rate"][-1] < 1e-4


def test_multistage_shuffle_preserves_rows_and_balances_shards(client, monkeypatch):
    monkeypatch.setattr(shuffle, "MAX_FAN_OUT", 3)
    monkeypatch.setattr(session, "FAN_IN", 2)
    X = np.arange(5000.0)[:, None]
    settings = schuss.options.Settings.parse({"cluster": client, "optimizer": "sgd"})
    with (
        connect_cluster(settings) as settings,
        open_distributed_training_data(da.from_array(X, ((100, 2000, 900, 1500, 500), 1)), X, settings, "auto") as (
            _,
            executor,
        ),
    ):
        shards = executor.map_reduce(lambda operator: [(operator.block.X[:, 0], operator.block.target)])
    assert_array_equal(np.sort(np.concatenate([rows for rows, _ in shards])), X[:, 0])
    for rows, target in shards:
        assert_array_equal(rows, target)
        assert (len(rows), rows.mean()) == pytest.approx((5000 / len(shards), 2500), rel=0.12)


def test_query_sent_as_separate_task_gives_same_result(client, monkeypatch):
    dask_X, dask_y = partition_by_label(*generate_data(row_count=500))[2:]
    expected = schuss.train(dask_X, dask_y, cluster=client)
    monkeypatch.setattr(session, "MAX_INLINE_QUERY_BYTES", 0)
    assert_array_equal(stack_parameters(schuss.train(dask_X, dask_y, cluster=client)), stack_parameters(expected))


def test_task_bundling_is_bitwise_reproducible(client, monkeypatch):
    X, y = generate_data("log_loss", row_count=1200)
    dask_X = da.from_array(X, (100, -1))
    dask_y = da.from_array(y, 100)
    monkeypatch.setattr(session, "FAN_IN", 5)
    counts = []
    bundle_calls = session.Session._bundle_calls

    def record_bundle_sizes(self, holders):
        bundles = bundle_calls(self, holders)
        counts.extend(len(bundle.call_indices) for bundle in bundles)
        return bundles

    monkeypatch.setattr(session.Session, "_bundle_calls", record_bundle_sizes)
    shared = schuss.train(dask_X, dask_y, cluster=client)
    assert max(counts) >= 3
    monkeypatch.setattr(session.Session, "_bundle_calls", lambda self, holders: bundle_calls(self, [()] * len(holders)))
    assert_array_equal(stack_parameters(schuss.train(dask_X, dask_y, cluster=client)), stack_parameters(shared))


def test_memory_budget_spills_rows_to_disk(client):
    X, y = generate_data("log_loss", row_count=60_000)
    resident_byte_counts = []

    def record_memory(epoch):
        usage_by_worker = client.run(
            lambda: [(shard.resident_bytes, shard.is_resident) for shard in EncodedShard.instances]
        ).values()
        resident_byte_counts.append(max(sum(size for size, _ in shards) for shards in usage_by_worker))
        assert not all(resident for shards in usage_by_worker for _, resident in shards)

    for options in ({}, {"optimizer": "adam", "epochs": 5}):
        model = schuss.train(
            da.from_array(X, (20_000, 5)), y, cluster=client, memory="2MB", callback=record_memory, **options
        )
        assert compute_relative_gap(model, X, y, loss="log_loss") < (2e-3 if options else 1e-4)
    assert max(resident_byte_counts) <= 2e6 / 3


def test_custom_loss_validation_and_alpha_path_match_local(client):
    class Quartic(schuss.Loss):
        def value(self, score, target):
            return (score - target) ** 2 + (score - target) ** 4

        def slope(self, score, target):
            return 2 * (score - target) + 4 * (score - target) ** 3

    X, y = generate_data(row_count=300)
    options = {"loss": Quartic(), "alpha": [1, 0.01], "validation": (X[200:], y[200:])}
    model, local = (schuss.train(X[:200], y[:200], cluster=cluster, **options) for cluster in (client, None))
    assert_same_model(model, local)
    assert_allclose(model.path["validation_loss"], local.path["validation_loss"], rtol=1e-3)


def test_update_adds_new_levels(client, table, tmp_path):
    model = schuss.train(table[1000:2000], "y")
    before = model.evaluate(table[:2990])["log_loss"]
    model.update(write_csv(table, tmp_path), cluster=client)
    assert "city=Quito" in model.feature_names
    assert model.evaluate(table[:2990])["log_loss"] < before * 1.02


@pytest.mark.parametrize(
    "write_data", [write_csv, write_parquet, lambda table, _: dd.from_pandas(table, npartitions=9)]
)
def test_predictions_and_metrics_match_local(client, table, tmp_path, write_data):
    model = schuss.train(table[:2990], "y", weight="w")
    data = write_data(table, tmp_path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_allclose(model.predict_proba(data, cluster=client), model.predict_proba(table), rtol=1e-12)
        assert model.evaluate(data, cluster=client) == pytest.approx(model.evaluate(table), rel=1e-12)
    messages = [str(warning.message) for warning in caught if warning.filename == __file__]
    assert len(messages) == 8
    assert messages[:2] == messages[2:4]
    assert messages[4:6] == messages[6:]


@pytest.mark.filterwarnings("ignore::schuss.DataWarning")
def test_explanations_and_report_match_local(client, table, tmp_path):
    model = schuss.train(table[:2990], "y", features=["x0", "city"])
    path = write_csv(table, tmp_path)
    expected = pd.DataFrame(model.explain_predictions(path))
    pd.testing.assert_frame_equal(pd.DataFrame(model.explain_predictions(path, cluster=client)), expected)
    assert abs(model.transform(path, cluster=client) - model.transform(path)).max() == 0
    model.save_report(tmp_path / "local.html", path)
    model.save_report(tmp_path / "cluster.html", path, cluster=client)
    local_lines, cluster_lines = ((tmp_path / name).read_text().splitlines() for name in ("local.html", "cluster.html"))
    assert [line.partition("<img")[0] for line in cluster_lines] == [line.partition("<img")[0] for line in local_lines]


def test_array_predictions_and_metrics_match_local(client):
    X, y = generate_data(row_count=200)
    model = schuss.train(X, y)
    dask_X = da.from_array(X, (30, 5))
    assert_allclose(model.predict(dask_X, cluster=client), model.predict(X))
    assert model.evaluate(dask_X, y, cluster=client) == pytest.approx(model.evaluate(X, y))


@pytest.fixture
def configured_certificates(client):
    """Give new clients the cluster's certificate through Dask's configuration, as the docs advise."""
    security = client.cluster.security
    tls = {
        "ca-file": security.tls_ca_file,
        "client.cert": security.tls_client_cert,
        "client.key": security.tls_client_key,
    }
    with dask.config.set({f"distributed.comm.tls.{name}": value for name, value in tls.items()}):
        yield


@pytest.mark.usefixtures("configured_certificates")
def test_commands_accept_scheduler_address(client, table, tmp_path, command):
    path = write_csv(table, tmp_path)
    cluster_arguments = ["--cluster", client.scheduler.address]
    assert (
        "rounds on a cluster" in command("train", path.name, "--target", "y", "-o", "model", *cluster_arguments).stdout
    )
    for arguments in (["predict", "model", path, "--keep", "id,city"], ["evaluate", "model", path]):
        assert command(*arguments, *cluster_arguments) == command(*arguments)


@pytest.mark.parametrize(("bad", "cause"), [("oops,", "'oops'"), ("1,2,", "columns")])
def test_error_reports_first_invalid_line(client, table, tmp_path, bad, cause):
    lines = write_csv(table, tmp_path).read_text().splitlines(keepends=True)
    for index in (1776, 2900):
        lines[index] = bad + lines[index].partition(",")[2]
    (path := tmp_path / "all.csv").write_text("".join(lines))
    with pytest.raises(schuss.DataError, match=cause) as caught:
        schuss.train(path, "y", cluster=client)
    assert f"line 1777 of {path}" in str(caught.value)


def test_error_locates_row_in_parquet_and_partitions(client, table, tmp_path):
    bad = table.assign(w=np.where(table.index == 2500, -1, 1))
    with pytest.raises(schuss.DataError, match=r"row 2501 of .*all\.parquet"):
        schuss.train(write_parquet(bad, tmp_path), "y", weight="w", cluster=client)
    with pytest.raises(schuss.DataError, match="row 500 of the data's partition 2"):
        schuss.train(dd.from_pandas(bad, npartitions=3), "y", weight="w", cluster=client)
    X, y = generate_data()
    X[70, 2] = np.nan
    with pytest.raises(schuss.DataError, match="NaN in row 70, column 2"):
        schuss.train(da.from_array(X, (30, 5)), y, cluster=client)
    with pytest.raises(schuss.DataError, match=r"row 10\. This is in partition 2"):
        schuss.train(da.from_array(X, (30, 5)), X[:, 2], cluster=client)


def test_unsupported_inputs_raise_specific_errors(client, table, tmp_path):
    path = write_csv(table, tmp_path)
    X, y = generate_data()
    for data, target, options, message in [
        (tmp_path / "al.csv", "y", {}, "There is no file .* Did you mean 'all.csv'.*The worker tls://127.0.0.1"),
        (os.devnull, "y", {}, "not a regular file"),
        ("-", "y", {}, "standard input"),
        (path, "yy", {}, "no column 'yy'"),
        (path, table["y"], {}, "must be their columns"),
        (path, "y", {"device": "cuda"}, "cannot be combined"),
        (path, "y", {"cluster": 0}, "at least 1"),
        (path, "y", {"cluster": [1]}, "must be a Dask client"),
        (dd.from_pandas(table, npartitions=2), "y", {"cluster": None}, "needs `cluster`"),
        (dd.from_pandas(table, npartitions=2), table["y"], {}, "partitioned as the data is"),
        (da.from_array(X), y[1:], {}, "90 rows, but the target has 89"),
        (X, y, {"weight": np.zeros(90)}, "no rows"),
    ]:
        with pytest.raises(schuss.SchussError, match=message):
            schuss.train(data, target, **{"cluster": client} | options)


@pytest.mark.parametrize("options", [{}, {"time": "id"}], ids=["stratified", "time"])
def test_cross_validation_matches_local(client, table, tmp_path, options):
    table.assign(id=table.id * 7 % 3000).to_csv(tmp_path / "rows.csv", index=False)
    arguments = {"data": tmp_path / "rows.csv", "target": "y", "folds": 2, "weight": "w", **options}
    expected = schuss.cross_validate(**arguments)
    result = schuss.cross_validate(**arguments, cluster=client)
    assert_array_equal(result.row_folds, expected.row_folds)
    assert_allclose(result.table["log_loss"], expected.table["log_loss"], rtol=1e-3)
    assert all(model.rounds for model in result.models)
