"""Keeps one broken TLS connection from ending the others of its thread.

From version 3.4, OpenSSL notes a failed system call in a queue that all of a thread's connections
share. Python leaves the note there, and then blames the next connection that has nothing to read
(CPython's issue 148594). Dask has all its connections in one thread, and workers come and go.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def _clearing_errors(method: Callable[..., Any]) -> Any:
    def call(self: ssl.SSLSocket, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(self, *arguments, **keywords)
        except OSError as error:
            if not isinstance(error, ssl.SSLError):
                # Python has no call that only empties the queue, but it does so on this refusal.
                with suppress(ssl.SSLError):
                    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")
            raise

    return call


class _Socket(ssl.SSLSocket):
    do_handshake = _clearing_errors(ssl.SSLSocket.do_handshake)
    read = _clearing_errors(ssl.SSLSocket.read)
    send = _clearing_errors(ssl.SSLSocket.send)


def keep_errors_apart() -> None:
    """For this process's later connections, since Dask makes its own contexts."""
    if ssl.SSLContext.sslsocket_class is ssl.SSLSocket:
        ssl.SSLContext.sslsocket_class = _Socket
