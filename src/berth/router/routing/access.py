"""Who reaches a service or a stream without its token. An actor's `auto` is stricter, and is judged by the table."""

from berth.model.guards import Access, Origin
from berth.net.shares import namespace_of
from berth.router.errors import HttpError
from berth.router.request import ProxyRequest
from berth.router.routing.sites import Sites

_OTHER_WAYS = " Or reach it through a Route, or give it `access: public`."


def objection(request: ProxyRequest, sites: Sites) -> HttpError | None:
    """A replica whose listing has yet to come counts as `auto`, with no token that fits."""
    listing = sites.directory.guarded.get(request.host)
    guard = listing.guard if listing else None
    access = guard.access if guard else Access.AUTO
    if request.origin is None or access is Access.PUBLIC:
        return None
    if access is Access.TOKEN:
        cause, others = "it has `access: token`", ""
    elif request.origin is Origin.OUTSIDE:
        cause, others = "the request comes from outside the private network", _OTHER_WAYS
    elif request.origin is Origin.PRIVATE and namespace_of(request.host) in sites.namespaces:
        cause, others = "its namespace has a Route, and so publishes only what Routes lead to", _OTHER_WAYS
    else:
        return None
    if listing and guard and request.has_token(guard.digest):
        return None
    if listing and listing.subscriber_digest and request.subscribes and request.has_token(listing.subscriber_digest):
        return None
    name, _, namespace = request.host.partition(".")
    command = f"berth token get {listing.key.kind.lower() if listing else 'KIND'} {name} -n {namespace}"
    message = f'"{request.host}" needs its token, because {cause}. `{command}` prints it. Send it over HTTPS, as '
    return HttpError(401, "Unauthorized", f"{message}`X-Berth-Token: TOKEN`.{others}")
