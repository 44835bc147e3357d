"""E2B's network settings as an outbound rule, and back. A sandbox has its own, which opens no private range."""

from ipaddress import IPv4Network, collapse_addresses
from typing import Any

import msgspec
from aiohttp import web
from msgspec import field

from berth.core.workloads.outbound import closure, obstacle
from berth.model.destinations import is_public
from berth.model.errors import Conflict, Forbidden, Invalid
from berth.model.spec.tasks import PUBLIC, Outbound
from berth.server.auth.grants import Grant
from berth.server.e2b.sandbox import Sandbox, find
from berth.server.e2b.wire import Request, no_content, read_json, unsupported
from berth.server.operations.actors.outbound import OutboundChoice, set_outbound
from berth.server.operations.base import Context
from berth.validation.outbound import MAX_ENTRIES, check_outbound, read_cidr, read_entry
from berth.validation.wording import quoted

_EVERYWHERE, _ALL_IPV6 = IPv4Network(PUBLIC), "::/0"
_WITHOUT = (
    "For a sandbox with no network, pass allow_internet_access=False (in JavaScript, allowInternetAccess: false) "
    "and no allow_out."
)


class Egress(Request, kw_only=True):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    egress_proxy: Any = None
    rules: Any = None


class Network(Egress, kw_only=True):
    """As a new sandbox has it."""

    allow_public_traffic: bool | None = None
    mask_request_host: str | None = None
    expose_localhost_ports: bool | None = None
    https_ports: list[int] | None = None


class _Update(Egress, kw_only=True):
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")


async def update(context: Context, grant: Grant, http: web.Request) -> web.Response:
    asked, box = await read_json(http, _Update), await find(context, grant, http.match_info["id"])
    rule = outbound_of(asked, asked.allow_internet_access)
    if rule.allow and (cause := closure(context.control.cluster, box.key.namespace)):
        raise Forbidden(f"This sandbox can have no network. {cause}")
    await set_outbound(context, grant, box.key, OutboundChoice(msgspec.to_builtins(rule)))
    return no_content()


def outbound_for_new(context: Context, namespace: str, network: Network | None, internet: bool | None) -> Any:
    """An Actor's `outbound`. In a closed namespace, a request that says nothing of the network gets none."""
    network = network or Network()
    if network.mask_request_host:
        raise unsupported("network.maskRequestHost")
    if network.https_ports:
        raise unsupported("network.httpsPorts")
    if network.expose_localhost_ports is False:
        raise unsupported("hiding ports that listen on loopback (network.exposeLocalhostPorts)")
    rule = outbound_of(network, internet)
    if rule.allow and (cause := closure(context.control.cluster, namespace)):
        if internet or network.allow_out or network.deny_out:
            raise Forbidden(f"{cause} {_WITHOUT} Older clients ask for the internet by default.")
        rule = Outbound()
    if rule.allow and (cause := obstacle(context.control.cluster)):  # Or its client would give up before it was told.
        raise Conflict(f"{cause} {_WITHOUT}")
    return msgspec.to_builtins(rule)


def outbound_of(asked: Egress, internet: bool | None) -> Outbound:
    if asked.rules:
        raise unsupported("network.rules, which change the headers of a sandbox's requests")
    if asked.egress_proxy is not None:
        raise unsupported("network.egressProxy")
    allowed, denied = _read_allowed(asked.allow_out or []), _read_denied(asked.deny_out or [])
    has_names = any(isinstance(each, str) for each in allowed)
    if _EVERYWHERE in allowed:  # It outranks all that is denied.
        return Outbound(allow=(PUBLIC,))
    if internet is False or _EVERYWHERE in denied:
        return check_outbound(Outbound(allow=tuple(map(str, allowed)), dns=has_names or not allowed))
    if has_names:
        raise Invalid(
            f"network.allowOut has host names, but the rest of the internet is open. Add {PUBLIC} to denyOut."
        )
    return check_outbound(Outbound(allow=(PUBLIC, *map(str, allowed)), deny=tuple(map(str, denied))))


def _read_allowed(entries: list[str]) -> list[IPv4Network | str]:
    allowed = []
    for text in _bounded("allowOut", entries):
        try:
            allowed.append(entry := read_entry(text, ()))
        except Invalid as error:
            raise Invalid(f"network.allowOut: {error.message}") from None
        if isinstance(entry, IPv4Network) and entry != _EVERYWHERE and not is_public(entry):
            cause = "has private or special addresses, which a sandbox never reaches"
            raise Invalid(f"network.allowOut: {quoted(text)} {cause}. List only public ones.")
    return allowed


def _read_denied(entries: list[str]) -> list[IPv4Network]:
    texts = [each for each in _bounded("denyOut", entries) if each != _ALL_IPV6]  # A sandbox has none.
    try:
        return list(collapse_addresses(read_cidr(text, ()) for text in texts))
    except Invalid as error:
        raise Invalid(f"network.denyOut: {error.message}") from None


def _bounded(name: str, entries: list[str]) -> list[str]:
    if len(entries) >= MAX_ENTRIES:  # The public internet may take one.
        raise Invalid(f"network.{name} has more than {MAX_ENTRIES - 1} entries. Write fewer and wider ones.")
    return entries


def has_internet(box: Sandbox) -> bool:
    """For `allowInternetAccess`."""
    return bool(_rule_of(box).allow)


def shown(box: Sandbox) -> dict[str, list[str]]:
    """For `network`."""
    return lists_of(_rule_of(box))


def lists_of(rule: Outbound) -> dict[str, list[str]]:
    allowed = [each for each in rule.allow if each != PUBLIC]
    lists = {"allowOut": allowed, "denyOut": rule.deny if PUBLIC in rule.allow else [PUBLIC]}
    return {name: [each.removesuffix("/32") for each in entries] for name, entries in lists.items() if entries}


def _rule_of(box: Sandbox) -> Outbound:
    is_closed = closure(box.context.control.cluster, box.key.namespace)
    return Outbound() if is_closed else box.record.manifest.spec.outbound or Outbound()
