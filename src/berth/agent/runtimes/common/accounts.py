"""Who `task.user` is: a name or a uid, and after a colon a group's name or gid."""

import grp
import os
import pwd
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from berth.agent.host import TaskFault

_MAX_ID = 2**32 - 2  # One more is -1, which asks the kernel to leave the id as it is.
_MAX_TABLE_BYTES = 4 << 20


class Account(Struct, frozen=True):
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    name: str = ""
    home: str = ""


def on_host(user: str) -> Account:
    """May block, as when the host's accounts are in a directory service."""

    def find_user(word: str) -> Account | None:
        with suppress(KeyError, ValueError):
            entry = pwd.getpwnam(word) if (uid := _number(word)) is None else pwd.getpwuid(uid)
            groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
            return Account(entry.pw_uid, entry.pw_gid, tuple(groups), entry.pw_name)
        return None

    def find_group(word: str) -> int | None:
        with suppress(KeyError, ValueError):
            return grp.getgrnam(word).gr_gid
        return None

    return _resolve(user, find_user, find_group, "on this node")


def in_image(user: str, root: Path, root_of_groups: Path | None = None) -> Account:
    users, groups = _table(root, "etc/passwd", columns=7), _table(root_of_groups or root, "etc/group", columns=4)

    def find_user(word: str) -> Account | None:
        for name, _, uid_text, gid_text, _, home, _ in users:
            uid, gid = _number(uid_text), _number(gid_text)
            if word in (name, uid_text) and uid is not None and gid is not None:
                joined = (_number(number) for _, _, number, members in groups if name in members.split(","))
                return Account(uid, gid, tuple(each for each in joined if each is not None), name, home)
        return None

    def find_group(word: str) -> int | None:
        return next((_number(number) for name, _, number, _ in groups if name == word), None)

    return _resolve(user, find_user, find_group, "in the image")


def _resolve(
    text: str, find_user: Callable[[str], Account | None], find_group: Callable[[str], int | None], where: str
) -> Account:
    user, _, group = text.partition(":")
    if not (account := find_user(user)):
        if (uid := _number(user)) is None:
            raise TaskFault(f'There is no user "{user}" {where}. Name another, or give a uid.')
        account = Account(uid, uid)
    if not group:
        return account
    if (gid := _number(group)) is None and (gid := find_group(group)) is None:
        raise TaskFault(f'There is no group "{group}" {where}. Name another, or give a gid.')
    return replace(account, gid=gid, groups=())


def _number(word: str) -> int | None:
    return int(word) if re.fullmatch(r"[0-9]{1,10}", word) and int(word) <= _MAX_ID else None


def _table(root: Path, name: str, columns: int) -> list[list[str]]:
    path = Path(os.path.realpath(root / name))
    if not (path.is_relative_to(root.resolve()) and path.is_file()):  # An image's links may lead anywhere.
        return []
    with path.open(errors="replace") as file:
        rows = (line.split(":") for line in file.read(_MAX_TABLE_BYTES).splitlines())
    return [row for row in rows if len(row) == columns]
