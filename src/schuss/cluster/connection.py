"""Connect to a Dask cluster, or start one on this machine."""

import logging
import numbers
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.machinery import ModuleSpec
from typing import Any, cast

import dask.config
from distributed import Client, LocalCluster
from distributed.deploy import Cluster

from schuss.cluster.session import Session, translate_scheduler_errors
from schuss.cluster.tls import LocalSecurity
from schuss.cluster.versions import check_cluster_versions
from schuss.errors import OptionError, ResourceError, format_option
from schuss.options import POSITIVE_INTEGER, check_value
from schuss.parallel import count_cores

CONNECT_TIMEOUT_SECONDS = 5

LOCAL_CLUSTER_CONFIG: dict[str, Any] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # This monitoring is only for the dashboard, and takes a tenth of a core from the workers.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
}

IGNORE_SIGINT_SCRIPT = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"
"""A terminal sends Ctrl-C to the workers too, but the calling process must be the one that stops them."""


@contextmanager
def open_session(cluster: Client | Cluster | str | int, thread_count: int | None) -> Iterator[Session]:
    """Yield a session on a client, a cluster, an address or a number of new local workers.

    Only the clients and processes that this function starts are closed afterward.
    """
    with ExitStack() as stack:
        if isinstance(cluster, numbers.Number):
            check_value("cluster", cluster, POSITIVE_INTEGER)
            cluster = stack.enter_context(start_local_cluster(int(cast(int, cluster)), thread_count))
        elif not (isinstance(cluster, Client | str) or hasattr(cluster, "scheduler_address")):
            raise OptionError(
                f"{format_option('cluster')} must be a Dask client, a scheduler's address or a count of workers, "
                f"not {cluster!r}."
            )
        client = cluster if isinstance(cluster, Client) else stack.enter_context(_connect_client(cluster))
        if client.status != "running" or client.asynchronous:
            raise ResourceError("The Dask client is closed or asynchronous. Pass an open, synchronous one.")
        with translate_scheduler_errors(client):
            check_cluster_versions(client)
        yield stack.enter_context(closing(Session(client)))


def _connect_client(cluster: Cluster | str) -> Client:
    """Return a new client that does not become Dask's default."""
    try:
        return Client(cluster, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ResourceError(
            f"Cannot reach a Dask scheduler at {cluster} ({error}). Give the address that `dask scheduler` prints."
        ) from None


@contextmanager
def start_local_cluster(worker_count: int, threads: int | None = None) -> Iterator[LocalCluster]:
    """Yield worker processes with ``threads`` threads in total. They listen only on 127.0.0.1, and serve no pages.

    Every connection needs a TLS certificate that is generated for this cluster, so other local users cannot connect.
    """
    try:
        security = LocalSecurity.temporary()
    except ImportError:
        raise ResourceError("Local workers need cryptography. Install it with: pip install '.[cluster]'") from None
    with (
        dask.config.set(LOCAL_CLUSTER_CONFIG),
        _isolate_calling_process(),
        tempfile.TemporaryDirectory(prefix="schuss-") as directory,
        dask.config.set(temporary_directory=directory),
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=max(1, (threads or count_cores()) // worker_count),
            processes=True,
            host="127.0.0.1",
            protocol="tls://",
            security=security,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
            preload=[IGNORE_SIGINT_SCRIPT],
        ) as cluster,
    ):
        yield cluster


@contextmanager
def _isolate_calling_process() -> Iterator[None]:
    """Prevent spawned workers from rerunning the main script, and restore the environment variables that Dask sets."""
    main_module = sys.modules["__main__"]
    original_spec = main_module.__spec__
    variable_names = [*dask.config.get("distributed.nanny.pre-spawn-environ"), "PYTHONHASHSEED"]
    original_values = {name: os.environ.get(name) for name in variable_names}
    main_module.__spec__ = ModuleSpec("__main__", None)  # multiprocessing does not import a main module of this name
    try:
        yield
    finally:
        main_module.__spec__ = original_spec
        for name, value in original_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
