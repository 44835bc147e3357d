"""`berth e2b env`: the variables that point E2B's SDKs at Berth."""

import json
import shlex
from contextlib import suppress
from urllib.parse import urlsplit

import click

from berth.cli import options
from berth.cli.commands.actors import authorities
from berth.cli.render.output import echo, print_data
from berth.client import Json
from berth.client.location import Location, locator
from berth.client.transport.io import BlockingIo, run
from berth.client.transport.requests import Transport
from berth.model.errors import Forbidden, Unavailable
from berth.model.names import DEFAULT_NAMESPACE
from berth.net.addresses import ROUTER_PORT, ServerAddress
from berth.net.e2b import API_PATH, SANDBOX_PATH, domain, key_of, wildcard_domain

KEY_NAME = "e2b"


@click.group()
def e2b() -> None:
    """Run programs that are written for E2B."""


@e2b.command()
@options.namespace_option(None, "The namespace of the sandboxes.  [default: the token's own, or default]")
@options.output_option("json")
def env(namespace: str | None, output: str | None) -> None:
    """Print the variables that point E2B's SDKs at Berth, for `eval "$(berth e2b env)"`.

    An admin gets an editor's token of the namespace as the key, and the same one each time until it is revoked.
    An editor of one namespace gets their own.
    """
    location = locator(None, None)()
    *others, last = location.addresses
    for address in others:
        with suppress(Unavailable):
            return _print(_variables(address, location.token, namespace), output)
    return _print(_variables(last, location.token, namespace), output)


def _print(variables: dict[str, str], output: str | None) -> None:
    if output:
        print_data(variables, output)
    else:
        for name, value in variables.items():
            echo(f"export {name}={shlex.quote(value)}")


def _variables(address: ServerAddress, token: str, namespace: str | None) -> dict[str, str]:
    """The SDKs go where this went. The server's own idea of its address may be of no use from here."""
    transport = Transport(lambda: Location((address,), token), BlockingIo(), patience_s=0)
    try:
        session, status = (run(transport.call("GET", path, {})) for path in ("/v1/session", "/v1/status"))
        namespace = namespace or session["namespace"] or DEFAULT_NAMESPACE
        key = _key(transport, token, session, namespace)
        routes = run(transport.call("GET", "/v1/routes", {"namespace": namespace}))["items"]
    finally:
        run(transport.close())
    port, (wildcard, by_cluster) = urlsplit(status["router"] or "").port or ROUTER_PORT, _wildcard(routes)
    return {
        "E2B_API_KEY": key,
        "E2B_API_URL": address.url + API_PATH,
        "E2B_VOLUME_API_URL": address.url + API_PATH,
        "E2B_SANDBOX_URL": address.url + SANDBOX_PATH,
        "E2B_DOMAIN": wildcard_domain(wildcard, port) if wildcard else domain(namespace, address.host, port),
        **authorities.variables(address, token, wildcard if by_cluster else None),
    }


def _wildcard(routes: list[Json]) -> tuple[str | None, bool]:
    """The domain that the server gives sandboxes, if it is a Route's, and whether the cluster's CA signs for that."""
    for route in routes:
        if not route["spec"]["paths"] and route["status"]["reason"] != "HostTaken":
            return route["spec"]["host"].removeprefix("*."), route["status"]["certificate"] in (None, "cluster")
    return None, False


def _key(transport: Transport, token: str, session: Json, namespace: str) -> str:
    if session["role"] == "admin":
        wanted = {"role": "editor", "namespace": namespace, "name": KEY_NAME}
        token = run(transport.call("POST", "/v1/tokens", {"reuse": True}, json.dumps(wanted).encode()))["token"]
    elif (session["role"], session["namespace"]) != ("editor", namespace):
        token = ""
    if (key := key_of(token)) is None:
        mend = f"Ask an admin for `berth token create --role editor -n {namespace}`, and set BERTH_TOKEN to it."
        raise Forbidden(f'A key is an editor\'s token for the namespace "{namespace}" alone. {mend}')
    return key
