"""An outbound rule's short forms, its mistakes, and its one normal form."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network

from msgspec.structs import replace

from berth.model.destinations import PRIVATE, WILDCARD, is_host_name
from berth.model.errors import FieldPath, Invalid
from berth.model.spec.tasks import PUBLIC, Outbound
from berth.validation.wording import described, quoted

MAX_ENTRIES = 256

_WORDS = {"deny": [], "allow": [PUBLIC]}
_MEANT_AS_ADDRESS = re.compile(r"[0-9.]+(/.*)?|[0-9A-Fa-f]*:[0-9A-Fa-f]*:.*")


def spell_out_outbound(written: object) -> object:
    """`deny`, `allow` or a list, as the map that it stands for."""
    match written:
        case dict():
            return written
        case list() | tuple():
            return {"allow": written}
        case str() if written.lower() in _WORDS:
            return {"allow": _WORDS[written.lower()]}
    raise Invalid(f"found {described(written)}. Write deny, allow, or a list such as [pypi.org, 203.0.113.0/24].")


def check_outbound(outbound: Outbound) -> Outbound:
    for field, entries in {"allow": outbound.allow, "deny": outbound.deny}.items():
        if len(entries) > MAX_ENTRIES:
            raise Invalid(f"there are more than {MAX_ENTRIES} entries. Write fewer and wider ones.", path=(field,))
    allowed = [read_entry(text, ("allow", index)) for index, text in enumerate(outbound.allow)]
    names = sorted({each for each in allowed if isinstance(each, str)})
    networks = [each for each in allowed if isinstance(each, IPv4Network)]
    public = [PUBLIC] if IPv4Network(PUBLIC) in networks else []
    denied = [read_cidr(text, ("deny", index)) for index, text in enumerate(outbound.deny)]
    if denied and not public:
        cause = f'this takes addresses out of {PUBLIC}, which "allow" lacks, and its other entries outrank it'
        raise Invalid(f"{cause}. Allow {PUBLIC}, or remove this and list only what is allowed.", path=("deny",))
    if names and not outbound.dns:
        raise Invalid("a host name is allowed only as it is resolved. Remove this, or the names.", path=("dns",))
    allow = (*public, *_merged(each for each in networks if each.prefixlen), *names)
    return replace(outbound, allow=allow, deny=tuple(map(str, collapse_addresses(denied))))


def check_private_networks(cidrs: tuple[str, ...]) -> tuple[str, ...]:
    if len(cidrs) > MAX_ENTRIES:
        raise Invalid(f"there are more than {MAX_ENTRIES} entries. Write fewer and wider ones.")
    networks = [read_cidr(text, (index,)) for index, text in enumerate(cidrs)]
    for index, network in enumerate(networks):
        if not any(map(network.overlaps, PRIVATE)):
            cause = f"{quoted(cidrs[index])} is in no private range, and no other needs permission or can be given it"
            raise Invalid(f"{cause}. Remove it.", path=(index,))
    return tuple(map(str, collapse_addresses(networks)))


def read_entry(text: str, path: FieldPath) -> IPv4Network | str:
    """A CIDR, or a host name in its normal form."""
    if _MEANT_AS_ADDRESS.fullmatch(text):
        return read_cidr(text, path)
    name = text.lower().removesuffix(".")
    if not (text.isascii() and "." in name and is_host_name(name.removeprefix(WILDCARD))):
        hint = "Write pypi.org or *.example.com, in ASCII and with no scheme, port or path, or else 203.0.113.0/24."
        raise Invalid(f"{quoted(text)} is neither a host name nor a CIDR. {hint}", path=path)
    return name


def read_cidr(text: str, path: FieldPath) -> IPv4Network:
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        hint = "Write addresses here: 203.0.113.0/24, or 203.0.113.7 for one host."
        raise Invalid(f"{quoted(text)} is not a CIDR. {hint}", path=path) from None
    if isinstance(network, IPv6Network):
        raise Invalid(f"{quoted(text)} is IPv6, and a sandbox has only IPv4. Remove it.", path=path)
    if (address := text.partition("/")[0]) != str(network.network_address):
        hint = f"Write {network} for the network, or {address} for the one host."
        raise Invalid(f"{quoted(text)} has bits set beyond its prefix. {hint}", path=path)
    return network


def _merged(networks: Iterable[IPv4Network]) -> list[str]:
    """Never into `PUBLIC`, which means less than its two halves."""
    return [str(part) for each in collapse_addresses(networks) for part in each.subnets(0 if each.prefixlen else 1)]
