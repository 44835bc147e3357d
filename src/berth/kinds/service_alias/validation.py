"""What a ServiceAlias must obey: it leads somewhere, and each of its ports to one place."""

from berth.kinds.service_alias.spec import AliasPort, ServiceAlias, ServiceAliasSpec
from berth.model.errors import Invalid
from berth.validation.calls import MAX_PORTS, check_port_name
from berth.validation.rules import Rules
from berth.validation.wording import quoted


def _port(port: AliasPort) -> AliasPort:
    target, path = port.target_port, ("targetPort",)
    if target is None:
        return port
    if not (target.isascii() and target.isdecimal()):
        check_port_name(target, path)
    elif len(target) > 5 or not 0 < int(target) < 2**16:
        raise Invalid(f"{quoted(target)} is not a port. Write 1 to 65535, or a name.", path=path)
    return port


def _alias(spec: ServiceAliasSpec) -> ServiceAliasSpec:
    if bool(spec.selector) == bool(spec.to):
        raise Invalid("an alias leads to one place. Write `to: NAME` or `selector: {KEY: VALUE}`.")
    if spec.headless and spec.ports:
        raise Invalid("callers of a headless alias use the replicas' own ports. Remove these.", path=("ports",))
    if len(spec.ports) > MAX_PORTS:
        raise Invalid(f"there are {len(spec.ports)} ports. Use {MAX_PORTS} at most.", path=("ports",))
    numbers = [each.port for each in spec.ports]
    for index, number in enumerate(numbers):
        if number in numbers[:index]:
            raise Invalid(f"{number} is listed twice. Remove one.", path=("ports", index, "port"))
    return spec


MANIFESTS = (ServiceAlias,)
RULES: Rules = {AliasPort: _port, ServiceAliasSpec: _alias}
