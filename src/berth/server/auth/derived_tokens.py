"""Tokens that are not stored, but derived from the master key: actors' and workloads'."""

import hashlib
import hmac
from collections.abc import Callable, Mapping
from functools import lru_cache

from msgspec.structs import replace

from berth.core.lifecycle import SETTLED
from berth.core.records.attempts import Attempt
from berth.model.api.access import Role
from berth.model.api.streams import KEY_VARIABLE
from berth.model.attempts import Launch
from berth.model.errors import Unauthorized
from berth.net.trust import with_pin, without_pin
from berth.server.auth.grants import Grant

DIGESTS_KEPT = 256
"""A wake asks for its actor's several times."""

_PREFIX = "berth_task_"


class ActorTokens:
    """Those that routers demand for actors, services and streams. Each signs a uid, and routers get its digest."""

    def __init__(self, key: bytes) -> None:
        self._keyed = hmac.new(key, digestmod="sha256")  # To copy it costs a fraction of making it.
        self.digest = lru_cache(DIGESTS_KEPT)(self._digest)

    def token(self, uid: str) -> str:
        (signature := self._keyed.copy()).update(uid.encode())
        return f"berth_actor_{signature.digest()[:24].hex()}"

    def _digest(self, uid: str) -> str:
        return hashlib.sha256(self.token(uid).encode()).hexdigest()


def require_attempt(attempts: Mapping[str, Attempt], attempt_id: str) -> Attempt:
    """Nothing announces the end of a workload's token, so a long request asks again from time to time."""
    attempt = attempts.get(attempt_id)
    if attempt is None or attempt.launch.task.api is None or (attempt.phase in SETTLED and not attempt.recoverable):
        raise Unauthorized(f"This token ended with its attempt, {attempt_id}.")
    return attempt


class TaskTokens:
    """Those of workloads that ask for the API. Each signs an attempt's id, and ends with it."""

    def __init__(self, key: bytes, pin: str, attempts: Callable[[], Mapping[str, Attempt]]) -> None:
        self._key, self._pin, self._attempts = key, pin, attempts

    def add_to(self, launch: Launch) -> Launch:
        issued = {}
        if launch.task.api:
            issued["BERTH_TOKEN"] = with_pin(self._token(launch.attempt), self._pin, launch.workload.namespace)
        if launch.heartbeat:
            # No attempt's id has a space in it, so this is no token's signature.
            issued[KEY_VARIABLE] = hmac.digest(
                self._key, f"streams of {launch.workload.namespace}".encode(), "sha256"
            ).hex()
        return replace(launch, secrets=replace(launch.secrets, env=launch.secrets.env | issued)) if issued else launch

    def grant_of(self, token: str) -> Grant | None:
        """None if this is no task's token."""
        attempt_id = token.removeprefix(_PREFIX).rpartition("_")[0]
        if not (token.isascii() and hmac.compare_digest(without_pin(token), self._token(attempt_id))):
            return None
        attempt = require_attempt(self._attempts(), attempt_id)
        assert attempt.launch.task.api
        workload = attempt.launch.workload
        return Grant(
            id=attempt_id,
            digest="",
            role=Role(attempt.launch.task.api.role),
            namespace=workload.namespace,
            name=f"{workload.kind.lower()}/{workload.name}",
            created_at=attempt.began_at,
            attempt=attempt_id,
        )

    def _token(self, attempt: str) -> str:
        return f"{_PREFIX}{attempt}_{hmac.digest(self._key, attempt.encode(), 'sha256')[:24].hex()}"
