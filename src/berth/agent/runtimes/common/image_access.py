"""Who has shown a registry that they may have an image, so that the node's copy is no way round its password.

A proof is for one repository and one credential, or for none if the node's own settings were enough. It stays on disk,
so nobody needs the registry twice. A workload that has one also keeps the image when its password is changed.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from berth.agent.linux.disk import read_record
from berth.agent.runtimes.common import oci
from berth.system.files import replace_file

MAX_PROOFS = 1024
"""For one repository. The oldest go."""

_OPEN = "open"
_ROUNDS = 2000


class Puller(Struct, frozen=True):
    credential: Mapping[str, str] = {}
    workload: str = ""
    """Its uid."""


def repository_of(reference: str) -> str:
    return oci.split_tag(oci.qualified(reference).removeprefix("docker://").partition("@")[0])[0]


class ImageAccess:
    def __init__(self, folder: Path, reference: str) -> None:
        self._repository = repository_of(reference)
        self._file = folder / hashlib.sha256(self._repository.encode()).hexdigest()

    @property
    def is_known(self) -> bool:
        """Whether this node has pulled from that repository."""
        return self._file.exists()

    def allows(self, puller: Puller) -> bool:
        held = self._held()
        return _OPEN in held or any(proof in held for proof in self._proofs(puller))

    def record(self, puller: Puller | None) -> None:
        """With None, only that from now on it takes a proof."""
        held = self._held()
        added = [proof for proof in (self._proofs(puller) if puller else ()) if proof not in held]
        if added or not self.is_known:
            self._file.parent.mkdir(mode=0o700, exist_ok=True)
            replace_file(self._file, json.dumps([*held, *added][-MAX_PROOFS:]).encode())

    def _held(self) -> list[str]:
        return read_record(self._file, list[str]) or []

    def _proofs(self, puller: Puller) -> list[str]:
        if not puller.credential:
            return [_OPEN]
        login = "\0".join(puller.credential.get(key, "") for key in ("username", "password"))
        digest = hashlib.pbkdf2_hmac("sha256", login.encode(), self._repository.encode(), _ROUNDS).hex()
        return [digest, *filter(None, [puller.workload])]
