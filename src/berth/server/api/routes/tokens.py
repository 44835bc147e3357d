"""Routes that make, list and revoke tokens."""

from msgspec import Struct

from berth.model.api.access import NewToken, Role, TokenRequest, TokenView
from berth.server.api.table import Request, route


class TokenList(Struct):
    items: list[TokenView]


class Revoked(Struct):
    id: str


@route("POST", "/v1/tokens", Role.ADMIN)
async def create_token(request: Request, body: TokenRequest) -> NewToken:
    """Make a token. It is shown only in this reply."""
    request.grant.require_no_more(body)
    return await request.services.tokens.create(body, request.grant)


@route("GET", "/v1/tokens", Role.ADMIN)
async def list_tokens(request: Request) -> TokenList:
    """The tokens and the nodes' credentials, oldest first. The admin of a namespace sees that namespace's."""
    return TokenList([grant.view() for grant in request.services.tokens.visible_to(request.grant)])


@route("DELETE", "/v1/tokens/{id}", Role.ADMIN)
async def revoke_token(request: Request) -> Revoked:
    """Revoke a token, and end the requests that it has open."""
    await request.services.tokens.revoke(token_id := request.http.match_info["id"], request.grant)
    return Revoked(token_id)
