import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from hpcpm.engine.slurm.keys import new_keys
from hpcpm.engine.tls import keep_errors_apart


def connected(security):
    ours, theirs = socket.socketpair()
    server = security.get_listen_args("scheduler")["ssl_context"]
    client = security.get_connection_args("worker")["ssl_context"]
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(client.wrap_socket, theirs)
        return server.wrap_socket(ours, server_side=True), other.result()


def test_a_broken_connection_leaves_the_next_one_whole(tmp_path):
    """Without the mend, this fails from OpenSSL 3.4 on."""
    keep_errors_apart()
    security = new_keys(tmp_path)
    (broken, gone), (whole, there) = connected(security), connected(security)
    with broken, whole, there:
        gone.close()
        with pytest.raises(OSError):
            broken.send(b"anyone there?")
        whole.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            whole.recv(1)
