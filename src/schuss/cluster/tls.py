"""Dask's temporary credentials, with TLS sockets that isolate the errors of their connections.

CPython leaves a broken pipe in OpenSSL's error queue, which belongs to the thread, and then raises it on the next
healthy connection that has nothing to read (https://github.com/python/cpython/issues/148594). Dask serves all its
connections on one thread and closes many, so it would lose workers at random.
"""

import functools
import ssl
from collections.abc import Callable
from typing import Any

from distributed import Security


def _clear_error_queue_on_failure(method: Callable[..., Any]) -> Any:
    """Wrap a socket ``method``, so that a failure leaves nothing in OpenSSL's error queue."""

    @functools.wraps(method)
    def call_method(socket: ssl.SSLSocket, *args: Any, **options: Any) -> Any:
        try:
            return method(socket, *args, **options)
        except OSError as error:
            if not isinstance(error, ssl.SSLError):
                # The ssl module has no call for this, but clears the queue whenever it creates a connection object.
                socket.context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=socket.server_side)
            raise

    return call_method


class IsolatedSocket(ssl.SSLSocket):
    """A TLS socket whose errors do not affect the other sockets of its thread."""

    do_handshake = _clear_error_queue_on_failure(ssl.SSLSocket.do_handshake)
    read = _clear_error_queue_on_failure(ssl.SSLSocket.read)
    send = _clear_error_queue_on_failure(ssl.SSLSocket.send)


class LocalSecurity(Security):  # type: ignore[misc]
    """Dask's `Security`, whose connections use `IsolatedSocket`."""

    def get_connection_args(self, role: str) -> dict[str, Any]:
        return _use_isolated_sockets(super().get_connection_args(role))

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return _use_isolated_sockets(super().get_listen_args(role))


def _use_isolated_sockets(arguments: dict[str, Any]) -> dict[str, Any]:
    """Set the socket class of the SSL context in ``arguments``, and return them."""
    arguments["ssl_context"].sslsocket_class = IsolatedSocket
    return arguments
