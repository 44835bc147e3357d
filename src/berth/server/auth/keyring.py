"""The cluster's master key, which users know as the sealing key, and the encryption of Secrets with it.

Values are encrypted as they arrive, and decrypted as they leave for a node. The cipher is AES-SIV, which is
deterministic: an identical apply gives identical text, so the core can tell what has changed without a key. A value
is encrypted together with its Secret's name and its own, so the store does not show which values are equal, and it
decrypts only for a workload of its namespace.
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
from berth.model.spec.cluster_objects import Secret
from berth.model.spec.manifests import Manifest
from berth.store.store import Store
from berth.system.files import replace_file

KEY_BYTES = 32


class DecryptionFailed(BerthError):
    """A value was encrypted with another key, or has been altered."""


class Keyring:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._cipher = AESSIV(self.key_for("secrets"))

    @classmethod
    async def load(cls, path: Path, store: Store) -> Self:
        """With the key at `path`, which is made if there is none and nothing has been encrypted yet."""
        found = path.exists()
        key = path.read_bytes() if found else os.urandom(KEY_BYTES)
        keyring, hint = cls(key), "Put back the file that belongs with this database."
        if len(key) != KEY_BYTES:
            raise BerthError(f"{path} is damaged. {hint} If that holds no Secrets, remove the file.")
        if sample := await anext(_stored_values(store), None):
            try:
                keyring.decrypt(*sample)
            except DecryptionFailed:
                cause = "is not the key that sealed them" if found else "is missing"
                raise BerthError(f"The database holds Secrets, and {path} {cause}. {hint}") from None
        if not found:
            replace_file(path, key, durable=True)
        return keyring

    def export(self) -> bytes:
        """The key as its file holds it, for a backup."""
        return self._key

    def key_for(self, purpose: str) -> bytes:
        return hmac.digest(self._key, purpose.encode(), "sha512")

    def encrypt_manifest(self, manifest: Manifest) -> Manifest:
        if not isinstance(manifest, Secret):
            return manifest
        data = {name: self.encrypt(manifest.key, name, value) for name, value in manifest.spec.data.items()}
        return replace(manifest, spec=replace(manifest.spec, data=data))

    def decrypt_launch(self, launch: Launch) -> Launch:
        def decrypted(values: dict[str, str]) -> dict[str, str]:
            return {name: self.decrypt(launch.workload.namespace, value) for name, value in values.items()}

        def decrypted_all(encrypted: Secrets) -> Secrets:
            return Secrets(
                env=decrypted(encrypted.env),
                files=decrypted(encrypted.files),
                registry=decrypted(encrypted.registry),
                companions={name: decrypted_all(each) for name, each in encrypted.companions.items()},
            )

        return launch if launch.secrets == Secrets() else replace(launch, secrets=decrypted_all(launch.secrets))

    def decrypt(self, namespace: str, encrypted: str) -> str:
        try:
            return self._cipher.decrypt(base64.b64decode(encrypted), [namespace.encode()]).decode().partition(":")[2]
        except (InvalidTag, ValueError):
            raise DecryptionFailed(
                "A Secret's value does not open with the server's key. Apply the Secret again."
            ) from None

    def encrypt(self, secret: Key, name: str, value: str) -> str:
        """One value of an object, which `decrypt` opens for that object's namespace."""
        place = f"{secret.name}/{name}".encode().hex()
        return base64.b64encode(self._cipher.encrypt(f"{place}:{value}".encode(), [secret.namespace.encode()])).decode()


async def _stored_values(store: Store) -> AsyncIterator[tuple[str, str]]:
    after = None
    while page := await store.page(Kind.SECRET, None, after, 1):
        after, manifest = page[0].key, page[0].manifest
        assert isinstance(manifest, Secret)
        for value in manifest.spec.data.values():
            yield after.namespace, value
