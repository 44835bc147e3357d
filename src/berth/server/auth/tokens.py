"""Bearer tokens, people's and nodes': made here, stored as hashes, and checked on every request."""

import asyncio
import hashlib
import hmac
import logging
import math
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from berth.model.api.access import JOIN_TOKEN_TTL, NewToken, Role, TokenRequest, node_hostname
from berth.model.errors import Conflict, Invalid, NodeDeleted, NotFound, Unauthorized, Unavailable
from berth.model.link.messages import Revocation
from berth.model.names import check_name
from berth.model.quantities import NEVER, seconds_or_never
from berth.net.trust import with_pin, without_pin
from berth.server.auth import join_limits
from berth.server.auth.authority import CLOCK_SKEW, LIFETIME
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
MAX_REVOKED = 10_000
"""Nodes' credentials that are remembered for their certificates' sake. Routers keep those that they have heard of."""
EXPIRY_CHECK_S = 1.0

SUSPENDED = "This token has come out of a backup. If it is still wanted, an admin can `berth token reinstate` it."

_CERTIFICATE_S = (LIFETIME + CLOCK_SKEW).total_seconds()
_NAME = re.compile(r"[A-Za-z0-9@._-]{1,63}")
_TOKEN = re.compile(r"berth_([0-9a-f]{12})_\S+")
_OWN_TO_EACH = ("id", "digest", "created_at", "expires_at")
_decode = msgspec.json.Decoder(Grant).decode


class Tokens:
    def __init__(self, store: Store, pin: str, admin_file: Path, of_task: Callable[[str], Grant | None]) -> None:
        self._store, self._pin, self._admin_file, self._of_task = store, pin, admin_file, of_task
        self._by_digest: dict[str, Grant] = {}
        self._ephemeral: dict[str, Grant] = {}
        self._revoked: dict[str, Grant] = {}
        """By id, oldest first: nodes' credentials of which only the certificates are left."""
        self._next_expiry = math.inf
        self.on_revoked: Callable[[list[Revocation]], None] = lambda _: None
        self._local_admin = ""
        self._in_use: dict[str, dict[object, Callable[[], None]]] = {}
        self._changing = asyncio.Lock()
        self._dropped = 0

    async def load(self) -> None:
        self._keep(sorted(await self._store.tokens(_decode), key=lambda grant: grant.revoked_at or 0))
        written = ""
        with suppress(FileNotFoundError):
            written = self._admin_file.read_text(errors="replace").strip()
        if (own := self._by_digest.get(_digest(written))) is None or own.suspended:
            await self._replace_local_admin()
            return
        self._local_admin = own.id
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
            raise Unauthorized(f"The server does not know this token, or it has been revoked or has expired. {hint}")
        if _has_expired(grant):
            raise Unauthorized("This token has expired. Make another with `berth token create`.")
        if grant.suspended and not grant.node:  # A node may wait for the restore to be confirmed.
            raise Unauthorized(SUSPENDED)
        if grant.node_deleted:
            raise NodeDeleted(f'Node "{grant.node}" was deleted.')
        return grant

    def with_id(self, token_id: str) -> Grant | None:
        """For a caller who has proved in another way that it acts for this token. None if it does not work."""
        return next((grant for grant in self._by_digest.values() if grant.id == token_id and _works(grant)), None)

    def editors_by_namespace(self) -> dict[str, list[Grant]]:
        """The tokens that can change one namespace and no other."""
        found: dict[str, list[Grant]] = {}
        for grant in self._by_digest.values():
            if grant.namespace and grant.role.covers(Role.EDITOR) and _works(grant):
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

    async def run_expiry(self) -> None:
        """End the requests of tokens as they expire, and forget those tokens."""
        while True:
            await asyncio.sleep(max(0, min(EXPIRY_CHECK_S, self._next_expiry - epoch_now())))
            if (now := epoch_now()) < self._next_expiry:
                continue
            grants = [*self._by_digest.values(), *self._revoked.values()]
            expired = [grant for grant in grants if _end_of(grant) <= now]
            self._next_expiry = min((_end_of(grant) for grant in grants if _end_of(grant) > now), default=math.inf)
            for grant in expired:
                self._abort_requests(grant)
            try:
                await self._change(drop=expired)
            except Unavailable:
                self._next_expiry = min(self._next_expiry, epoch_now() + EXPIRY_CHECK_S)

    # People's tokens.

    def visible_to(self, admin: Grant) -> list[Grant]:
        grants = (grant for grant in self._by_digest.values() if admin.namespace in (None, grant.namespace))
        return sorted(grants, key=lambda grant: grant.created_at)

    async def create(self, request: TokenRequest, admin: Grant) -> NewToken:
        token, grant = self._mint(request, admin)
        await self._change(put=[grant], by=admin)
        return NewToken(grant.id, token)

    async def obtain(self, request: TokenRequest, admin: Grant, admin_token: str) -> NewToken:
        """As `create`, but it gives the same token until half of its time is up. That derives from `admin_token`."""
        async with self._changing:
            token, wanted = self._mint(request, admin, counted=False, seed=admin_token)
            for grant in self._by_digest.values():
                alike = replace(grant, **{each: getattr(wanted, each) for each in _OWN_TO_EACH}) == wanted
                lasts = (wanted.created_at + _end_of(wanted)) / 2 <= _end_of(grant) <= _end_of(wanted)
                if (
                    alike
                    and lasts
                    and _digest(known := self._spell(grant.id, admin_token, grant.namespace)) == grant.digest
                ):
                    return NewToken(grant.id, known)
            self._require_room()
            await self._change(put=[wanted], by=admin)
            return NewToken(wanted.id, token)

    def create_ephemeral(self, role: Role) -> str:
        """A token for a part of this same process. It is never stored, and ends with it."""
        token, grant = self._mint(TokenRequest(role=role, ttl=NEVER))
        self._ephemeral[grant.digest] = grant
        return token

    async def revoke(self, token_id: str, admin: Grant) -> None:
        """The token in the data folder is replaced as it is revoked, so that there is always a way in."""
        async with self._changing:
            found = self._find([token_id], admin)
            if token_id == self._local_admin:
                await self._replace_local_admin(admin)
            await self._change(drop=found, by=admin)

    async def reinstate(self, token_ids: Collection[str], admin: Grant) -> None:
        """Let tokens that have come out of a backup work again."""
        async with self._changing:
            suspended = [grant for grant in self._find(token_ids, admin) if grant.suspended]
            await self._change(put=[replace(grant, suspended=False) for grant in suspended])
        for grant in suspended:
            log.info("The %s token %s was reinstated by %s.", grant.role, grant.who, admin.who)

    def _find(self, token_ids: Collection[str], admin: Grant) -> list[Grant]:
        visible = {grant.id: grant for grant in self.visible_to(admin)}
        if unknown := [each for each in token_ids if each not in visible]:
            raise NotFound(f'No token has the id "{unknown[0][:40]}". `berth token list` shows the ids.')
        return [visible[each] for each in dict.fromkeys(token_ids)]

    async def _replace_local_admin(self, by: Grant | None = None) -> None:
        token, grant = self._mint(TokenRequest(role=Role.ADMIN, name="admin"), by, counted=False)
        await self._change(put=[replace(grant, expires_at=None)], by=by)
        replace_file(self._admin_file, f"{token}\n".encode(), durable=True)
        self._local_admin = grant.id

    # Nodes' credentials.

    async def enrol_node(self, name: str, installation: str, by: Grant, holder: Callable[[], str | None]) -> NewToken:
        """A credential that replaces the node's earlier ones. `holder` gives the installation known by that name."""
        join_limits.require_name(by.join, name)
        async with self._changing:
            earlier = [grant for grant in self._by_digest.values() if grant.node == name.lower()]
            recent = (each for each in earlier if not each.node_deleted and each.created_at > epoch_now() - NAME_HELD_S)
            if {holder(), *(grant.installation for grant in recent)} - {None, installation}:
                raise Conflict(
                    f'The name "{name}" belongs to another node. Choose another, with --node-name for `berth up` '
                    "or --name for `berth agent`. "
                    f"Or, if that node is gone for good, run `berth delete node {name}` first."
                )
            if holder() and (kept := next((each for each in earlier if not self._may_replace(by, each)), None)):
                raise Conflict(
                    f'Node "{name}" has a credential, which a join token cannot take over. '
                    f"If the node has lost it, run `berth token revoke {kept.id}` first."
                )
            token, grant = self._mint(TokenRequest(role=Role.AGENT, join=by.join), by)
            grant = replace(grant, name=f"node/{name}", node=name.lower(), installation=installation, expires_at=None)
            replaced = [each for each in earlier if each.installation == installation or not each.node_deleted]
            await self._change(put=[grant], drop=replaced, by=by)
            return NewToken(grant.id, token)

    def _may_replace(self, by: Grant, credential: Grant) -> bool:
        """An installation's id is no secret, so it does not prove that the caller is that node."""
        if by.role is Role.ADMIN or by.digest in self._ephemeral or credential.node_deleted:
            return True
        reply_lost = credential.created_by == by.who and credential.created_at > epoch_now() - NAME_HELD_S
        return (reply_lost or credential.suspended) and credential.id not in self._in_use

    async def mark_node_deleted(self, name: str) -> None:
        """This holds from the call on, and not only from its commit: the node is dialling again already."""
        grants = self._by_digest.values()
        marked = [
            replace(each, node_deleted=True, revoked_at=epoch_now())
            for each in grants
            if each.node == name.lower() and not each.node_deleted
        ]
        kept = sorted((each for each in grants if each.node_deleted), key=lambda each: -each.created_at)
        for grant in marked:
            self._by_digest[grant.digest] = grant
            self._abort_requests(grant)
        await self._change(put=marked, drop=kept[MAX_DELETED_NODES - 1 :])

    def revocations(self) -> list[Revocation]:
        """Of all nodes' certificates that may not have expired yet."""
        grants = self._by_digest.values()
        named = {each.node for each in grants if not each.node_deleted}
        # With no time on record, its certificate cannot be told from that of the node which has its name now.
        deleted = (each for each in grants if each.node_deleted and (each.revoked_at or each.node not in named))
        revocations = map(_revocation, (*deleted, *self._revoked.values()))
        return [each for each in revocations if each.until > epoch_now()]

    # Both.

    def _require_room(self) -> None:
        if len(self._by_digest) >= MAX_TOKENS:
            raise Conflict(f"There are {MAX_TOKENS} tokens, which is the limit. Revoke some.")

    def _spell(self, token_id: str, seed: str | None, namespace: str | None) -> str:
        secret = hmac.digest(without_pin(seed).encode(), token_id.encode(), "sha256") if seed else secrets.token_bytes()
        return with_pin(f"berth_{token_id}_{secret[:24].hex()}", self._pin, namespace)

    def _mint(
        self, request: TokenRequest, by: Grant | None = None, *, counted: bool = True, seed: str | None = None
    ) -> tuple[str, Grant]:
        _check(request)
        if counted:
            self._require_room()
        namespace = None if request.namespace is None else check_name(request.namespace).lower()
        token = self._spell(token_id := secrets.token_hex(6), seed, namespace)
        return token, Grant(
            id=token_id,
            digest=_digest(token),
            role=request.role,
            namespace=namespace,
            name=request.name,
            allow=request.allow,
            created_at=epoch_now(),
            created_by=by.who if by else None,
            expires_at=_expiry(request, by),
            join=request.join,
        )

    async def _change(self, put: Sequence[Grant] = (), drop: Sequence[Grant] = (), by: Grant | None = None) -> None:
        """What was asked for `by` a token is logged."""
        batch, caller = Batch(), asyncio.current_task()
        remains = {grant.id: _remains_of(grant) for grant in drop if grant.node and grant.digest}
        excess = max(0, len(self._revoked) + len(remains) - MAX_REVOKED)
        forgotten = [*(grant.id for grant in drop if grant.id not in remains), *islice(self._revoked, excess)]
        for grant in (*put, *remains.values()):
            batch.put(schema.tokens, grant.id, encode(grant))
        for token_id in forgotten:
            batch.delete(schema.tokens, token_id)

        async def commit() -> None:
            await self._store.commit(batch)
            self._keep(stored := [*put, *remains.values()])
            for token_id in forgotten:
                self._revoked.pop(token_id, None)
            if revoked := [_revocation(grant) for grant in stored if grant.revoked_at]:
                self.on_revoked(revoked)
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

    def _keep(self, grants: Iterable[Grant]) -> None:
        for grant in grants:
            if grant.digest:
                self._by_digest[grant.digest] = grant
            else:
                self._revoked[grant.id] = grant
            self._next_expiry = min(self._next_expiry, _end_of(grant))

    def _abort_requests(self, grant: Grant, sparing: object = None) -> None:
        for request, abort in list(self._in_use.get(grant.id, {}).items()):
            if request is not sparing:
                abort()


def suspend_row(body: str) -> str:
    """A token's row, on its way out of a backup."""
    grant = _decode(body)
    return encode(replace(grant, suspended=True)) if grant.digest and not grant.node_deleted else body


def _end_of(grant: Grant) -> float:
    return math.inf if grant.expires_at is None else grant.expires_at


def _has_expired(grant: Grant) -> bool:
    return grant.expires_at is not None and grant.expires_at <= epoch_now()


def _works(grant: Grant) -> bool:
    return not (grant.suspended or _has_expired(grant))


def _expiry(request: TokenRequest, by: Grant | None) -> float | None:
    usual = JOIN_TOKEN_TTL if request.role is Role.AGENT else NEVER
    ttl_s = seconds_or_never(usual if request.ttl is None else request.ttl)
    if ttl_s == 0:
        raise Invalid("A token with a ttl of 0 would never work. Write a duration, or `never`.")
    ends = [epoch_now() + ttl_s if ttl_s else None, by.expires_at if by else None]
    return min(filter(None, ends), default=None)


def _revocation(credential: Grant) -> Revocation:
    until = (credential.revoked_at or epoch_now()) + _CERTIFICATE_S
    return Revocation(credential.id, node_hostname(credential.node), until)


def _remains_of(credential: Grant) -> Grant:
    revoked_at = credential.revoked_at or epoch_now()
    return replace(credential, digest="", revoked_at=revoked_at, expires_at=revoked_at + _CERTIFICATE_S)


def _check(request: TokenRequest) -> None:
    if request.namespace is not None and request.role is Role.AGENT:
        raise Invalid("An agent's token is for a node, not for a namespace. Leave the namespace out.")
    if request.namespace is not None and request.role is Role.METRICS:
        raise Invalid("Metrics are of the whole cluster. Leave the namespace out.")
    if request.join:
        if request.role is not Role.AGENT:
            raise Invalid("A node's name, labels and taints are for a join token, which has the role agent.")
        join_limits.check(request.join)
    if request.allow and not request.role.covers(Role.EDITOR):
        raise Invalid(f"The role {request.role} applies nothing, so there is nothing to allow it. Leave that out.")
    if request.name is not None and not _NAME.fullmatch(request.name):
        raise Invalid(f'"{request.name[:80]}" is not a token\'s name. Use 1 to 63 letters, digits and "@._-".')


def _digest(token: str) -> str:
    # A token is 192 random bits, so it needs no slow hash.
    return hashlib.sha256(without_pin(token).encode(errors="replace")).hexdigest()
