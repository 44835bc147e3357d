"""Several servers on one PostgreSQL, through the loss of their leader and of their database."""

import itertools
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, IncompleteRead
from pathlib import Path
from threading import Event

import pytest

from berth.client import Client
from berth.client.location import local_address, local_token
from berth.model.errors import Unavailable
from tests.e2e.harness import manifests
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.machine import address_of
from tests.e2e.harness.waiting import PATIENCE_S, POLL_S, eventually, through_a_change_of_leader
from tests.servers import pgbouncer


@pytest.fixture
def cluster(database, tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


@contextmanager
def repeating(cluster, action):
    """Gives the growing list of results. An exception fails the block."""
    results, over = [], Event()

    def repeat():
        while not over.wait(POLL_S):
            if result := action():
                results.append(result)

    def goes_on():
        count = len(results)
        eventually(lambda: len(results) > count + 5 or (work.done() and work.result()))

    work = cluster.meanwhile(repeat)
    try:
        yield results, goes_on
    finally:
        over.set()
        work.result()


def writer(client, prefix):
    numbers = itertools.count()

    def write():
        name = f"{prefix}{next(numbers)}"
        with suppress(Unavailable):
            client.apply([manifests.document("Config", name, {"data": {"name": name}})])
            return name
        return None

    return write


def test_nothing_is_lost_with_the_leader_or_while_the_database_is_away(cluster, database, tmp_path):
    flags = ("--database", database.new_database(), "--snapshots", tmp_path / "snapshots")
    options = {"node_timeout": "15s", "env": {"BERTH_KEY_PASSPHRASE": "only for tests"}}
    first = cluster.server(*flags, **options)
    second, third = (cluster.server(*flags, name=name, wait=False, **options) for name in ("second", "third"))
    second.wait_until_ready()
    third.wait_until_ready()
    alone = options["env"] | {"BERTH_DATA_DIR": tmp_path / "with-no-snapshots"}
    assert "is another store" in first.run("server", "--port", 0, *flags[:2], env=alone, code=1).stderr
    servers = {local_address(each.folder): each for each in (first, second, third)}
    node = cluster.agent(env={"BERTH_SERVER": ",".join(servers)})

    def client_of(*addresses):
        return cluster.clean_ups.enter_context(Client(list(addresses), local_token(third.folder)))

    def taking_writes(*addresses):
        """The leader, once each of these servers has taken a write."""
        began, clients = time.monotonic(), [client_of(address) for address in addresses]
        for client in clients:
            eventually(writer(client, "probe"))
        print(f"Writes were taken after {time.monotonic() - began:.2f} s.")
        return clients[0].status()["api"]

    eventually(lambda: len(cluster.client.status()["standbys"]) == 2)
    shown = third.run("status").stdout
    assert (f"{cluster.api_url} (leader)" in shown, shown.count("(standby)")) == (True, 2)
    (actor,), web = cluster.actors("process", "a"), cluster.service("web")
    actor.count()
    attempt, programs, leader = actor.attempt, node.programs(), cluster.api_url

    with (
        repeating(cluster, writer(client_of(*servers), "c")) as (acknowledged, writes_go_on),
        repeating(cluster, actor.count) as (counts, answers_go_on),
    ):

        def recovered():
            writes_go_on()
            answers_go_on()
            anywhere = client_of(*servers)
            eventually(lambda: not anywhere.check_report()["unchecked"])

        recovered()
        (killed := servers[leader]).kill()
        leader = taking_writes(*set(servers) - {leader})
        killed.start()
        recovered()

        stopped = leader
        with servers[stopped].paused():
            leader = taking_writes(*set(servers) - {stopped})
            assert client_of(stopped, leader).status()["api"] == leader != stopped
            writes_go_on()
            eventually(lambda: not client_of(leader).check_report()["unchecked"])
        assert taking_writes(stopped) == leader
        recovered()

        database.stop()
        for address in servers:
            through_a_change_of_leader(lambda each=address: fetch(address_of(each), "GET", "/v1/ca").status == 503)
        database.start()
        leader = taking_writes(*servers)
        recovered()

        servers[leader].terminate()
        assert taking_writes(*set(servers) - {leader}) != leader
        servers[leader].start()
        recovered()

    assert set(acknowledged) <= set(cluster.names("config"))
    assert counts == list(range(2, 2 + len(counts)))
    assert (actor.attempt, node.programs(), web.status["restarts"]) == (attempt, programs, 0)
    for server in servers.values():
        server.run("check")


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["dies", "stays up read-only"])
def test_no_acknowledged_write_is_lost_in_a_fail_over_of_postgresql(database, tmp_path, fate):
    url = database.new_database()
    with database.standby() as replica, Cluster(tmp_path) as cluster:
        url = url.replace(database.address, f"{database.address},{replica.address}")
        flags = ("--database", url, "--snapshots", tmp_path / "snapshots")
        addresses = [local_address(cluster.server(*flags, name=name).folder) for name in ("first", "second")]
        node = cluster.agent(env={"BERTH_SERVER": ",".join(addresses)})
        client = cluster.clean_ups.enter_context(Client(addresses, local_token(cluster.machines[0].folder)))
        web, programs = cluster.service("web"), node.programs()
        eventually(lambda: "a fail-over can lose" in str(client.status()["warnings"]))
        database.configure("synchronous_standby_names", "*")
        eventually(lambda: "a fail-over can lose" not in str(client.status()["warnings"]))

        with repeating(cluster, writer(client, "c")) as (acknowledged, writes_go_on):
            writes_go_on()
            database.crash() if fate == "dies" else database.configure("default_transaction_read_only", "on")
            replica.promote()
            writes_go_on()

        eventually(lambda: not cluster.client.check_report()["unchecked"], despite=Unavailable)
        assert set(acknowledged) <= set(cluster.names("config"))
        assert (node.programs(), web.status["restarts"]) == (programs, 0)


@pytest.mark.slow
def test_servers_behind_pgbouncer_take_over_from_each_other(database, tmp_path):
    with pgbouncer(database) as pooler, Cluster(tmp_path) as cluster:
        url = database.new_database().replace(f"@{database.address}", f":hunter2@{pooler.address}")
        flags = ("--database", url, "--snapshots", tmp_path / "snapshots")
        leader, standby = cluster.server(*flags), cluster.server(*flags, name="standby")
        assert "hunter2" not in Path(f"/proc/{leader.process.pid}/cmdline").read_text()
        addresses = [local_address(each.folder) for each in (leader, standby)]
        client = cluster.clean_ups.enter_context(Client(addresses, local_token(leader.folder)))

        with repeating(cluster, writer(client, "c")) as (acknowledged, writes_go_on):
            writes_go_on()
            leader.kill()
            writes_go_on()

        leader.start()
        assert client.status()["api"] == addresses[1]
        assert set(acknowledged) <= set(cluster.names("config"))
        cluster.cli("backup", tmp_path / "cluster.backup")


@pytest.mark.slow
def test_a_standby_carries_a_nodes_link_and_a_watch_and_cuts_them_with_its_leader(cluster, database, tmp_path):
    flags = ("--database", database.new_database(), "--snapshots", tmp_path / "snapshots")
    leader, standby = cluster.server(*flags), cluster.server(*flags, name="standby")
    over_tls = local_address(standby.folder).replace("http:", "https:")
    cluster.agent(env={"BERTH_SERVER": over_tls})
    client = cluster.clean_ups.enter_context(Client([over_tls], local_token(leader.folder)))
    client.apply([manifests.job("hello", "echo hello")])
    client.wait("job", "hello", "Succeeded")

    with closing(HTTPConnection(*address_of(over_tls), timeout=PATIENCE_S)) as connection:
        token = local_token(standby.folder).strip()
        connection.request("GET", "/v1/events?watch=true", headers={"Authorization": f"Bearer {token}"})
        with connection.getresponse() as watch:
            assert b'"seq"' in watch.readline()
            with leader.paused():
                with pytest.raises((IncompleteRead, ConnectionError)):
                    watch.read()
                eventually(writer(client, "c"))
                eventually(lambda: not client.check_report()["unchecked"])
                assert b"".join(client.logs("job", "hello")) == b"hello\n"
    through_a_change_of_leader(lambda: fetch(address_of(cluster.api_url), "GET", "/v1/ca").status == 200)
