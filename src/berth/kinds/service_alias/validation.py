"""What a ServiceAlias must obey: it leads somewhere, and each of its ports to one place."""

from berth.kinds.service_alias.spec import AliasPort, ServiceAlias, ServiceAliasSpec
from berth.model.errors import Invalid
from berth.validation.calls import MAX_PORTS, check_port_name, check_port_or_name
from berth.validation.rules import Rules


def _port(port: AliasPort) -> AliasPort:
    if port.name is not None:
        check_port_name(port.name, ("name",))
    if port.target_port is not None:
        check_port_or_name(port.target_port, ("targetPort",))
    return port


def _alias(spec: ServiceAliasSpec) -> ServiceAliasSpec:
    if bool(spec.selector) == bool(spec.to):
        raise Invalid("an alias leads to one place. Write `to: NAME` or `selector: {KEY: VALUE}`.")
    if len(spec.ports) > MAX_PORTS:
        raise Invalid(f"there are {len(spec.ports)} ports. Use {MAX_PORTS} at most.", path=("ports",))
    for field in ("port", "name"):
        values = [getattr(each, field) for each in spec.ports]
        for index, value in enumerate(values):
            if value and value in values[:index]:
                raise Invalid(f"{value} is listed twice. Remove one.", path=("ports", index, field))
    return spec


MANIFESTS = (ServiceAlias,)
RULES: Rules = {AliasPort: _port, ServiceAliasSpec: _alias}
