"""Refusals that reach a user. Each message names the thing, the cause and the next step."""

from typing import ClassVar

FieldPath = tuple[str | int, ...]


class BerthError(Exception):
    """An operation failed. Subclasses say how, to programs (`code`), to HTTP and to the shell."""

    code: ClassVar[str] = "Failed"
    http_status: ClassVar[int] = 422
    exit_code: ClassVar[int] = 1
    reason = ""
    """The cause in a word, such as `ENOSPC`, where an actor's guest has named one. It stays within the server."""

    @property
    def message(self) -> str:
        return str(self)


class Invalid(BerthError):
    """The input is wrong, and nothing was changed.

    `document` and `path` locate the fault within a request, so that a client that read the documents from
    files can put a file and a line in front of the message.
    """

    code = "Invalid"
    http_status = 400
    exit_code = 2

    def __init__(self, message: str, *, document: int | None = None, path: FieldPath = ()) -> None:
        super().__init__(message)
        self.document = document
        self.path = path


class Unauthorized(BerthError):
    code = "Unauthorized"
    http_status = 401


class Forbidden(BerthError):
    code = "Forbidden"
    http_status = 403


class OverQuota(BerthError):
    """The namespace's Quota has no room for something new. What it has already is unharmed."""

    code = "OverQuota"
    http_status = 403


class NotFound(BerthError):
    code = "NotFound"
    http_status = 404


class Conflict(BerthError):
    """The request is sound, but not in the object's present state."""

    code = "Conflict"
    http_status = 409


class Expired(BerthError):
    """A watch asked for a revision that is no longer kept: list again."""

    code = "Expired"
    http_status = 410


class NodeDeleted(BerthError):
    """The answer to a deleted node's credential, and the only refusal that makes a node remove its tasks."""

    code = "NodeDeleted"
    http_status = 410


class TooManyRequests(BerthError):
    """The caller's namespace has all of its share of the server. Nothing was changed."""

    code = "TooManyRequests"
    http_status = 429


class Unavailable(BerthError):
    """Something that the request needs is out of reach. Trying again is safe."""

    code = "Unavailable"
    http_status = 503


class TimedOut(BerthError):
    """The wait ended first. What was asked for still stands."""

    code = "TimedOut"
    http_status = 504


ERRORS_BY_CODE = {BerthError.code: BerthError} | {error.code: error for error in BerthError.__subclasses__()}
