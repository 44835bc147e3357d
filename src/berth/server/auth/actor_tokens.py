"""The tokens that routers demand for actors. None is stored: each signs an actor's uid, and routers get its digest."""

import hashlib
import hmac


class ActorTokens:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def token(self, uid: str) -> str:
        return f"berth_actor_{hmac.digest(self._key, uid.encode(), 'sha256')[:24].hex()}"

    def digest(self, uid: str) -> str:
        return hashlib.sha256(self.token(uid).encode()).hexdigest()
