"""The loss of a worker, the scheduler or the calling process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pandas as pd
import psutil
import pytest
from distributed import Client
from external_cluster import ExternalCluster, wait_until
from numpy.testing import assert_array_equal
from textbook import generate_data, stack_parameters

import schuss
from schuss.cluster import session
from schuss.cluster.executor import ClusterExecutor
from schuss.cluster.worker_storage import EncodedShard, ParsedShard


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with (
        ExternalCluster(tmp_path_factory.mktemp("dask")) as cluster,
        Client(cluster.address, set_as_default=False) as client,
    ):
        cluster.client = client
        cluster.add_worker(client)
        yield cluster


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    X, y = generate_data("log_loss", row_count=90_000)
    directory = tmp_path_factory.mktemp("rows")
    table = pd.DataFrame(X).add_prefix("x").assign(y=y).sort_values("y")
    for number in range(6):
        table[number * 15_000 : (number + 1) * 15_000].to_parquet(directory / f"{number}.parquet")
    return str(directory / "*.parquet")


def count_worker_shards(client):
    return client.run(lambda: len(EncodedShard.instances) + len(ParsedShard.instances)).values()


def assert_cluster_is_empty(client):
    wait_until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)), 10)
    wait_until(lambda: not any(count_worker_shards(client)), 10)


@pytest.mark.parametrize("options", [{}, {"optimizer": "adam", "epochs": 4, "memory": "2MB"}], ids=str)
def test_result_is_bitwise_equal_after_worker_is_added_and_killed(cluster, files, monkeypatch, tmp_path, options):
    client = cluster.client
    kill_marker = tmp_path / "killed"
    expected = schuss.train(files, "y", cluster=cluster.address, **options)
    query_shards = session.Session.query_shards
    round_names = []

    def query_with_failures(self, name, function, inputs):
        def kill_first_worker(*arguments):
            with contextlib.suppress(FileExistsError):
                kill_marker.touch(exist_ok=False)
                psutil.Process().kill()
            return function(*arguments)

        round_names.append(name)
        if len(round_names) == 6:
            cluster.add_worker(client)
        return query_shards(self, name, kill_first_worker if len(round_names) == 9 else function, inputs)

    monkeypatch.setattr(session.Session, "query_shards", query_with_failures)
    assert_array_equal(
        stack_parameters(schuss.train(files, "y", cluster=client, **options)), stack_parameters(expected)
    )
    assert kill_marker.exists()
    assert len(client.nthreads()) == 1
    assert_cluster_is_empty(client)


def test_killed_caller_resumes_from_checkpoint(cluster, files, tmp_path):
    options = {"cluster": cluster.address, "optimizer": "adam", "epochs": 6}
    path = str(tmp_path / "run")
    script = f"""
import psutil, schuss
kill_at_epoch_3 = lambda epoch: epoch["epoch"] == 3 and psutil.Process().kill()
schuss.train({files!r}, "y", checkpoint={path!r}, callback=kill_at_epoch_3, **{options})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode
    assert_cluster_is_empty(cluster.client)
    records = []
    resumed = schuss.train(files, "y", checkpoint=path, callback=records.append, **options)
    assert 1 < records[0]["epoch"] <= 3
    assert_array_equal(stack_parameters(resumed), stack_parameters(schuss.train(files, "y", **options)))


def test_sigint_interrupts_round_and_releases_shards(cluster, files, monkeypatch, tmp_path):
    release_marker = tmp_path / "released"

    def block_until_released(operator):
        while not release_marker.exists():
            time.sleep(0.02)

    def query_and_interrupt(self, *_, **__):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        map_reduce(self, block_until_released)

    map_reduce = ClusterExecutor.map_reduce
    monkeypatch.setattr(ClusterExecutor, "map_reduce", query_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        schuss.train(files, "y", cluster=cluster.client)
    release_marker.touch()
    assert_cluster_is_empty(cluster.client)


def test_version_mismatch_error_names_worker(cluster, files):
    def set_worker_version(version):
        cluster.client.run(lambda: setattr(sys.modules["schuss"], "__version__", version))

    message = rf"The worker tcp://127.0.0.1:\d+ has schuss 0.0, but this process has {schuss.__version__}"
    try:
        with pytest.raises(schuss.ResourceError, match=message):  # as one that joins late
            schuss.train(files, "y", cluster=cluster.client, callback=lambda _: set_worker_version("0.0"))
        with pytest.raises(schuss.ResourceError, match=message):
            schuss.train(files, "y", cluster=cluster.client)
    finally:
        set_worker_version(schuss.__version__)
    assert_cluster_is_empty(cluster.client)


def test_invisible_file_error_names_worker_and_path(cluster, tmp_path, monkeypatch):
    (path := tmp_path / "rows.csv").write_text("x,y\n1,2\n2,3\n4,4\n")
    submit_calls = session.Session.submit_calls

    def delete_file_and_submit(self, name, *arguments):
        if name == "parse":
            path.unlink()
        return submit_calls(self, name, *arguments)

    monkeypatch.setattr(session.Session, "submit_calls", delete_file_and_submit)
    with pytest.raises(schuss.ResourceError, match=r"The worker tcp://\S+ cannot see the file .*rows\.csv"):
        schuss.train(path, "y", cluster=cluster.client)


def test_cluster_without_workers_or_scheduler_raises(files, tmp_path, monkeypatch):
    with ExternalCluster(tmp_path) as empty_cluster:
        with monkeypatch.context() as patch:
            patch.setattr(session, "NO_WORKER_TIMEOUT_SECONDS", 0.3)
            with pytest.raises(schuss.ResourceError, match="no worker"):
                schuss.train(files, "y", cluster=empty_cluster.address)
        monkeypatch.setattr("schuss.cluster.connection.CONNECT_TIMEOUT_SECONDS", 1)
        threading.Timer(1, empty_cluster.scheduler.kill).start()
        with pytest.raises(schuss.ResourceError, match="scheduler"):
            schuss.train(files, "y", cluster=empty_cluster.address)


def test_unreachable_scheduler_prints_one_line_error(command, houses, monkeypatch):
    monkeypatch.setattr("schuss.cluster.connection.CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        result = command(
            "train", houses, "--target", "price", "--cluster", f"127.0.0.1:{unused_socket.getsockname()[1]}"
        )
    assert result.returncode
    assert "Cannot reach a Dask scheduler at 127.0.0.1:" in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_missing_dask_error_names_extra(houses, monkeypatch):
    monkeypatch.delitem(sys.modules, "schuss.cluster.connection", raising=False)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(schuss.ResourceError, match=r"pip install .*\[cluster\]"):
        schuss.train(houses, "price", cluster=2)


def test_local_workers_use_loopback_and_clean_up(files, tmp_path):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    script = tmp_path / "unguarded.py"
    script.write_text(f"""
import os, psutil, schuss
print("started")
caller = psutil.Process()
hosts = set()
workers = set()
def record_connections(epoch):
    workers.update(child for child in caller.children() if child.net_connections())
    hosts.update(connection.laddr.ip for process in [caller, *workers] for connection in process.net_connections())
model = schuss.train({files!r}, "y", cluster=2, callback=record_connections)
is_running = any(map(psutil.Process.is_running, workers))
print(model.converged, hosts, len(workers), is_running, os.environ["OMP_NUM_THREADS"])
""")
    environment = os.environ | {"TMPDIR": str(temporary_directory), "OMP_NUM_THREADS": "7"}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("started\nTrue {'127.0.0.1'} 2 False 7\n", "")
    assert not list(temporary_directory.iterdir())
