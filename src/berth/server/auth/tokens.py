"""Bearer tokens, people's and nodes': made here, stored as hashes, and checked on every request."""

import asyncio
import hashlib
import hmac
import logging
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from berth.model.api.access import NewToken, Role, TokenRequest
from berth.model.errors import Conflict, Invalid, NodeDeleted, NotFound, Unauthorized
from berth.model.names import check_name
from berth.net.trust import with_pin, without_pin
from berth.server.auth.grants import Grant
from berth.store import schema
from berth.store.batch import Batch, encode
from berth.store.store import Store
from berth.system.cancellation import shielded
from berth.system.clock import epoch_now
from berth.system.files import replace_file

log = logging.getLogger(__name__)

MAX_TOKENS = 10_000
MAX_DELETED_NODES = 1000
"""Deleted nodes' credentials that are kept. A node whose credential has gone is refused, and keeps its tasks."""
NAME_HELD_S = 60.0
"""How long a node that has joined has its name to itself before it first connects."""

_NAME = re.compile(r"[A-Za-z0-9@._-]{1,63}")
_TOKEN = re.compile(r"berth_([0-9a-f]{12})_\S+")
_decode = msgspec.json.Decoder(Grant).decode


class Tokens:
    def __init__(self, store: Store, pin: str, admin_file: Path, of_task: Callable[[str], Grant | None]) -> None:
        self._store, self._pin, self._admin_file, self._of_task = store, pin, admin_file, of_task
        self._by_digest: dict[str, Grant] = {}
        self._ephemeral: dict[str, Grant] = {}
        self._local_admin = ""
        self._in_use: dict[str, dict[object, Callable[[], None]]] = {}
        self._changing = asyncio.Lock()
        self._dropped = 0

    async def load(self) -> None:
        grants = await self._store.tokens(_decode)
        self._by_digest = {grant.digest: grant for grant in grants}
        written = ""
        with suppress(FileNotFoundError):
            written = self._admin_file.read_text(errors="replace").strip()
        if _digest(written) not in self._by_digest:
            await self._replace_local_admin()
            return
        self._local_admin = self._by_digest[_digest(written)].id
        if (pinned := with_pin(written, self._pin)) != written:
            replace_file(self._admin_file, f"{pinned}\n".encode(), durable=True)

    # Checking.

    async def look_up(self, token: str) -> None:
        """Learn of a token that another server has stored since `load`: the admin's of its own data folder."""
        if not (match := _TOKEN.fullmatch(token)):
            return
        digest = _digest(token)
        while digest not in self._by_digest:
            dropped, grant = self._dropped, await self._store.token(match[1], _decode)
            if grant is None or grant.digest != digest:
                return
            if dropped == self._dropped:  # Or else it may have been revoked since it was read.
                self._by_digest.setdefault(digest, grant)

    def authenticate(self, token: str) -> Grant:
        digest = _digest(token)
        grant = self._by_digest.get(digest) or self._ephemeral.get(digest) or self._of_task(token)
        if grant is None:
            hint = "Make one with `berth token create`."
            raise Unauthorized(f"The server does not know this token, or it has been revoked. {hint}")
        if grant.node_deleted:
            raise NodeDeleted(f'Node "{grant.node}" was deleted.')
        return grant

    def with_id(self, token_id: str) -> Grant | None:
        """For a caller who has proved in another way that it acts for this token. None if it has been revoked."""
        return next((grant for grant in self._by_digest.values() if grant.id == token_id), None)

    def editors_by_namespace(self) -> dict[str, list[Grant]]:
        """The tokens that can change one namespace and no other."""
        found: dict[str, list[Grant]] = {}
        for grant in self._by_digest.values():
            if grant.namespace and grant.role.covers(Role.EDITOR):
                found.setdefault(grant.namespace, []).append(grant)
        return found

    @contextmanager
    def in_use(self, grant: Grant, abort: Callable[[], None]) -> Iterator[None]:
        """Spans a request. `abort` ends it if its token is withdrawn meanwhile, other than by the request itself."""
        requests, request = self._in_use.setdefault(grant.id, {}), asyncio.current_task()
        requests[request] = abort
        try:
            yield
        finally:
            del requests[request]
            if not requests:
                del self._in_use[grant.id]

    # People's tokens.

    def visible_to(self, admin: Grant) -> list[Grant]:
        grants = (grant for grant in self._by_digest.values() if admin.namespace in (None, grant.namespace))
        return sorted(grants, key=lambda grant: grant.created_at)

    async def create(self, request: TokenRequest, admin: Grant) -> NewToken:
        token, grant = self._mint(request, admin)
        await self._change(put=[grant], by=admin)
        return NewToken(grant.id, token)

    async def obtain(self, request: TokenRequest, admin: Grant, admin_token: str) -> NewToken:
        """As `create`, but it gives the same token until that is revoked. Only `admin_token` can work it out again."""
        async with self._changing:
            token, wanted = self._mint(request, admin, counted=False, seed=admin_token)
            for grant in self._by_digest.values():
                alike = replace(grant, id=wanted.id, digest=wanted.digest, created_at=wanted.created_at) == wanted
                if alike and _digest(known := self._spell(grant.id, admin_token)) == grant.digest:
                    return NewToken(grant.id, known)
            self._require_room()
            await self._change(put=[wanted], by=admin)
            return NewToken(wanted.id, token)

    def create_ephemeral(self, role: Role) -> str:
        """A token for a part of this same process. It is never stored, and ends with it."""
        token, grant = self._mint(TokenRequest(role=role))
        self._ephemeral[grant.digest] = grant
        return token

    async def revoke(self, token_id: str, admin: Grant) -> None:
        """The token in the data folder is replaced as it is revoked, so that there is always a way in."""
        async with self._changing:
            if not (found := [grant for grant in self.visible_to(admin) if grant.id == token_id]):
                raise NotFound(f'No token has the id "{token_id[:40]}". `berth token list` shows the ids.')
            if token_id == self._local_admin:
                await self._replace_local_admin(admin)
            await self._change(drop=found, by=admin)

    async def _replace_local_admin(self, by: Grant | None = None) -> None:
        token, grant = self._mint(TokenRequest(role=Role.ADMIN, name="admin"), by, counted=False)
        await self._change(put=[grant], by=by)
        replace_file(self._admin_file, f"{token}\n".encode(), durable=True)
        self._local_admin = grant.id

    # Nodes' credentials.

    async def enrol_node(self, name: str, installation: str, by: Grant, holder: Callable[[], str | None]) -> str:
        """A credential that replaces the node's earlier ones. `holder` gives the installation known by that name."""
        async with self._changing:
            earlier = [grant for grant in self._by_digest.values() if grant.node == name.lower()]
            recent = (each for each in earlier if not each.node_deleted and each.created_at > epoch_now() - NAME_HELD_S)
            if {holder(), *(grant.installation for grant in recent)} - {None, installation}:
                raise Conflict(
                    f'The name "{name}" belongs to another node. Choose another, with --node-name for `berth up` '
                    "or --name for `berth agent`. "
                    f"Or, if that node is gone for good, run `berth delete node {name}` first."
                )
            token, grant = self._mint(TokenRequest(role=Role.AGENT), by)
            grant = replace(grant, name=f"node/{name}", node=name.lower(), installation=installation)
            replaced = [each for each in earlier if each.installation == installation or not each.node_deleted]
            await self._change(put=[grant], drop=replaced, by=by)
            return token

    async def mark_node_deleted(self, name: str) -> None:
        """This holds from the call on, and not only from its commit: the node is dialling again already."""
        grants = self._by_digest.values()
        marked = [
            replace(each, node_deleted=True) for each in grants if each.node == name.lower() and not each.node_deleted
        ]
        kept = sorted((each for each in grants if each.node_deleted), key=lambda each: -each.created_at)
        for grant in marked:
            self._by_digest[grant.digest] = grant
            self._abort_requests(grant)
        await self._change(put=marked, drop=kept[MAX_DELETED_NODES - 1 :])

    # Both.

    def _require_room(self) -> None:
        if len(self._by_digest) >= MAX_TOKENS:
            raise Conflict(f"There are {MAX_TOKENS} tokens, which is the limit. Revoke some.")

    def _spell(self, token_id: str, seed: str | None) -> str:
        secret = hmac.digest(without_pin(seed).encode(), token_id.encode(), "sha256") if seed else secrets.token_bytes()
        return with_pin(f"berth_{token_id}_{secret[:24].hex()}", self._pin)

    def _mint(
        self, request: TokenRequest, by: Grant | None = None, *, counted: bool = True, seed: str | None = None
    ) -> tuple[str, Grant]:
        _check(request)
        if counted:
            self._require_room()
        token = self._spell(token_id := secrets.token_hex(6), seed)
        return token, Grant(
            id=token_id,
            digest=_digest(token),
            role=request.role,
            namespace=None if request.namespace is None else check_name(request.namespace).lower(),
            name=request.name,
            allow=request.allow,
            created_at=epoch_now(),
            created_by=by.who if by else None,
        )

    async def _change(self, put: Sequence[Grant] = (), drop: Sequence[Grant] = (), by: Grant | None = None) -> None:
        """What was asked for `by` a token is logged."""
        batch, caller = Batch(), asyncio.current_task()
        for grant in put:
            batch.put(schema.tokens, grant.id, encode(grant))
        for grant in drop:
            batch.delete(schema.tokens, grant.id)

        async def commit() -> None:
            await self._store.commit(batch)
            self._by_digest |= {grant.digest: grant for grant in put}
            self._dropped += len(drop)
            for grant in drop:
                self._by_digest.pop(grant.digest, None)
                self._abort_requests(grant, sparing=caller)
            if by:
                for verb, grants in (("made", put), ("revoked", drop)):
                    for grant in grants:
                        log.info("The %s token %s was %s by %s.", grant.role, grant.who, verb, by.who)

        # A client that goes away must not leave the store changed and memory not.
        await shielded(commit())

    def _abort_requests(self, grant: Grant, sparing: object = None) -> None:
        for request, abort in list(self._in_use.get(grant.id, {}).items()):
            if request is not sparing:
                abort()


def _check(request: TokenRequest) -> None:
    if request.namespace is not None and request.role is Role.AGENT:
        raise Invalid("An agent's token is for a node, not for a namespace. Leave the namespace out.")
    if request.allow and not request.role.covers(Role.EDITOR):
        raise Invalid(f"The role {request.role} applies nothing, so there is nothing to allow it. Leave that out.")
    if request.name is not None and not _NAME.fullmatch(request.name):
        raise Invalid(f'"{request.name[:80]}" is not a token\'s name. Use 1 to 63 letters, digits and "@._-".')


def _digest(token: str) -> str:
    # A token is 192 random bits, so it needs no slow hash.
    return hashlib.sha256(without_pin(token).encode(errors="replace")).hexdigest()
