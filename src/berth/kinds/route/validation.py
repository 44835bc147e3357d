"""What a Route must obey by itself. `claims` has what depends on other objects."""

import re

from msgspec.structs import replace

from berth.kinds.route.spec import Route, RoutePath, RouteSpec, RouteTls
from berth.model.errors import Invalid
from berth.model.link.sites import WILDCARD
from berth.validation.calls import check_port_or_name
from berth.validation.hosts import checked_host
from berth.validation.rules import Rules
from berth.validation.wording import quoted

MAX_PREFIX_CHARS = 256

_PREFIX = re.compile(r"(?:/(?!\.\.?(?:/|$))[A-Za-z0-9._~!$&'()+,=:@-]+)*")


def _path(path: RoutePath) -> RoutePath:
    prefix = path.prefix.removesuffix("/")
    if not path.prefix or len(prefix) > MAX_PREFIX_CHARS or not _PREFIX.fullmatch(prefix):
        rule = f'It has up to {MAX_PREFIX_CHARS} characters, no "%", ";", "?" or "*", and no segment "", "." or ".."'
        raise Invalid(f"{quoted(path.prefix)} is not a prefix such as /api/v1. {rule}.", path=("prefix",))
    if path.port is not None:
        check_port_or_name(path.port, ("port",))
    return replace(path, prefix=prefix or "/")


def _tls(tls: RouteTls) -> RouteTls:
    if tls.secret and tls.acme:
        raise Invalid("a certificate comes from one place. Keep either `secret` or `acme`.")
    return tls


def _spec(spec: RouteSpec) -> RouteSpec:
    host, prefixes = checked_host(spec.host, ("host",)), [path.prefix for path in spec.paths]
    if not (prefixes or host.startswith(WILDCARD)):
        raise Invalid("only a wildcard can do without. Write `paths: [{prefix: /, to: NAME}]`.", path=("paths",))
    if spec.tls.acme and host.startswith(WILDCARD):
        raise Invalid("HTTP-01 cannot prove a wildcard. Put its certificate in a Secret.", path=("tls", "acme"))
    for index, prefix in enumerate(prefixes):
        if prefix in prefixes[:index]:
            raise Invalid(f'an earlier path has the prefix "{prefix}". Remove one.', path=("paths", index, "prefix"))
    return replace(spec, host=host)


MANIFESTS = (Route,)
RULES: Rules = {RoutePath: _path, RouteTls: _tls, RouteSpec: _spec}
