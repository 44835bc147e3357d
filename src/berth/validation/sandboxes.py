"""What only a gVisor sandbox can be asked for: outbound rules, limits, a durable folder, and no program at all."""

from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network

from msgspec.structs import replace

from berth.model.errors import FieldPath, Invalid
from berth.model.quantities import MEMORY, amount
from berth.model.spec.tasks import Bounds, Outbound, TaskSpec
from berth.validation.paths import durable_path
from berth.validation.wording import described, quoted, within

MAX_CIDRS = 256
MIN_LIMIT_BYTES = 2**20

_WORDS = {"deny": [], "allow": ["0.0.0.0/0"]}


def spell_out_outbound(written: object) -> object:
    """`deny`, `allow` or a list of CIDRs, as the map that it stands for."""
    match written:
        case dict():
            return written
        case list() | tuple():
            return {"allow": written}
        case str() if written.lower() in _WORDS:
            return {"allow": _WORDS[written.lower()]}
    raise Invalid(f"found {described(written)}. Write deny, allow, or a list such as [203.0.113.0/24].")


def check_outbound(outbound: Outbound) -> Outbound:
    if len(outbound.allow) > MAX_CIDRS:
        raise Invalid(f"there are more than {MAX_CIDRS} CIDRs. Write fewer and wider ones.", path=("allow",))
    networks = (_cidr(text, ("allow", index)) for index, text in enumerate(outbound.allow))
    return replace(outbound, allow=tuple(map(str, collapse_addresses(networks))))


def _cidr(text: str, path: FieldPath) -> IPv4Network:
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        hint = "Write addresses, not names: 203.0.113.0/24, or 203.0.113.7 for one host."
        raise Invalid(f"{quoted(text)} is not a CIDR. {hint}", path=path) from None
    if isinstance(network, IPv6Network):
        raise Invalid(f"{quoted(text)} is IPv6, and a sandbox has only IPv4. Remove it.", path=path)
    if (address := text.partition("/")[0]) != str(network.network_address):
        hint = f"Write {network} for the network, or {address} for the one host."
        raise Invalid(f"{quoted(text)} has bits set beyond its prefix. {hint}", path=path)
    return network


def check_bounds(bounds: Bounds) -> Bounds:
    for field, text in {"memory": bounds.memory, "disk": bounds.disk}.items():
        with within((field,)):
            if text is not None and amount(MEMORY, text) < MIN_LIMIT_BYTES:
                raise Invalid(f"{quoted(text)} is too few bytes. Write 1Mi or more.")
    return bounds


def check_sandbox_fields(task: TaskSpec, suspends: bool) -> TaskSpec:
    for_actors = {"passive": task.passive, "durable": task.durable is not None}
    for field, asked in for_actors.items():
        if asked and not suspends:
            raise Invalid(f'only an ActorTemplate has "{field}". Remove it.', path=(field,))
    limit, set_aside = task.limits.memory, task.resources.get(MEMORY)
    if limit and set_aside and amount(MEMORY, limit) < amount(MEMORY, set_aside):
        cause = f"{quoted(limit)} is less than the {set_aside} that resources.memory sets aside"
        raise Invalid(f"{cause}. Raise this, or lower that.", path=("limits", "memory"))
    can = task.runtime_can
    unmet = {field: asked and not can.isolated for field, asked in for_actors.items()}
    unmet["outbound"] = task.outbound != Outbound() and not can.own_network
    unmet["limits"] = replace(task.limits, memory=None) != Bounds() and not can.enforces_limits
    for field, is_unmet in unmet.items():
        if is_unmet:
            hint = "Write `runtime: gvisor`, or remove it."
            raise Invalid(f'the {task.runtime} runtime cannot honour "{field}". {hint}', path=(field,))
    for field, given in {"command": task.command, "processes": task.processes, "ready": task.ready}.items():
        if given and task.passive:
            raise Invalid('a passive actor has no program of its own. Remove this, or "passive".', path=(field,))
    return task if task.durable is None else replace(task, durable=durable_path(task.durable))
