"""One-time codes, which stand for a token on its way from `berth ui` to a browser.

A link ends up in the browser's history and in the list of processes, so it carries a code and never the token.
"""

import hashlib
import secrets
from collections.abc import Callable
from typing import NamedTuple

from berth.model.errors import Conflict, Unauthorized
from berth.system.clock import uptime

CODE_LIFETIME_S = 120
MAX_CODES = 1000
MAX_CODES_PER_TOKEN = 10
"""A further one takes the place of the token's oldest, so that no one token can use up `MAX_CODES`."""


class _Entry(NamedTuple):
    token: str
    holder: str
    expires_at: float


class SignInCodes:
    """They are kept in memory only, and end with the server."""

    def __init__(self, now: Callable[[], float] = uptime) -> None:
        self._now = now
        self._by_digest: dict[bytes, _Entry] = {}

    def issue(self, token: str, holder: str) -> str:
        """`holder` is the token's id."""
        self._expire()
        own = [digest for digest, entry in self._by_digest.items() if entry.holder == holder]
        if len(own) >= MAX_CODES_PER_TOKEN:
            del self._by_digest[own[0]]
        elif len(self._by_digest) >= MAX_CODES:
            raise Conflict(
                f"{MAX_CODES} sign-in links are unused, which is the limit. Try again in {CODE_LIFETIME_S} s."
            )
        code = secrets.token_urlsafe(24)
        self._by_digest[_digest(code)] = _Entry(token, holder, self._now() + CODE_LIFETIME_S)
        return code

    def redeem(self, code: str) -> str:
        """The token, once."""
        self._expire()
        if (entry := self._by_digest.pop(_digest(code), None)) is None:
            raise Unauthorized("This link has been used, or has expired. Run `berth ui` for another.")
        return entry.token

    def _expire(self) -> None:
        now = self._now()
        self._by_digest = {digest: entry for digest, entry in self._by_digest.items() if entry.expires_at > now}


def _digest(code: str) -> bytes:
    return hashlib.sha256(code.encode(errors="replace")).digest()
