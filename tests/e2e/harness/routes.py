"""Routes as their visitors meet them, and the DNS and ACME servers around them. Both listen on loopback alone."""

import json
import os
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import pytest

from tests.certificates import self_signed
from tests.e2e.harness.actors import Reply
from tests.e2e.harness.manifests import document
from tests.e2e.harness.waiting import PATIENCE_S, eventually


def route(name, host, *paths, namespace="default", **spec):
    """Each path is a prefix and a name."""
    listed = [{"prefix": prefix, "to": to} for prefix, to in paths]
    return document("Route", name, {"host": host, "paths": listed} | spec, namespace=namespace)


def authority_of(cluster):
    return (cluster.machines[0].folder / "ca.crt").read_text()


def visit(address, host, path="/", *, trusting, method="GET", headers=None):
    """One request over TLS, whose certificate must be for the host."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=trusting)
    with closing(HTTPConnection(host)) as connection:
        connection.sock = context.wrap_socket(socket.create_connection(address, PATIENCE_S), server_hostname=host)
        connection.request(method, path, headers=headers or {})
        response = connection.getresponse()
        return Reply(response.status, dict(response.headers), response.read())


@contextmanager
def resolving(domain, address, port=0):
    """A DNS server that knows only the names under one domain. Gives its port."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            reply = dns.message.make_response(dns.message.from_wire(self.request[0]))
            (asked,) = reply.question
            if not asked.name.to_text().lower().endswith(f".{domain}."):
                reply.set_rcode(dns.rcode.NXDOMAIN)
            elif asked.rdtype == dns.rdatatype.A:
                reply.answer.append(dns.rrset.from_text(asked.name, 60, "IN", "A", address))
            self.request[1].sendto(reply.to_wire(), self.client_address)

    with socketserver.UDPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


class Pebble:
    """Let's Encrypt's small ACME server."""

    def __init__(self, folder):
        if not shutil.which("pebble"):
            pytest.skip("needs pebble")
        self._folder, self._own = folder, self_signed("localhost")
        for name, text in self._own.items():
            (folder / name).write_text(text)
        self._port, self._management_port = _free_port(), _free_port()
        self.flags = ("--acme-directory", f"https://localhost:{self._port}/dir", "--acme-ca", folder / "tls.crt")

    @contextmanager
    def running(self, dns_port, router_port, lifetime_s):
        """It checks hosts at the router's port. Gives the root of what it signs."""
        settings = {
            "listenAddress": f"127.0.0.1:{self._port}",
            "managementListenAddress": f"127.0.0.1:{self._management_port}",
            "certificate": "tls.crt",
            "privateKey": "tls.key",
            "httpPort": router_port,
            "tlsPort": router_port,
            "certificateValidityPeriod": lifetime_s,
        }
        (self._folder / "pebble.json").write_text(json.dumps({"pebble": settings}))
        command = ["pebble", "-config", "pebble.json", "-dnsserver", f"127.0.0.1:{dns_port}"]
        env = {"PATH": os.environ["PATH"], "PEBBLE_VA_NOSLEEP": "1", "PEBBLE_WFE_NONCEREJECT": "0"}
        with subprocess.Popen(command, cwd=self._folder, env=env, stdin=subprocess.DEVNULL) as process:
            try:
                eventually(lambda: self._get(self._port, "/dir"), despite=ConnectionError)
                yield eventually(lambda: self._get(self._management_port, "/roots/0"), despite=ConnectionError)
            finally:
                process.kill()

    def _get(self, port, path):
        return visit(("127.0.0.1", port), "localhost", path, trusting=self._own["tls.crt"]).body.decode()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
