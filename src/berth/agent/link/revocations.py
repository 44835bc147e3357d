"""The nodes' certificates that no longer count. They are kept on disk, for a start with the server out of reach."""

import logging
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from pathlib import Path

import msgspec

from berth.model.api.access import CREDENTIAL_DOMAIN, credential_hostname
from berth.model.link.messages import Revocation
from berth.system.clock import epoch_now
from berth.system.files import replace_file

log = logging.getLogger(__name__)


class RevocationList:
    """It only grows, until a certificate has expired: a server that was restored knows of fewer."""

    def __init__(self, path: Path) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._path = path
        self._entries: dict[str, Revocation] = {}
        self._names: set[str] = set()
        with suppress(FileNotFoundError, msgspec.DecodeError):
            self._take(msgspec.json.decode(path.read_bytes(), type=list[Revocation]))

    @property
    def credentials(self) -> list[str]:
        return list(self._entries)

    def covers(self, names: Set[str]) -> bool:
        """`names` are those of a certificate. One that names no credential stands for all of its node's."""
        return not self._names.isdisjoint({name for name in names if name.endswith(CREDENTIAL_DOMAIN)} or names)

    def add(self, revocations: Iterable[Revocation]) -> None:
        if not (new := [each for each in revocations if each.credential not in self._entries]):
            return
        self._take(new)
        self.on_change()
        try:
            replace_file(self._path, msgspec.json.encode(list(self._entries.values())), durable=True)
        except OSError as error:
            log.warning("The revoked certificates cannot be kept for the next start: %s", error)

    def _take(self, new: list[Revocation]) -> None:
        current = [each for each in (*self._entries.values(), *new) if each.until > epoch_now()]
        self._entries = {each.credential: each for each in current}
        self._names = {name for each in current for name in (credential_hostname(each.credential), each.hostname)}
