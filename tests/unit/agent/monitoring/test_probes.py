"""The check of an actor that has no probe which asks its program anything."""

import asyncio
import socket
from contextlib import closing

import pytest

from berth.agent.monitoring.probes import ActorProbe, Target
from berth.model.attempts import Address, Launch
from berth.model.names import Key, Kind
from berth.model.spec.tasks import Probe, Task


def probe_of(port, ready):
    launch = Launch(attempt="a1", workload=Key.of(Kind.ACTOR, "a"), task=Task(ready=ready), start_timeout_s=1)
    return closing(ActorProbe(Target(launch, Address(*port.getsockname()), None)))


@pytest.fixture
def port():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        port.setblocking(False)
        yield port


async def test_it_fails_until_the_program_itself_hangs_up_and_takes_one_place_in_the_backlog(port):
    port.listen()
    with probe_of(port, Probe(tcp=True, timeout="100ms")) as probe:
        assert [await probe.passes() for _ in range(3)] == [False] * 3
        connection, _ = await asyncio.get_running_loop().sock_accept(port)
        with connection:
            assert connection.recv(1) == b""
        assert await probe.passes()
    with pytest.raises(BlockingIOError):
        port.accept()


@pytest.mark.parametrize(("ready", "passes"), [(None, True), (Probe(tcp=True), False)])
async def test_a_closed_port_counts_only_against_a_program_that_is_meant_to_listen(port, ready, passes):
    with probe_of(port, ready) as probe:
        assert await probe.passes() is passes
