"""Who is calling: by a key on the control plane, and by a pass in a sandbox.

A pass is a key's id and a signature of that id, the sandbox's and its purpose. So nothing is stored for it, it gives
what its key gives in that one sandbox, and it ends when the key is revoked.
"""

import hmac
from enum import StrEnum

from aiohttp import web

from berth.model.api.access import Role
from berth.model.errors import Forbidden, Unauthorized
from berth.net.e2b import token_of
from berth.server.api.route import bearer_token
from berth.server.auth.grants import Grant
from berth.server.operations.base import Context

_SIGNATURE_BYTES = 20
_MAKE_ONE = "`berth e2b env` gives one."


class Purpose(StrEnum):
    ACCESS = "access"
    """For all of a sandbox's calls."""
    TRAFFIC = "traffic"
    """For those in which clients send nothing but the traffic token."""
    VOLUME = "volume"
    UPLOAD = "upload"


def authenticate(context: Context, http: web.Request) -> Grant:
    """Its namespace is never None."""
    if not (token := token_of(http.headers.get("X-API-Key") or bearer_token(http) or "")):
        raise Unauthorized(f"This needs a key of this server's, sent as `X-API-Key`. {_MAKE_ONE}")
    try:
        grant = context.tokens.authenticate(token)
    except Unauthorized:
        raise Unauthorized(f"The server does not know this key, or it has been revoked. {_MAKE_ONE}") from None
    grant.require(Role.EDITOR)
    if grant.namespace is None:
        raise Forbidden(f"A key must be for one namespace. {_MAKE_ONE}")
    return grant


def namespace_of(grant: Grant) -> str:
    assert grant.namespace
    return grant.namespace


def issue(context: Context, key_id: str, name: str, purpose: Purpose = Purpose.ACCESS) -> str:
    signature = hmac.digest(context.keyring.key_for("e2b"), f"{purpose} {key_id} {name}".encode(), "sha256")
    return key_id + signature[:_SIGNATURE_BYTES].hex()


def redeem(context: Context, given: str, name: str, purpose: Purpose = Purpose.ACCESS) -> Grant:
    """The grant of the key to which this pass was issued."""
    key_id = given[: -2 * _SIGNATURE_BYTES]
    if not ((given + name).isascii() and hmac.compare_digest(given, issue(context, key_id, name, purpose))):
        raise Unauthorized(f'The {purpose} token is missing, or is not one for "{name[:80]}".')
    if (grant := context.tokens.with_id(key_id)) is None:
        raise Unauthorized(f"The key to which this {purpose} token was given has been revoked.")
    return grant
