"""Telling a stopped server from a slow response."""

import socket

import pytest

from berth.client.transport import connection
from berth.client.transport.io import BlockingSocket, run
from berth.net.addresses import ServerAddress


@pytest.fixture
def status_of(monkeypatch):
    """Asks a server that is silent but for what `on_probe` has it send."""
    monkeypatch.setattr(connection, "PROBE_AFTER_S", 0.01)
    ours, theirs = socket.socketpair()

    def ask(on_probe):
        async def probe():
            on_probe(theirs)

        made = connection.Connection(ServerAddress.parse("a"), BlockingSocket(ours), 60, probe)
        return run(made.request("GET", "/", {}))

    with ours, theirs:
        yield ask


def test_a_silent_server_that_answers_probes_is_waited_for(status_of):
    sent = iter([b"", b"", b"HTTP/1.1 204 No Content\r\n\r\n"])
    assert status_of(lambda server: server.sendall(next(sent))) == 204


def test_a_silent_server_that_fails_a_probe_is_given_up(status_of):
    def fail(_):
        raise ConnectionError("stopped")

    with pytest.raises(ConnectionError, match="stopped"):
        status_of(fail)
