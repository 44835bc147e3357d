"""Making, listing and revoking tokens, and signing in to the dashboard with one."""

import time
from datetime import datetime

from msgspec import Struct

from berth.core.policy.base import WorkloadPolicy
from berth.kinds.catalog import policies
from berth.model.api.access import NewToken, Role, TokenRequest, TokenView
from berth.model.api.status import View, moment
from berth.model.version import VERSION
from berth.server.auth.grants import Grant
from berth.server.auth.sign_in_codes import CODE_LIFETIME_S
from berth.server.operations.base import Context, requires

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


class TokenList(Struct):
    items: list[TokenView]


class TokenIds(Struct, forbid_unknown_fields=True):
    ids: list[str]


class Revoked(Struct):
    id: str


@requires(Role.ADMIN)
async def create_token(context: Context, grant: Grant, request: TokenRequest, *, seed: str = "") -> NewToken:
    """Make a token. It is shown only in this reply, or to a caller who comes again with the same secret `seed`."""
    grant.require_no_escalation(request)
    return await (context.tokens.obtain(request, grant, seed) if seed else context.tokens.create(request, grant))


@requires(Role.ADMIN)
async def list_tokens(context: Context, grant: Grant) -> TokenList:
    """The tokens and the nodes' credentials, oldest first. The admin of a namespace sees that namespace's."""
    return TokenList([each.view() for each in context.tokens.visible_to(grant)])


@requires(Role.ADMIN)
async def revoke_token(context: Context, grant: Grant, token_id: str) -> Revoked:
    """Revoke a token, and end the requests that it has open."""
    await context.tokens.revoke(token_id, grant)
    return Revoked(token_id)


@requires(Role.ADMIN, cluster_wide=True)
async def reinstate_tokens(context: Context, grant: Grant, tokens: TokenIds) -> TokenIds:
    """Let tokens that have come out of a backup work again. Check first that none was revoked after it was made."""
    await context.tokens.reinstate(tokens.ids, grant)
    return tokens


@requires(Role.VIEWER)
async def create_sign_in_code(context: Context, grant: Grant, token: str) -> SignInCode:
    """A code that signs one browser in to the dashboard with this token, as `/ui/#/?code=CODE`."""
    return SignInCode(code=context.sign_in_codes.issue(token, grant.id), expires_in_seconds=CODE_LIFETIME_S)


@requires(Role.VIEWER)
async def session(context: Context, grant: Grant) -> Session:
    """Whose this token is, and where it may look."""
    if grant.namespace:
        namespaces = {grant.namespace}
    else:
        store = context.control.store
        namespaces = {each for kind in _WORKLOADS for each in await store.namespaces(kind, MAX_NAMESPACES)}
    return Session(
        name=grant.name or grant.id,
        role=grant.role,
        namespace=grant.namespace,
        namespaces=sorted(namespaces)[:MAX_NAMESPACES],
        version=VERSION,
        now=moment(time.time()),
    )
