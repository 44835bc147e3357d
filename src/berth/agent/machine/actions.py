"""Host operations that take time. An attempt runs one at a time, and each ends with exactly one `ActionEnded`."""

from msgspec import Struct

from berth.model.attempts import Address, Launch


class Start(Struct, frozen=True):
    launch: Launch


class AwaitReady(Struct, frozen=True):
    launch: Launch
    address: Address


class CheckReady(Struct, frozen=True):
    """Probe a running actor once. It is an action, so that no probe is ever caught in a snapshot."""

    launch: Launch
    address: Address


class Checkpoint(Struct, frozen=True):
    launch: Launch


class Stop(Struct, frozen=True):
    launch: Launch


class Destroy(Struct, frozen=True):
    launch: Launch | None
    """None for an attempt that is known by its id alone."""


Action = Start | AwaitReady | CheckReady | Checkpoint | Stop | Destroy
