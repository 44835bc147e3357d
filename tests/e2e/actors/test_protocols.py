"""TLS, HTTP/2 and gRPC at the router, with real clients that trust nothing but the cluster's `ca.crt`."""

import json
import socket
import ssl
import subprocess
import sys
from base64 import b64encode
from hashlib import sha256
from pathlib import Path
from queue import SimpleQueue

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.e2e.dashboard.browser import CHROMIUM, chromium
from tests.e2e.harness import grpc_program
from tests.e2e.harness.manifests import document
from tests.e2e.harness.routes import route
from tests.e2e.harness.waiting import PATIENCE_S

TALK = """() => new Promise(resolve => {
    const socket = new WebSocket(`wss://${location.host}/socket`)
    let answer
    socket.onopen = () => socket.send("hello")
    socket.onmessage = ({data}) => { answer = data; socket.close(1000) }
    socket.onclose = ({code}) => resolve([answer, code, performance.getEntriesByType("navigation")[0].nextHopProtocol])
})"""


def authority_of(cluster):
    return cluster.machines[0].folder / "ca.crt"


def curl(cluster, url, *options):
    """The version of HTTP, and the program's answer."""
    command = ["curl", "-q", "-sSf", "--noproxy", "*", "--cacert", authority_of(cluster), "-w", "\n%{http_version}"]
    done = subprocess.run([*command, *options, url], capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    body, _, version = done.stdout.rpartition("\n")
    return version, body


def key_digest(cluster, host):
    """Chromium takes no file of authorities, so it is given the key of a certificate that has been verified here."""
    context = ssl.create_default_context(cafile=authority_of(cluster))
    with context.wrap_socket(socket.create_connection(cluster.router), server_hostname=host) as connection:
        key = x509.load_der_x509_certificate(connection.getpeercert(binary_form=True)).public_key()
    return b64encode(sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).digest()).decode()


def channel_to(cluster, node, host):
    credentials = grpc.ssl_channel_credentials(authority_of(cluster).read_bytes())
    options = [("grpc.ssl_target_name_override", host), ("grpc.enable_http_proxy", 0)]
    return grpc.secure_channel(f"127.0.0.1:{node.router[1]}", credentials, options)


def grpc_actor(cluster, **options):
    files, command = {"program.py": Path(grpc_program.__file__).read_text()}, [sys.executable, "program.py"]
    task = {"files": files, "command": command, "ready": {"tcp": True}}
    return cluster.actors("gvisor", "g", template="grpc", **task, **options)[0]


def count(channel, messages, **options):
    return channel.stream_stream("/test.Counter/Count")(iter(messages), timeout=PATIENCE_S, **options)


@pytest.mark.shares_berth
def test_curl_and_a_browser_reach_an_actor_over_tls(berth):
    (a,) = berth.actors("process", "a")
    port = berth.router[1]
    for expected, (version, url, *options) in enumerate(
        [
            ("2", f"https://{a.host}:{port}"),
            ("1.1", f"https://{a.host}:{port}", "--http1.1"),
            ("2", f"http://{a.host}:{port}", "--http2-prior-knowledge"),
            ("2", f"https://127.0.0.1:{port}", "-H", "Host: a.default"),
        ],
        start=1,
    ):
        used, body = curl(berth, f"{url}/count", "-d", "", *options)
        assert (used, json.loads(body)["count"]) == (version, expected)

    with socket.create_connection(berth.router) as connection:  # A name that is not ASCII leaves no traceback.
        hello = ssl.MemoryBIO()
        with pytest.raises(ssl.SSLWantReadError):
            ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname=a.host).do_handshake()
        connection.sendall(hello.read().replace(b"default", b"d\xe9fault"))
        assert connection.recv(1) == b"\x15"

    if not CHROMIUM:
        pytest.skip("there is no `chromium` on PATH")
    with chromium(f"--ignore-certificate-errors-spki-list={key_digest(berth, a.host)}") as browser:
        page = browser.new_page()
        a.suspend()
        page.goto(f"https://{a.host}:{port}/ready")
        answer, code, protocol = page.evaluate(TALK)
    assert ("hello" in answer, code, protocol) == (True, 1000, "h2")


@pytest.mark.gvisor
@pytest.mark.shares_berth
def test_grpc_stream_wakes_an_actor_and_keeps_it_awake_but_its_channel_does_not(berth):
    idle = {"freezeAfter": "100ms", "suspendAfter": "300ms"}
    g, (other,) = grpc_actor(berth, idle=idle), berth.actors("process", "other", idle=idle)
    with channel_to(berth, berth.node, g.host) as channel:
        assert list(count(channel, [b"", b""])) == [b"1", b"2"]
        g.wait("Suspended")

        messages = SimpleQueue()
        try:
            answers = count(channel, iter(messages.get, None))
            messages.put(b"")
            assert next(answers) == b"3"
            attempt = g.attempt
            other.count()
            other.wait("Suspended")
            messages.put(b"")
            assert (g.state, g.attempt, next(answers)) == ("Running", attempt, b"4")
        finally:
            messages.put(None)
        assert list(answers) == []


@pytest.mark.gvisor
@pytest.mark.slow
def test_a_call_that_a_suspend_cuts_is_told_so(cluster):
    node, g, messages = cluster.up(), grpc_actor(cluster), SimpleQueue()
    with channel_to(cluster, node, "g.default.localhost") as channel:
        try:
            answers = count(channel, iter(messages.get, None))
            messages.put(b"")
            assert next(answers) == b"1"
            g.suspend()
            assert "was suspended" in answers.details()
        finally:
            messages.put(None)


@pytest.mark.gvisor
@pytest.mark.slow
def test_grpc_reaches_any_port_from_any_router_but_only_with_the_token(cluster):
    nodes = [cluster.up(), cluster.agent("n2")]
    g = grpc_actor(cluster, spec={"access": "token"})
    token = [("x-berth-token", cluster.api("POST", "/v1/actors/g/token").json["token"])]
    for expected, node in enumerate(nodes, start=1):
        with channel_to(cluster, node, "g.default.p3000.localhost") as channel:
            assert count(channel, [b""]).code() == grpc.StatusCode.UNAUTHENTICATED
            assert list(count(channel, [b""], metadata=token)) == [b"%d" % expected]
        g.suspend()


@pytest.mark.gvisor
@pytest.mark.shares_berth
def test_grpc_passes_through_a_route_over_tls_to_an_actor_and_to_an_alias_of_it(berth):
    g = grpc_actor(berth, spec={"access": "token"})
    token = [("x-berth-token", berth.api("POST", "/v1/actors/g/token").json["token"])]
    berth.apply(
        document("ServiceAlias", "front", {"to": "g", "ports": [{"port": 80, "targetPort": 3000}]}),
        route("rpc", "rpc.example.test", ("/test.Counter", "g")),
        route("aliased", "aliased.example.test", ("/", "front")),
    )
    for expected, name in enumerate(("rpc", "aliased"), start=1):
        berth.wait("route", name, "Ready")
        with channel_to(berth, berth.node, f"{name}.example.test") as channel:
            assert count(channel, [b""]).code() == grpc.StatusCode.UNAUTHENTICATED
            assert list(count(channel, [b""], metadata=token)) == [b"%d" % expected]
        g.suspend()
