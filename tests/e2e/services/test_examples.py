"""The examples of services, followed as their comments say. The container's is in `test_podman.py`."""

import hmac
import socket

import pytest

from tests.e2e.harness.actors import fetch
from tests.e2e.harness.puppets import reserved_port
from tests.paths import EXAMPLES

pytestmark = pytest.mark.shares_berth


def visit(berth, name):
    return fetch(berth.router, "GET", "/", headers={"Host": f"{name}.default.localhost"})


@pytest.mark.slow
def test_the_web_example_changes_its_greeting(berth):
    example = EXAMPLES / "web.yaml"
    berth.cli("apply", "-f", example)
    reply = visit(berth, "web")
    assert reply.headers["X-Signature"] == hmac.new(b"only an example", reply.body, "sha256").hexdigest()
    assert {visit(berth, "web").body for _ in range(6)} == {b"Hello from replica %d\n" % n for n in range(3)}

    changed = example.read_text().replace("greeting: Hello", "greeting: Ahoy")
    rehearsal = berth.cli("apply", "-f", "-", "--dry-run", stdin=changed).stdout
    assert '  ~ spec.data.greeting: "Hello" -> "Ahoy"\n  would restart service/web\n' in rehearsal
    assert berth.cli("apply", "-f", "-", stdin=changed).stdout.count("removed") == 3
    assert {visit(berth, "web").body for _ in range(6)} == {b"Ahoy from replica %d\n" % n for n in range(3)}

    berth.cli("delete", "-f", example)
    assert [berth.names(kind) for kind in ("service", "config", "secret")] == [[], [], []]


def test_the_dependencies_example_stocks_its_shop(berth):
    port = reserved_port(berth)
    example = (EXAMPLES / "dependencies.yaml").read_text().replace("tcpPort: 7450", f"tcpPort: {port}")

    berth.cli("apply", "-f", "-", stdin=example)

    assert visit(berth, "shop").body == b"For sale: 12 anchors\n"
    with socket.create_connection(("127.0.0.1", port)) as store:
        store.sendall(b"3 oars\n")
        assert store.recv(100) == b"3 oars\n"
    assert visit(berth, "shop").body == b"For sale: 3 oars\n"

    berth.cli("delete", "-f", "-", stdin=example)
    assert (berth.names("service"), berth.names("job")) == ([], [])
