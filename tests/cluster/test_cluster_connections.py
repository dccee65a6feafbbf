"""Authentication on a cluster that schuss starts, and the errors for a mismatched or lost scheduler."""

import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client, Security
from distributed.core import connect
from distributed.utils import sync
from external_cluster import ExternalCluster, wait_until

import schuss
from schuss.cluster.connection import open_session, start_local_cluster
from schuss.cluster.session import Session
from schuss.cluster.tls import LocalSecurity


@pytest.fixture(scope="module")
def client():
    with start_local_cluster(1, threads=1) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def get_listening_addresses(client):
    (worker_address,) = client.nthreads()
    return [client.scheduler.address, worker_address, client.cluster.workers[0].address]


async def request_identity(address, security):
    comm = await connect(address, timeout=0.5, **security.get_connection_args("client"))
    try:
        await comm.write({"op": "identity", "reply": True})
        return await comm.read()
    finally:
        comm.abort()


def test_local_cluster_requires_its_certificate(client):
    cluster_security = client.cluster.security
    foreign_security = Security.temporary()
    foreign_security.tls_ca_file = (
        cluster_security.tls_ca_file
    )  # it trusts the server, so that only the server can reject the connection
    for address in get_listening_addresses(client):
        assert address.startswith("tls://127.0.0.1:")
        assert sync(client.loop, request_identity, address, cluster_security)["type"] in (
            "Scheduler",
            "Worker",
            "Nanny",
        )
        for attempted_address, security in [(address, foreign_security), (address.replace("tls:", "tcp:"), Security())]:
            with pytest.raises(OSError, match=r"(?i)timed out|closed|ssl"):
                sync(client.loop, request_identity, attempted_address, security)


def open_socket_pair(security):
    client_end, server_end = socket.socketpair()
    with ThreadPoolExecutor(1) as pool:
        accepting = pool.submit(security.get_listen_args("worker")["ssl_context"].wrap_socket, server_end, True)
        return security.get_connection_args("client")["ssl_context"].wrap_socket(client_end), accepting.result()


def test_broken_pipe_does_not_spread_to_a_healthy_connection():
    security = LocalSecurity.temporary()
    broken, broken_peer = open_socket_pair(security)
    healthy, healthy_peer = open_socket_pair(security)
    with broken, healthy, healthy_peer:
        healthy_peer.send(b"x")
        healthy.recv(1)  # reading the session tickets would clear the error queue too
        healthy.setblocking(False)
        broken_peer.close()
        with pytest.raises(OSError, match=r"Broken pipe|EOF"):
            broken.send(b"data")
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)


def test_local_workers_require_cryptography(houses, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(schuss.ResourceError, match=r"cryptography.*\[cluster\]"):
        schuss.train(houses, "price", cluster=1)


def report_python_version(client, monkeypatch, process, version):
    reports = client.get_versions()
    report = reports["scheduler"] if process == "scheduler" else next(iter(reports["workers"].values()))
    report["host"]["python"] = version
    monkeypatch.setattr(client, "get_versions", lambda: reports)


@pytest.mark.parametrize("process", ["scheduler", "worker"])
def test_python_mismatch_raises_before_any_function_is_sent(client, houses, monkeypatch, process):
    report_python_version(client, monkeypatch, process, "3.9.1.final.0")
    for method in ("run", "run_on_scheduler", "get", "submit"):
        monkeypatch.setattr(client, method, lambda *_, **__: pytest.fail("a function was sent"))
    with pytest.raises(schuss.ResourceError, match=rf"The {process} .*has Python 3.9, but this process has 3.1\d"):
        schuss.train(houses, "price", cluster=client)


def test_other_patch_release_is_accepted(client, monkeypatch):
    report_python_version(client, monkeypatch, "scheduler", f"3.{sys.version_info.minor}.99.final.0")
    with open_session(client, None) as session:
        assert session.run_call("add", sum, [1, 2]) == 3


def test_worker_checks_python_before_it_unpickles_a_function(client):
    session = Session(client)
    session.versions["Python"] = "3.9"
    with pytest.raises(schuss.ResourceError, match=r"The worker \S+ has Python 3.1\d, but this process has 3.9"):
        session.run_call("exit", sys.exit)


def test_lost_scheduler_is_a_resource_error_in_every_call(tmp_path):
    with ExternalCluster(tmp_path) as cluster, Client(cluster.address, timeout=2, set_as_default=False) as client:
        cluster.add_worker(client)
        session = Session(client)
        (future,) = session.submit_calls("constant", int, [()])
        session.get_result(future)
        cluster.scheduler.kill()
        cluster.scheduler.wait()
        calls = [
            session.get_target_task_count,
            lambda: session.query_shards("constant", int, [(future,)]),
            lambda: session.run_call("constant", int),
            lambda: session.get_result(future),
            lambda: Session(client),
        ]
        for call in calls:
            with pytest.raises(schuss.ResourceError, match="scheduler was lost"):
                call()
        wait_until(lambda: client.status == "closed")
        for call in calls:
            with pytest.raises(schuss.ResourceError, match="scheduler was lost"):
                call()
        session.close()
