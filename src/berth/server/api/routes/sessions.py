"""What the dashboard needs to know of its token: how to come by it, whose it is, and what it may do."""

import time
from datetime import datetime

from berth.core.policy.base import WorkloadPolicy
from berth.core.state.cluster import Cluster
from berth.kinds.catalog import policies
from berth.model.api.access import Role
from berth.model.api.status import Action, View, moment
from berth.model.version import VERSION
from berth.server.api.routes.objects import require_view
from berth.server.api.table import Query, Request, route
from berth.server.dashboard.actions import allowed_actions
from berth.server.dashboard.codes import CODES, LIFE_S

MAX_NAMESPACES = 500

_WORKLOADS = [kind for kind, policy in policies().items() if isinstance(policy, WorkloadPolicy)]


class SignInCode(View, kw_only=True):
    code: str
    expires_in_seconds: int


class Session(View, kw_only=True):
    name: str
    role: Role
    namespace: str | None
    """Set if the token is for one only."""
    namespaces: list[str]
    """Those that have workloads, of the ones that it may see."""
    version: str
    now: datetime
    """By the server's clock, against which the times in statuses are to be read."""


class Actions(View, kw_only=True):
    items: list[Action]


@route("POST", "/v1/sign-in-codes")
async def create_sign_in_code(request: Request) -> SignInCode:
    """A code that signs one browser in to the dashboard with this token, as `/ui/#/?code=CODE`."""
    token = request.http.headers["Authorization"].partition(" ")[2].strip()
    return SignInCode(code=request.http.app[CODES].issue(token, request.grant.id), expires_in_seconds=LIFE_S)


@route("GET", "/v1/session")
async def session(request: Request) -> Session:
    """Whose this token is, and where it may look."""
    grant, store = request.grant, request.control.store
    if grant.namespace:
        namespaces = {grant.namespace}
    else:
        namespaces = {each for kind in _WORKLOADS for each in await store.namespaces(kind, MAX_NAMESPACES)}
    return Session(
        name=grant.name or grant.id,
        role=grant.role,
        namespace=grant.namespace,
        namespaces=sorted(namespaces)[:MAX_NAMESPACES],
        version=VERSION,
        now=moment(time.time()),
    )


@route("GET", "/v1/{kind}/{name}/actions")
async def actions(request: Request, query: Query) -> Actions:
    """What this token may do to an object."""
    key = request.key(query)

    def look(cluster: Cluster) -> Actions:
        require_view(cluster, key)
        return Actions(items=allowed_actions(cluster, request.grant, key, request.services.own_node))

    return await request.control.preview([key], look)
