"""A daemon with few file descriptors, and clients that would take them all."""

import socket
import ssl
from contextlib import ExitStack, suppress

import pytest

from tests.e2e.harness.actors import fetch
from tests.e2e.harness.machine import address_of

HALF_A_HEAD = b"GET /v1/status HTTP/1.1\r\nHost: x\r\nX-"


def half_a_handshake():
    sent, context = ssl.MemoryBIO(), ssl.create_default_context()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="localhost").do_handshake()
    return sent.read()[:100]


def is_open(connection):
    try:
        return bool(connection.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK))
    except BlockingIOError:
        return True
    except ConnectionError:
        return False


@pytest.mark.parametrize("ports", [["api"], pytest.param(["api", "router"], marks=pytest.mark.slow)], ids=" and ".join)
def test_520_connections_that_stall_leave_a_daemon_of_512_descriptors_answering(cluster, ports):
    node = cluster.up(prefix=("prlimit", "--nofile=512:512"))
    (actor,) = cluster.actors("process", "a")
    addresses = {"api": address_of(cluster.api_url), "router": node.router}

    for sent in (HALF_A_HEAD, half_a_handshake(), b""):
        with ExitStack() as stack:
            stalled = [
                stack.enter_context(socket.create_connection(addresses[port])) for port in ports for _ in range(520)
            ]
            for connection in stalled:
                with suppress(ConnectionError):
                    connection.sendall(sent)

            assert cluster.api("GET", "/v1/status").status == 200
            assert fetch(node.router, "GET", "/ready", headers={"Host": actor.host}).status == 200
            assert sum(map(is_open, stalled)) <= 128 * len(ports)
    assert "Too many open files" not in node.output
