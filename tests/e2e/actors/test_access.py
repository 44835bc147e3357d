"""Who reaches an actor with no token under `access: auto`, through real nginx and from real Chromium."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.e2e.dashboard.browser import CHROMIUM, chromium
from tests.e2e.harness import manifests
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.waiting import eventually
from tests.servers import free_port

NGINX = shutil.which("nginx")
PROXIES = {
    "bare": "",
    "usual": "proxy_http_version 1.1; proxy_set_header X-Forwarded-For $remote_addr;",
    "silent": 'proxy_http_version 1.1; proxy_set_header Connection "";',
}
ATTEMPTS = """async (url) => {
  const settled = (each, done) => new Promise((resolve) => (each[done] = each.onerror = ({ type }) => resolve(type)));
  await fetch(`${url}/count`, { method: "POST", mode: "no-cors", referrerPolicy: "no-referrer" });
  await settled(Object.assign(new Image(), { referrerPolicy: "no-referrer", src: url }), "onload");
  return settled(new WebSocket(`${url.replace("http", "ws")}/socket`), "onopen");
}"""

pytestmark = pytest.mark.shares_berth


@contextmanager
def nginx(folder, router):
    """A proxy for each of `PROXIES`. Started by root, its workers run under a system account."""
    ports = {name: free_port() for name in PROXIES}
    passing = f"proxy_pass http://{router[0]}:{router[1]}; proxy_set_header Host $host;"
    servers = (f"server {{ listen 127.0.0.1:{ports[n]}; location / {{ {passing} {PROXIES[n]} }} }}" for n in ports)
    paths = (f"{use}_temp_path temp;" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    http = " ".join(("access_log off;", *paths, *servers))
    (folder / "nginx.conf").write_text(f"daemon off; pid nginx.pid; events {{}} http {{ {http} }}")

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["silent"])) == 0

    with subprocess.Popen([NGINX, "-p", folder, "-e", "stderr", "-c", "nginx.conf"]) as process:
        try:
            eventually(listens)
            yield {name: ("127.0.0.1", port) for name, port in ports.items()}
        finally:
            process.terminate()


@pytest.mark.skipif(not NGINX or os.geteuid() != 0, reason="takes root, and `nginx` on PATH")
def test_a_proxy_on_loopback_opens_no_actor(berth, tmp_path):
    (a,) = berth.actors("process", "a")
    token = berth.client.actors.get("a").token()
    with nginx(tmp_path, berth.router) as proxies:
        for state in ("Suspended", "Running"):
            for proxy in proxies.values():
                for host in (a.host, "a.default.example.com"):
                    assert fetch(proxy, "POST", "/count", None, {"Host": host}).status == 401
            assert a.state == state
            fields = {"Host": "a.default.example.com", "X-Berth-Token": token}
            assert {fetch(proxy, "GET", "/", None, fields).status for proxy in proxies.values()} == {200}

    assert fetch(berth.router, "POST", "/count", None, {"ate-target-actor": "default/a"}).json["count"] == 1


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="there is no `chromium` on PATH")
def test_a_page_reaches_its_own_actor_and_no_other(berth):
    a, b = berth.actors("process", "a", "b")
    own, other, rebound = (f"http://{host}:{berth.router[1]}" for host in (a.host, b.host, "a.default.example"))

    with chromium("--host-resolver-rules=MAP *.example 127.0.0.1") as browser:
        page = browser.new_page()
        for site, status in ((other, 200), (rebound, 401)):
            assert page.goto(site).status == status
            assert page.evaluate(ATTEMPTS, own) == "error"
        assert (page.evaluate(ATTEMPTS, rebound), a.state) == ("error", "Suspended")
        with page.expect_navigation() as led_there:
            page.evaluate("(url) => { location = url; }", own)
        assert led_there.value.status == 401

        assert page.goto(own).status == 200
        assert page.evaluate(ATTEMPTS, own) == "open"
        page.goto(other)
        assert page.evaluate(ATTEMPTS, own) == "error"

    assert a.count() == 2


def test_a_caller_does_not_get_the_log_of_what_has_failed(berth):
    task = {"runtime": "process", "command": ["sh", "-c", "echo password=$((6 * 7)); exit 3"]}
    berth.apply(manifests.document("Service", "web", {"task": task, "restart": "never"}))
    assert "password=42" in berth.wait("service", "web", "Failed")["message"]

    reply = fetch(berth.router, "GET", "/", None, {"Host": "web.default"})

    reason = reply.json["reason"]
    assert (reply.status, reply.json["message"]) == (
        502,
        f'"web.default" cannot be served ({reason}). Ask `berth why`.',
    )
