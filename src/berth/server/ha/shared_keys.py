"""Giving every server on one database the same authority and sealing key.

The first server puts those of its data folder into the database, and the others copy them into theirs. With a
passphrase they are encrypted there, and the database alone then opens no Secret and signs no certificate.
"""

import os
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from berth.model.data_folder import SEALING_KEY_FILE, TLS_FOLDER
from berth.model.errors import BerthError
from berth.server.auth.authority import Authority
from berth.server.auth.keyring import Keyring
from berth.server.backup.file_format import FINGERPRINT_ROW, KEY_FILES, Keys
from berth.store import schema
from berth.store.batch import Batch, encode
from berth.store.store import Store
from berth.system.files import replace_file

PASSPHRASE_VARIABLE = "BERTH_KEY_PASSPHRASE"

_ROW = "cluster"


class _Envelope(msgspec.Struct):
    content: bytes
    salt: bytes = b""
    """Empty if the content is not encrypted."""
    nonce: bytes = b""


async def share_keys(folder: Path, store: Store, passphrase: str) -> None:
    """Afterwards the folder and the database hold the same keys. No key that was there before is overwritten."""
    own = _read(folder)
    if (stored := await store.shared_key(_ROW)) is None:
        expected = await store.shared_key(FINGERPRINT_ROW)
        if expected and expected != Keys(*(own.get(name, b"") for name in KEY_FILES)).fingerprint():
            raise BerthError(
                f"The database was restored from a backup, whose keys are not in {folder}. "
                "Start first the server in whose data folder `berth restore` ran."
            )
        await Keyring.load(folder / SEALING_KEY_FILE, store)
        Authority(folder)
        stored = await store.shared_key(_ROW, offer=_wrap(_read(folder), passphrase))
    assert stored
    envelope = msgspec.json.decode(stored, type=_Envelope)
    keys = _unwrap(envelope, passphrase)
    if foreign := [str(folder / name) for name in own if own[name] != keys[name]]:
        raise BerthError(
            f"The database is another cluster's than {' and '.join(foreign)}. "
            "Check --database, or give this server an empty data folder."
        )
    (folder / TLS_FOLDER).mkdir(mode=0o700, exist_ok=True)
    for name in set(KEY_FILES) - set(own):
        replace_file(folder / name, keys[name], durable=True)
    if passphrase and not envelope.salt:
        batch = Batch()
        batch.put(schema.shared_keys, _ROW, _wrap(keys, passphrase))
        await store.commit(batch)


def _read(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in KEY_FILES if (folder / name).exists()}


def _wrap(keys: dict[str, bytes], passphrase: str) -> str:
    content = msgspec.json.encode(keys)
    if not passphrase:
        return encode(_Envelope(content))
    salt, nonce = os.urandom(16), os.urandom(12)
    return encode(_Envelope(_cipher(passphrase, salt).encrypt(nonce, content, None), salt, nonce))


def _unwrap(envelope: _Envelope, passphrase: str) -> dict[str, bytes]:
    content = envelope.content
    if envelope.salt:
        try:
            content = _cipher(passphrase, envelope.salt).decrypt(envelope.nonce, content, None)
        except InvalidTag:
            cause = "is not the passphrase that they were encrypted with" if passphrase else "is not set"
            raise BerthError(
                f"The cluster's keys are encrypted in the database, and {PASSPHRASE_VARIABLE} {cause}. "
                "Give it the value that it has for the other servers."
            ) from None
    return msgspec.json.decode(content, type=dict[str, bytes])


def _cipher(passphrase: str, salt: bytes) -> AESGCM:
    return AESGCM(Scrypt(salt, length=32, n=2**16, r=8, p=1).derive(os.fsencode(passphrase)))
