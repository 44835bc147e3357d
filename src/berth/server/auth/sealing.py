"""Sealing Secrets' values as they arrive, and opening them as they leave for a node.

The cipher is AES-SIV, which is deterministic: an identical apply gives identical text, so the core can tell what
has changed without a key. A value is sealed together with its Secret's name and its own, so the store does not
show which values are equal, and it opens only for a workload of its namespace.
"""

import base64
import hmac
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from msgspec.structs import replace

from berth.model.attempts import Launch, Secrets
from berth.model.errors import BerthError
from berth.model.names import Key, Kind
from berth.model.spec.manifests import Manifest
from berth.model.spec.settings import Secret
from berth.store.store import Store
from berth.system.files import replace_file

KEY_BYTES = 32


class Unsealable(BerthError):
    """A value was sealed with another key, or has been altered."""


class Sealer:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._cipher = AESSIV(self.key_for("secrets"))

    @classmethod
    async def load(cls, path: Path, store: Store) -> Self:
        """With the key at `path`, which is made if there is none and nothing has been sealed yet."""
        found = path.exists()
        key = path.read_bytes() if found else os.urandom(KEY_BYTES)
        sealer, mend = cls(key), "Put back the file that belongs with this database."
        if len(key) != KEY_BYTES:
            raise BerthError(f"{path} is damaged. {mend} If that holds no Secrets, remove the file.")
        if sample := await anext(_stored_values(store), None):
            try:
                sealer.open(*sample)
            except Unsealable:
                cause = "is not the key that sealed them" if found else "is missing"
                raise BerthError(f"The database holds Secrets, and {path} {cause}. {mend}") from None
        if not found:
            replace_file(path, key, durable=True)
        return sealer

    def export(self) -> bytes:
        """The key as its file holds it, for a backup."""
        return self._key

    def key_for(self, purpose: str) -> bytes:
        return hmac.digest(self._key, purpose.encode(), "sha512")

    def seal_manifest(self, manifest: Manifest) -> Manifest:
        if not isinstance(manifest, Secret):
            return manifest
        data = {name: self._seal(manifest.key, name, value) for name, value in manifest.spec.data.items()}
        return replace(manifest, spec=replace(manifest.spec, data=data))

    def open_launch(self, launch: Launch) -> Launch:
        def opened(values: dict[str, str]) -> dict[str, str]:
            return {name: self.open(launch.workload.namespace, value) for name, value in values.items()}

        def all_of(sealed: Secrets) -> Secrets:
            return Secrets(
                env=opened(sealed.env),
                files=opened(sealed.files),
                registry=opened(sealed.registry),
                companions={name: all_of(each) for name, each in sealed.companions.items()},
            )

        return replace(launch, secrets=all_of(launch.secrets))

    def open(self, namespace: str, sealed: str) -> str:
        try:
            return self._cipher.decrypt(base64.b64decode(sealed), [namespace.encode()]).decode().partition(":")[2]
        except (InvalidTag, ValueError):
            raise Unsealable("A Secret's value does not open with the server's key. Apply the Secret again.") from None

    def _seal(self, secret: Key, name: str, value: str) -> str:
        place = f"{secret.name}/{name}".encode().hex()
        return base64.b64encode(self._cipher.encrypt(f"{place}:{value}".encode(), [secret.namespace.encode()])).decode()


async def _stored_values(store: Store) -> AsyncIterator[tuple[str, str]]:
    after = None
    while page := await store.page(Kind.SECRET, None, after, 1):
        after, manifest = page[0].key, page[0].manifest
        assert isinstance(manifest, Secret)
        for value in manifest.spec.data.values():
            yield after.namespace, value
