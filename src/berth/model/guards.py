"""What a router needs in order to judge a request for an actor, a service or a stream."""

from enum import IntEnum, StrEnum

from msgspec import Struct


class Access(StrEnum):
    """Whether the router demands a workload's token. With `auto`, that depends on where a request comes from."""

    AUTO = "auto"
    TOKEN = "token"
    PUBLIC = "public"


class Origin(IntEnum):
    """How far from the cluster a request comes, for a service's or a stream's `access: auto`."""

    TRUSTED = 0
    """From loopback, or through a Route."""
    PRIVATE = 1
    OUTSIDE = 2


class Guard(Struct, frozen=True, array_like=True):
    """An actor's is in its launch. A service's or a stream's is in its listing, so that a change restarts nothing."""

    access: Access = Access.PUBLIC
    digest: str = ""
    """The SHA-256 of the workload's token, in hex."""

    def applies(self, *, exposed: bool) -> bool:
        """`exposed`: the request may be from someone who is not at the machine where it entered."""
        return self.access is Access.TOKEN or (exposed and self.access is Access.AUTO)


def subscriber_of(uid: str) -> str:
    """What is signed, in place of a stream's uid, for the token that only subscribes to it."""
    return f"{uid}/subscriber"
