"""Who a request acts as. The kernel keeps an identity for each thread, so one request's user is no other's.

Accounts are read from /etc at each request, since commands add them. `pwd` would load the image's NSS modules, which
need not suit the C library that the guest runs on.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from . import libc
from .wire import RequestError, shown

MAX_TABLE_BYTES = 4 << 20
MAX_ID = 2**31 - 1

_KEEP = -1
_CAPABILITIES_HEADER = struct.pack("Ii", 0x20080522, 0)
_OVER_FILES = 0b11011
"""CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER and CAP_FSETID."""
_OWN_UID, _OWN_GID, _OWN_GROUPS = os.geteuid(), os.getegid(), os.getgroups()


def chosen(named: bytes, default: bytes) -> Account:
    """`-` names whichever account a request would have anyway, which gives it that account's home and variables."""
    if named == b"-":
        return Account(default or b"%d:%d" % (_OWN_UID, _OWN_GID))
    return Account(named or default)


class Account:
    def __init__(self, user: bytes = b"") -> None:
        """`user` is a name or a uid, and after a colon a group's name or gid. Empty is the guest itself."""
        self.uid, self.gid, self.groups = _OWN_UID, _OWN_GID, _OWN_GROUPS
        self.home = b""
        self.variables: dict[bytes, bytes] = {}
        """Those that a login sets."""
        if user:
            self._look_up(user)
        if self._is_other and _OWN_UID != 0:
            raise RequestError("Conflict", f"Only root can act as {shown(user)}, and this actor's user is {_OWN_UID}.")

    def _look_up(self, text: bytes) -> None:
        user, _, group = text.partition(b":")
        row = next((row for row in _table("passwd", 7) if user in (row[0], row[2]) and _is_id(row[3])), None)
        name, _, uid, gid, _, home, shell = row or (user, b"", user, user, b"", b"/", b"")
        groups = _table("group", 4)
        gid = next((row[2] for row in groups if row[0] == group), group) if group else gid
        for number, word, what in ((uid, user, "user"), (gid, group, "group")):
            if not _is_id(number):
                raise RequestError("Invalid", f"There is no {what} {shown(word)} in this actor.", reason="NoSuchUser")
        joined = [] if group else [int(row[2]) for row in groups if name in row[3].split(b",")]
        self.uid, self.gid, self.groups, self.home = int(uid), int(gid), [int(gid), *joined], home or b"/"
        self.variables = {b"HOME": self.home, b"USER": name, b"LOGNAME": name, b"SHELL": shell or b"/bin/sh"}

    @property
    def _is_other(self) -> bool:
        return (self.uid, self.gid) != (_OWN_UID, _OWN_GID)

    def resolve(self, folder: bytes, path: bytes) -> bytes:
        """A relative path starts at `folder`. `~` is the home of a user, if one was named."""
        if self.home and path.partition(b"/")[0] == b"~":
            return os.path.join(self.home, path[1:].lstrip(b"/")) if path != b"~" else self.home
        return os.path.join(folder, path)

    @contextmanager
    def assumed(self, *, for_good: bool = False, privileged: bool = False) -> Iterator[None]:
        """By this thread. A program that it starts meanwhile needs `for_good`, or could become root again.

        With `privileged`, what it makes is still the user's, but it has root's rights over files.
        """
        if not self._is_other:
            yield
            return
        libc.load()  # The user may be unable to read it.
        try:
            _set_groups(self.groups)
            libc.for_this_thread("setresgid", self.gid if for_good else _KEEP, self.gid, _KEEP)
            libc.for_this_thread("setresuid", self.uid if for_good else _KEEP, self.uid, _KEEP)
            if privileged and self.uid:
                _raise_capabilities(_OVER_FILES)
            yield
        finally:
            libc.for_this_thread("setresuid", _OWN_UID, _OWN_UID, _KEEP)
            libc.for_this_thread("setresgid", _OWN_GID, _OWN_GID, _KEEP)
            _set_groups(_OWN_GROUPS)


class Names:
    """Of users and groups, as they were when this was made. One that has none goes by its number."""

    def __init__(self) -> None:
        self._users = {int(row[2]): row[0] for row in reversed(_table("passwd", 7))}
        self._groups = {int(row[2]): row[0] for row in reversed(_table("group", 4))}

    def of(self, status: os.stat_result) -> dict[str, str]:
        owner, group = self._users.get(status.st_uid), self._groups.get(status.st_gid)
        return {"owner": os.fsdecode(owner or str(status.st_uid)), "group": os.fsdecode(group or str(status.st_gid))}


def _set_groups(groups: list[int]) -> None:
    libc.for_this_thread("setgroups", len(groups), struct.pack(f"{len(groups)}I", *groups))


def _raise_capabilities(wanted: int) -> None:
    import ctypes

    sets = ctypes.create_string_buffer(24)  # Effective, permitted and inheritable, for each half of 64 bits.
    libc.for_this_thread("capget", _CAPABILITIES_HEADER, sets)
    struct.pack_into("I", sets, 0, wanted & struct.unpack_from("I", sets, 4)[0])
    libc.for_this_thread("capset", _CAPABILITIES_HEADER, sets)


def _table(name: str, columns: int) -> list[list[bytes]]:
    data = b""
    with suppress(OSError):
        descriptor = os.open(f"/etc/{name}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = os.read(descriptor, min(os.fstat(descriptor).st_size, MAX_TABLE_BYTES))
        finally:
            os.close(descriptor)
    rows = (line.split(b":") for line in data.splitlines())
    return [row for row in rows if len(row) == columns and _is_id(row[2])]


def _is_id(text: bytes) -> bool:
    return text.isdigit() and len(text) <= 10 and int(text) <= MAX_ID
