"""What all of envd's calls share: whom they act as, where their paths start, and how a guest's refusal is told."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypedDict

from berth.model.errors import BerthError, Conflict, Invalid, NotFound, Unauthorized
from berth.model.names import Key
from berth.server.auth.grants import Grant
from berth.server.e2b.sandbox import Sandbox
from berth.server.e2b.wire import Refused
from berth.server.operations.actors.files import GuestPath
from berth.server.operations.actors.following import require_unpaused
from berth.server.operations.base import Context

MAX_PATH_CHARS = 4096
MAX_USER_CHARS = 256

_TEMPLATES_USER = "-"


class Rights(TypedDict):
    user: str
    privileged: bool


@dataclass(frozen=True)
class Caller:
    sandbox: Sandbox
    named_user: str | None
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        if len(self.user) > MAX_USER_CHARS:
            raise Invalid(f"A user's name has at most {MAX_USER_CHARS} characters.")

    @property
    def at(self) -> tuple[Context, Grant, Key]:
        """What an operation takes first."""
        return self.sandbox.context, self.sandbox.grant, self.sandbox.key

    @property
    def user(self) -> str:
        return self.named_user or _TEMPLATES_USER

    @property
    def rights(self) -> Rights:
        """In E2B the user decides who owns a file, and not what may be touched. Any caller may name root anyway."""
        return {"user": self.user, "privileged": True}

    def path(self, given: str | None) -> GuestPath:
        """A relative path starts at the user's home. None is the template's own working folder, or else that home."""
        if not given:
            folder = self.sandbox.workdir
            return GuestPath("~" if folder in (None, f"/home/{self.sandbox.user}") else str(folder))
        if len(given) > MAX_PATH_CHARS:
            raise Invalid(f"A path has at most {MAX_PATH_CHARS} characters.")
        return GuestPath(given if given.startswith(("/", "~/")) or given == "~" else f"~/{given}")


@asynccontextmanager
async def explained(caller: Caller) -> AsyncIterator[None]:
    """Gives an operation's errors the statuses by which clients tell them apart."""
    try:
        yield
    except BerthError as error:
        match error.reason:
            case "NoSuchUser":
                raise Unauthorized(error.message) from None
            case "ENOSPC" | "EDQUOT":
                raise Refused(507, error.message) from None
            case "EEXIST" | "EISDIR" | "ENOTDIR" | "EINVAL":
                raise Invalid(error.message) from None
            case "" if not isinstance(error, Invalid):
                await require_running(caller)  # Or a sandbox that is gone would pass for a missing file.
        raise


async def require_running(caller: Caller) -> None:
    try:
        await require_unpaused(caller.sandbox.context, caller.sandbox.key)
    except (NotFound, Conflict) as error:
        # Clients go by the words "was not found".
        what = "is paused" if isinstance(error, Conflict) else "was killed or reached its end of life"
        raise Refused(502, f'"{caller.sandbox.id}" was not found: the sandbox {what}.') from None


def as_text(name: str) -> str:
    """JSON here cannot carry a name that is not UTF-8."""
    return name.encode(errors="replace").decode()
